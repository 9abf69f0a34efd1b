"""`NewEvents`, compared with a plain loop over sets."""

import pytest
import torch

import torchgrid
from torchgrid.errors import InputError
from torchgrid.trainers import Collector, Network, NewEvents, RolloutSettings
from torchgrid.trainers.bonuses import new_events


def cells_of(observation):
    return [tuple(cell) for cell in observation.flatten(0, 1).tolist()]


def count_new_events(rollout, env, known):
    """Return each step's number of new events in one environment, and update the set `known`."""
    views = [cells_of(view) for view in rollout.all_observed["observation"][:, env]]
    known |= set(views[0])
    counts = []
    for t, action in enumerate(rollout.action[:, env].tolist()):
        events = set(views[t + 1])
        if rollout.done[t, env]:
            known.clear()
            known |= events
        else:
            pairs = zip(views[t], views[t + 1], strict=True)
            changes = sorted((before, after) for before, after in pairs if before != after)
            if 1 <= len(changes) <= 2:
                events.add((action, *changes))
        counts.append(len(events - known))
        known |= events
    return counts


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_it_pays_for_new_codes_and_new_local_effects(compile, monkeypatch):
    monkeypatch.setattr(new_events, "_NUM_EFFECTS", 2**16)  # Then no two effects collide.
    torch.manual_seed(0)
    sim = torchgrid.make(
        "MiniGrid-KeyCorridorS3R1-v0", 16, max_steps=50, seed=0, compile=compile
    ).sim
    settings = RolloutSettings(explore=("new_events",), object_weight=0.5)
    collector = Collector(sim, Network(sim), settings)
    sim.reset()
    known = [set() for _ in range(16)]
    kinds_paid = set()
    for _ in range(4):
        rollout = collector.collect()
        counts = [count_new_events(rollout, env, known[env]) for env in range(16)]
        assert torch.equal(rollout.bonuses["new_events"], 0.5 * torch.tensor(counts).T)
        kinds_paid |= {type(event[1]) for events in known for event in events}
    assert kinds_paid == {int, tuple}  # Both codes and effects occurred.


def test_it_refuses_pixels():
    sim = torchgrid.make("MiniGrid-Empty-5x5-v0", 2, encoding="rgb", compile=False).sim
    with pytest.raises(InputError, match="new_events needs symbolic cells"):
        NewEvents(sim)
