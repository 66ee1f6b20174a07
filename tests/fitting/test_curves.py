import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from prae_deploy.fitting.curves import fit_monotone_curve, fit_paper_curve, rescale_curves
from prae_deploy.spec.calibration import CalibrationTable


def make_lookup(method, knots):
    return CalibrationTable(method, [0.5], 0.0, knots.tolist()).interpolate_scores


def make_sample(count=60_000):
    """Mostly low scores, right with probability 0.9·score²."""
    rng = np.random.default_rng(0)
    scores = np.float32(rng.random(count) ** 6)
    return scores, (rng.random(count) < 0.9 * scores**2).astype(float)


def test_monotone_table_estimates_true_probability():
    table, probes = (
        make_lookup("monotone", fit_monotone_curve(*make_sample())),
        np.linspace(0, 0.97, 50),
    )
    np.testing.assert_allclose(table(probes), 0.9 * probes**2, atol=0.06)


@pytest.mark.parametrize("power", [3, 0.5])
def test_monotone_table_is_stable_under_power_transform(power):
    scores, match_rates = make_sample()
    plain = make_lookup("monotone", fit_monotone_curve(scores, match_rates))(scores)
    warped = make_lookup("monotone", fit_monotone_curve(scores**power, match_rates))(scores**power)
    assert np.abs(warped - plain).mean() < 0.003


@given(
    st.lists(st.floats(0, 1, width=32), min_size=1, max_size=12),
    st.integers(1, 3000),
    st.sampled_from([0, 0.3, 1]),
)
@example([0.0, 1e-45], 2, 0)
def test_monotone_table_is_strictly_increasing(values, count, probability):
    rng = np.random.default_rng(count)
    scores = rng.choice(np.float32(values), count)
    knots = fit_monotone_curve(scores, (rng.random(count) < probability).astype(float))
    assert (np.diff(np.float32(knots), axis=0) > 0).all()
    assert knots[0].tolist() == [0, 0] and knots[-1, 0] == 1 and knots[-1, 1] <= 1


@pytest.mark.parametrize(("d", "theta"), [(0.05, 1), (0.07, 0.5), (0.03, 0)])
def test_paper_table_matches_equations_10_to_15(d, theta):
    scores, match_rates = make_sample(20_000)

    def refine_confidence(confidence):
        rank = int(confidence / d) + 1
        inside = (scores >= d * (rank - 1)) & (scores < d * rank)
        bandit = theta * math.sqrt(2 * math.log(len(scores)) / inside.sum())
        return (match_rates[inside].mean() + bandit) * confidence / rank

    probes = np.random.default_rng(1).random(200)
    table = make_lookup("paper", fit_paper_curve(scores, match_rates, d, theta))
    np.testing.assert_allclose(table(probes), list(map(refine_confidence, probes)), rtol=1e-4)


def test_empty_bin_uses_counts_of_nearest_bin():
    knots = fit_paper_curve(np.float32([0.3, 0.3, 0.9]), np.array([1.0, 0, 1]), d=0.25, theta=0)
    probes = np.array([0.1, 0.6, 0.8])
    np.testing.assert_allclose(
        make_lookup("paper", knots)(probes), [0.5, 0.5 / 3, 1 / 4] * probes, 1e-5
    )


def test_members_are_rescaled_by_one_factor():
    scores, match_rates = make_sample()
    curves = [
        fit_paper_curve(scores, match_rates),
        fit_paper_curve(scores[:300], match_rates[:300]),
    ]
    scaled = rescale_curves(curves)
    assert max(curve[:, 1].max() for curve in scaled) == 1
    factors = [new[1:, 1] / old[1:, 1] for new, old in zip(scaled, curves, strict=True)]
    np.testing.assert_allclose(factors, factors[0][0], rtol=1e-4)
