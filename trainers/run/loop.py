"""A run under way: update, evaluate, log and save until it is finished."""

import contextlib
import functools
import math
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from torchgrid.errors import InputError, Stopped, import_extra
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.report import Report
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.cloning import CloningLearner
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.learner import require_finite
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.network import Network
from torchgrid.trainers.ppo.curriculum import Curriculum
from torchgrid.trainers.ppo.learner import Additions, Parts, PpoLearner
from torchgrid.trainers.run import annealing, checkpoint, record
from torchgrid.trainers.run.building import new_learner
from torchgrid.trainers.run.curve import Probe, next_point
from torchgrid.trainers.run.log import Log, reported
from torchgrid.trainers.run.policy import OwnNetwork, as_policy
from torchgrid.trainers.run.scoring import checker, evaluators, level_table, maps, shared_levels
from torchgrid.trainers.run.stopping import Watch, advice
from torchgrid.trainers.run_files import VIDEOS, Row, Sources, read_metrics

Callback = Callable[[Row, Any], object]
_PLAINLY_LEARNT = 0.9
_HANG_UP = () if sys.platform == "win32" else (signal.SIGHUP,)


@dataclass(frozen=True)
class Own:
    """The user's code, which no checkpoint holds."""

    network: OwnNetwork | None = None
    parts: Parts = field(default_factory=Parts)
    added: Additions = field(default_factory=Additions)
    callbacks: Sequence[Callback] = ()

    def replaced(self) -> list[str]:
        added = [name for name, each in vars(self.added).items() if each is not None]
        return [*self.own_parts(), *added]

    def own_parts(self) -> dict[str, Any]:
        return {k: part for k, part in vars(self.parts).items() if part is not getattr(Parts, k)}

    def needs_seeding(self) -> bool:
        made = self.network is not None and not isinstance(self.network, nn.Module)
        return made or any(isinstance(each, type) for each in vars(self.added).values())


@dataclass
class _Progress:
    steps: int = 0
    cpu_seconds: float = 0.0
    """In updates alone: not compiling, evaluating or saving."""
    metrics_bytes: int = 0
    next_point: float = 0
    """Of the curve."""
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))


