import pytest

from ecpo_ray import InputError, RankingReward
from tests.handwritten import handwritten, save


@pytest.fixture
def data(tmp_path):
    return save(tmp_path, handwritten() | {"splits/window_train.txt": "w1"})


def test_the_reward_is_equation_16_with_each_window_as_a_group(data):
    reward = RankingReward(data, reward={"lambda_cycle": 3})
    raid, quiet = reward.rows("all")
    assert [turn["role"] for turn in raid["prompt"]] == ["system", "user"]
    first, second = raid["completion"][0]["content"].splitlines()
    completions = [raid["completion"], quiet["completion"], f"{second}\n{first}", "no idea"]
    found = reward(completions=completions, window_id=["w1", "w2", "w1", "w1"], prompts=[])
    evidence = 0.5 * 1 / 2 + 3 * 1 / 2  # one of the two slots is covered, and certified
    assert found == pytest.approx([1 + evidence, 0, -1 + evidence, -2 - 2 * 2], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"reward": {"lambda_cylce": 1}}, "field reward.lambda_cylce: there is no such field"),
        ({"constrained": True}, "only `ecpo train` can use this"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(data, settings, words):
    with pytest.raises(InputError, match=words):
        RankingReward(data, **settings)


def test_an_unknown_window_is_named(data):
    with pytest.raises(InputError, match="no window 'w9'"):
        RankingReward(data)([""], ["w9"])
