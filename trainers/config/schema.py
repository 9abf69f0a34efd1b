"""The settings of a run. Each field is a key of the .ini and a flag."""

import ast
import contextlib
import re
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from torchgrid.render.views import view_of, wants_window

FORMAT = 2
NETWORK_KEYS = ("hidden", "encoder", "recurrent", "memory", "grounding", "object_prior")
"""The keys of `[train]` that are arguments of the built-in network."""


def _whole(value: Any) -> Any:
    """People write 1e6 and 1_000_000 for whole numbers."""
    if isinstance(value, str):
        with contextlib.suppress(InvalidOperation):
            number = Decimal(value)
            if number.is_finite() and abs(number) < 2**64 and number == int(number):
                return int(number)
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return re.findall(r"""[^\s,"']+""", value.strip().strip("[](){}"))
    return value if isinstance(value, list | tuple) else [value]


def _listed_or_none(value: Any) -> Any:
    return [each for each in dict.fromkeys(_listed(value)) if str(each).lower() != "none"]


def _word(value: Any) -> Any:
    return value.lower().replace("-", "_") if isinstance(value, str) else value


def literal(value: Any) -> Any:
    """A game's parameter as typed: a number, a pair, a truth value, none, or a word."""
    if not isinstance(value, str):
        return value
    words = {"none": None, "true": True, "yes": True, "on": True}
    words |= {"false": False, "no": False, "off": False}
    if value.lower() in words:
        return words[value.lower()]
    try:
        return ast.literal_eval(str(_whole(value)))
    except (ValueError, SyntaxError):
        return value


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1, le=2**62)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = BeforeValidator(_word)
Split = Annotated[Literal["train", "test"] | None, Word]
Explorer = Annotated[Literal["first_visit", "rare_visit", "new_objects"], Word]
# Absolute, so that a run can be resumed or scored from any folder.
FullPath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]
ViewName = Annotated[str, BeforeValidator(lambda value: view_of(value).name.lower())]
ModeName = Annotated[str, BeforeValidator(lambda v: "window" if wants_window(v) else "headless")]


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Env(_Section):
    """Options of `make`. The game's own parameters are keys too."""

    model_config = ConfigDict(extra="allow")

    id: str = _key("", "the game, or a mixture as ID,ID; the ID on the command line sets it")
    weights: Annotated[tuple[float, ...], BeforeValidator(_listed)] | None = _key(
        None, "each task's share of a mixture's rows; none: equal"
    )
    num_envs: Count = _key(256, "environments in each PPO process; ES uses its population")
    device: Annotated[str, Word] = _key(
        "cpu", "a torch device; under torchrun, `cuda` is the local GPU"
    )
    compile: bool | None = _key(None, "none: compiled where a compiler exists")
    max_steps: Count | None = _key(None, "the time limit; none: the game's own")
    view: Annotated[Literal["agent", "full"] | None, Word] = _key(
        None, "agent or full; none: the game's own"
    )
    view_size: Annotated[int | tuple[int, int], BeforeValidator(literal)] = _key(
        7, "the side of the agent's view"
    )
    encoding: Annotated[Literal["symbolic", "one_hot", "rgb"], Word] = _key(
        "symbolic", "symbolic, one_hot or rgb"
    )
    tile_size: Count = _key(8, "pixels along a cell in the rgb encoding")
    binary_reward: bool = _key(False, "pay 1 for success and nothing else")
    levels: FullPath | None = _key(None, "a level file, folder or bank; none: generated levels")
    split: Split = _key(None, "train or test: only that part of the levels")
    test_share: float = _key(0.2, "the share of distinct levels in the test split", gt=0, lt=1)
    level_count: Count | None = _key(None, "train on only the first so many levels")
    render_mode: ModeName = _key(
        "headless", "0 or window also shows each filmed episode; 1 or headless"
    )


