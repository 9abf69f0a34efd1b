"""`torchgrid cache`: show, clear or fill the on-disk cache of compiled code."""

import argparse

from torchgrid.compiler import disk_cache
from torchgrid.errors import InputError

_MIB = 2**20


def run_show(arguments: argparse.Namespace) -> None:
    """Print the cache's folder, the number of compiled functions in it, and its size."""
    file_stats = {path: stat for path, stat in disk_cache.contents().items() if path.is_file()}
    # A build is one function's compiled code. Each has one .pt file, besides its shared library.
    builds = sum(path.suffix == ".pt" for path in file_stats)
    size = sum(stat.st_size for stat in file_stats.values())
    print(disk_cache.location())
    print(
        f"{builds} builds, in {size / _MIB:,.1f} MiB of at most {disk_cache.MAX_BYTES / _MIB:,.0f}"
    )


def run_clear(arguments: argparse.Namespace) -> None:
    """Empty the cache."""
    disk_cache.trim(max_bytes=0)
    if disk_cache.contents():
        raise InputError(
            f"can't clear {disk_cache.location()}: it is read-only, or a run is filling it"
        )
    run_show(arguments)


def run_fill(arguments: argparse.Namespace) -> None:
    """Compile everything that `torchgrid train` would with the same flags."""
    from torchgrid.trainers.run.training import fill_cache  # `show` and `clear` need no trainers.

    if not disk_cache.is_writable():
        raise InputError(
            f"can't write to {disk_cache.location()}: name another in TORCHINDUCTOR_CACHE_DIR"
        )
    fill_cache(
        arguments.id,
        algo=arguments.algo,
        network=arguments.network,
        bonus=arguments.bonus,
        config=arguments.config,
        settings=arguments.settings,
    )
    run_show(arguments)
