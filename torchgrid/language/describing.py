"""What an observer's observations say, in either form."""

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game.overrides import parts_of
from torchgrid.games.minigrid.objects import table_of
from torchgrid.games.minigrid.task import MiniGridTask
from torchgrid.language.sentences import sentences
from torchgrid.language.text_map import text_map
from torchgrid.observe.observer import Observer


def has_sentences(observer: Observer) -> bool:
    return isinstance(observer.game, MiniGridTask) and not observer.full and _is_plain(observer)


def described(observer: Observer, observation: Tensor) -> list[list[str]]:
    symbolic = _symbolic(observer, observation)
    if not has_sentences(observer):
        raise InputError("the sentences are of MiniGrid's own view: for others, use text_map")
    return sentences(symbolic.numpy(force=True), table_of(observer.game))


def mapped(observer: Observer, observation: Tensor, direction: Tensor | None) -> list[str]:
    vision = parts_of(observer.game).vision
    views = vision.named_cells(_symbolic(observer, observation), observer.full)
    if direction is None:
        return [text_map(view, None) for view in views]
    facing = direction.flatten().tolist() if observer.full else [vision.window_heading] * len(views)
    return [text_map(view, vision.headings[way]) for view, way in zip(views, facing, strict=True)]


def _is_plain(observer: Observer) -> bool:
    return observer.encoding != "rgb" and "observe" not in vars(parts_of(observer.game).vision)


def _symbolic(observer: Observer, observation: Tensor) -> Tensor:
    """The observations with one leading dimension, and with cells as their codes."""
    if not _is_plain(observer):
        raise InputError("words are made from the usual symbolic or one_hot observation alone")
    if observation.dtype != torch.uint8 or observation.dim() < 3:
        raise InputError("words need the observation as the environment gave it, with no transform")
    flat, classes = observation.reshape(-1, *observation.shape[-3:]), _classes(observer)
    if observer.encoding == "symbolic" or not classes:
        return flat
    *firsts, _ = classes
    parts = flat.int().split([*firsts, flat.shape[3] - sum(firsts)], 3)
    return torch.stack([part.argmax(3) for part in parts], 3)


def _classes(observer: Observer) -> tuple[int, ...]:
    return parts_of(observer.game).vision.cell_classes