class Train(_Section):
    format: Whole = _key(FORMAT, "the version of this file's format", ge=1, le=FORMAT)
    algo: Annotated[Literal["ppo", "es", "bc"], Word] = _key(
        "ppo", "ppo, es, or bc to clone demonstrations"
    )
    seed: Whole = _key(0, "fixes the weights, levels and actions", ge=0, lt=2**62)
    label: str | None = _key(None, "a name that sets these runs apart in a report")
    init: FullPath | None = _key(None, "a run whose weights to start from")
    total_steps: Count = _key(1_000_000, "environment steps, over all processes")
    stop_at: Annotated[float, Field(gt=0, le=1)] | None = _key(
        None, "stop at this success rate on levels drawn for the check; none: take all the steps"
    )
    min_steps: Whole = _key(0, "steps to take before `stop_at` applies", ge=0)
    max_seconds: Annotated[float, Field(gt=0)] | None = _key(
        None, "stop after this much CPU time in updates; none: no limit"
    )
    threads: Count = _key(1, "torch's CPU threads; small networks gain little from more", le=1024)
    encoder: Annotated[Literal["auto", "mlp", "conv", "centred"], Word] = _key(
        "auto", "mlp, conv or centred; auto: conv for pixels and for views of over 256 cells"
    )
    hidden: Annotated[tuple[Annotated[Count, Field(le=16384)], ...], BeforeValidator(_listed)] = (
        _key((64, 64), "the width of each hidden layer", min_length=1, max_length=32)
    )
    recurrent: bool = _key(False, "put a memory after the first hidden layer")
    memory: Annotated[Literal["min_gru", "gru"], Word] = _key(
        "min_gru", "its cell: min_gru or gru; in a file of format 1, gru"
    )
    grounding: bool = _key(
        False, "let a mission make filters for the cells; a sentence always does"
    )
    object_prior: bool | None = _key(
        None, "start the first layer with more weight on MiniGrid's objects; none: with a memory"
    )
    checkpoint_seconds: float = _key(30.0, "time between checkpoints; 0: after every update", ge=0)

    @model_validator(mode="before")
    @classmethod
    def _as_in_its_format(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"memory": "gru"} | values if _whole(values.get("format")) == 1 else values


class Ppo(_Section):
    """The keys of `[ppo]`, with their defaults, as in `Settings(epochs=4)`."""

    rollout_steps: Count = _key(32, "steps of each environment between updates", le=2**16)
    epochs: Count = _key(2, "passes over each rollout", le=1000)
    minibatches: Count = _key(4, "gradient steps in each pass")
    learning_rate: float = _key(5e-3, "of Adam", gt=0)
    anneal: bool = _key(
        True,
        "lower `learning_rate`, `entropy`, `barrier` and `bonus` linearly to 0, and `first_visit` "
        "and `rare_visit` by the cube of that; `new_objects` never falls",
    )
    anneal_steps: Count | None = _key(
        None, "anneal over so many steps, then anew over twice as many, and so on; none: once"
    )
    gamma: Share = _key(0.97, "the discount")
    gae_lambda: Share = _key(0.95, "of generalised advantage estimation")
    clip: float = _key(0.2, "how far the probability ratio may move", gt=0)
    entropy: float = _key(0.01, "the weight of the entropy bonus", ge=0)
    barrier: float = _key(
        0.0, "the weight of the log barrier, which keeps rare actions tried", ge=0
    )
    scale_rewards: bool = _key(
        False, "divide the game's rewards by the largest in size so far, if that is over 1"
    )
    value_weight: float = _key(0.5, "the weight of the value loss", ge=0)
    max_grad_norm: float = _key(0.5, "gradients are clipped to this norm", gt=0)
    explore: Annotated[tuple[Explorer, ...], BeforeValidator(_listed_or_none)] = _key(
        (), "bonuses from observations: any of first_visit, rare_visit, new_objects; or none"
    )
    explore_weight: float = _key(0.01, "the most that a first or rare visit pays", ge=0)
    object_weight: float = _key(0.05, "what each new kind of object pays", ge=0)
    bonus: float = _key(0.0, "paid for each cell that the agent first enters in an episode", ge=0)
    level_replay: bool = _key(False, "choose the levels by Prioritized Level Replay")
    replay_temperature: float = _key(0.3, "lower: more often the levels of highest score", gt=0)
    replay_staleness: Share = _key(0.3, "the share of draws that go by time since a level's score")
    replay_score: Annotated[Literal["advantage", "regret"], Word] = _key(
        "advantage", "advantage: its mean size; regret: the solver's return less the agent's"
    )
    replay_robust: bool = _key(False, "learn only from replayed levels, not from new ones")
    replay_edits: Whole = _key(0, "walls to add or remove in a copy of a kept level", ge=0, le=999)
    replay_levels: Count = _key(4000, "how many of the new levels are kept", le=2**20)
    replay_share: float = _key(0.5, "the share of rows that replay those", gt=0, lt=1)


