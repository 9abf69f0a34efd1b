"""A task's own objects, and the rules that they share."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torchgrid
from tests.helpers import DOOR_KEY, drawn, eager, play, random_actions
from tests.trainers.helpers import is_compiled, learner_for
from torchgrid import InputError
from torchgrid.game import Rng
from torchgrid.games import registry
from torchgrid.games.minigrid import DoorKey, ObjectType, SquareTask, cells
from torchgrid.games.minigrid.objects import object_table_for
from torchgrid.testing import check_game
from torchgrid.trainers import NewObjects, RolloutSettings

ICE = ObjectType("ice", walkable=True)
COIN = ObjectType("coin", walkable=True, colours={"gold": (212, 175, 55)})
CRATE = ObjectType("crate", states=("loose", "placed"), colours=["brown"])
PLATE = ObjectType("plate", walkable=True, colours=["red"])
LEVER = ObjectType("lever", states=("off", "on"), colours=["red", "teal"])
CURTAIN = ObjectType("curtain", walkable=True, opaque=[1], states=2, colours=["pink"])
TORCH = ObjectType("torch", carried=True, colours=["orange"], sprite=[("disc", 0.5, 0.3, 0.2, 0.5)])
ROCK = ObjectType("rock", opaque=True, colours=["grey"])
LEGEND = """
~ = ice
o = coin
c = crate
p = plate
l = off lever
% = curtain 1
t = torch
r = rock
"""


@dataclass(frozen=True)
class Workshop(SquareTask):
    """A task with a custom object for each of the ready-made rules."""

    objects = (ICE, COIN, CRATE, PLATE, LEVER, CURTAIN, TORCH, ROCK)

    def generate(self, rng):
        level = self.room_with_goal(rng)
        for kind in self.objects:
            level.place(self.cell(kind, state=rng.integers(0, len(kind.state_names()))))
        level.place(self.cell(ICE, rng.integers(0, 6)))
        level.place_agent()
        return level

    def act(self, state, action):
        self.push(state, action, CRATE, onto=self.cell(PLATE))
        move = self.slide(state, super().act(state, action), ICE)
        self.eat(state, COIN)
        self.replace(state, self.cell(ROCK), cells.EMPTY, self.switch(state, move, LEVER))
        return move


def corridor(row):
    """Make a `Workshop` level that is one row of cells."""
    edge = "#" * (len(row) + 2)
    return drawn(Workshop(), f"{edge}\n#{row}#\n{edge}{LEGEND}")


def row_of(env):
    """Return the current text of the row of a `corridor`."""
    return env.state_text().splitlines()[1][1:-1]


def task_with(*objects):
    """Return DoorKey with these custom objects declared."""
    return type("Own", (DoorKey,), {"objects": objects})()


@pytest.fixture
def workshop(monkeypatch):
    """Register `Workshop` for one test, and return its id."""
    monkeypatch.setitem(registry._games, "Workshop-v0", Workshop())
    return "Workshop-v0"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("before", "actions", "after"),
    [
        (">o.", ["forward", "forward"], "..>"),
        (">c.", ["forward", "forward"], ".>c"),
        (">ct", ["forward"], ">ct"),
        (">cp..", ["forward", "forward", "forward"], "..p>c"),
        (">~~..", ["forward"], ".~~>."),
        (">~~or", ["forward", "forward"], ".~~>r"),
        (">t..", ["pick up", "forward", "drop"], ".>t."),
        (">r", ["pick up", "forward", "toggle"], ">r"),
        (">lr", ["toggle", "toggle"], ">l."),
    ],
)
def test_the_shared_rules(before, actions, after):
    env = corridor(before)
    play(env, *actions)
    assert row_of(env) == after


@pytest.mark.quick
def test_a_slide_stops_before_an_obstacle_and_ends_on_a_goal_or_in_lava():
    env = corridor(">~~~r")
    assert not play(env, "forward")["done"] and env.sim.world["agent"] == 7 + 4
    assert play(corridor(">~~G."), "forward")["success"]
    burnt = play(corridor(">~~LG"), "forward")
    assert burnt["terminated"] and not burnt["success"]


@pytest.mark.quick
@pytest.mark.parametrize("size", [7, 9])
def test_objects_are_observed_in_order_and_hide_by_their_state(size):
    text = "#######\n#>ol%t#\n#######" + LEGEND
    ahead = drawn(Workshop(), text, view_size=size).reset()["observation"][0, size // 2]
    assert ahead.flip(0)[1:5].tolist() == [[12, 6, 0], [15, 0, 0], [16, 9, 1], [0, 0, 0]]
    clear = drawn(Workshop(), text.replace("curtain 1", "curtain 0"), view_size=size)
    assert clear.reset()["observation"][0, size // 2, size - 5].tolist() == [17, 10, 0]
    ones = drawn(Workshop(), text, encoding="one_hot").reset()["observation"][0, 3, 5]
    assert len(ones) == 19 + 11 + 3 and ones.nonzero().view(-1).tolist() == [12, 19 + 6, 30]


@pytest.mark.quick
def test_declaring_objects_changes_nothing_about_the_stock_ones():
    stock = eager(DOOR_KEY, 64)
    custom = eager(task_with(ICE, ROCK), 64)
    for action in random_actions(stock, 60):
        torch.testing.assert_close(custom.sim.step(action), stock.sim.step(action))


@pytest.mark.parametrize("options", [{}, {"view": "full", "encoding": "rgb", "tile_size": 2}])
def test_the_contract_holds(options):
    check_game(Workshop(), compiled=not options, max_states=2000, **options)


@pytest.mark.quick
def test_64_combinations_have_bytes_codes_and_pixels_of_their_own():
    kinds = [ObjectType(f"thing{n}", states=2, colours=cells.COLOURS[:2]) for n in range(16)]
    table = object_table_for(tuple(kinds))
    custom = {byte: entry for byte, entry in table.entries.items() if entry.type in kinds}
    assert len(custom) == 64 and not {byte & 15 for byte in custom} & {
        cells.EMPTY,
        *cells.KIND_NAMES,
    }
    assert (
        len(table.symbolic(torch.tensor([*table.things], dtype=torch.uint8)).unique(dim=0)) == 125
    )
    tiles = (torchgrid.observe.sprites.draw_cell([entry.thing], 8) for entry in custom.values())
    assert len({np.asarray(tile).tobytes() for tile in tiles}) == 64
    with pytest.raises(InputError, match=r"may have 64 .* have 65 .*rock has 1"):
        eager(task_with(*kinds, ROCK))


def test_every_view_draws_them_and_the_solver_uses_them():
    env = corridor(">lr.~G")
    bare = corridor(">....G")
    for view in torchgrid.RenderView:
        assert (env.render(view) != bare.render(view)).any()
    assert torchgrid.solve(corridor(">c.G")).unsolvable.all()
    assert torchgrid.solve(corridor(">~~~~G")).lengths.tolist() == [1]
    with pytest.raises(InputError, match=r"objects or actions use torchgrid\.solve"):
        torchgrid.expert(eager(task_with(ICE)))


@pytest.mark.quick
@pytest.mark.parametrize("kind", [11, 14])
@pytest.mark.parametrize("declared", [(), (ICE, ROCK)])
def test_an_undeclared_kind_breaks_the_contract(kind, declared):
    class Stray(DoorKey):
        objects = declared

        def generate(self, rng):
            level = super().generate(rng)
            level.place(cells.cell(kind, cells.BLUE))
            return level

    with pytest.raises(AssertionError, match=f"undeclared cell {kind + 32}, which is kind {kind}"):
        check_game(Stray(), compiled=False)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ObjectType("Ice"), "lower case"),
        (lambda: ObjectType("ice", colours=["icy"]), "'icy' is no colour"),
        (lambda: ObjectType("ice", states=("wet", "wet")), "all different"),
        (lambda: ObjectType("ice", walkable=["thin"]), "no state 'thin'"),
        (lambda: ObjectType("ice", sprite="stra"), "Did you mean star"),
        (lambda: ObjectType("ice", sprite=[("disc", 1)]), "can't draw"),
        (lambda: eager(task_with(ObjectType("key"))), "two objects are called"),
        (lambda: eager(task_with(ICE, "rock")), "must be an ObjectType"),
        (lambda: Workshop().cell(COIN, "red"), "no colour 'red', only gold"),
        (lambda: DoorKey().cell(ICE), "add it to the task's `objects`"),
        (lambda: cells.cell(ICE, cells.BLUE), "use self.cell"),
        (lambda: eager([task_with(ICE), task_with(ROCK)], 2), "objects"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.quick
def test_a_task_may_use_the_name_objects_for_a_parameter():
    @dataclass(frozen=True)
    class Counted(DoorKey):
        objects: int = 3

    assert eager(Counted(), objects=4).sim.game.objects == 4


@pytest.mark.quick
def test_the_bonus_pays_once_for_an_own_object_in_each_state_and_in_the_hand():
    env = corridor(">tl")
    results = [env.sim.observe(), *(play(env, a) for a in ("pick up", "forward", *["toggle"] * 2))]
    observed = {"observation": torch.stack([result["observation"] for result in results])}
    bonus = NewObjects(env.sim, RolloutSettings(object_weight=1))
    assert bonus(observed, torch.arange(5)[:, None] == 0, 1).view(-1).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("algo", ["ppo", "pqn", "es"])
def test_each_algorithm_trains_on_them(algo, workshop, recwarn):
    learner, _ = learner_for(workshop, **{"train.algo": algo, "ppo.explore": "new_objects"})
    assert learner.update(0)[0] > 0 and learner.network.inputs.classes == (19, 11, 4)
    assert any("full-rank" in str(warning.message) for warning in recwarn) == (algo == "es")


@pytest.mark.compiled
def test_the_compiled_network_reads_them(workshop):
    learner, _ = learner_for(workshop, **{"env.compile": True})
    learner.update(0)
    assert is_compiled(learner.collector, learner.updater) == (True, True)
    assert learner.network.uses_lookups


@pytest.mark.quick
def test_a_coin_has_its_chance():
    rng = Rng(torchgrid.game.rng.fold_in(torch.arange(20_000), 1))
    assert 0.09 < rng.coin(0.1).float().mean() < 0.11
    assert rng.coin(1).all() and not rng.coin(torch.zeros(20_000)).any()
    with pytest.raises(InputError, match="from 0 to 1"):
        rng.coin(10)
