"""`Film`, the layer in which a sentence modulates each cell of the view.

FiLM is feature-wise linear modulation (Perez et al., 2018): language gives a scale and a shift for
each visual feature. Here each cell gets its own scale and shift, by attending to the words. So one
sentence can say different things about several objects.

A batch has `B` observations. A *mission* is a sentence of `L` word ids, padded with zeros. A cell
is a few small integers, such as MiniGrid's type, colour and state.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.errors import InputError
from torchgrid.trainers.fast.codes import cell_ids, one_hot_cells
from torchgrid.trainers.fast.distinct_pairs import apply_to_cells
from torchgrid.trainers.fast.layer_lookups import one_hot_linear
from torchgrid.trainers.fast.layer_structure import layer_structure
from torchgrid.trainers.networks.encoders import orthogonal_linear
from torchgrid.trainers.networks.inputs import Inputs

_WORD_WIDTH = 32
_WORD_WINDOW = 9  # A word is read together with the four words on each side of it.
_ORDER_WIDTH = 16
_CELL_WIDTH = 32
_SCORE_BIAS = -3.0  # At first, a cell gives each word a weight of about 0.05.
_MAPS_PER_SIDE = 4  # The square of this is the number of spatial maps.


class WordEncoder(nn.Module):
    """Gives each word of a sentence an attention key and a value.

    A 1-D convolution reads the words near it. The value also reads the sum of the embeddings of the
    words up to it, and that of the whole sentence, which tell it where in the sentence it stands.
    No weight belongs to a position, so a sentence may have any length.
    """

    def __init__(self, num_words: int, key_width: int, value_width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(num_words, _WORD_WIDTH))
        self.key_kernel = nn.Linear(_WORD_WIDTH, _WORD_WINDOW * key_width, bias=False)
        self.value_kernel = nn.Linear(_WORD_WIDTH, _WORD_WINDOW * value_width, bias=False)
        self.order_embedding = nn.Linear(_WORD_WIDTH, _ORDER_WIDTH, bias=False)
        self.from_prefix = nn.Linear(_ORDER_WIDTH, value_width, bias=False)
        nn.init.orthogonal_(self.from_prefix.weight, gain=0.5)
        self.from_sentence = orthogonal_linear(_ORDER_WIDTH, value_width, gain=0.1)

    def forward(self, missions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each `[M, L, width]`, of missions `[M, L]`."""
        windows = _word_windows(missions)
        keys = self._convolve(self.key_kernel, windows)
        values = self._convolve(self.value_kernel, windows)
        is_word = (missions != 0)[:, :, None]
        order = functional.embedding(missions, self.order_embedding(self.embedding))
        order = order * is_word / math.sqrt(_ORDER_WIDTH)
        values = values + self.from_prefix(order.cumsum(1))
        values = values + self.from_sentence(order.sum(1))[:, None]
        return keys, values * is_word

    def _convolve(self, kernel: nn.Linear, windows: Tensor) -> Tensor:
        """Compute a convolution as a sum of table rows, one for each word of the window.

        The vocabulary is small, so this takes far less arithmetic than `nn.Conv1d`.
        """
        width = kernel.out_features // _WORD_WINDOW
        table = kernel(self.embedding).view(-1, width) / math.sqrt(_WORD_WINDOW)
        sums = one_hot_linear(windows.flatten(0, 1), table)
        return sums.view(*windows.shape[:2], width)


class CellModulation(nn.Module):
    """Computes a cell's features, scaled and shifted by the words that it attends to.

    Each word's weight is a sigmoid, and not a share of a softmax. So a cell may match several parts
    of a sentence, or none.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._classes = inputs.classes
        self.words = WordEncoder(inputs.mission_values, inputs.channels, 2 * _CELL_WIDTH)
        self.embedding = orthogonal_linear(inputs.channels, _CELL_WIDTH)

    def forward(self, ids: Tensor, missions: Tensor) -> Tensor:
        """Return the features `[M, cells, width]`.

        Args:
            ids: The result of `cell_ids`, `[M, cells]`. It may be `[1, cells]` for all missions.
            missions: `[M, L]`.
        """
        keys, values = self.words(missions)
        queries = functional.embedding(ids, one_hot_cells(ids.device, self._classes, keys.dtype))
        scores = torch.bmm(queries.expand(keys.shape[0], -1, -1), keys.mT)  # [M, cells, L]
        weights = torch.sigmoid(scores + _SCORE_BIAS)
        scale, shift = torch.bmm(weights, values).chunk(2, 2)
        features = self.embedding(queries)
        return (features + scale * features + shift).relu()


class Film(nn.Module):
    """Turns a view and a mission into features `[B, width]`, to be added to those of the view.

    Each cell is modulated by the mission. Only then are the cells pooled, by learnt spatial maps
    that all channels share. So what is learnt about reaching one object also holds for another.

    Args:
        inputs: A description of the observations.
        width: The number of features.

    Raises:
        InputError: The mission is not a sentence, or the view is not symbolic cells.
    """

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        _require_words_and_cells(inputs)
        self._classes = inputs.classes
        self.modulation = CellModulation(inputs)
        self.spatial_maps = nn.Parameter(_cosine_maps(inputs.rows, inputs.columns))
        self.merge = orthogonal_linear(len(self.spatial_maps) * _CELL_WIDTH, width, gain=1)
        self._original_structure = layer_structure(self.modulation)

    def forward(self, observation: Tensor, mission: Tensor) -> Tensor:
        ids = cell_ids(observation, self._classes)  # [B, cells]
        # This is `self.modulation(ids, mission)`, without the work that would be repeated.
        cells = apply_to_cells(self.modulation, self._original_structure, ids, mission.long())
        # Equal cells share one unit of weight. Otherwise the commonest would drown out the rest.
        counts = cells.new_zeros(ids.shape[0], math.prod(self._classes))
        counts = counts.scatter_add(1, ids.long(), torch.ones_like(ids, dtype=cells.dtype))
        cells = cells / counts.gather(1, ids.long())[:, :, None]
        pooled = functional.linear(cells.mT, self.spatial_maps)  # [B, channels, maps]
        return self.merge(pooled.flatten(1))


def _word_windows(missions: Tensor) -> Tensor:
    """List the words around each word, as int32 `[M, L, window]`.

    Each entry numbers a word together with its offset in the window.
    """
    offsets = torch.arange(_WORD_WINDOW, device=missions.device)
    positions = torch.arange(missions.shape[1], device=missions.device)[:, None] + offsets
    padded = functional.pad(missions, (_WORD_WINDOW // 2, _WORD_WINDOW // 2))
    return (padded[:, positions] * _WORD_WINDOW + offsets).int()


def _cosine_maps(rows: int, columns: int) -> Tensor:
    """Return the smoothest patterns of the 2-D discrete cosine transform, as `[maps, cells]`."""

    def waves(length: int) -> Tensor:
        centres = (torch.arange(length) + 0.5) / length
        return torch.cos(math.pi * torch.arange(_MAPS_PER_SIDE)[:, None] * centres)

    return torch.kron(waves(rows), waves(columns)) / 2


def _require_words_and_cells(inputs: Inputs) -> None:
    if not inputs.sentence:
        raise InputError(
            "the film encoder needs a mission that is a sentence, as in BabyAI, and this game has "
            "none: choose another [train] encoder"
        )
    if inputs.kind != "cells":
        raise InputError(
            f"the film encoder reads symbolic cells, and not {inputs.kind}: use [env] encoding = "
            "symbolic with no transform of the observation, or choose another [train] encoder"
        )
