"""Snapshots: the engine's whole state as a TensorDict, and the checks on one that comes back."""

import dataclasses
import hashlib

import torch
from tensordict import TensorDict

from torchgrid.errors import InputError
from torchgrid.game import Fields, Game, Shape

VERSION = 1


def game_signature(game: Game) -> int:
    """A number that stands for a game and its parameters, the same in every process.

    Parameters at their defaults are left out, so a game may gain one and keep its signature.
    """
    family = next(c for c in type(game).__mro__ if Game in c.__bases__).__name__
    values = [(f.name, getattr(game, f.name), f.default) for f in dataclasses.fields(game)]
    chosen = {name: value for name, value, default in values if value != default}
    text = f"{family}.{type(game).__name__}{sorted(chosen.items())}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


def take(state: TensorDict, game: Game, shape: Shape) -> TensorDict:
    snapshot = state.clone()
    snapshot["board"] = snapshot["board"].unflatten(1, shape)
    snapshot["game"] = torch.full_like(state["level_id"], game_signature(game))
    snapshot["version"] = torch.full_like(state["level_id"], VERSION)
    return snapshot


def checked(snapshot: TensorDict, state: TensorDict, game: Game, shape: Shape) -> Fields:
    """The snapshot's fields as the engine holds them, if all of them fit."""
    if not hasattr(snapshot, "keys") or not {"game", "version"} <= set(snapshot.keys()):
        raise InputError("this is not a snapshot: pass what get_state() returned")
    if (snapshot["version"] > VERSION).any():
        raise InputError("this snapshot comes from a newer torchgrid: upgrade to restore it")
    if (snapshot["game"] != game_signature(game)).any():
        raise InputError(f"this snapshot is of another game, or other parameters, than {game}")
    fields = {}
    for name, own in state.items():
        wanted = (len(own), *shape) if name == "board" else tuple(own.shape)
        if name not in snapshot:
            raise InputError(f"the snapshot lacks {name!r}")
        value = snapshot[name]
        if (tuple(value.shape), value.dtype) != (wanted, own.dtype):
            raise InputError(
                f"the snapshot's {name!r} is {value.dtype} {list(value.shape)}, but this "
                f"environment, with num_envs={len(own)}, needs {own.dtype} {list(wanted)}"
            )
        fields[name] = value.reshape(own.shape)
    check_values(fields, game, shape, "the snapshot")
    return fields


def check_values(fields: Fields, game: Game, shape: Shape, what: str) -> None:
    """Refuse stored states with a value that the game could not have made."""
    counters = dict.fromkeys(("level_id", "step_count", "episode"), 2**63) | {"ending": 8}
    for name, count in (counters | game.limits(shape)).items():
        value = fields.get(name)
        if value is not None and value.numel() and (value.min() < 0 or value.max() > count - 1):
            raise InputError(f"{what} has a value of {name!r} outside 0 to {count - 1}")
    for name, value in fields.items():
        if value.dtype == torch.uint8 and name != "ending":  # bytes are cells
            present = torch.bincount(value.reshape(-1)).nonzero().view(-1).tolist()
            if unknown := set(present) - set(game.things()):
                raise InputError(
                    f"{what} has {min(unknown)} in {name!r}, which this game never uses"
                )
