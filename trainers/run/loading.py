"""Loading the trained policy of a run from its checkpoint.

A checkpoint holds weights but no code. So the network is built again, from the run's config or from
the user's code, and then given the weights.

Here `sim` is a simulator, which steps a batch of environments, and `Inputs` describes the sizes of
its observations and actions. A `Choice` is a rule that selects actions from a network's outputs,
such as sampling or ε-greedy. A checkpoint's `own_network` says whether the network was the user's,
and its `own_parts` names the other components that the user gave, such as "transform".
"""

import copy
import os
import warnings
from typing import Any

from tensordict.nn import TensorDictModule
from torch import nn

from torchgrid.engine.simulator import Simulator
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.trainers import saving
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.migrations.checkpoint import version1, version3
from torchgrid.trainers.networks.agent_transfer import warn_of_unread_entries
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.traits import network_traits
from torchgrid.trainers.rollout.agent_batch import AgentBatch
from torchgrid.trainers.rollout.choice import BUILT_IN_CHOICES, Choice
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run import checkpoint, record
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.factory import make_builtin_network, make_user_network
from torchgrid.trainers.run.policy import NetworkPolicy, as_policy
from torchgrid.trainers.run.policy_outputs import learns_values
from torchgrid.trainers.run.user_code import UserCode, UserNetwork, make_transform


def load_policy(
    run: str | os.PathLike[str],
    network: UserNetwork | None = None,
    device: str = "cpu",
    *,
    algo: type[Algorithm] | str | None = None,
    transform: Any = None,
    step: int | None = None,
) -> TensorDictModule:
    """Load the trained policy of a run.

    Args:
        run: The run's folder, or its checkpoint file.
        network: If the run trained a network of your own: a new instance of it, or whatever `train`
            was given as `network`.
        device: Where the policy is to run.
        algo: The run's algorithm. It is needed only if it is yours and selects actions in its own
            way, with a subclass of `Choice`.
        transform: If the run had a TorchRL transform, a new one like it. It receives the saved
            state, such as normalisation statistics. The policy does not apply it: give it to the
            environment, or to the `torchgrid.Evaluator` that scores the policy.
        step: The step of one of the earlier checkpoints that `[train] keep_checkpoints` has kept.
            None loads the last checkpoint.

    Returns:
        A TorchRL policy. It selects actions as its algorithm's `Choice` does without exploration,
        which for PPO means sampling. If TorchRL's exploration type is deterministic, it takes the
        action with the highest logit. It also writes `action_log_prob`, and can be the actor of
        TorchRL's losses. `policy.logits_and_value(data)` gives the logits and the values for a step
        or a rollout. The policy is in eval mode, as it was when the run evaluated it. Call its
        `train()` to train it further.

    Raises:
        InputError: There is no such checkpoint, it is damaged, it does not fit the network, or the
            run's game now numbers its actions or objects in another way.
    """
    user_code = UserCode.from_arguments(network, algo)
    contents = checkpoint.load(run, step)
    checkpoint.require_unchanged_games(
        contents, "the weights don't fit the run's game as it is now"
    )
    sim = None if transform is None else make_transformed_sim(contents, transform)
    return policy_from_checkpoint(contents, user_code, sim).to(device)


def policy_from_checkpoint(
    contents: Checkpoint, user_code: UserCode | None = None, sim: Simulator | None = None
) -> NetworkPolicy:
    """Make the policy of a checkpoint, in eval mode.

    Args:
        contents: The checkpoint.
        user_code: The user's network and algorithm, if the run had them.
        sim: The environments that the policy will play, if they may differ from the run's.

    Raises:
        InputError: The user's code is missing, or the weights don't fit the network or `sim`.
    """
    user_code = user_code or UserCode()
    config = checkpoint.read_config(contents)
    if user_code.network is None and contents["own_network"]:
        raise InputError(
            "this run trained a network of your own, and a checkpoint holds no code: "
            "give --network module:Name, or network= in Python"
        )

    inputs = checkpoint.read_inputs(contents)
    if sim is not None:
        task_name = registry.display_name(sim.game)
        played_inputs = Inputs.of(sim)
        checkpoint.require_compatible_inputs(contents, played_inputs, task_name)
        if inputs is not None:
            inputs.require_same_agents(played_inputs, task_name)
        # The built-in network must be built for the sizes that it was trained with, and so must any
        # network of a multi-agent game.
        if inputs is None or (contents["own_network"] and not inputs.agents):
            inputs = played_inputs
    elif inputs is None:
        # A checkpoint of version 1 does not record the inputs.
        inputs, config = version1.infer_inputs(config, contents)

    if user_code.network is None:
        network = make_builtin_network(config, inputs)
    elif inputs.agents:
        network = _make_user_network_for_agents(user_code.network, config, inputs)
    elif isinstance(user_code.network, nn.Module):
        network = user_code.network
    else:
        sizing_sim = sim or _make_sim_like_training(config)
        network = make_user_network(user_code.network, sizing_sim, config)
    if sim is not None:
        warn_if_mission_is_truncated(network, inputs, played_inputs, task_name)
        warn_of_unread_entries(network, inputs, played_inputs, task_name)
    checkpoint.load_trained_network(network, contents)
    _warn_if_other_class(contents, "network", type(record.unwrap_network(network)))
    if user_code.algorithm is not None:
        _warn_if_other_class(contents, "algo", user_code.algorithm)

    policy = as_policy(network, inputs, _find_choice(contents, user_code))
    # These say what each action and observed integer stood for, so that a mismatch can be refused.
    # They replace those from `as_policy`, as `inputs` may describe `sim` instead of the training.
    policy.meanings = contents["meanings"]
    policy.has_value = learns_values(config)
    # This sets eval mode as the run's evaluations did. `eval()` would call `Module.train`, which a
    # user's module may override.
    for layer in policy.modules():
        layer.training = False
    return policy


