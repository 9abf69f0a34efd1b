"""`torchgrid bench`."""

import argparse
import itertools
import json
import platform
from pathlib import Path
from typing import Any

import torch

from torchgrid.cli.measuring import Case, measure
from torchgrid.cli.parser import LAYERS
from torchgrid.errors import InputError, check_choice, check_int
from torchgrid.files import unused_path
from torchgrid.games import registry
from torchgrid.trainers.config.schema import literal


def run_bench(arguments: argparse.Namespace) -> None:
    registry.find(arguments.id)
    batches, layers, modes, threads, devices = (
        getattr(arguments, name).lower().replace(",", " ").split()
        for name in ("batch", "layer", "mode", "threads", "device")
    )
    for name, values, known in (
        ("--layer", layers, LAYERS),
        ("--mode", modes, ("compiled", "eager")),
    ):
        for value in values:
            check_choice(name, value, known)
    sizes = sorted(check_int("--batch", literal(size), 1, 2**20) for size in batches)
    counts = [check_int("--threads", literal(count), 1, 1024) for count in threads]
    check_int("--repeats", arguments.repeats, 1, 1000)
    if not 0 < arguments.seconds <= 3600:
        raise InputError(f"--seconds must be above 0 and at most 3600, not {arguments.seconds}")
    options = {name[4:].replace("-", "_"): literal(v) for name, v in arguments.settings.items()}
    folder = Path(arguments.out or unused_path(lambda n: Path("bench", str(n))))
    folder.mkdir(parents=True, exist_ok=True)

    print(f"{arguments.id} on {hardware()}\n")
    print(
        "    batch  layer      mode      device threads    steps/s  "
        "(lowest to highest)  set-up  peak memory"
    )
    rows = []
    # Small batches first, since the peak memory is the process's so far.
    for size, layer, mode, device, count in itertools.product(
        sizes, layers, modes, devices, counts
    ):
        case = Case(arguments.id, size, layer, mode == "compiled", count, device)
        rows.append(row := measure(case, arguments.seconds, arguments.repeats, **options))
        median, low, high = (rate(row[key]) for key in ("steps_per_second", "lowest", "highest"))
        print(
            f"{size:9,}  {layer:<10} {mode:<9} {device:<6} {count:7} {median:>10}  "
            f"{f'({low} to {high})':<20}{row['setup_seconds']:5.1f} s {row['peak_mib']:8,.0f} MiB",
            flush=True,
        )
        report = {"version": 1, "hardware": hardware(), "options": options, "results": rows}
        (folder / "bench.json").write_text(json.dumps(report, indent=1))
    plot(rows, folder / "bench.png")
    print(f"\nSet-up includes any compiling. The results are in {folder}")


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cpu = f"{len(names)} cores of {names[0]}" if names else platform.processor()
    return f"{cpu} ({torch.backends.cpu.get_cpu_capability()}){gpu}, torch {torch.__version__}"


def rate(steps: float) -> str:
    """To three figures, as in 7.41 M."""
    for size, unit in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if steps >= size * 0.9995:
            return f"{steps / size:#.3g}".rstrip(".") + unit
    return f"{steps:.3g}"


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        mode = "compiled" if row["compiled"] else "eager"
        threads = f"{row['threads']} thread" + "s" * (row["threads"] > 1)
        lines.setdefault(f"{row['layer']}, {mode}, {row['device']}, {threads}", []).append(row)
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        batch, median, low, high = (
            [r[k] for r in line] for k in ("batch", "steps_per_second", "lowest", "highest")
        )
        axes.loglog(batch, median, "o-", label=label, markersize=4)
        axes.fill_between(batch, low, high, alpha=0.2)
    axes.set(
        xlabel="environments", ylabel="steps a second", title=rows[0]["env_id"] if rows else ""
    )
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=130)
