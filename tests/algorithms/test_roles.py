"""What each estimator, the filter, failures, penalties and callbacks make of rewards by role."""

import copy

import numpy as np
import pytest

from open_rl import RunError
from open_rl.algorithms.batch import Batch
from open_rl.algorithms.critic import Critic
from open_rl.algorithms.estimators import choose_estimator
from open_rl.algorithms.settings import AlgorithmSettings, CriticSettings
from open_rl.rewards.failure_reward import give_failure_rewards
from open_rl.rewards.length import penalise_length
from open_rl.rewards.settings import RewardSettings
from open_rl.tasks.metrics import role_metrics
from open_rl.tasks.steering import accept_new_rewards
from open_rl.types import Completion, Group, Interaction, Sample, Sampling, Score, Turn, as_tokens, mean_reward


def game(order, reward=None, **roles):
    """Each letter of `order` is a turn of one token."""
    turns = [Turn(as_tokens([1]), Completion.of([2], [-1.0], role, "stop")) for role in order]
    messages = [{"role": "assistant", "content": role, "sampled": role} for role in order]
    interaction = Interaction(messages=messages, turn_rewards=[0.0] * len(order), turn_roles=list(order))
    return Sample(turns, Score(mean_reward(roles.values()) if roles else reward, roles=roles), interaction)


def group_of(*samples):
    return Group(None, 0, list(samples), Sampling(8))


def advantages(*groups, **settings):
    algorithm = AlgorithmSettings(**settings)
    batch = Batch(list(groups), algorithm, {})
    estimator = choose_estimator(algorithm)
    estimator.add_advantages(batch)
    return [np.broadcast_to(each.credit.advantages, each.sample.length).tolist() for each in batch.every_episode()]


def nearly(rows):
    return [pytest.approx(row, abs=1e-6) for row in rows]


# The role x has the mean 4 and the deviation 2, and y has -15 and 5.
TWO_GAMES = group_of(game("xyx", x=6, y=-20), game("xyx", x=2, y=-10))


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({}, [2, -5, 2]),
        ({"advantage_normalization_type": "standard"}, [1, -1, 1]),
        ({"advantage_normalization_type": "batch"}, [1, -1, 1]),
        ({"advantage_estimator": "rloo"}, [4, -10, 4]),
        ({"advantage_estimator": "reinforce_pp"}, [1, -1, 1]),
        ({"advantage_estimator": lambda rewards: rewards - rewards.mean()}, [2, -5, 2]),
    ],
)
def test_a_role_is_compared_only_with_itself(settings, first):
    assert advantages(TWO_GAMES, **settings) == nearly([first, [-each for each in first]])


def test_a_role_counts_once_for_an_episode_however_many_turns_it_takes():
    group = group_of(game("xyxyxyx", x=1, y=-1), game("xy", x=0, y=0))
    assert advantages(group) == [[0.5, -0.5] * 3 + [0.5], [-0.5, 0.5]]


def test_a_baseline_has_only_the_episodes_in_which_the_role_took_a_turn_and_was_scored():
    group = group_of(game("x", x=3, y=-9), game("xy", x=0, y=1), game("xy", x=0, y=3), game("xy"))
    assert advantages(group) == [[2], [-1, -1], [-1, 1], [0, 0]]


def test_one_reward_among_episodes_with_roles_holds_for_every_role():
    assert advantages(group_of(game("xy", x=1, y=-1), game("xy", reward=0))) == [[0.5, -0.5], [-0.5, 0.5]]


def test_an_estimator_of_groups_gets_each_role_with_its_own_turns():
    seen = []

    def count_up(groups):
        seen.extend((each.role, each.samples[0].text, each.samples[0].score.reward) for each in groups)
        return [[np.arange(1, 1 + sample.length) for sample in group.samples] for group in groups]

    assert advantages(TWO_GAMES, advantage_estimator=count_up) == [[1, 1, 2]] * 2
    assert seen == [("x", "x\nx", 6), ("y", "y", -20)]


def test_gae_runs_through_each_roles_own_tokens():
    batch = Batch([group_of(game("xyxj", x=1, y=-1, j=None))], AlgorithmSettings(), {})
    batch.readings = {"values": [np.array([0.1, 0.2, 0.4, 9], np.float32)]}
    Critic(None, CriticSettings(gamma=0.5, gae_lambda=0.5, whiten_advantages=False)).add_advantages(batch)
    (episode,) = batch["episodes"]
    last_of_x = 1 - 0.4
    first_of_x = 0.5 * 0.4 - 0.1 + 0.25 * last_of_x
    assert episode.credit.advantages.tolist() == pytest.approx([first_of_x, -1 - 0.2, last_of_x, 0])
    assert episode.inputs["returns"][:3].tolist() == pytest.approx([0.1 + first_of_x, -1, 1])
    assert episode.credit.mask.tolist() == [True, True, True, False]


def test_a_group_is_filtered_only_if_no_role_has_anything_to_learn():
    assert not group_of(game("xy", x=1, y=-1), game("xy", x=-1, y=1)).has_equal_rewards
    assert not group_of(game("xy", x=1, y=0), game("xy", x=1, y=1)).has_equal_rewards
    assert group_of(game("xy", x=1, y=-1), game("xy", x=1, y=-1)).has_equal_rewards


def test_a_role_that_wins_before_its_first_turn_has_its_reward_logged():
    metrics = role_metrics([group_of(game("xx", x=-1, y=1), game("x", x=-1, y=1))])
    of_x = {"scores": -1, "turns": 1.5, "sequence_lengths": 1.5, "equal_rewards_rate": 1}
    assert metrics == {"roles/y/scores": 1, **{f"roles/x/{name}": value for name, value in of_x.items()}}


def failed():
    return Score(0.0, failure="episode_exception", blame="model")


def test_breaking_a_game_is_no_safer_than_losing_it():
    scores = [game("xy", x=1, y=-1, j=None).score, game("xy", x=-3, y=3, j=None).score, failed()]
    alone = [failed()]
    give_failure_rewards([scores], RewardSettings())
    give_failure_rewards([alone], RewardSettings())
    give_failure_rewards([scores, alone], RewardSettings())
    for score in (scores[-1], *alone):
        assert (score.roles, score.reward, score.shares) == ({"x": -3, "y": -1, "j": None}, -2, {"failure": -2})
    give_failure_rewards([scores], RewardSettings(failure_reward=-7))
    assert scores[-1].roles == {"x": -7, "y": -7, "j": None}


def test_length_penalties_reach_every_role():
    score = game("xy", x=1, y=-1).score
    penalise_length(score, 6, True, 8, RewardSettings(overlong_buffer_length=4))
    assert (score.roles, score.reward) == ({"x": 0.5, "y": -1.5}, -0.5)
    penalise_length(score, 8, False, 8, RewardSettings(non_stop_penalty=True, non_stop_penalty_value=-2))
    assert (score.roles, score.reward) == ({"x": -2, "y": -2}, -2)


def test_post_score_may_change_one_role_or_all():
    edited = copy.deepcopy(TWO_GAMES)
    first, second = (sample.score for sample in edited.samples)
    first.roles["x"] = 10
    second.reward += 1
    accept_new_rewards([edited], [TWO_GAMES])
    assert (first.roles, first.reward, first.shares) == ({"x": 10, "y": -20}, -5, {"post_score": 2})
    assert (second.roles, second.reward) == ({"x": 3, "y": -9}, -3)
    first.roles["z"] = 1
    with pytest.raises(RunError, match="added or removed roles"):
        accept_new_rewards([edited], [TWO_GAMES])