def make_transformed_sim(
    contents: Checkpoint, transform: Any, config: Config | None = None
) -> TransformedSim:
    """Return environments wrapped in the run's TorchRL transform, with its saved state restored.

    Args:
        contents: The run's checkpoint.
        transform: A new transform like the run's, or a function that makes one.
        config: The config of the environments, if it is not the run's.

    Raises:
        InputError: The run had no transform.
    """
    if "transform" not in contents["own_parts"]:
        raise InputError("this run had no transform: leave out transform=")
    inner_sim = _make_sim_like_training(config or checkpoint.read_config(contents))
    sim = TransformedSim(inner_sim, make_transform(transform))
    sim.reset()  # This gives the transform's lazy buffers their sizes.
    saved = contents["ranks"][0]["transform"]  # that of the run's first process
    if version3.is_tree(saved):  # The checkpoint is of version 3.
        version3.load(sim.transform, saved, sim.device)
    else:
        saving.ObjectSaver(sim.transform, sim.device).restore(saved)
    return sim


def warn_if_mission_is_truncated(
    network: nn.Module, trained_inputs: Inputs, played_inputs: Inputs, task_name: str
) -> None:
    """Warn if a task's missions (text instructions) may have more words than the network reads."""
    if played_inputs.mission_length <= trained_inputs.mission_length:
        return
    if not network_traits(network).reads_any_mission_length:
        warnings.warn(
            f"the network reads the first {trained_inputs.mission_length} words of a mission, and "
            f"those of {task_name} may have {played_inputs.mission_length}",
            stacklevel=2,
        )


def _make_user_network_for_agents(
    network: UserNetwork, config: Config, inputs: Inputs
) -> nn.Module:
    """Make the user's network of a multi-agent run, to load the run's weights into."""
    agents = AgentBatch(_make_sim_like_training(config), inputs.state_shape)
    if isinstance(network, nn.Module) and not config.train.share_weights:
        return make_user_network(lambda: copy.deepcopy(network), agents, config)
    return make_user_network(network, agents, config)


def _warn_if_other_class(contents: Checkpoint, role: str, given_class: type) -> None:
    """Warn if the class is not named like the run's "network" or "algo", as `role` selects."""
    # `sources` records the name and a fingerprint of each piece of the user's code in the run.
    source = contents["sources"].get(role)
    if source is not None and source["name"] != given_class.__name__:
        warnings.warn(
            f"the run trained a {source['name']}, not a {given_class.__name__}", stacklevel=4
        )


def _find_choice(contents: Checkpoint, user_code: UserCode) -> type[Choice]:
    """Return the way in which the run's algorithm selected actions from the network's outputs."""
    if contents["choice"] in BUILT_IN_CHOICES:
        return BUILT_IN_CHOICES[contents["choice"]]
    if user_code.algorithm is None:
        raise InputError(
            "this run's algorithm chooses actions in its own way, and a checkpoint holds no code: "
            "give --algo module:Name, or algo= in Python"
        )
    return user_code.algorithm.choice


def _make_sim_like_training(config: Config) -> Simulator:
    """Make environments with the run's observations, for a network or transform to be sized by."""
    options: dict[str, Any] = config.game_options() | {"device": "cpu", "compile": False}
    return make(config.env.id, config.env.num_envs, **options).sim
