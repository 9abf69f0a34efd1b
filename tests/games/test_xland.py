"""XLand against a recording of the real one, which `make xland-parity` makes anew and larger."""

import collections
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import torchgrid
from tests.helpers import IDS, decode, drawn, eager, play, z_scores
from torchgrid import InputError, from_xland, xland_rulesets
from torchgrid.games.xland import rulesets, tiles

ONE_ROOM = "XLand-MiniGrid-R1-9x9-v0"
RECORDING = os.environ.get("XLAND_RECORDING") or Path(__file__).parent / "files" / "xland.npz"


@pytest.fixture(scope="module")
def real():
    """Load the recording of the real XLand-MiniGrid."""
    with np.load(RECORDING) as file:
        return {name: torch.from_numpy(value) for name, value in file.items()}


def start_of(real, **changed):
    """Return the recording's first states as arguments for `from_xland`."""
    return {
        name: real[name] for name in ("grid", "position", "direction", "goal", "rules")
    } | changed


def rows_that_differ(real, compile=False, **changed):
    """Replay the recording, and return which of its episodes differ at any step."""
    sim = from_xland(**start_of(real, **changed), compile=compile).sim
    sim.reset()
    live = torch.ones(sim.num_envs, dtype=torch.bool)
    differs = ~live
    for step, action in enumerate(real["actions"]):
        ours = sim.advance(action) | {"pocket": tiles.codes(sim.world["carrying"])}
        ours["grids"] = tiles.codes(sim.world["board"])
        for name in ("observation", "grids", "pocket", "done", "terminated", "reward"):
            gap = (
                ours[name].view(len(live), -1).float()
                - real[name][step].view(len(live), -1).float()
            )
            differs |= live & (gap.abs().amax(1) > 2e-7)  # the original rounds in float32 twice
        live &= ~real["done"][step]
    assert not live.any()
    return differs


@pytest.mark.parametrize(
    "compile",
    [pytest.param(False, marks=pytest.mark.quick), pytest.param(True, marks=pytest.mark.compiled)],
)
def test_every_step_equals_the_originals(real, compile):
    assert not rows_that_differ(real, compile).any()


@pytest.mark.quick
def test_every_kind_of_rule_fires_in_the_recording_and_every_kind_of_goal_is_met(real):
    won = real["terminated"].any(0)
    assert {*real["goal"][won, 0].tolist()} == {*range(1, 15)} and not won.all()
    for kind in range(1, 12):
        rules = real["rules"] * (real["rules"][..., :1] != kind)
        assert rows_that_differ(real, rules=rules).any(), kind


@pytest.mark.quick
def test_each_id_has_the_originals_walls_doors_and_time_limit(real):
    names = [name for name in real if name.startswith("XLand") and " " not in name]
    assert {f"{name}-v0" for name in names} == {i for i in IDS if "XLand" in i} and len(names) == 21
    for name in names:
        sim = eager(f"{name}-v0", 1024).sim
        theirs = np.unpackbits(real[name].numpy(), 0).reshape(256, -1)
        for tile in range(256):
            if tiles.type_of(tile) in (tiles.FLOOR, tiles.WALL, tiles.CLOSED):
                assert ((sim.world["board"] == tile).any(0).numpy() == theirs[tile]).all(), name
        assert sim.setup.rules.max_steps == real[f"{name} limit"]
        assert (sim.world["board"][range(1024), sim.world["agent"]] == tiles.GROUND).all()


