"""Layers over symbolic cells, and over images of cells, rewritten as embedding lookups.

A symbolic cell is a few small integers, such as MiniGrid's type, colour and state, which a layer
reads in one-hot form. Each function here computes what an ordinary layer computes, from the same
weights, but never builds that one-hot form if it can be avoided.

`B` is the batch size. Code is *in a trace* while a trainer records its operations to compile them.
There, `traced_embedding_sum(indices, table)` computes `table[indices].sum(1)` with a fast backward
pass, and `nonnegative_index` spares the compiled code a test for negative indices. `constant`
returns a cached tensor of given values. A function with `@cached_table` is called with a device as
an extra first argument, and caches its result on that device.
"""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.compiler.safety.tensor_calls import is_transformed
from torchgrid.game.fusion import materialize
from torchgrid.game.tables import cached_table, constant
from torchgrid.trainers.fast.codes import cell_ids, one_hot_cells
from torchgrid.trainers.fast.distinct_tiles import find_distinct_tiles
from torchgrid.trainers.fast.embedding_bags import nonnegative_index, traced_embedding_sum
from torchgrid.trainers.fast.layer_structure import layer_structure
from torchgrid.trainers.fast.tracing import current_trace

if TYPE_CHECKING:
    from torchgrid.trainers.networks.grounding import Grounding

_KERNEL_CELLS = 9  # of a 3×3 convolution


def one_hot_linear(indices: Tensor, weight: Tensor) -> Tensor:
    """Compute `weight[indices].sum(1)` in the way that is fastest for the caller's situation.

    Args:
        indices: The inputs that are one, as int32 `[B, K]`. Within a sample they all differ.
        weight: `[inputs, width]`.

    Returns:
        The linear layer's output, `[B, width]`.
    """
    if current_trace() is not None:
        return traced_embedding_sum(indices, weight)
    # Under `torch.compile` or `torch.vmap`, no shape may depend on a tensor's values.
    needs_static_shapes = (
        torch.compiler.is_compiling() or is_transformed(indices) or is_transformed(weight)
    )
    if not torch.is_grad_enabled() and not needs_static_shapes:
        return functional.embedding_bag(indices, weight, mode="sum")

    # The backward pass of `embedding_bag` is slow, so the remaining cases multiply a one-hot matrix
    # by the weights. On a GPU that matrix has a column for every input, because finding the unused
    # inputs would synchronise with the host.
    batch_size = indices.shape[0]  # `len` would fix the batch size of an exported network.
    if needs_static_shapes or not indices.is_cpu:
        zeros = torch.zeros(batch_size, len(weight), dtype=weight.dtype, device=indices.device)
        return zeros.scatter(1, indices.long(), 1.0) @ weight

    # On the CPU, leave out the inputs that are zero in the whole batch.
    is_used = torch.bincount(indices.view(-1), minlength=len(weight)) > 0
    position_among_used = is_used.cumsum(0) - 1
    columns = position_among_used.index_select(0, indices.view(-1)).view(indices.shape)
    used_weight = weight[is_used]
    one_hot = used_weight.new_zeros(batch_size, len(used_weight)).scatter_(1, columns, 1.0)
    return one_hot @ used_weight


def convolve_by_lookup(encoder: nn.Module, observation: Tensor, classes: tuple[int, ...]) -> Tensor:
    """Compute `encoder(observation)` in a trace, with lookups for its first two convolutions.

    The first convolution is 1×1, so its output is a table with a row for each possible cell. The
    second is 3×3, so its output is a sum of nine rows of a larger table, which has a row for each
    possible cell at each position of the kernel.

    Args:
        encoder: The `nn.Sequential` from `make_encoder`: a layer that makes the one-hot form, then
            convolutions with ReLUs, a `Flatten` and a linear layer.
        observation: Symbolic cells, `[B, rows, columns, integers of a cell]`.
        classes: How many values each of a cell's integers can take.
    """
    layers: list[Any] = list(encoder.children())
    _one_hot, first, *_later_layers = layers
    # Each combination of a cell's integers has an id. This is the one-hot form of every id.
    possible_cells = one_hot_cells(observation.device, classes, first.weight.dtype)
    ids = cell_ids(observation, classes).view(observation.shape[:3])
    return _convolve_ids(encoder, possible_cells, ids)


def convolve_image_by_lookup(encoder: nn.Module, images: Tensor, tile_size: int) -> Tensor:
    """Compute `encoder(images)` in a trace on the CPU, as `convolve_by_lookup` does for cells.

    The first convolution reads each *tile*, the square of pixels that shows one cell, on its own.
    A game draws few different tiles, so the tables need a row for only those that are in the batch.

    Args:
        encoder: The `nn.Sequential` from `make_encoder`, whose first layer scales the pixels.
        images: Bytes, `[B, height, width, channels]`.
        tile_size: The side of a tile in pixels.
    """
    to_planes, *_later_layers = encoder.children()
    tiles, ids = find_distinct_tiles(images, tile_size)
    return _convolve_ids(encoder, to_planes(tiles).flatten(1), ids)