class Es(_Section):
    population: Count = _key(2048, "members, over all processes; even", multiple_of=2, le=2**22)
    sigma: float = _key(0.1, "the scale of the noise", gt=0)
    learning_rate: float = _key(0.03, "of Adam", gt=0)
    rank: Whole = _key(1, "of the noise on each weight matrix; 0: full rank", ge=0, le=256)
    horizon: Count | None = _key(None, "steps after which a member is scored; none: the time limit")
    weight_decay: float = _key(0.0, "of AdamW", ge=0)


class Bc(_Section):
    """Its batches, learning rate and discount are those of `[ppo]`."""

    data: FullPath | None = _key(None, "a folder that `torchgrid demos` wrote")


class Eval(_Section):
    episodes: Whole = _key(256, "levels to score; 0: never evaluate", ge=0, le=2**20)
    interval: Count | None = _key(None, "steps between evaluations; none: a third of the run")
    curve_episodes: Whole = _key(
        128, "episodes for each point of the curve; 0: none", ge=0, le=2**16
    )
    levels: FullPath | None = _key(None, "a level file, folder or bank; none: those of [env]")
    split: Split = _key(None, "train or test; none: test if training uses the train split")
    greedy: bool = _key(False, "take the likeliest action instead of sampling")
    regret: bool = _key(False, "solve each level, report the regret, and film the expert too")
    videos: Whole = _key(1, "episodes to film at each evaluation", ge=0, le=1024)
    select: Annotated[Literal["first", "random", "best", "worst", "failed", "regret"], Word] = _key(
        "first", "which to film: first, random, best, worst, failed or regret"
    )
    views: Annotated[tuple[ViewName, ...], BeforeValidator(_listed)] = _key(
        ("full_sim_state",),
        "any of full_sim_state, bev_agent_obs and agent_persp, or 0, 1, 2",
        min_length=1,
    )
    frame_size: Whole = _key(512, "about the longer side of a film, in pixels", ge=64, le=2048)
    fps: Whole = _key(8, "frames a second", ge=1, le=100)
    maps: bool = _key(False, "also draw the visits, values and actions on each filmed level")


class Log(_Section):
    progress: bool = _key(True, "show a progress bar")
    wandb: bool = _key(False, "send metrics and videos to Weights & Biases")
    wandb_project: str = _key("torchgrid", "the project there")
    wandb_mode: Annotated[Literal["online", "offline"] | None, Word] = _key(
        None, "online or offline; none: wandb's own setting"
    )


class Config(_Section):
    env: Env = Env()
    train: Train = Train()
    ppo: Ppo = Ppo()
    es: Es = Es()
    bc: Bc = Bc()
    eval: Eval = Eval()
    log: Log = Log()

    def game_options(self) -> dict[str, Any]:
        """The options of `make` that training and evaluation share."""
        own = {"id", "num_envs", "render_mode", "levels", "split", "test_share", "level_count"}
        return self.env.model_dump(exclude=own)


SECTIONS: dict[str, type[BaseModel]] = {
    name: type(field.default) for name, field in Config.model_fields.items()
}