def plain_ruleset(dice, spec):
    """The procedure in words, one ruleset at a time. Returns the goal, rules and tiles."""
    items = range(60)
    everything = range(70)
    used = set()
    rules = []
    placed = []

    def operands(kind, taken, any_first):
        free = [tile for tile in (everything if any_first else items) if tile not in taken]
        two = [dice.choice([tile for tile in items if tile not in taken])] * (3 <= kind <= 7)
        return [dice.choice(free), *two]

    def grow(tile, depth):
        if not depth or dice.random() < spec.prune_prob:
            return placed.append(tile)
        kind = dice.randint(1, 11)
        needs = operands(kind, used, 3 <= kind <= 7)
        used.update(needs)
        rules.append((kind, needs, tile))
        waiting.extend((needed, depth - 1) for needed in needs)

    goal = operands(kind := dice.randint(1, 11), (), kind != 1)
    used.update(goal)
    waiting = collections.deque((tile, spec.chain_depth) for tile in goal)
    while waiting:
        grow(*waiting.popleft())
    left = [tile for tile in everything if tile not in used]
    placed += dice.choices(left, k=spec.num_distractor_objects)
    for _ in range(dice.randint(0, spec.num_distractor_rules)):
        needs = operands(kind := dice.randint(1, 11), (), 3 <= kind <= 7)
        rules.append((kind, needs, dice.choice([*(tile for tile in left if tile < 60), 70])))
        placed += needs
    return goal, rules, placed


def as_lists(arrays):
    """Yield each ruleset of XLand's arrays as (goal, rules, placed), with tiles as numbers."""

    def numbers(values):
        pairs = zip(values[::2], values[1::2], strict=True)
        return [rulesets._TILES.index(tiles.tile(*pair)) for pair in pairs if pair[0]]

    columns = (arrays[name].tolist() for name in ("goals", "rules", "init_tiles"))
    for goal, rules, placed in zip(*columns, strict=True):
        rules = [
            (kind, numbers(operands)[:-1], numbers(operands)[-1])
            for kind, *operands in rules
            if kind
        ]
        yield numbers(goal[1:]), rules, numbers([x for pair in placed for x in pair])


