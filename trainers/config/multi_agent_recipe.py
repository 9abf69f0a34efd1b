"""The default settings of PPO and PQN for multi-agent games: the recipes `tuned` and `general`.

`tuned` has one set for each family, and docs/multi-agent.md shows what PPO learns with it.
`general` has the values that the families share, and no shaped reward. The learning rate falls to
0 once, over the whole run, and there is no exploration bonus. A key with no section is in the
algorithm's own section, such as `[ppo]`.
"""

from typing import Any

from torchgrid.game import MultiAgentGame

_TOTAL_STEPS = 5_000_000
_TOTAL_STEPS_BY_FAMILY = {"foraging": 20_000_000, "rware": 20_000_000, "overcooked": 12_000_000}

_FOR_EVERY_GAME: dict[str, Any] = {
    "epochs": 1,
    "minibatches": 8,
    "gamma": 0.98,
    "scale_rewards": True,
}

_BY_FAMILY: dict[str, dict[str, Any]] = {
    # An agent's own reward gets learning started, and the team's keeps agents from racing for food.
    "foraging": {"train.hidden": (64, 64, 64), "team_spirit": 0.6},
    "rware": {"gamma": 0.99, "team_spirit": 0.0},
}

# The log barrier keeps rare actions tried. With an entropy bonus in its place, cooks often learn to
# make soups for the shaped reward, and never try serving one.
_PPO_FOR_EVERY_GAME: dict[str, Any] = {
    "learning_rate": 3e-3,
    "gae_lambda": 0.9,
    "entropy": 0.0,
    "barrier": 0.04,
}

_PPO_BY_FAMILY: dict[str, dict[str, Any]] = {
    "foraging": {"learning_rate": 4e-3, "barrier": 0.02, "critic": "central"},
    "rware": {"gae_lambda": 0.95, "entropy": 0.01, "barrier": 0.0},
}


def multi_agent_run_length(game: MultiAgentGame) -> int:
    """Return the default number of steps, which is the same in every recipe."""
    return _TOTAL_STEPS_BY_FAMILY.get(game.family_name, _TOTAL_STEPS)


def multi_agent_recipe(game: MultiAgentGame, recipe_name: str) -> dict[str, Any]:
    """Return the defaults that PPO and PQN share for a game."""
    settings = _FOR_EVERY_GAME | {"train.total_steps": multi_agent_run_length(game)}
    if recipe_name == "general":
        return settings | {"shaped_weight": 0.0}  # A shaped reward is knowledge of the game.
    return settings | _BY_FAMILY.get(game.family_name, {})


def multi_agent_ppo_defaults(game: MultiAgentGame, recipe_name: str) -> dict[str, Any]:
    """Return the defaults that PPO adds to `multi_agent_recipe`."""
    if recipe_name == "general":
        return dict(_PPO_FOR_EVERY_GAME)
    return _PPO_FOR_EVERY_GAME | _PPO_BY_FAMILY.get(game.family_name, {})
