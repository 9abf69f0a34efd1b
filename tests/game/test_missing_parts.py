"""A direct subclass of `Game` is told which members of its parts it lacks."""

from dataclasses import dataclass
from functools import partial

import pytest

import torchgrid
from torchgrid import InputError
from torchgrid.game import Game, Level, Outcome, Thing
from torchgrid.games.gridworlds.world import GridWorld
from torchgrid.testing import check_game


@dataclass(frozen=True)
class Bare(Game):
    shape = (3, 3)
    actions = ("wait",)

    def time_limit(self, shape):
        return 5

    def generate(self, rng):
        level = Level(rng, self.shape, empty=0)
        level.agent = rng.integers(0, 9)
        return level

    def step(self, state, action, rng):
        return Outcome.of(state.agent == 0)


MEMBERS = {
    "window_size": lambda self, view_size: (3, 3),
    "observe": lambda self, state, size, one_hot: state.board.cells.clone(),
    "observation_high": lambda self, one_hot: 1,
    "things": lambda self: {0: (), 1: (Thing("wall"),)},
    "names": lambda self: {"empty": 0, "wall": 1},
}


def bare_with(**members):
    return type("Bare", (Bare,), members)()


@pytest.mark.parametrize(
    "use", [torchgrid.make, check_game, partial(torchgrid.register, "Bare-v0")]
)
def test_a_game_with_no_parts_is_told_all_that_it_lacks(use):
    with pytest.raises(InputError, match=r"Bare lacks Vision\.window_size, .*names\. Subclass"):
        use(Bare())


@pytest.mark.parametrize("missing", MEMBERS)
def test_one_missing_member_is_named(missing):
    members = {name: member for name, member in MEMBERS.items() if name != missing}
    with pytest.raises(InputError, match=rf"Bare lacks \w+\.{missing}\. "):
        torchgrid.make(bare_with(**members))


def test_those_members_suffice_until_a_picture_needs_more():
    check_game(bare_with(**MEMBERS), compiled=False, max_states=0)
    with pytest.raises(InputError, match=r"lacks Vision\.sight"):
        torchgrid.make(bare_with(**MEMBERS), view="agent", encoding="rgb")


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (bare_with(family_parts=lambda self: None), "must return Parts"),
        (bare_with(**MEMBERS | {"names": lambda self: {"wall": 1}}), 'entry for "empty"'),
        (type("Bare", (Bare, GridWorld), {})(), "has no layers"),
    ],
)
def test_malformed_parts_are_refused(game, message):
    with pytest.raises(InputError, match=message):
        torchgrid.make(game)