def shares_of(ruleset_lists):
    """Count how many of the rulesets have each value of each of several statistics."""
    found = collections.Counter()
    for goal, rules, placed in ruleset_lists:
        needs = [tile for _, inputs, _ in rules for tile in inputs]
        products = [product for _, _, product in rules]
        counts = {
            "goal": len(goal),
            "twin": len({*goal}),
            "rules": len(rules),
            "tiles": len(placed),
        }
        counts |= {"repeats": len(placed) - len({*placed}), "vanish": products.count(70)}
        counts |= {"markers": sum(tile >= 60 for tile in placed), "first": goal[0] // 10}
        counts |= {"made": len({*needs} & {*products}), "given": len({*goal} & {*placed})}
        counts |= {"shared": len(needs) - len({*needs}), "colour": placed[0] % 10}
        found.update([*counts.items(), *{("kind", kind) for kind, _, _ in rules}])
        assert {*goal, *needs} <= {*placed, *products}
    return found


@pytest.mark.parametrize("benchmark", ["trivial", "small", "medium", "high"])
def test_rulesets_are_distributed_as_the_plain_procedures(benchmark):
    count = 4000
    dice = random.Random(0)
    spec = rulesets.BENCHMARKS[benchmark]
    ours = shares_of(as_lists(xland_rulesets(count, benchmark=benchmark)))
    plain = shares_of(plain_ruleset(dice, spec) for _ in range(count))
    p, q = (np.array([counts[key] for key in ours | plain]) / count for counts in (ours, plain))
    assert z_scores(p, count, q, count).max() < 4


def test_the_published_trivial_set_has_each_goal_alike():
    kinds = xland_rulesets(4000, benchmark="trivial-21k")["goals"][:, 0]
    assert 0.97 < torch.isin(kinds, torch.tensor([4, 7, 8, 9, 10])).float().mean() < 0.99


def test_no_task_is_on_both_sides_of_the_split_however_it_is_written():
    def tasks(split):
        found = set()
        for kind, *operands in xland_rulesets(20_000, split=split)["goals"].tolist():
            a = tuple(operands[:2])
            b = tuple(operands[2:])
            found.add(
                {4: (4, *sorted([a, b])), 9: (7, b, a), 10: (8, b, a)}.get(kind, (kind, a, b))
            )
        return found

    train = tasks("train")
    test = tasks("test")
    assert not train & test and 0.15 < len(tasks(None) & test) / len(tasks(None)) < 0.25


def test_exported_rulesets_load_and_split_as_the_generated_ones(tmp_path):
    arrays = xland_rulesets(40, benchmark="medium", split="test")
    np.savez(path := tmp_path / "own rulesets.npz", **arrays)
    world = eager(ONE_ROOM, 400, benchmark=path, split="test").sim.world
    played = torchgrid.games.xland.arrays.to_arrays(world)
    for name, rows in arrays.items():
        assert torch.equal(played[name].unique(dim=0), rows.unique(dim=0))
    for board, placed in zip(world["board"], world["tiles"], strict=True):
        objects = (
            sorted(x for x in tile_bytes.tolist() if x >> 4 > 2) for tile_bytes in (board, placed)
        )
        assert next(objects) == next(objects)
    with pytest.raises(InputError, match=r"no ruleset of .* is in the train split"):
        eager(ONE_ROOM, benchmark=path, split="train")


class Planted:
    """An object that creates a file if it is ever unpickled."""

    def __reduce__(self):
        return Path("planted").touch, ()


def test_a_pickle_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("high_1m").write_bytes(pickle.dumps(Planted()))
    np.savez(
        "objects.npz", **dict.fromkeys(("goals", "rules", "init_tiles"), np.array([Planted()]))
    )
    np.save("one.npy", np.zeros(3))
    for name in ("high_1m", "objects.npz", "one.npy"):
        with pytest.raises(InputError, match="A pickle is never opened"):
            eager(ONE_ROOM, benchmark=name)
    assert not Path("planted").exists()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("grid", (3, 0, 2, 0), 1, r"grid\[3\] can't be played: the edge"),
        ("grid", (2, 1, 1, 1), 12, r"grid\[2\] has a \(type, colour\)"),
        ("position", (1, 0), 0, r"position\[1\] is not inside"),
        ("direction", 4, 4, r"direction\[4\] must be"),
        ("goal", (5, 3), 9, r"goals\[5\] has a position outside"),
        ("rules", (0, 0, 0), 12, r"rules\[0\] has a kind"),
        ("rules", (6, 0, slice(3)), [2, 2, 6], r"rulesets\[6\] .* grey wall"),
    ],
)
def test_a_state_that_cannot_be_played_is_refused_by_its_row(real, name, index, value, message):
    changed = real[name].clone()
    changed[index] = torch.tensor(value)
    with pytest.raises(InputError, match=message):
        from_xland(**start_of(real, **{name: changed}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"benchmark": "hihg"}, "Did you mean high"),
        ({"benchmark": "high", "height": 5}, "use a larger grid"),
        ({"chain_depth": 5}, "chain_depth must be"),
        ({"prune_prob": 2}, "prune_prob must be"),
        ({"grid_type": "R9"}, "7, 10, 13"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(InputError, match=message):
        torchgrid.make(ONE_ROOM, **options)


def test_a_drawn_ruleset_is_told_solved_and_filmed(tmp_path):
    text = """
        #####
        #>O*#
        #####
        * = red star
        O = blue ball
        goal_kind = 1
        goal_first = pink hex
        rule_kind = 1
        rule_first = blue ball
        rule_product = pink hex
    """
    env = drawn(ONE_ROOM, text)
    said = torchgrid.render.scene.Scene(env.sim, 0).caption()[1]
    assert said == "Goal: hold the pink hex. Hold the blue ball: get the pink hex."
    solution = torchgrid.solve(env)
    assert solution.actions.tolist() == [[3]] and play(env, "pick up")["success"]
    for view in torchgrid.RenderView:
        torchgrid.film(solution.episode(), tmp_path / f"{view}.mp4", view, frame_size=128)
        assert len(decode(tmp_path / f"{view}.mp4")) == 2


def test_the_longest_ruleset_fits_its_caption(monkeypatch):
    env = eager(ONE_ROOM, 512, benchmark="high")
    row = int((env.sim.world["rule_kind"] > 0).sum(1).argmax())
    caption = env.render(env_id=row, caption=True)
    monkeypatch.setattr(torchgrid.render.text, "shorten", lambda lines, count: lines)
    assert (env.render(env_id=row, caption=True) == caption).all()
    assert (env.sim.world["rule_kind"][row] > 0).sum() >= 14
