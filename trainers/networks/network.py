"""The network that both trainers use unless they are given another."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.games.minigrid.cells import AGENT, OPEN_DOOR
from torchgrid.games.minigrid.task import MiniGridTask

CELL_CLASSES = (11, 6, 4)  # of a MiniGrid cell's type, colour and state or direction


class CellLinear(nn.Module):
    """A linear layer over the one-hot form of MiniGrid's symbolic cells, which it never builds
    in full: that layer would be most of the cost of training.
    """

    starts: Tensor

    def __init__(self, cells: int, width: int) -> None:
        super().__init__()
        counts = torch.tensor(CELL_CLASSES).repeat(cells)
        self.register_buffer("starts", (counts.cumsum(0) - counts).int(), persistent=False)
        self.weight = nn.Parameter(torch.randn(int(counts.sum()), width) / math.sqrt(3 * cells))

    @torch.no_grad()
    def emphasise_objects(self) -> None:
        """Make doors, keys and the like stand out from the start, partly alike wherever they lie.

        Otherwise one object is a faint part of the features, and too little of it reaches a memory.
        """
        objects = self.weight.unflatten(0, (-1, sum(CELL_CLASSES)))[:, OPEN_DOOR:AGENT]
        objects.normal_(std=0.7).add_(torch.randn_like(objects[0]), alpha=0.7)

    def active(self, observation: Tensor) -> Tensor:
        """The indices `[B, 3 * cells]` of the ones in the one-hot input."""
        return observation.flatten(1).int().add_(self.starts)

    def forward(self, observation: Tensor) -> Tensor:
        active = self.active(observation)
        if not torch.is_grad_enabled():
            return functional.embedding_bag(active, self.weight, mode="sum")
        # embedding_bag's backward pass is slow, so learning multiplies by the columns in use.
        used = torch.bincount(active.view(-1), minlength=len(self.weight)) > 0
        columns = (used.cumsum(0) - 1).index_select(0, active.view(-1)).view(active.shape)
        weight = self.weight[used]
        return weight.new_zeros(len(active), len(weight)).scatter_(1, columns, 1.0) @ weight


class Planes(nn.Module):
    """Any observation as float planes `[B, channels, rows, columns]`."""

    def __init__(self, sim: Sim) -> None:
        super().__init__()
        encoding, minigrid = sim.setup.observer.encoding, isinstance(sim.game, MiniGridTask)
        self._pixels = encoding == "rgb"
        self._symbolic = minigrid and encoding == "symbolic"
        self._channels_last = minigrid or self._pixels

    def forward(self, observation: Tensor) -> Tensor:
        if self._symbolic:
            parts = zip(observation.long().unbind(-1), CELL_CLASSES, strict=True)
            observation = torch.cat([functional.one_hot(part, n) for part, n in parts], -1)
        planes = observation.float() / 128 - 1 if self._pixels else observation.float()
        return planes.permute(0, 3, 1, 2) if self._channels_last else planes


class Gru(nn.Module):
    """A GRU of plain linear layers, which ES can perturb, that forgets at each episode's start."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)
        self.from_memory = nn.Linear(width, 3 * width)
        # The gates start out keeping: at a half, a cue would fade before any reward could teach it.
        with torch.no_grad():
            self.from_memory.bias[width : 2 * width] = torch.linspace(0, 4, width)

    def forward(self, inputs: Tensor, memory: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        width, outputs = memory.shape[1], []
        projected = self.from_input(inputs).unflatten(0, starts.shape)
        for given, goes_on in zip(projected, ~starts[:, :, None], strict=True):
            memory = memory * goes_on
            given_gates, given_new = given.split([2 * width, width], 1)
            gates, new = self.from_memory(memory).split([2 * width, width], 1)
            reset, keep = torch.sigmoid(given_gates + gates).chunk(2, 1)
            memory = torch.lerp(torch.tanh(given_new + reset * new), memory, keep)
            outputs.append(memory)
        return torch.cat(outputs), memory


class Network(nn.Module):
    """An encoder, an optional GRU, hidden layers, and one head for the logits and the value.

    `forward(observed)` takes the observed fields `[B, ...]` by name, and returns logits
    `[B, actions]` and values `[B]`.

    A network with a `memory_size` has `forward(observed, memory, starts)` instead:
    `observed` holds `T` steps of `N` rows as `[T * N, ...]`, `starts` `[T, N]` marks the first step
    of each episode, and the memory `[N, memory_size]` after the last step is returned third.

    Args:
        sim: The `env.sim` of an environment with the observations and actions to fit.
        hidden: The width of each hidden layer.
        encoder: "mlp", "conv", or "auto": conv for pixels and for views of over 256 cells.
        recurrent: Put a memory after the first hidden layer.
    """

    def __init__(
        self,
        sim: Sim,
        hidden: Sequence[int] = (64, 64),
        encoder: str = "auto",
        recurrent: bool = False,
    ) -> None:
        super().__init__()
        width = hidden[0]
        self.encoder = _encoder(sim, encoder, width)
        self._classes = sim.game.shown()
        extra = sum(sim.sample[name].numel() * count for name, count in self._classes.items())
        self.context = _linear(extra, width) if extra else None
        self.gru = Gru(width) if recurrent else None
        if recurrent and isinstance(self.encoder, CellLinear):
            self.encoder.emphasise_objects()
        self.memory_size = width if recurrent else 0
        self.layers = nn.ModuleList(map(_linear, hidden[:-1], hidden[1:]))
        self.head = _linear(hidden[-1], len(sim.game.actions) + 1, gain=0.01)

    def forward(
        self, observed: Fields, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        features = self.encoder(observed["observation"])
        if self.context is not None:
            parts = [
                functional.one_hot(observed[k], n).flatten(1) for k, n in self._classes.items()
            ]
            features = features + self.context(torch.cat(parts, 1).float())
        features = features.relu()
        if self.gru is not None:
            remembered, memory = self.gru(features, memory, starts)
            features = features + remembered
        for layer in self.layers:
            features = layer(features).relu()
        output = self.head(features)
        logits, value = output[:, :-1], output[:, -1]
        return (logits, value) if memory is None else (logits, value, memory)


def memory_size(network: nn.Module) -> int:
    return int(getattr(network, "memory_size", 0))


def act(
    network: nn.Module, observed: Fields, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, values and the new memory from any network, with or without one."""
    if memory_size(network):
        logits, value, memory = network(observed, memory, starts)
    else:
        logits, value = network(observed)
    return logits, value.reshape(-1), memory


def sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """The actions `[B]` that the numbers `uniform` `[B]` pick from the logits `[B, actions]`."""
    # With the batch last, each op runs along whole vectors instead of rows of a few actions.
    below = logits.T.contiguous().softmax(0)[:-1].cumsum(0)
    return (below <= uniform).sum(0)


def _linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _encoder(sim: Sim, kind: str, width: int) -> nn.Module:
    observer, planes = sim.setup.observer, Planes(sim)
    channels, rows, columns = planes(sim.sample["observation"]).shape[1:]
    pixels = observer.encoding == "rgb"
    if kind == "mlp" or (kind == "auto" and not pixels and rows * columns <= 256):
        if isinstance(sim.game, MiniGridTask) and observer.encoding == "symbolic":
            return CellLinear(rows * columns, width)
        return nn.Sequential(planes, nn.Flatten(), _linear(channels * rows * columns, width))

    # The first layer reads one cell's pixels at a time; later ones halve a large board.
    tile = observer.tile_size if pixels else 1
    layers: list[nn.Module] = [planes, nn.Conv2d(channels, 16, tile, tile), nn.ReLU()]
    rows, columns = rows // tile, columns // tile
    while len(layers) == 3 or rows * columns > 100:
        stride = 2 if rows * columns > 100 else 1
        layers += [nn.Conv2d(16, 16, 3, stride, padding=1), nn.ReLU()]
        rows, columns = -(-rows // stride), -(-columns // stride)
    return nn.Sequential(*layers, nn.Flatten(), _linear(16 * rows * columns, width))
