import numpy as np
import pytest
from statistical_assertions import (
    assert_coverage,
    assert_mcse_equals_unseen_mass_term,
    assert_within_mcse,
    compute_variance_ratio_lower_bound,
    simulate_ar1,
)

import srmc
from srmc.estimators.control_variates import ControlVariateInputs, estimate_controlled_mean
from srmc.estimators.marginals import estimate_marginals

MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[2.0, 0.6], [0.6, 0.5]])


@pytest.fixture
def normal_draws(rng):
    draws = rng.multivariate_normal(MEAN, COVARIANCE, (4, 500))
    return draws, (MEAN - draws) @ np.linalg.inv(COVARIANCE)


@pytest.mark.parametrize(
    ("polynomial", "expected"),
    [
        (lambda x, y: x, 1),
        (lambda x, y: y**2, 4.5),
        (lambda x, y: x * y, -1.4),
        (lambda x, y: x**3, 7),
        (lambda x, y: x**2 * y, -4.8),
    ],
    ids=["x", "yy", "xy", "xxx", "xxy"],
)
def test_polynomials_are_exact_for_a_normal_target(normal_draws, polynomial, expected):
    draws, scores = normal_draws
    values = polynomial(draws[..., 0], draws[..., 1])
    value, error = srmc.estimate(values, draws, scores)
    assert value == pytest.approx(expected, abs=1e-7)
    assert_mcse_equals_unseen_mass_term(error, values, expected)


def test_plain_is_the_sample_mean_and_preserves_the_shape(normal_draws):
    draws, scores = normal_draws
    values = draws[..., None] * np.arange(1, 4)
    value, error = srmc.estimate(values, draws, scores, method="plain")
    np.testing.assert_allclose(value, values.mean((0, 1)))
    assert error.shape == (2, 3)


def test_high_dimensions_use_per_coordinate_features(rng):
    z = rng.normal(size=(300, 4, 100))
    estimate = estimate_controlled_mean(z, ControlVariateInputs(z, -z), coordinate_indices=np.arange(len(z)))
    np.testing.assert_allclose(estimate.value, 0, atol=1e-8)


def test_control_variates_reduce_variance_with_calibrated_mcse(rng):
    chains = simulate_ar1(rng, 0.5, (300, 4, 500))
    expected = np.exp(-0.5) * np.sin(1)
    controlled = np.array([srmc.estimate(np.sin(z + 1), z, -z, "polynomial") for z in chains]).T
    sample_means = np.sin(chains + 1).mean((1, 2))
    assert_coverage(*controlled, expected)
    assert compute_variance_ratio_lower_bound(sample_means - expected, controlled[0] - expected) > 5


def test_uncorrelated_control_variates_do_not_reduce_the_mcse(rng):
    z, noise = rng.normal(size=(20, 4, 500)), rng.normal(size=(500, 4, 500))
    assert_coverage(*estimate_controlled_mean(noise, ControlVariateInputs(z, -z)), 0)


def test_controlled_quantiles_have_calibrated_mcse(rng):
    tables = [estimate_marginals(z, ControlVariateInputs(z, -z)) for z in rng.normal(size=(300, 1, 4, 500))]
    for name, expected in {"q5": -1.6448536, "q50": 0, "q95": 1.6448536}.items():
        assert_coverage(*np.hstack([table[name] for table in tables]), expected)


def test_control_variates_are_disabled_at_a_hard_boundary(rng):
    draws = np.abs(rng.normal(size=(4, 1000)))
    assert_within_mcse(*srmc.estimate(draws, draws, -draws), np.sqrt(2 / np.pi))


def test_a_nonfinite_score_gives_the_sample_mean(normal_draws):
    draws, scores = normal_draws
    scores[0, 0, 0] = np.nan
    np.testing.assert_allclose(srmc.estimate(draws, draws, scores).value, draws.mean((0, 1)))


def test_a_constant_coordinate_is_ignored(normal_draws):
    draws, scores = (np.dstack([array, np.zeros((4, 500))]) for array in normal_draws)
    np.testing.assert_allclose(srmc.estimate(draws, draws, scores).value, [*MEAN, 0], atol=1e-7)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (1, 9), (2, 8), (700, 5)])
def test_short_chains_give_a_finite_estimate(rng, shape):
    draws = rng.normal(size=shape)
    assert np.isfinite(srmc.estimate(draws, draws, -draws).value)


@pytest.mark.parametrize(
    "arguments",
    [
        (np.ones(9), np.ones(9), np.ones(9)),
        (np.ones((2, 9)), np.ones((2, 9, 3)), np.ones((2, 9, 2))),
        (np.ones((2, 8)), np.ones((2, 9)), np.ones((2, 9))),
        (np.ones((2, 0)), np.ones((2, 0)), np.ones((2, 0))),
        (1j * np.ones((2, 9)), np.ones((2, 9)), np.ones((2, 9))),
        ("text", np.ones((2, 9)), np.ones((2, 9))),
        (np.ones((2, 9)), np.ones((2, 9)), None),
        (np.ones((2, 9)), np.ones((2, 9)), np.ones((2, 9)), "best"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments):
    with pytest.raises(srmc.InputError):
        srmc.estimate(*arguments)
