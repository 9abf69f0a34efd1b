import torch

from tests.helpers import eager, random_actions


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def pair(gpu, env_id, rows=7, sampler=lambda: None, compile=True, **options):
    """One environment on each device, both reset."""
    options = {"max_steps": 5} | options
    return (
        eager(env_id, rows, device=gpu, compile=compile, sampler=sampler(), **options),
        eager(env_id, rows, sampler=sampler(), **options),
    )


def check_steps(ours, theirs, waits, warm_up=4, steps=36):
    """After the graphs are captured, steps wait for nothing, and no result is overwritten."""
    actions = random_actions(theirs, warm_up + steps)
    on_gpu, played = actions.to(ours.device), []

    def play(actions):
        for action in actions:
            played.append((ours.sim.step(action), len(played) % 6 or ours.sim.last_observation()))

    play(on_gpu[:warm_up])
    with waits(0):
        play(on_gpu[warm_up:])
    for index, (action, result) in enumerate(zip(actions, played, strict=True)):
        same(result, (theirs.sim.step(action), index % 6 or theirs.sim.last_observation()))
