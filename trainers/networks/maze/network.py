"""`MazeNetwork`, for BabyAI's tasks with many rooms. `--train.encoder maze` selects it.

A forward pass has four stages:

1. Update the map of what the agent has seen (`explored_map`), and describe it (`features`).
2. Split the mission, the agent's instruction, into *phrases* that each name one object (`phrases`).
   Match each phrase with the *slots*, the entries in the map's list of the objects seen so far.
3. Decide which phrases matter now. Their objects become the *targets*, which are marked on the map.
4. Pass the map and the targets through hidden layers like those of `Network`, the general network.

`materialize` and `nonnegative_index` return their arguments' values, and only steer the compiler.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.game.fusion import materialize
from torchgrid.game.meaning import ACTION
from torchgrid.game.tables import constant
from torchgrid.games.babyai.language import VOCABULARY
from torchgrid.games.minigrid.task import ACTIONS
from torchgrid.trainers.fast.embedding_bags import nonnegative_index
from torchgrid.trainers.networks.encoders import orthogonal_linear
from torchgrid.trainers.networks.hidden_layers import (
    check_cell,
    make_cell,
    make_head,
    make_hidden_layers,
    make_layer_norms,
    run_hidden_layers,
)
from torchgrid.trainers.networks.hidden_state import flat_size
from torchgrid.trainers.networks.inputs import MINIGRID_CLASSES, Inputs
from torchgrid.trainers.networks.maze.cell_classes import AGENT_CELL, VIEW_SIDE, classify_view
from torchgrid.trainers.networks.maze.explored_map import (
    WINDOW_SIZE,
    ExploredMap,
    read_surroundings,
)
from torchgrid.trainers.networks.maze.features import (
    NUM_RELATIONS,
    NUM_SITUATION_FLAGS,
    NUM_TERRAIN_PLANES,
    situation_flags,
    slot_relations,
    terrain_planes,
)
from torchgrid.trainers.networks.maze.phrases import NUM_PHRASES, PhraseProgress, Phrases

_PHRASE_WIDTH = 32
_PROGRESS_SIZE = 8  # the length of each phrase's hidden state
_NUM_TARGETS = 2  # how many sets of objects can be marked on the map at once
_NEIGHBOUR_STEPS = (0, -1, 1)  # a phrase itself, the one before it, and the one after it


class MazeNetwork(nn.Module):
    """A recurrent network for BabyAI that builds a map from its own views.

    It reads only observations and its previous action, never the environment's state.

    It splits the mission into phrases that each name one object. Each phrase learns which objects
    it means, and has a small hidden state for what has been done. The phrases decide which objects
    to mark on the map. The hidden layers see the 13×13 cells of the map around the agent, and the
    directions of marked objects that lie further off. Its weights fit a mission of any length.

    Call it as a recurrent `Network`, with the field `previous_action` among the observed ones.

    Args:
        sim: The `env.sim` of a BabyAI environment with the default view and encoding.
        hidden: The width of each hidden layer.
        memory: The recurrent cell after the first hidden layer: "min_gru", "gru", "lstm" or
            "attention".
        layer_norm: Normalise each hidden layer before its activation.
        memory_layers: How many layers the recurrent cell has.
        memory_steps: How many earlier steps each layer of "attention" reads.

    Raises:
        InputError: The observations or the actions are not BabyAI's defaults, or the environment
            sometimes replaces an action by a random one (its option `slip`).
    """

    # The trainers read these attributes, which `NetworkTraits` describes.
    reads_previous = True  # It takes the field `previous_action`.
    needs_whole_episodes = True  # The map must be built from an episode's first step.
    reads_any_mission_length = True
    independent_samples = True  # No sample's output depends on the rest of the batch.
    prior_knowledge = (
        "the maze network maps its views by MiniGrid's rules of movement, and knows "
        "how BabyAI's rooms, phrases and keys work"
    )

    def __init__(
        self,
        sim: Simulator | Inputs,
        hidden: Sequence[int] = (128, 128, 128),
        memory: str = "min_gru",
        layer_norm: bool = False,
        memory_layers: int = 1,
        memory_steps: int = 16,
    ) -> None:
        super().__init__()
        self.inputs = sim if isinstance(sim, Inputs) else Inputs.of(sim)
        _require_default_babyai(self.inputs)
        check_cell(memory, memory_layers, memory_steps)
        self.map = ExploredMap()

        # The layers that every phrase passes through. Their names are the keys of stored weights.
        #   events     reads how its objects relate to the agent: faced, carried, ahead and so on
        #   situation  reads the agent's previous action, what it faces and what it carries
        #   progress   is the recurrent cell that remembers whether the phrase is done
        #   recall     reads the state of `progress` for this phrase and its two neighbours
        #   others     reads the sum of all phrases
        #   mix        reads the phrase itself, and its output is added to that of `others`
        #   gates      gives the phrase's weight in each target
        neighbours = len(_NEIGHBOUR_STEPS)
        self.phrases = Phrases(_PHRASE_WIDTH)
        self.events = orthogonal_linear(neighbours * NUM_RELATIONS, _PHRASE_WIDTH)
        self.situation = orthogonal_linear(NUM_SITUATION_FLAGS, _PHRASE_WIDTH, gain=1)
        self.progress = PhraseProgress(_PHRASE_WIDTH, _PROGRESS_SIZE)
        self.recall = orthogonal_linear(neighbours * _PROGRESS_SIZE, _PHRASE_WIDTH)
        self.others = orthogonal_linear(_PHRASE_WIDTH, _PHRASE_WIDTH, gain=0.3)
        self.mix = orthogonal_linear(_PHRASE_WIDTH, _PHRASE_WIDTH, gain=1)
        self.gates = orthogonal_linear(_PHRASE_WIDTH, _NUM_TARGETS, gain=0.3)

        # The first hidden layer is the sum of these three. `terrain` and `targets` read planes of
        # the window, which is the 13×13 cells around the agent. `rest` reads everything else.
        width = hidden[0]
        summary_size = NUM_SITUATION_FLAGS + _PHRASE_WIDTH + _NUM_TARGETS * NUM_RELATIONS
        self.terrain = orthogonal_linear(NUM_TERRAIN_PLANES * WINDOW_SIZE, width, gain=1)
        self.targets = orthogonal_linear(_NUM_TARGETS * WINDOW_SIZE, width, gain=3)
        self.rest = orthogonal_linear(summary_size, width, gain=0.5)

        # Stored weights call the recurrent cell `gru`, whatever its kind.
        self.gru = make_cell(memory, width, memory_layers, memory_steps)
        self.layers = make_hidden_layers(hidden)
        self.norms = make_layer_norms(hidden, layer_norm)
        self.head = make_head(hidden[-1], self.inputs.actions)

        # The network's hidden state joins those of its three recurrent cells.
        self._sizes = [flat_size(cell.size) for cell in (self.map, self.progress, self.gru)]
        self.memory_size = sum(self._sizes)

    def forward(self, observed: Fields, memory: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        map_state, progress_state, cell_state = memory.split(self._sizes, 1)
        dtype = self.head.weight.dtype

        # Update the map, and describe it.
        view = classify_view(observed["observation"])
        direction = observed["direction"].reshape(-1).int()
        previous_action = observed["previous_action"].reshape(-1).int()
        with torch.no_grad():
            map_inputs = torch.cat([view, direction[:, None], previous_action[:, None]], 1)
            map_at_each_step, map_state = self.map(map_inputs, map_state, starts)
            surroundings = read_surroundings(map_at_each_step, direction)
        carried = view[:, AGENT_CELL]  # MiniGrid shows what the agent carries in its own cell.
        situation = situation_flags(surroundings, carried, previous_action).to(dtype)

        # Tell each phrase how its objects relate to the agent: faced, carried, to the left, etc.
        phrases, is_present, matches = self.phrases(observed["mission"], surroundings)
        relations = slot_relations(surroundings, carried).to(dtype)
        phrase_relations = (matches[:, :, None] * relations[:, None]).sum(3)
        phrases = phrases + self.events(_join_neighbours(phrase_relations))
        phrases = (phrases + self.situation(situation)[:, None]).relu()
        phrases, progress_state = self._add_progress(phrases, is_present, progress_state, starts)

        # Each target is a weighted sum of phrases. Mark the cells that hold its objects.
        gates = materialize(self.gates(phrases).sigmoid().mT)[..., None]  # [B, targets, phrases, 1]
        target_matches = (gates * matches[:, None]).sum(2)
        target_relations = (gates * phrase_relations[:, None]).sum(2)
        slot_of_cell = nonnegative_index(surroundings.slots)[:, None].expand(-1, _NUM_TARGETS, -1)
        target_planes = target_matches.gather(2, slot_of_cell)

        features = self.terrain(terrain_planes(surroundings).to(dtype))
        features = features + self.targets(target_planes.flatten(1))
        summary = torch.cat([situation, phrases.sum(1), target_relations.flatten(1)], 1)
        features = features + self.rest(summary)
        features, next_cell_state = run_hidden_layers(
            features, self.layers, self.norms, self.gru, cell_state, starts
        )
        assert next_cell_state is not None
        output = self.head(features)
        next_memory = torch.cat([map_state, progress_state, next_cell_state], 1)
        return output[:, :-1], output[:, -1], next_memory

    def _add_progress(
        self, phrases: Tensor, is_present: Tensor, progress_state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update what each phrase remembers, and let every phrase see the others.

        Returns:
            The phrases' new features `[B, NUM_PHRASES, width]`, and their next hidden state.
        """
        progress, progress_state = self.progress(phrases, progress_state, starts)
        progress = progress.view(-1, NUM_PHRASES, _PROGRESS_SIZE) * is_present
        phrases = (phrases + self.recall(_join_neighbours(progress))).relu() * is_present
        phrases = self.mix(phrases) + self.others(phrases.sum(1))[:, None]
        return phrases.relu() * is_present, progress_state


