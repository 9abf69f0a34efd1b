"""Muon (Jordan et al., 2024): a step along the orthogonalised momentum of a weight matrix.

A gradient matrix is usually dominated by a few directions. Muon sets all of the momentum's singular
values to about 1, so that the faint directions are learnt as fast as the strong ones.

`FlatAdam` calls these functions. Its first moment serves as the momentum, so Muon has no state of
its own. The step is that of `torch.optim.Muon` with `momentum=0.9`, `nesterov=False` and
`adjust_lr_fn="match_rms_adamw"`. That class takes one matrix at a time, in bfloat16, which is slow
for small networks and on many CPUs.
"""

import math

import torch
from torch import Tensor, nn

MIN_MATRIX_SIDE = 16
"""Muon leaves a layer with fewer inputs or outputs to Adam. A policy's head usually has fewer."""

_NEWTON_SCHULZ_STEPS = 5
# Each of those steps maps a singular value s to a·s + b·s³ + c·s⁵. These are a, b and c.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_MIN_NORM = 1e-7
# A step is scaled to this root mean square, which is about Adam's (Liu et al., 2025). So both
# optimisers can take the same learning rate.
_STEP_RMS = 0.2


def find_matrices(network: nn.Module) -> set[Tensor]:
    """Return the weights that Muon trains: those of each `nn.Linear` that is large enough."""
    return {
        layer.weight
        for layer in network.modules()
        if isinstance(layer, nn.Linear)
        and min(layer.in_features, layer.out_features) >= MIN_MATRIX_SIDE
    }


def muon_step(weights: Tensor, momentum: Tensor, learning_rate: Tensor) -> None:
    """Update a batch of matrices `[matrices, outputs, inputs]` in place."""
    # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
    scale = _STEP_RMS * math.sqrt(max(weights.shape[1:]))
    weights.addcmul_(orthogonalise(momentum), learning_rate, value=-scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix of a batch close to 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is cheaper.
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    matrices = matrices / norms.clamp(min=_MIN_NORM)  # Now no singular value is over 1.
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
