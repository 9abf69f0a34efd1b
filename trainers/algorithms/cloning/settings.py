"""The keys of `[bc]`."""

from torchgrid.trainers.config.settings import Settings
from torchgrid.trainers.config.values import Count, FullPath, key

_OF_PPO = "rollout_steps epochs minibatches learning_rate anneal gamma value_weight max_grad_norm"


class CloningSettings(Settings):
    """The keys of `[bc]`. Cloning reads its batch size, learning rate and discount from `[ppo]`."""

    also_reads = tuple(f"ppo.{name}" for name in _OF_PPO.split())

    data: FullPath | None = key(None, "a folder that `torchgrid demos` wrote")
    dagger: bool = key(False, "the learner plays, and the expert labels; it needs no `data`")
    patience: Count = key(320, "with `dagger`, steps after which the learner's episode restarts")

    def ideas_to_try(self, section: str) -> list[str]:
        return ["more demonstrations"]
