"""Against enumeration, closed forms and scipy."""

import math
from itertools import combinations, product

import numpy as np
from pytest import approx
from scipy import stats

from rlhfjax.runs.evaluation.statistics import is_binary, jackknife, pass_at_k, pass_sizes, prompt_means, sample_mean

OUTCOMES = np.array(list(product((0.0, 1.0), repeat=5)))


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass_and_is_unbiased():
    chances = np.where(OUTCOMES == 1, 0.3, 0.7).prod(1)
    for k in range(1, 6):
        shares = [np.mean([any(subset) for subset in combinations(row, k)]) for row in OUTCOMES]
        assert pass_at_k(OUTCOMES, k) == approx(shares)
        assert chances @ pass_at_k(OUTCOMES, k) == approx(1 - 0.7**k)
    assert [pass_sizes(n) for n in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_unscored_responses_and_prompts_are_left_out():
    values = np.array([[1, 0, np.nan], [np.nan, np.nan, np.nan], [1, np.nan, np.nan]])
    assert prompt_means(values) == approx([0.5, np.nan, 1], nan_ok=True)
    assert pass_at_k(values, 2) == approx([1, np.nan, np.nan], nan_ok=True)
    assert sample_mean(prompt_means(values)) == approx((0.75, 0.25, 2))
    assert is_binary(values) and not is_binary(values / 2)
    assert math.isnan(sample_mean(values[1]).mean) and np.isnan(sample_mean(values[2]).interval).all()


def test_the_interval_is_students_and_the_jackknife_of_a_mean_is_its_standard_error():
    values = np.random.default_rng(0).normal(size=7)
    assert sample_mean(values).interval == approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    left_out = np.array([np.delete(values, i).mean() for i in range(7)])
    assert jackknife(values.mean(), left_out) == approx((values.mean(), stats.sem(values), 7))
