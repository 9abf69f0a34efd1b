import torch

from tests.helpers import quick_options
from torchgrid.trainers.config import ini
from torchgrid.trainers.run.building import new_algorithm


def learner_for(env_id, **settings):
    flags = {
        "env.id": env_id,
        "env.compile": False,
        "env.num_envs": 8,
        "env.max_steps": 5,
        "train.hidden": 8,
    }
    flags |= {"ppo.rollout_steps": 12, "ppo.minibatches": 2, "ppo.epochs": 1, "es.population": 8}
    flags |= {"pqn.rollout_steps": 5, "pqn.minibatches": 2}
    flags |= {f"env.{name}": value for name, value in quick_options(env_id).items()}
    learner = new_algorithm(ini.resolve(ini.read_flags(flags | settings)))
    return learner, learner.sim


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()
