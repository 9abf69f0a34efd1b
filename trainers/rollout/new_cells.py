"""An exploration bonus for each cell that the agent enters for the first time in an episode.

The setting `bonus` is the reward for each such cell. Unlike a `Bonus`, this one
reads the agent's position from the game's state, which the policy does not see. So it has to record
that position at every step.
"""

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.game import State
from torchgrid.game.overrides import parts_of
from torchgrid.trainers.fast.deduplication import is_first_occurrence


class NewCells:
    """Records the agents' positions during a rollout, and finds the first visits afterwards.

    Args:
        sim: The environments, of one task.
        num_steps: The length of a rollout, `T`.

    Attributes:
        visited: Bool `[N, cells]`: the cells that each environment's current episode has visited,
            as of the end of the latest rollout.
    """

    description = "new cells (from the agent's position in the state)"

    def __init__(self, sim: Simulator, num_steps: int) -> None:
        # `vision.acting(state)` gives the index of the cell of the agent whose turn it is.
        self._vision = parts_of(sim.game).vision
        self._state = State.of(sim.world, sim.shape)  # A live view of the game's state.
        height, width = sim.shape
        self._positions = torch.zeros(
            num_steps + 1, sim.num_envs, dtype=torch.int64, device=sim.device
        )
        self.visited = torch.zeros(
            sim.num_envs, height * width, dtype=torch.bool, device=sim.device
        )

    def record_positions(self, step: int) -> None:
        """Record each agent's cell. Call it before each step, and once more after the last."""
        self._positions[step] = self._vision.acting(self._state)

    def find_first_visits(self, starts: Tensor) -> Tensor:
        """Return whether each step `[T, N]` entered a cell that is new in its episode.

        `starts` `[T + 1, N]` says which of the recorded positions are the first of an episode.
        """
        positions = self._positions
        num_envs, num_cells = self.visited.shape
        episode = starts.cumsum(0)  # Episode 0 is the one that goes on from the previous rollout.
        env_index = torch.arange(num_envs, device=starts.device).expand_as(episode)

        # Each combination of an episode, an environment and a cell gets a number of its own.
        visit_id = (episode * num_envs + env_index) * num_cells + positions
        is_first_in_rollout = is_first_occurrence(visit_id.view(-1)).view_as(starts)
        was_visited_earlier = self.visited[env_index, positions] & (episode == 0)
        is_new = is_first_in_rollout & ~starts & ~was_visited_earlier

        self._remember_current_episodes(episode)
        return is_new[1:]  # Step `t` leads to position `t + 1`.

    def _remember_current_episodes(self, episode: Tensor) -> None:
        """Update `visited` for the episodes that go on into the next rollout."""
        positions = self._positions
        current_episode = episode[-1]
        self.visited &= (current_episode == 0)[:, None]
        # Positions of finished episodes are replaced by the last one, which is marked anyway.
        current_positions = torch.where(episode == current_episode, positions, positions[-1])
        self.visited.scatter_(1, current_positions.T, True)