def _require_default_babyai(inputs: Inputs) -> None:
    """Refuse an environment in which the map would be wrong.

    The map works out the agent's position from the numbers of its actions, by MiniGrid's rules.
    """
    # `meanings` has the name of each action, for each game that the environment plays.
    default_actions = dict(enumerate(ACTIONS))
    has_default_actions = inputs.actions == len(ACTIONS) and all(
        meaning[ACTION] == default_actions for meaning in inputs.meanings.values()
    )
    has_default_view = (
        inputs.kind == "cells"
        and inputs.rows == inputs.columns == VIEW_SIDE
        and inputs.classes == MINIGRID_CLASSES
    )
    has_babyai_missions = inputs.sentence and inputs.mission_values == len(VOCABULARY)
    if not (has_default_actions and has_default_view and has_babyai_missions):
        raise InputError(
            "the maze network takes BabyAI's instructions, objects and actions, in their "
            "usual order, and the symbolic 7×7 view: choose another [train] encoder"
        )
    if inputs.slips:
        raise InputError(
            "the maze network works out its position from the actions that it chose, and slip "
            "replaces some of those: leave out [env] slip, or choose another [train] encoder"
        )


def _join_neighbours(values: Tensor) -> Tensor:
    """Append to each phrase's values `[B, NUM_PHRASES, size]` those of its two neighbours.

    The order wraps round, so the first phrase and the last are neighbours.
    """
    indices = tuple(
        (phrase + step) % NUM_PHRASES for phrase in range(NUM_PHRASES) for step in _NEIGHBOUR_STEPS
    )
    joined = materialize(values).index_select(1, constant(values.device, indices))
    return joined.view(-1, NUM_PHRASES, len(_NEIGHBOUR_STEPS) * values.shape[2])
