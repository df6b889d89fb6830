"""The interval against independent calculations, and its coverage on simulated evals with a known difference."""

import numpy as np
import pytest
from scipy import optimize, stats

from benchmarks.intervals import World, simulate, simulated_coverage, true_shares
from open_rl.analysis.intervals import paired_difference


def table(won, lost, same):
    return [0] * won + [1] * lost + [1] * same, [1] * won + [0] * lost + [1] * same


def pearson_at(difference, won, lost, same):
    """The score statistic from its definition: Pearson's, at the likeliest cells that have this difference."""
    seen = np.array([won, lost, same])

    def cells(loss):
        return np.array([loss + difference, loss, 1 - 2 * loss - difference])

    bounds = max(0, -difference) + 1e-12, (1 - difference) / 2 - 1e-12
    best = optimize.minimize_scalar(lambda loss: -seen @ np.log(cells(loss)), bounds=bounds, options={"xatol": 1e-12})
    return stats.chisquare(seen, seen.sum() * cells(best.x)).statistic


@pytest.mark.parametrize("counts", [(7, 1, 13), (30, 25, 445), (5, 0, 95), (0, 0, 50), (2, 9, 0)])
def test_with_one_sample_a_prompt_the_ends_are_where_the_score_test_rejects(counts):
    found = paired_difference(*table(*counts))
    assert found.low < found.difference < found.high
    assert found.difference == pytest.approx((counts[0] - counts[1]) / sum(counts))
    for end in (found.low, found.high):
        assert pearson_at(end, *counts) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


def test_with_many_prompts_it_is_the_paired_t_interval_in_any_unit():
    random = np.random.default_rng(0)
    a = random.gamma(2, 300, 4000)
    b = a + random.normal(20, 100, 4000)
    found = paired_difference(a, b)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), abs=0.05)


def test_seeds_that_differ_on_every_prompt_give_welchs_interval():
    a, b = [0.30, 0.34, 0.41], [0.45, 0.47, 0.58, 0.52]
    prompts = np.random.default_rng(0).uniform(-0.2, 0.2, 100_000)
    found = paired_difference(np.add.outer(a, prompts), np.add.outer(b, prompts))
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(welch, abs=1e-4)


@pytest.mark.parametrize(
    ("world", "prompts", "samples", "seeds"),
    [
        (World(0, 0.5), 100, 1, (1, 1)),
        (World(0, 0.5), 100, 8, (1, 1)),
        pytest.param(World(-5, -4), 200, 1, (1, 1), marks=pytest.mark.slow),
        pytest.param(World(4.5, 5), 100, 8, (1, 1), marks=pytest.mark.slow),
        pytest.param(World(0, 0.5, seed_luck=0.3), 200, 8, (3, 3), marks=pytest.mark.slow),
        pytest.param(World(0, 0.5, seed_luck=0.3), 200, 1, (2, 2), marks=pytest.mark.slow),
    ],
)
def test_it_covers_the_true_difference_93_to_97_times_in_100(world, prompts, samples, seeds):
    assert 93 <= simulated_coverage(world, prompts, samples, seeds, evals=1500)[0] <= 97


@pytest.mark.parametrize("samples", [1, 8])
def test_an_eval_with_the_needed_prompts_tells_4_times_out_of_5(samples):
    world, random = World(0, 0.25), np.random.default_rng(0)
    a, b = true_shares(world, (1, 1))
    needed = paired_difference(*simulate(world, 5000, samples, (1, 1), random)).prompts_needed(b - a)
    told = [paired_difference(*simulate(world, needed, samples, (1, 1), random)).is_clear for _ in range(400)]
    assert 0.74 < np.mean(told) < 0.86


@pytest.mark.parametrize(
    ("a", "b"), [([0], [1]), ([1], [1]), ([0] * 9, [1] * 9), ([[0], [1]], [[1], [1]]), ([0], [0.5])]
)
def test_the_smallest_evals_have_an_interval_with_a_width(a, b):
    found = paired_difference(a, b)
    assert found.low < found.difference <= found.high
