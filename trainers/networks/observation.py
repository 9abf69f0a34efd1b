"""`ObservationEncoder`, the first layer of a network, which reads every field of an observation.

An observation is a dict. Its field `observation` holds the grid or the image, and other fields hold
integers such as the agent's `direction` and its `mission`. Each part has a layer of its own, and
the layers' outputs are added.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.game import Fields
from torchgrid.trainers.fast.encoder_shortcuts import (
    EncoderLookup,
    can_use_lookups,
    encode_with_shortcuts,
    plan_shortcuts,
)
from torchgrid.trainers.networks.centring import centre_on_agent, window_inputs
from torchgrid.trainers.networks.encoders import (
    CellLinear,
    make_encoder,
    one_hot,
    orthogonal_linear,
    uses_convolutions,
)
from torchgrid.trainers.networks.film import Film
from torchgrid.trainers.networks.grounding import Grounding
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.previous_step import PREVIOUS_FIELDS
from torchgrid.validation import check_choice, check_int


class ObservationEncoder(nn.Module):
    """Turns a dict of an observation's fields, each `[B, ...]`, into features `[B, width]`.

    It reads the grid or image, `direction`, `mission`, and any other field that the game shows.
    Like `nn.Linear`, it ends with no activation, and `B` may be any number of leading dimensions.

    It has two speed-ups. On the CPU, it encodes each distinct observation of a large batch only
    once. And when a trainer compiles it, a linear layer over one-hot inputs becomes embedding
    lookups, whose backward pass touches only the rows that were used.

    Args:
        sim: The `env.sim` of an environment whose observations the encoder must fit, or an
            `Inputs`, which describes the shapes of those observations and of the actions.
        width: The number of features.
        encoder: How to read the grid or image. "mlp" is one linear layer, and "conv" is a small
            convolutional network. "auto" is "conv" for pixels and for views of over 256 cells, and
            "mlp" otherwise. "centred" is "mlp" on a window around the agent, which it cuts from a
            whole board of binary planes, as the GridWorlds games show. "film" is "mlp" plus a layer
            in which each cell attends to the words of the mission, which then scale and shift the
            cell's features. It needs symbolic cells, and a mission that is a sentence.
        grounding: Read a mission (the agent's instruction) of several integers, such as a colour
            and a type, with a `Grounding` layer, which finds the cells in view that match it. A
            mission that is a sentence, as in BabyAI, is always read with one, except by "film".
        object_prior: Initialise the first layer with larger weights for doors, keys, balls, boxes,
            goals and lava. It needs the "mlp" encoder on MiniGrid's usual observation, which is a
            type, a colour and a state for each cell.
        previous: Also read the fields `previous_action`, which is -1 at an episode's start, and
            `previous_reward`. The trainers and `load_policy` then supply both.

    Raises:
        InputError: There is no such encoder, it can't read this game, or an observation does not
            have three dimensions.
    """

    def __init__(
        self,
        sim: Simulator | Inputs,
        width: int = 64,
        encoder: str = "auto",
        grounding: bool = False,
        object_prior: bool = False,
        previous: bool = False,
    ) -> None:
        super().__init__()
        inputs = sim if isinstance(sim, Inputs) else Inputs.of(sim)
        check_choice("encoder", encoder, ("auto", "mlp", "conv", "centred", "film"))
        if inputs.agents:
            name = type(self).__name__
            raise InputError(f"{name} takes only single-agent games: use AgentNetwork, or your own")
        if inputs.dimensions != 3:
            name = type(self).__name__
            raise InputError(f"{name} needs observations of three dimensions: use your own network")
        for name in inputs.added:  # The fields that a TorchRL transform has added.
            warn_no_effect(f"the transform's {name!r}", "the built-in network does not read it")
        self.inputs = inputs
        self.width = check_int("width", width, 1, 2**20)

        # The layer for the grid or image.
        self.is_centred = encoder == "centred"
        grid_inputs = window_inputs(inputs) if self.is_centred else inputs
        self.encoder = make_encoder(grid_inputs, encoder, width)

        # The layer for a mission that says what to look for in the grid.
        is_grounded = inputs.sentence or (grounding and inputs.mission_length > 1)
        self.grounding: Film | Grounding | None = None
        if encoder == "film":
            self.grounding = Film(inputs, width)
        elif is_grounded:
            self.grounding = Grounding(inputs, width)
        self.reads_any_mission_length = encoder == "film"

        # The layer `context` reads all other fields, in one-hot form.
        # `shown` gives each such field's number of entries, and how many values an entry takes.
        self.context_fields = dict(inputs.shown)
        if is_grounded:
            del self.context_fields["mission"]
        context_size = sum(entries * values for entries, values in self.context_fields.values())
        self.context = orthogonal_linear(context_size, width) if context_size else None

        # The layer for the previous action, in one-hot form, and the previous reward.
        self.reads_previous = previous
        self.previous = orthogonal_linear(inputs.actions + 1, width, gain=0.5) if previous else None

        self.object_prior = False
        if object_prior:
            self._apply_object_prior()
        # The *shortcuts* are the two speed-ups in the class's docstring. This notes which apply.
        self.shortcuts = plan_shortcuts(self, grid_inputs, uses_convolutions(grid_inputs, encoder))

    def forward(self, observed: Fields) -> Any:  # A subclass may return other things.
        return self.encode(observed)

    def encode(self, observed: Fields) -> Tensor:
        """Return the features `[..., width]` of observations with any leading dimensions."""
        batch_shape = observed["observation"].shape[:-3]
        fields = self._select_fields(observed)
        if len(batch_shape) == 1:
            return encode_with_shortcuts(self, fields)
        return self.encode(flatten_batch(fields, batch_shape)).view(*batch_shape, -1)

    def encode_plainly(self, observed: Fields) -> Tensor:
        """Return the features `[B, width]`. It uses no shortcut, and is their reference."""
        grid_features = self.encoder(self.grid_of(observed))
        return self.add_other_fields(grid_features, observed)

    def grid_of(self, observed: Fields) -> Tensor:
        """Return the grid or image `[B, ...]` that the layer `encoder` reads."""
        return centre_on_agent(observed) if self.is_centred else observed["observation"]

    def add_other_fields(
        self, features: Tensor, observed: Fields, with_context: bool = True
    ) -> Tensor:
        """Add the features of the other fields to those of the grid, `[B, width]`.

        `with_context` is False if `features` includes the output of the layer `context` already.
        """
        dtype = features.dtype
        if self.grounding is not None:
            features = features + self.grounding(observed["observation"], observed["mission"])
        if self.context is not None and with_context:
            one_hot_fields = [
                one_hot(observed[name], num_values, dtype).flatten(1)
                for name, (_, num_values) in self.context_fields.items()
            ]
            features = features + self.context(torch.cat(one_hot_fields, 1))
        if self.previous is not None:
            action = one_hot(observed["previous_action"].reshape(-1), self.inputs.actions, dtype)
            reward = observed["previous_reward"].reshape(-1, 1).to(dtype)
            features = features + self.previous(torch.cat([action, reward], 1))
        return features

    @property
    def uses_lookups(self) -> bool:
        """Whether compiled code computes the first layer as embedding lookups."""
        return can_use_lookups(self)

    def _apply_object_prior(self) -> None:
        if isinstance(self.encoder, CellLinear):
            self.encoder.emphasise_objects()
            self.object_prior = True
        else:
            warn_no_effect("object_prior", "the encoder is not mlp on MiniGrid's symbolic cells")

    def _select_fields(self, observed: Fields) -> Fields:
        """Return just the fields that this encoder reads."""
        names = ["observation", *self.inputs.shown]
        if self.reads_previous:
            if any(name not in observed for name in PREVIOUS_FIELDS):
                missing = " and ".join(PREVIOUS_FIELDS)
                raise InputError(f"this network also reads {missing}: give it both")
            names += PREVIOUS_FIELDS
        return {name: observed[name] for name in names}


def flatten_batch(fields: Fields, batch_shape: torch.Size) -> Fields:
    """Merge the leading dimensions of each field, which are `batch_shape`, into one."""
    return {
        name: value.reshape(batch_shape.numel(), *value.shape[len(batch_shape) :])
        for name, value in fields.items()
    }


def find_lookups(*owners: object) -> list[EncoderLookup]:
    """Find the encoders inside these modules whose first layer can be computed as lookups.

    Each result wraps one encoder. A trainer uses it to prepare the tensors that the lookups read,
    outside its compiled function. An owner that is not a module, such as a loss function, is
    ignored.
    """
    modules = nn.ModuleList(owner for owner in owners if isinstance(owner, nn.Module))
    return [
        EncoderLookup(layer)
        for layer in modules.modules()
        if isinstance(layer, ObservationEncoder) and layer.uses_lookups
    ]
