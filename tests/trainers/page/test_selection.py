from torchgrid.trainers.page.selection import ScoredEpisode, ScoredPolicy, select_episodes


class Listed(ScoredPolicy):
    """A policy that has failed on the given ones of 40 levels."""

    protocol = ""

    def __init__(self, failed_levels, task="A"):
        self.episodes = [
            ScoredEpisode(task, level, 0, "failed" if level in failed_levels else "succeeded", 1, 0)
            for level in range(40)
        ]

    def record(self, indices, atlas):
        raise NotImplementedError


def test_policies_on_the_same_levels_share_their_failures():
    policies = [Listed({39}), Listed(range(20, 30)), Listed(()), Listed({7}, task="B")]
    first, second, third, other_task = select_episodes(policies, 4)
    assert first.indices == second.indices == third.indices == [0, 20, 21, 39]
    assert other_task.indices == [0, 1, 2, 7]
    assert "39 succeeded, 1 failed" in first.description
    assert "not a fair sample" in third.description


def test_the_first_episodes_are_shown_if_none_failed():
    (selection,) = select_episodes([Listed(())], 4)
    assert selection.indices == [0, 1, 2, 3] and "The first 4" in selection.description
