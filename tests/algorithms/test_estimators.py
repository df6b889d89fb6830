"""MaxRL and GDPO, on numbers that can be worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from open_rl import InputError, RunError
from open_rl.algorithms.batch import Batch
from open_rl.algorithms.estimators import choose_estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.types import Completion, Group, Sample, Sampling, Score, Turn, as_tokens
from tests.support import Gradients, assert_same_gradient, load_reference, plain_gradient, traces_of


def scored(**shares):
    turn = Turn(as_tokens([1]), Completion.of([2], [-1.0], "", "stop"))
    return Sample([turn], Score(sum(shares.values()) if shares else None, shares=shares))


def advantages(estimator, *groups, weights=None):
    settings = AlgorithmSettings(advantage_estimator=estimator)
    prompt = SimpleNamespace(task="t", row=3)
    batch = Batch([Group(prompt, 0, samples, Sampling(8)) for samples in groups], settings, {})
    choose_estimator(settings, weights={"t": weights or {}}).add_advantages(batch)
    return [float(episode.credit.advantages) for episode in batch.every_episode()]


def test_maxrl_divides_by_the_mean_of_the_scored_samples():
    rare = [scored(a=1), scored(a=0), scored(a=0), scored(a=0), scored()]
    assert advantages("maxrl", rare, [scored(a=0)] * 2) == [3, -1, -1, -1, 0, 0, 0]
    with pytest.raises(RunError, match=r"at least 0, but row 3 has got -0\.5"):
        advantages("maxrl", [scored(a=1), scored(a=-0.5)])


def test_maxrls_gradient_in_a_run(fit, tiny_model):
    gradients = Gradients()
    samples = traces_of(
        fit(advantage_estimator="maxrl", num_training_steps=1, callbacks={"g": gradients}).output_dir, 1
    )
    for sample in samples:
        mean = np.mean([other["reward"] for other in samples if other["group"] == sample["group"]])
        sample["advantage"] = (sample["reward"] - mean) / mean
    assert_same_gradient(gradients[1], plain_gradient(load_reference(tiny_model()), samples))
    with pytest.raises(InputError, match="overlong_buffer_length gives lower ones"):
        fit(advantage_estimator="maxrl", overlong_buffer_length=4)


def test_gdpo_gives_a_narrow_term_the_say_of_its_weight():
    group = [scored(wide=wide, narrow=narrow) for wide in (100, 0) for narrow in (0.02, 0)]
    assert advantages("gdpo", group) == pytest.approx(np.array([2, 0, 0, -2]) / 2**0.5, abs=1e-5)
    weighted = advantages("gdpo", group, weights={"narrow": 2})
    assert weighted == pytest.approx(np.array([3, -1, 1, -3]) / 5**0.5, abs=1e-5)


def test_gdpo_makes_nothing_of_terms_that_cancel():
    assert advantages("gdpo", [scored(a=1, b=0), scored(a=0, b=0.3), scored()]) == [0, 0, 0]


@pytest.mark.parametrize("cause", ["non_stop", "failure", "r1_format", "post_score"])
def test_under_gdpo_a_replaced_reward_is_never_ahead(cause):
    replaced = scored(right=1, form=1, brief=1, **{cause: -3})
    found = advantages("gdpo", [replaced, scored(right=0, form=0, brief=0), scored(right=0, form=1, brief=0)])
    assert found[0] <= found[1] < found[2]


def test_under_gdpo_a_group_that_is_all_cut_off_teaches_nothing():
    group = [scored(right=1, form=1, non_stop=-2), scored(right=0, form=0, non_stop=0)]
    assert advantages("gdpo", group) == [0, 0]


def test_under_gdpo_what_a_callback_takes_from_every_sample_is_a_term():
    terms = [(1, -30), (0, -10), (1, -20), (0, -25)]
    by_callback = advantages("gdpo", [scored(right=right, post_score=cost) for right, cost in terms])
    assert by_callback == advantages("gdpo", [scored(right=right, cost=cost) for right, cost in terms])


def test_gdpo_weighs_the_length_penalty_by_its_factor(fit):
    settings = {"advantage_estimator": "gdpo", "overlong_buffer_length": 12, "stop_strings": list("123")}
    runs = [fit(**settings, overlong_penalty_factor=factor, num_training_steps=1) for factor in (0.1, 10)]
    mild, harsh = ([sample["advantage"] for sample in traces_of(run.output_dir, 1)] for run in runs)
    assert mild != pytest.approx(harsh, abs=0.01)