class Run:
    def __init__(
        self, config: Config, run_folder: Path, own: Own | None = None, init: str | None = None
    ) -> None:
        own = own or Own()
        self._own_parts, self._callbacks, self._called_off = own.replaced(), own.callbacks, False
        if self._own_parts and config.train.algo != "ppo":
            raise InputError(
                "parts=, reward= and loss= change PPO, so they need [train] algo = ppo"
            )
        self._config, self._folder, self._own_network = config, run_folder, own.network is not None
        self._first = ranks.rank() == 0
        if config.log.wandb:
            import_extra("wandb", "wandb")
        levels, videos = LevelChoice(config), run_folder / VIDEOS
        earlier = None if init is None else checkpoint.load(init)
        self._learner, self._sim = new_learner(
            config, own.network, levels, own.parts, own.added, earlier
        )
        self.network = self._learner.network
        self.sources = self._sources(own, levels, earlier)
        demos = self._learner.demos.levels if isinstance(self._learner, CloningLearner) else None
        learnt = [x for x in (demos, (earlier or {}).get("learnt_levels")) if x is not None]
        self._learnt_levels = torch.cat(learnt).unique() if learnt else None
        self._evaluators = evaluators(config, videos, levels) if self._first else {}
        stops = self._first and config.train.stop_at is not None
        self._checker, self._watch = checker(config, levels) if stops else None, Watch()
        self._policy = as_policy(self._learner.network, Inputs.of(self._sim))
        self._levels, draws = levels, self._first and config.eval.curve_episodes
        self._probe = Probe(config, levels, self._learner.network) if draws else None
        self._progress, self._scored_as = _Progress(), config.eval
        self._log: Log | None = None
        self._sim.reset()
        for evaluator in filter(None, (*self._evaluators.values(), self._checker)):
            evaluator.env.sim.warm_up()

    def _sources(self, own: Own, levels: LevelChoice, earlier: dict[str, Any] | None) -> Sources:
        config, learner = self._config, self._learner
        code = {f"parts {name}": part for name, part in own.own_parts().items()}
        if isinstance(learner, PpoLearner):
            code |= {"reward": learner.added.reward, "loss": learner.added.extra_loss}
        code["network"] = learner.network if self._own_network else None
        found = record.of_code({role: each for role, each in code.items() if each is not None})
        return found | record.of_files(config, levels, earlier)

    def require_alike(self, saved: dict[str, Any], doing: str) -> None:
        """Refuse other code or data than a checkpoint records."""
        if saved["own_network"] and not self._own_network:
            raise InputError(f"can't {doing} without the run's own network: pass network=... again")
        if self._own_network and not saved["own_network"] and type(self.network) is not Network:
            raise InputError(f"can't {doing} with network=: the run had the built-in one")
        if saved["own_parts"] != self._own_parts:
            own = ", ".join(saved["own_parts"]) or "nothing"
            raise InputError(
                f"can't {doing} with other parts=, reward= or loss=: the run replaced {own}"
            )
        record.require_same(saved["sources"], self.sources, doing)

    def restore(self, saved: dict[str, Any]) -> None:
        if len(saved["ranks"]) != ranks.count():
            raise InputError(
                f"can't resume: the run had {len(saved['ranks'])} processes, not {ranks.count()}"
            )
        self.require_alike(saved, "resume")
        self.sources |= {k: v for k, v in saved["sources"].items() if k != "eval.levels"}
        if saved["learnt_levels"] is not None:
            self._learnt_levels = saved["learnt_levels"]
        self._scored_as = checkpoint.config_of(saved).eval
        checkpoint.load_weights(self._learner.network, saved)
        self._learner.optimizer.load_state_dict(saved["optimizer"])
        own = saved["ranks"][ranks.rank()]
        self._learner.load_own_state(own["learner"])
        if isinstance(self._sim.sampler, LevelReplay | Curriculum):
            self._sim.sampler.load_state_dict(own["sampler"])
        if self._own_network or self._own_parts:  # they may draw from it, as dropout does
            torch.set_rng_state(own["global_random"])
        self._progress = _Progress(**saved["progress"])
        self._watch = Watch(**saved.get("watch", {}))

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        progress = self._progress
        with contextlib.ExitStack() as exits:
            if self._first:
                kept = progress.steps, progress.metrics_bytes
                self._log = Log(self._folder, self._config, progress.run_id, *kept)
                exits.callback(self._log.close)
            yield

    def go(self, keep_settings: Callable[[], None]) -> None:
        """`keep_settings` writes the config. A finished run gets its new score first, so that the
        old one never stands under new settings.
        """
        train, finished = self._config.train, ranks.from_first(self.is_finished())
        if not finished:
            keep_settings()
        with self.logging(), _deferred_signals() as received:
            if finished:
                self._score_again()
            self._save()
            if finished:
                keep_settings()
            saved_at = time.monotonic()
            while not finished:
                self.update()
                due = time.monotonic() - saved_at >= train.checkpoint_seconds
                wishes = [due, len(received), self._first and self.is_finished()]
                due, stop, finished = ranks.summed(torch.tensor(wishes)).tolist()
                if due or stop or finished:
                    self._save()
                    saved_at = time.monotonic()
                if stop:
                    how = f"stopped and saved: continue with --out {self._folder} --resume"
                    raise Stopped(how, received[0] if received else signal.SIGTERM)

    def _score_again(self) -> None:
        """End a resumed run that has nothing left to learn, if it lacks a score of its settings."""
        if self._log is None:
            return
        last, progress = (read_metrics(self._folder) or [{}])[-1], self._progress
        if self._scored_as != self._config.eval or not last.get("finished"):
            row = {"step": progress.steps, "episodes": 0, "cpu_seconds": progress.cpu_seconds}
            row |= self._point()
            media, levels = self._evaluate(row)
            self._log.write(row | {"finished": 1}, media, levels)

    def update(self) -> int:
        """Learn, evaluate if that is due, and log. Returns the steps taken."""
        total, progress = self._config.train.total_steps, self._progress
        first = self._point() if not progress.steps else {}
        cpu, clock = time.process_time(), time.perf_counter()
        steps, metrics = self._learner.update(annealing.share_done(self._config, progress.steps))
        progress.cpu_seconds += time.process_time() - cpu
        progress.steps += steps
        if self._log is None:
            return steps
        row = {"step": progress.steps, **metrics, "cpu_seconds": progress.cpu_seconds}
        row["steps_per_second"] = steps / (time.perf_counter() - clock)
        if (checks := self._checker) and (stop_at := self._config.train.stop_at):
            rows = self._sim.num_envs * ranks.count()
            self._watch.next_check = max(self._watch.next_check, self._config.train.min_steps)
            self._watch.note(row, stop_at, rows, lambda: checks.score(self._policy).success_rate)
        row.setdefault("episodes", 0)
        if progress.steps >= progress.next_point or self.is_finished():
            row |= first or self._point()
            progress.next_point = next_point(self._config, progress.steps)
        self._called_off = True in [call(row, self._policy) is True for call in self._callbacks]
        interval = self._config.eval.interval or -(-total // 3)
        due = progress.steps // interval > (progress.steps - steps) // interval
        media, levels = self._evaluate(row) if due or self.is_finished() else ([], [])
        self._log.write(row | ({"finished": 1} if self.is_finished() else {}), media, levels)
        return steps

    def _point(self) -> Row:
        return self._probe.point(self._progress.steps) if self._probe else {}

    def is_finished(self) -> bool:
        return self._called_off or self.limit_reached() is not None

    def limit_reached(self) -> str | None:
        """The key of `[train]` that has ended the run."""
        train, progress = self._config.train, self._progress
        reached = {
            "total_steps": progress.steps >= train.total_steps,
            "max_seconds": progress.cpu_seconds >= (train.max_seconds or math.inf),
            "stop_at": self._watch.checked >= (train.stop_at or math.inf),
        }
        return next((key for key in reached if reached[key]), None)

    def _evaluate(self, row: Row) -> tuple[list[Path], list[list[Any]]]:
        """Add the scores to `row`. Returns the films and maps, and for wandb each level's score."""
        media, levels, name = [], [], f"step-{row['step']:010d}"
        for prefix, evaluator in self._evaluators.items():
            with reported("evaluation"):
                report = evaluator.score(self._policy)
                if prefix == "eval":
                    report = replace(report, shared_levels=self._shared_levels)
                means = {k: v for k, v in report.summary().items() if not isinstance(v, list)}
                row |= {f"{prefix}/{key}": value for key, value in means.items()}
                with reported("filming"):
                    filmed = evaluator.film(report, name)
                    media += filmed.videos
                    if self._config.eval.maps:
                        stem = self._folder / VIDEOS / name
                        media += maps(self._levels, evaluator, filmed, self._policy, stem)
                if prefix == "eval" and self._config.log.wandb:
                    levels = level_table(evaluator, report)
                if (
                    prefix == "eval"
                    and self.is_finished()
                    and report.success_rate < _PLAINLY_LEARNT
                ):
                    self._advise(evaluator, report)
        return media, levels

    @functools.cached_property
    def _shared_levels(self) -> int | None:
        return shared_levels(self._evaluators, self._learnt_levels)

    def _advise(self, evaluator: Evaluator, report: Report) -> None:
        if words := advice(self._config, report, evaluator.score()):
            tqdm.write(words, file=sys.stderr)

    def _save(self) -> None:
        network = self._learner.network
        require_finite(nn.utils.parameters_to_vector(network.parameters()), "a weight")
        own: dict[str, Any] = {
            "learner": self._learner.own_state(),
            "global_random": torch.get_rng_state(),
        }
        if isinstance(self._sim.sampler, LevelReplay | Curriculum):
            own["sampler"] = self._sim.sampler.state_dict()
        everyone = ranks.from_all(own)
        if self._log is None:
            return
        self._progress.metrics_bytes = self._log.synced_bytes()
        contents = {
            "config": self._config.model_dump(),
            "network": network.state_dict(),
            "own_network": self._own_network,
            "own_parts": self._own_parts,
            "inputs": asdict(Inputs.of(self._sim)),
            "optimizer": self._learner.optimizer.state_dict(),
            "ranks": everyone,
            "progress": asdict(self._progress),
            "watch": asdict(self._watch),
            "sources": self.sources,
            "learnt_levels": self._learnt_levels,
            **record.game_record(self._config),
        }
        checkpoint.save(self._folder, contents)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM and SIGHUP, so that the run stops between updates."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        # A third acts at once: torchrun passes on a copy of the first, and a shell of its SIGHUP.
        if len(received) > 1 and number not in _HANG_UP:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            heeded = (
                each for each in _HANG_UP if signal.getsignal(each) != signal.SIG_IGN
            )  # nohup
            for number in (signal.SIGINT, signal.SIGTERM, *heeded):
                undo.callback(signal.signal, number, signal.signal(number, note))
        yield received
