"""Running a layer once for each distinct mission and distinct cell, in code traced for the CPU.

A *mission* is a sentence of `L` word ids, padded with zeros. It stays the same for a whole episode,
and is usually far shorter than `L`. A cell's *id* stands for its contents, and a batch of `B` views
shows only a few dozen different ids.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.trainers.fast.deduplication import (
    group_duplicates,
    hash_observations,
    unique_small,
)
from torchgrid.trainers.fast.embedding_bags import traced_embedding_sum
from torchgrid.trainers.fast.layer_structure import LayerStructure, layer_structure
from torchgrid.trainers.fast.tracing import current_trace

_MIN_SIZE = 2  # A tracer must know that a size is not 1, as such a dimension would broadcast.


def apply_to_cells(
    layer: nn.Module, original_structure: LayerStructure, ids: Tensor, missions: Tensor
) -> Tensor:
    """Compute `layer(ids, missions)`, which is `[B, cells, width]`.

    Args:
        layer: Its output for a cell depends only on that cell's id and on the mission's words. It
            must also take ids `[1, cells]`, which then hold for every mission.
        original_structure: The layer's structure when it was made. If it has changed since, as it
            does with a new hook, the layer is called on the whole batch.
        ids: Int32 `[B, cells]`.
        missions: Int64 `[B, L]`.
    """
    # Finding duplicates would make a GPU synchronise with the host.
    trace = current_trace()
    if trace is None or not ids.is_cpu:
        return layer(ids, missions)
    if not layer_structure(layer).allows_shortcuts(original_structure):
        return layer(ids, missions)
    # This keeps the gradient off a tape, which would replay the duplicates of its first batch.
    trace.ran_costly_layer = True
    distinct_ids, distinct_missions, rows = torch.ops.torchgrid.distinct_pairs(ids, missions)
    table = layer(distinct_ids, distinct_missions).flatten(0, 1)
    return traced_embedding_sum(rows.view(-1, 1), table).view(*ids.shape, table.shape[1])


def _distinct_pairs(ids: Tensor, missions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pair each of the `M` distinct missions with each of the `U` distinct ids.

    Returns:
        The ids `[1, U]`; the missions `[M, words]`, without the padding that all of them have; and
        the index of each cell's pair among the `M * U`, as int32 `[B, cells]`.
    """
    used_positions = missions.sum(0).nonzero()
    length = int(used_positions[-1]) + 1 if len(used_positions) else 0
    missions = _pad_to_min_size(missions[:, :length])
    first_indices, mission_index = group_duplicates(hash_observations({"mission": missions}))
    distinct_missions = missions[_pad_to_min_size(first_indices)]

    distinct_ids, id_index = unique_small(ids, limit=int(ids.max()) + 1)
    distinct_ids = _pad_to_min_size(distinct_ids.int())

    rows = mission_index[:, None] * len(distinct_ids) + id_index
    return distinct_ids[None], distinct_missions, rows.contiguous()


def _pad_to_min_size(values: Tensor) -> Tensor:
    """Append zeros to the last dimension, if it is too short."""
    return functional.pad(values, (0, max(0, _MIN_SIZE - values.shape[-1])))


def _distinct_pairs_shapes(ids: Tensor, missions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    context = torch.library.get_ctx()
    num_missions, num_ids, length = (context.new_dynamic_size(min=_MIN_SIZE) for _ in range(3))
    return (
        ids.new_empty(1, num_ids),
        missions.new_empty(num_missions, length),
        ids.new_empty(ids.shape),
    )


# These sizes depend on the tensors' values, which a tracer does not have. So this is an operator,
# which compiled code calls. A tracer runs the "fake" function in its place.
_library = torch.library.Library("torchgrid", "FRAGMENT")
_library.define("distinct_pairs(Tensor ids, Tensor missions) -> (Tensor, Tensor, Tensor)")
_library.impl("distinct_pairs", _distinct_pairs, "CPU")
torch.library.register_fake("torchgrid::distinct_pairs", _distinct_pairs_shapes, lib=_library)
