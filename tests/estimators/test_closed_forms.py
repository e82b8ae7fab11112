"""Compares each method with independently computed values, for cos(x) under N(0, 1) at five points."""

import numpy as np
import pytest

import srmc
from srmc.estimators import stein_features
from srmc.estimators.control_functionals import KernelRegression
from srmc.estimators.cross_validation import Batches
from srmc.estimators.methods import BayesHermite, ControlFunctional, SemiExact, ZeroVariance
from srmc.estimators.stein_kernels import (
    ScoredDraws,
    compute_gaussian_kernel,
    compute_hermite_kernel,
    compute_kernel_means,
    compute_stein_kernel,
)
from srmc.estimators.thermodynamic import log_evidence

X = np.array([[-1.5, -0.5, 0.25, 1, 2]])
VALUES, DRAWS = np.cos(X[0]), ScoredDraws(X, -X)
UNIT_LENGTH_OPTIONS = {"length_scale": 1 / X.std(), "nugget": 0}


def approximate_to_8_digits(value):
    return pytest.approx(value, abs=1e-8)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (ZeroVariance(2), 0.58693503),
        (ControlFunctional(**UNIT_LENGTH_OPTIONS), 0.62679534),
        (ControlFunctional("split", length_scale=1 / X[0, :3].std(), nugget=0), 0.13933954),
        (SemiExact(2, **UNIT_LENGTH_OPTIONS), 0.59036050),
        (SemiExact(2, centres=5, **UNIT_LENGTH_OPTIONS), 0.59036050),
        ("riemann", 0.70511337),
    ],
    ids=["zero_variance", "simplified", "split", "semi_exact", "nystrom", "riemann"],
)
def test_each_method_matches_its_reference_value(method, expected):
    assert srmc.estimate(np.cos(X), X, -X, method).value == approximate_to_8_digits(expected)


def test_the_stein_kernel_reproduces_the_estimator_of_oates_2017():
    weights = np.linalg.solve(compute_stein_kernel(DRAWS, DRAWS, 1), np.ones(5))
    assert weights @ VALUES / (1 + weights.sum()) == approximate_to_8_digits(0.62569298)
    assert np.linalg.solve(1 + compute_stein_kernel(DRAWS, DRAWS, 1), VALUES).sum() == approximate_to_8_digits(
        0.62569298
    )


def test_the_nystrom_form_with_two_inducing_points():
    fit = KernelRegression((2,), nugget=0).fit_nystrom(VALUES[None], DRAWS, np.array([0, 2]), Batches(1, 5), 1)
    assert fit.value == approximate_to_8_digits([0.58790495])


def test_bayes_hermite_without_and_with_a_constant():
    matrix, (kernel_means, total_mean) = compute_gaussian_kernel(X, X, 1), compute_kernel_means(X, 1)
    weights = np.linalg.solve(matrix, kernel_means)
    assert weights @ VALUES == approximate_to_8_digits(0.61719688)
    assert total_mean - weights @ kernel_means == pytest.approx(1.287346e-4, rel=1e-6)

    bordered = np.block([[matrix, np.ones((5, 1))], [np.ones(5), 0]])
    expected = np.linalg.solve(bordered, [*kernel_means, 1])[:5] @ VALUES
    method = BayesHermite(length_scale=1, nugget=0)
    assert srmc.estimate(np.cos(X), 7 + 3 * X, -X / 3, method).value == approximate_to_8_digits(expected)


def test_the_stein_kernel_matches_its_formula(rng):
    (x, u), (y, v), length_scale = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3, 6)), 1.7
    displacement = x[:, :, None] - y[:, None]
    score_difference = u[:, :, None] - v[:, None]
    squared_distance = np.sum(displacement**2, 0)
    factor = (
        3 / length_scale**2
        - squared_distance / length_scale**4
        + np.sum(displacement * score_difference, 0) / length_scale**2
        + u.T @ v
    )
    np.testing.assert_allclose(
        compute_stein_kernel(ScoredDraws(x, u), ScoredDraws(y, v), length_scale),
        np.exp(-squared_distance / (2 * length_scale**2)) * factor,
    )


@pytest.mark.parametrize("kernel", [compute_stein_kernel, compute_hermite_kernel])
def test_a_kernel_has_mean_zero(rng, kernel):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    z = np.reshape(np.meshgrid(nodes, nodes), (2, -1))
    inducing_points = rng.normal(size=(2, 5))
    means = (
        kernel(ScoredDraws(inducing_points, -inducing_points), ScoredDraws(z, -z), 1.3)
        @ np.outer(weights, weights).ravel()
    )
    np.testing.assert_allclose(means, 0, atol=1e-10)


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_polynomial_features_span_the_families(rng, dimension):
    z, score = rng.normal(size=(2, dimension, 200))
    features = stein_features.compute_polynomial_features(z, score, 3)
    family_features = stein_features.compute_family_features(
        [
            stein_features.LINEAR,
            stein_features.SQUARES,
            stein_features.PAIRS,
            stein_features.CUBES,
            stein_features.TRIPLES,
        ],
        z,
        score,
    )
    assert (
        np.linalg.matrix_rank(features)
        == np.linalg.matrix_rank(np.vstack([features, family_features]))
        == len(family_features)
    )


def estimate_tempered_moments(temperature, rng):
    """Estimate the mean and variance of the log-likelihood, for the prior N(0, 1) and an observation 1 ~ N(x, 1)."""
    x = rng.normal(temperature / (1 + temperature), (1 + temperature) ** -0.5, (1, 200))
    log_likelihood = -((1 - x) ** 2 + np.log(2 * np.pi)) / 2
    score = -x + temperature * (1 - x)
    mean = srmc.estimate(log_likelihood, x, score, ZeroVariance(4))
    return *mean, *srmc.estimate((log_likelihood - mean.value) ** 2, x, score, ZeroVariance(4))


def test_thermodynamic_sums_are_exact_with_quartic_control_variates(rng):
    temperatures = np.linspace(0, 1, 5) ** 5
    columns = np.transpose([estimate_tempered_moments(t, rng) for t in temperatures])
    means, variances = srmc.Estimate(*columns[:2]), srmc.Estimate(*columns[2:])
    assert log_evidence(temperatures, means).value == approximate_to_8_digits(-1.54481657)
    assert log_evidence(temperatures, means, variances).value == approximate_to_8_digits(-1.51363718)


def test_a_fine_grid_gives_the_evidence_and_errors_add_in_quadrature():
    t = np.linspace(0, 1, 201)
    mean_residual, variance = 1 / (1 + t), 1 / (1 + t)
    means = srmc.Estimate(-(mean_residual**2 + variance + np.log(2 * np.pi)) / 2, np.full(201, 0.1))
    value, error = log_evidence(t, means, srmc.Estimate(variance**2 / 2 + mean_residual**2 * variance, np.zeros(201)))
    assert value == approximate_to_8_digits(-1.51551212)
    assert error == pytest.approx(0.1 * np.sqrt(199.5) / 200)


@pytest.mark.parametrize(
    "arguments",
    [
        ([0, 0.5], ([1, 1], [1, 1])),
        ([0, 0.7, 0.5, 1], (np.ones(4), np.ones(4))),
        ([0, 1], ([1, 1, 1], [1, 1, 1])),
        ([0, 1], [1, 1]),
        ([0, 1], ([1, 1], [1, 1]), np.ones(2)),
        ([0, 1], None),
    ],
)
def test_invalid_log_evidence_arguments_raise_input_error(arguments):
    with pytest.raises(srmc.InputError):
        log_evidence(*arguments)
