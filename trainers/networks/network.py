"""The network that every algorithm trains unless it is given another."""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError, check_choice, warn_no_effect
from torchgrid.game import Fields
from torchgrid.trainers.networks.centring import centred, window_of
from torchgrid.trainers.networks.encoders import CellLinear, linear, new_encoder
from torchgrid.trainers.networks.grounding import Grounding
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.memory import CELLS


class Network(nn.Module):
    """An encoder, an optional memory, hidden layers, and one head for the logits and the value.

    With `grounding`, the mission also decides what the encoder looks for.

    `forward(observed)` takes the observed fields `[B, ...]` by name, and returns logits
    `[B, actions]` and values `[B]`. A network with no use for values may return the logits alone.

    A network with a `memory_size` has `forward(observed, memory, starts)` instead:
    `observed` holds `T` steps of `N` rows as `[T * N, ...]`, `starts` `[T, N]` marks the first step
    of each episode, and the memory `[N, memory_size]` after the last step is returned third.

    The built-in network also takes a TorchRL rollout `[N, T]`, and returns `[N, T, ...]`. `starts`
    is then its `is_init`, and the memory starts at zero unless it is given.

    Args:
        sim: The `env.sim` of an environment with the observations and actions to fit.
        hidden: The width of each hidden layer.
        encoder: "mlp", "conv", or "auto": conv for pixels and for views of over 256 cells. Or
            "centred": "mlp" on a window that it cuts from a board of layers, around the agent.
        recurrent: Put a memory after the first hidden layer.
        memory: Its cell: "gru", or "min_gru", which trains several times as fast.
        grounding: Let a mission of several entries, such as a colour and a type, make filters that
            every cell passes through. A sentence, as in BabyAI, is always read so.
        object_prior: Start the first layer with more weight on doors, keys, balls, boxes, goals and
            lava, if it is "mlp" on MiniGrid's symbolic cells. None does so if there is a memory.
        layer_norm: Normalise each hidden layer before its activation, as Q-learning needs.

    Raises:
        InputError: There is no such cell, or an observation does not have three dimensions.
    """

    def __init__(
        self,
        sim: Sim | Inputs,
        hidden: Sequence[int] = (64, 64),
        encoder: str = "auto",
        recurrent: bool = False,
        memory: str = "gru",
        grounding: bool = False,
        object_prior: bool | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        check_choice("memory", memory, tuple(CELLS))
        self.inputs = inputs = sim if isinstance(sim, Inputs) else Inputs.of(sim)
        if inputs.dimensions != 3:
            raise InputError("Network needs observations of three dimensions: use your own network")
        for name in inputs.added:
            warn_no_effect(f"the transform's {name!r}", "the built-in network does not read it")
        self.width = width = hidden[0]
        self.centres = encoder == "centred"
        self.read_inputs = window_of(inputs) if self.centres else inputs
        self.encoder = new_encoder(self.read_inputs, encoder, width)
        entries = inputs.shown["mission"][0] if "mission" in inputs.shown else 0
        grounded = inputs.sentence or (grounding and entries > 1)
        self.grounding = Grounding(inputs, width) if grounded else None
        self.facts = {k: v for k, v in inputs.shown.items() if k != "mission" or not grounded}
        extra = sum(entries * classes for entries, classes in self.facts.values())
        self.context = linear(extra, width) if extra else None
        self.gru = CELLS[memory](width) if recurrent else None
        wanted = recurrent if object_prior is None else object_prior
        self.object_prior = wanted and isinstance(self.encoder, CellLinear)
        if wanted and isinstance(self.encoder, CellLinear):
            self.encoder.emphasise_objects()
        elif object_prior:
            warn_no_effect("object_prior", "the encoder is not mlp on MiniGrid's symbolic cells")
        self.memory_size = width if recurrent else 0
        self.layers = nn.ModuleList(map(linear, hidden[:-1], hidden[1:]))
        self.head = linear(hidden[-1], inputs.actions + 1, gain=0.01)
        self.norms = nn.ModuleList(map(nn.LayerNorm, hidden if layer_norm else ()))
        self._as_built = _layout(self)

    def forward(
        self, observed: Fields, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        lead, recurrent = observed["observation"].shape[:-3], self.gru is not None
        names = "observation", *self.inputs.shown
        fields = {name: observed[name] for name in names}
        if recurrent and len(lead) == 2:  # from a rollout's `[N, T]`
            fields = {name: value.transpose(0, 1) for name, value in fields.items()}
            starts = None if starts is None else starts.reshape(lead).T
        if len(lead) != 1:
            fields = {k: v.reshape(lead.numel(), *v.shape[len(lead) :]) for k, v in fields.items()}
        features = self.encode(fields)
        if recurrent and starts is None:
            shape = lead[::-1] if len(lead) == 2 else (1, lead.numel())
            starts = features.new_zeros(shape, dtype=torch.bool)
        if recurrent and memory is None:
            memory = features.new_zeros(starts.shape[1], self.memory_size)  # type: ignore[union-attr]

        features, memory = self.hidden(features, memory, starts)
        output = self.head(features)
        if recurrent and len(lead) == 2:
            output = output.unflatten(0, lead[::-1]).transpose(0, 1)
        elif len(lead) != 1:
            output = output.view(*lead, -1)
        logits, value = output[..., :-1], output[..., -1]
        return (logits, value) if memory is None else (logits, value, memory)

    def encode(self, observed: Fields) -> Tensor:
        # The first hidden layer `[B, width]`, before its activation.
        return self.with_context(self.encoder(self.read(observed)), observed)

    def read(self, observed: Fields) -> Tensor:
        # What the encoder is given.
        return centred(observed) if self.centres else observed["observation"]

    def outputs(self, features: Tensor) -> Tensor:
        # The head with the batch last, `[actions + 1, B]`, which is three times as fast.
        return torch.addmm(self.head.bias[:, None], self.head.weight, features.T)

    def with_context(self, features: Tensor, observed: Fields) -> Tensor:
        if self.grounding is not None:
            features = features + self.grounding(observed["observation"], observed["mission"])
        if self.context is None:
            return features
        shown = self.facts.items()
        parts = [functional.one_hot(observed[name], n).flatten(1) for name, (_, n) in shown]
        return features + self.context(torch.cat(parts, 1).to(features.dtype))

    def hidden(
        self,
        features: Tensor,
        memory: Tensor | None,
        starts: Tensor | None,
        spread: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> tuple[Tensor, Tensor | None]:
        # The last hidden layer and the new memory, from `encode`'s result.
        # Where that is of distinct observations, `spread` gives a memory the row of each step.
        features = self._activated(features, 0)
        if self.gru is not None:
            states = self.gru([*map(spread, self.gru.read(features))], memory, starts)
            features, memory = spread(features) + states.flatten(0, 1), states[-1]
        for index, layer in enumerate(self.layers, 1):
            features = self._activated(layer(features), index)
        return features, memory

    def _activated(self, features: Tensor, layer: int) -> Tensor:
        return (self.norms[layer](features) if self.norms else features).relu()


def is_built_in(network: nn.Module) -> TypeGuard[Network]:
    """Whether it is a `Network` as it was made, so that a trainer may take shortcuts through it."""
    usual = all(weight.dtype == torch.get_default_dtype() for weight in network.parameters())
    return type(network) is Network and usual and network._as_built == _layout(network)


def _layout(network: nn.Module) -> list[object]:
    """Return what differs once a layer or a method has been replaced, or a hook added."""
    hooks = (bool(m._forward_hooks or m._forward_pre_hooks) for m in network.modules())
    methods = (k for m in network.modules() for k in vars(m) if callable(getattr(type(m), k, None)))
    return [repr(network), *hooks, *methods]


def check_logits(network: nn.Module, actions: int, taken: int = 1) -> None:
    """Compare the network's logits with the game's actions, at its next call if need be. It must
    offer the first `taken`.
    """

    def check(logits: int) -> None:
        if not taken <= logits <= actions:
            raise InputError(
                f"the network gives {logits} logits, and the game has {actions} actions"
            )
        if logits < actions:
            why = f"the network gives {logits} logits for {actions} actions"
            warn_no_effect(f"each action from number {logits} on", why)

    def at_first_call(module: nn.Module, inputs: object, outputs: Sequence[Tensor]) -> None:
        hook.remove()
        check(outputs[0].shape[-1])  # of the logits, or of their first row if they come alone

    if is_built_in(network):
        check(network.inputs.actions)
    else:
        hook = network.register_forward_hook(at_first_call)


def memory_size(network: nn.Module) -> int:
    return int(getattr(network, "memory_size", 0))


def outputs_of(
    network: nn.Module, observed: Fields, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """`act` with the logits and the values as one tensor `[actions + 1, B]`."""
    logits, value, memory = act(network, observed, memory, starts)
    return torch.cat([logits.T, value[None]]).to(torch.get_default_dtype()), memory


def act(
    network: nn.Module, observed: Fields, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, values and the new memory from any network, with or without one."""
    if memory_size(network):
        logits, value, memory = network(observed, memory, starts)
    else:
        outputs = network(observed)
        alone = isinstance(outputs, Tensor)
        logits, value = (outputs, outputs.new_zeros(len(outputs))) if alone else outputs
    return logits, value.reshape(-1), memory