def _convolve_ids(encoder: nn.Module, possible_cells: Tensor, ids: Tensor) -> Tensor:
    """Run a convolutional encoder on grids whose cells are given as rows of a table.

    Args:
        encoder: See `convolve_by_lookup`. Its first layer is skipped.
        possible_cells: What the first convolution reads of each kind of cell, `[ids, inputs]`.
        ids: Each cell's row in `possible_cells`, as int32 `[B, rows, columns]`.
    """
    layers: list[Any] = list(encoder.children())
    _planes, first, _first_relu, second, _second_relu, *later_layers, _flatten, linear = layers
    device = ids.device
    batch_size, rows, columns = ids.shape

    first_table = functional.linear(possible_cells, first.weight.flatten(1), first.bias).relu()
    # A first row of zeros stands for the padding beyond the grid's edge, so each id grows by one.
    first_table = functional.pad(first_table, (0, 0, 1, 0))
    # This is `[ids + 1, 9 * channels]`: what each id adds to an output, at each kernel position.
    second_table = first_table @ second.weight.permute(1, 2, 3, 0).flatten(1)

    kernel_cells = _kernel_cells(device, rows, columns, second.stride[0])
    # One more cell, with id 0, is appended for the padding. `materialize` changes no value, and
    # makes compiled code store a tensor instead of recomputing it.
    ids = materialize(functional.pad(ids.flatten(1) + 1, (0, 1)))
    # The kernel's cells of all outputs are one long dimension, which compiles to a faster loop.
    first_rows = ids[:, nonnegative_index(kernel_cells.flatten())] * _KERNEL_CELLS
    kernel_positions = tuple(range(_KERNEL_CELLS)) * kernel_cells.shape[:2].numel()
    table_rows = materialize(first_rows + constant(device, kernel_positions, torch.int32))
    sums = traced_embedding_sum(
        table_rows.view(-1, _KERNEL_CELLS), second_table.view(-1, second.out_channels)
    )
    activations = (sums + second.bias).relu().view(batch_size, *kernel_cells.shape[:2], -1)

    # The channels stay last in memory, which is faster. So the linear layer's weights are reordered
    # to match, in place of the much larger activations.
    activations = activations.permute(0, 3, 1, 2)
    for layer in later_layers:
        activations = layer(activations)
    weight = linear.weight.unflatten(1, (activations.shape[1], -1)).mT.flatten(1)
    return functional.linear(activations.permute(0, 2, 3, 1).flatten(1), weight, linear.bias)


def try_grounding_by_lookup(
    layer: "Grounding", observation: Tensor, mission: Tensor
) -> Tensor | None:
    """Compute the forward pass of a `Grounding` layer with lookups, or return None.

    `Grounding` finds the cells that match the *mission*, the agent's instruction as word ids. Its
    layer `read` encodes the mission. From that, its layer `filters` generates a few 1×1 convolution
    filters, whose outputs at the cells are the *matches*. Its layer `merge` combines the matches
    and the encoded mission into the features.

    This returns None in any of three cases: it is not in a trace, the observation is not symbolic
    cells, or the `layer_structure` of those three layers has changed, as it does with a new hook.
    """
    inputs = layer.inputs
    if current_trace() is None or inputs.kind != "cells":
        return None
    structure = layer_structure(layer.read, layer.filters, layer.merge)
    if not structure.allows_shortcuts(layer.original_structure):
        return None
    batch_size = mission.shape[0]
    device = mission.device
    num_filters = layer.filters.out_features // inputs.channels

    # The layer `read` sums one row of weights for each word, chosen by the word and its position.
    # Each position has `mission_values` rows, one for each word of the vocabulary.
    position_starts = tuple(range(0, layer.read.in_features, inputs.mission_values))
    word_rows = mission.int() + constant(device, position_starts, torch.int32)
    word_sums = traced_embedding_sum(word_rows, layer.read.weight.T)
    mission_features = (word_sums + layer.read.bias).tanh()

    # Generate each sample's filters with the channel as the outer index. Together they are then a
    # table with a row for each sample and channel, and a column for each filter.
    def with_channels_first(parameter: Tensor) -> Tensor:
        return parameter.unflatten(0, (num_filters, -1)).transpose(0, 1).flatten(0, 1)

    filter_weight = with_channels_first(layer.filters.weight)
    filter_bias = with_channels_first(layer.filters.bias)
    filters = functional.linear(mission_features, filter_weight, filter_bias)

    # A cell's match is the sum of the rows for the channels in which its one-hot form is 1.
    channel_starts = tuple(itertools.accumulate(inputs.classes[:-1], initial=0))
    samples = torch.arange(batch_size, dtype=torch.int32, device=device)
    sample_starts = samples[:, None, None] * inputs.channels
    channels = observation.flatten(1, 2).int() + constant(device, channel_starts, torch.int32)
    filter_rows = (channels + sample_starts).view(-1, len(inputs.classes))
    matches = traced_embedding_sum(filter_rows, filters.view(-1, num_filters))
    matches = matches.relu().view(batch_size, -1)

    # These matches are ordered by cell, and `merge` expects them by filter, so reorder its weights.
    sizes = [matches.shape[1], mission_features.shape[1]]
    match_weight, mission_weight = layer.merge.weight.split(sizes, 1)
    match_weight = match_weight.unflatten(1, (num_filters, -1)).mT.flatten(1)
    weight = torch.cat([match_weight, mission_weight], 1)
    return functional.linear(torch.cat([matches, mission_features], 1), weight, layer.merge.bias)


@cached_table
def _kernel_cells(rows: int, columns: int, stride: int) -> Tensor:
    """List the cells that each output of a 3×3 convolution reads, `[out rows, out columns, 9]`.

    Cells are numbered row by row, and the number after the last stands for the padding.
    """
    cells = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
    padded = functional.pad(cells, (1, 1, 1, 1), value=rows * columns)
    return padded.unfold(0, 3, stride).unfold(1, 3, stride).flatten(2)
