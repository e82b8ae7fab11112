import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statistical_assertions import (
    assert_coverage,
    assert_mcse_equals_unseen_mass_term,
    assert_mean,
    assert_within_mcse,
    compute_variance_ratio_lower_bound,
    simulate_ar1,
)

import srmc
from srmc.estimators import solvers
from srmc.estimators.control_functionals import KernelRegression
from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.cross_fitting import split_range
from srmc.estimators.cross_validation import FOLD_COUNT, Batches, find_outermost_draws
from srmc.estimators.methods import (
    METHODS_BY_NAME,
    Auto,
    ControlFunctional,
    Polynomial,
    SemiExact,
    ZeroVariance,
    estimate_mean,
)
from srmc.estimators.model_averaging import average_fits
from srmc.estimators.stein_kernels import ScoredDraws, UniqueDraws, compute_stein_kernel

FIXED_OPTIONS = {"length_scale": 1, "nugget": 1e-8}
METHODS = [
    *METHODS_BY_NAME,
    ZeroVariance(3, "ridge"),
    ZeroVariance(3, "lasso"),
    ControlFunctional("split"),
    ControlFunctional("averaged", **FIXED_OPTIONS),
    SemiExact(2, centres=12),
]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=str)


def estimate_runs(method, integrand, runs):
    """Return the values and the MCSEs, for runs from N(0, 1)."""
    return np.array([srmc.estimate(integrand(x), x, -x, method) for x in runs]).T


@pytest.mark.parametrize(
    ("method", "order"),
    [(ZeroVariance(order), order) for order in (1, 2, 5)] + [(SemiExact(2), 2), (SemiExact(3, centres=10), 3)],
    ids=str,
)
def test_polynomials_are_exact_for_a_normal_target(rng, method, order):
    z, cholesky_factor = rng.normal(size=(2, 60, 2)), np.array([[2.0, 0], [1, 0.5]])
    polynomial = (1 + z @ [0.6, 0.8]) ** order
    value, error = srmc.estimate(polynomial, 3 + z @ cholesky_factor.T, -z @ np.linalg.inv(cholesky_factor), method)
    assert value == pytest.approx({1: 1, 2: 2, 3: 4, 5: 26}[order], abs=1e-6)
    assert_mcse_equals_unseen_mass_term(error, polynomial, value)


def test_a_control_functional_reduces_the_error_of_50_draws_by_a_factor_of_30(rng):
    runs = rng.normal(size=(300, 1, 50))
    kernel_estimates, _ = estimate_runs(ControlFunctional(**FIXED_OPTIONS), lambda x: np.sin(np.pi * x), runs)
    # The cholesky_factor mean square error is near 0.003 but is dominated by rare runs, so a quantile is compared.
    assert np.quantile(np.abs(kernel_estimates), 0.68) < 0.003
    assert_mean(np.sin(np.pi * runs).mean((1, 2)) ** 2, 0.1**2)


def test_splitting_is_unbiased_where_the_simplified_form_is_not(rng):
    runs, expected = rng.normal(size=(250, 1, 40)), np.sqrt(2 / np.pi)
    regression, batches = KernelRegression(length_scale=0.5, nugget=0.1), Batches(1, 40)
    inputs = [(np.abs(x), ScoredDraws(x, -x)) for x in runs]
    # The averaged form has twice as many residuals per run, so half the runs give about the same standard error.
    for is_averaged, run_count in (False, 250), (True, 125):
        estimates = [regression.estimate_split_mean(*run, batches, is_averaged).value for run in inputs[:run_count]]
        assert_mean(estimates, expected)
    estimates = [regression.estimate_mean(values, draws.whiten(draws), batches).value for values, draws in inputs]
    with pytest.raises(AssertionError):
        assert_mean(estimates, expected)


@pytest.mark.parametrize("method", [ZeroVariance(), SemiExact(length_scale=2, nugget=0.1)], ids=str)
def test_mcse_accounts_for_autocorrelation(rng, method):
    z = simulate_ar1(rng, 0.3, (4, 150))
    # Each column is an autocorrelated series that is independent of z.
    noise = np.moveaxis(simulate_ar1(rng, 0.7, (300, 4, 150)), 0, -1)
    assert_coverage(*srmc.estimate(noise, z, -z, method), 0)


def test_auto_uses_a_kernel_if_it_reduces_the_error_within_the_budget(rng):
    runs = rng.normal(size=(20, 2, 32))

    def compute_integrand(x):
        return np.sin(3 * x)

    auto, polynomial = (estimate_runs(method, compute_integrand, runs) for method in ("auto", "polynomial"))
    assert compute_variance_ratio_lower_bound(polynomial[0], auto[0]) > 5
    np.testing.assert_array_equal(estimate_runs(Auto(budget=1e4), compute_integrand, runs[:2]), polynomial[:, :2])


def test_averaging_weights_fits_by_precision_and_adds_their_variance():
    # Values, errors and held-out errors of five fits: two accurate, one imprecise, one outlier and one that failed.
    fits = np.array([[0, 2, -50, 1e7, np.nan], [1, 1, 1e4, 1, 1], [0.5, 0.5, 1e3, 1, 1]])
    np.testing.assert_allclose(np.ravel(average_fits(fits[..., None])), [1, np.sqrt(2), 0.5], rtol=1e-4)


def test_auto_does_not_increase_the_error_for_independent_noise(rng):
    z, noise = rng.normal(size=(4, 50, 2)), rng.normal(size=(4, 50, 400))
    auto, plain = (srmc.estimate(noise, z, -z, method).value for method in ("auto", "plain"))
    assert compute_variance_ratio_lower_bound(auto, plain) < 1


# The MCSE of "polynomial" requires more draws than these. test_control_variates.py tests it.
@pytest.mark.parametrize("method", [method for method in METHODS if method != "polynomial"], ids=str)
def test_each_method_is_accurate_with_duplicate_draws(rng, method):
    x = np.repeat(rng.normal(size=(2, 60)), 3, 1)
    assert_within_mcse(*srmc.estimate(np.cos(x), x, -x, method), np.exp(-0.5), degrees_of_freedom=5)


@parametrize_methods
def test_estimates_are_affine_equivariant_and_independent_of_other_quantities(rng, method):
    x = rng.normal(size=(2, 24))
    value, error = srmc.estimate(np.abs(x), x, -x, method)
    joint_values = np.stack([1e6 + 1e3 * np.abs(x), np.full_like(x, 2.5), np.where(x > 0, np.nan, x)], -1)
    values, errors = srmc.estimate(joint_values, 5 + 1e-4 * x, -1e4 * x, method)
    assert (values[0] - 1e6) / 1e3 == pytest.approx(value, abs=error / 100)
    assert errors[0] / 1e3 == pytest.approx(error, rel=0.01)
    np.testing.assert_array_equal([values[1], errors[1], values[2]], [2.5, 0, np.nan])


@parametrize_methods
def test_scores_with_a_nonzero_mean_give_the_sample_mean(rng, method):
    x = np.abs(rng.normal(size=(1, 80)))
    assert srmc.estimate(x, x, -x, method) == srmc.estimate(x, x, -x, "plain")


@given(st.sampled_from(METHODS), st.integers(1, 5), st.integers(1, 9), st.integers(0, 12))
def test_few_or_nearly_equal_draws_give_a_finite_value_or_input_error(
    method, chain_count, draw_count, separation_exponent
):
    x = np.random.default_rng(draw_count).normal(size=(chain_count, draw_count))
    x[:, 1::2] = x[:, : draw_count // 2] + 10.0**-separation_exponent
    try:
        assert np.isfinite(srmc.estimate(np.cos(x), x, -x, method).value)
    except srmc.InputError as error:
        assert "too many for" in str(error)


def test_held_out_residuals_with_duplicates_match_a_refit(rng):
    z = np.repeat(rng.normal(size=(2, 32)), rng.integers(1, 4, 32), 1)
    values, draws, unique = rng.normal(size=(1, z.shape[1])), ScoredDraws(z, -z), UniqueDraws.from_positions(z)
    (fit,) = KernelRegression((1,), nugget=0.1).fit_exact(values, draws, unique, Batches(1, values.size), 1.5)
    matrix = compute_stein_kernel(draws, draws, 1.5)
    basis = np.vstack([np.ones(values.size), -z]).T
    nugget = 0.1 * np.median(np.diag(matrix)[unique.first_indices])

    def refit_without(held_out):
        is_training = ~np.isin(unique.inverse_indices, np.arange(32)[held_out])
        training_matrix = matrix[is_training][:, is_training] + nugget * np.eye(is_training.sum())
        system = np.block([[training_matrix, basis[is_training]], [basis[is_training].T, np.zeros((3, 3))]])
        solution = np.linalg.solve(system, [*values[0, is_training], 0, 0, 0])
        residuals = values[0] - matrix[:, is_training] @ solution[:-3] - basis[:, 1:] @ solution[-2:]
        return solution[-3], residuals[~is_training]

    np.testing.assert_allclose(fit.value, refit_without(slice(0))[0])
    expected_residuals = np.hstack([refit_without(fold)[1] for fold in split_range(32, FOLD_COUNT)])
    np.testing.assert_allclose(fit.residual_sums[0], expected_residuals)
    outermost = find_outermost_draws(z[:, unique.first_indices])
    np.testing.assert_allclose(fit.value - fit.extrapolation_error, refit_without(outermost)[0])


def test_the_lasso_satisfies_its_optimality_conditions(rng):
    x = rng.normal(size=(100, 8)) @ (np.eye(8) + 0.2)
    gram, cross = np.corrcoef(x.T), np.corrcoef(x.T, x[:, 0] + rng.normal(size=100))[:8, 8:]
    for penalty, coefficients in zip(solvers.LASSO_PENALTIES, solvers.solve_lasso(gram, cross), strict=True):
        negative_gradient, is_active = cross - gram @ coefficients, coefficients != 0
        assert np.all(np.abs(negative_gradient) < penalty + 1e-4)
        np.testing.assert_allclose(negative_gradient[is_active], penalty * np.sign(coefficients[is_active]), atol=1e-4)


def test_the_lasso_recovers_a_sparse_model_with_more_features_than_draws(rng):
    z = rng.normal(size=(2, 40, 12))
    values = z[..., 0] * z[..., 1] + z[..., 2]
    value, error = srmc.estimate(values, z, -z, ZeroVariance(2, "lasso"))
    assert_within_mcse(value, error, 0, degrees_of_freedom=5)
    assert abs(value) < srmc.estimate(values, z, -z, "plain").error / 3
    assert_mcse_equals_unseen_mass_term(error, values, 0)


@pytest.mark.parametrize("method", ["auto", "zero_variance", "semi_exact", ControlFunctional("split")], ids=str)
def test_memory_is_subquadratic_in_the_draw_count(rng, method):
    x = rng.normal(size=(4, 3000))
    tracemalloc.start()
    estimate = srmc.estimate(np.sin(x + 1), x, -x, method)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_within_mcse(*estimate, np.sin(1) * np.exp(-0.5), degrees_of_freedom=5)
    assert peak_bytes < x.size**2 * 8 / 20


def test_innovations_select_the_polynomial_method(rng):
    z, innovations = rng.normal(size=(2, 1, 4, 200))
    series, controls = np.cos(z) + innovations, ControlVariateInputs(z, -z, innovations=innovations)
    kernel, polynomial = (estimate_mean(series, controls, method) for method in (SemiExact(2), Polynomial()))
    assert kernel == polynomial
    assert kernel.error < estimate_mean(series, ControlVariateInputs(z, -z), SemiExact(2)).error / 2


@pytest.mark.parametrize("method", ["plain", ZeroVariance(3), SemiExact(centres=40, length_scale=2)], ids=str)
def test_a_fit_uses_the_same_methods(fit, method):
    value, error = fit.estimate(lambda x: jnp.sqrt(x["scale"]), method)
    array_estimate = srmc.estimate(np.sqrt(fit.draws["scale"]), *fit.unconstrained, method)
    assert value == pytest.approx(array_estimate.value, abs=error / 10)
    assert_within_mcse(value, error, 2.18094907)  # Γ(5.5) / Γ(5)
    assert fit.estimate(method=method).value.keys() == fit.draws.keys()


def test_separate_modes_keep_their_weights(rng):
    # Stein's identity holds for any mode weights, so only the fractions of the draws estimate them.
    center = np.where(rng.random((4, 50)) < 0.8, 10.0, -10.0)
    x = center + rng.normal(size=(4, 50))
    for method in ("auto", "control_functional", "semi_exact"):
        assert_within_mcse(*srmc.estimate(x, x, center - x, method), 6)


@pytest.mark.parametrize(
    ("build_method", "dimension", "message"),
    [
        (lambda: "zv", 1, "must be one of"),
        (lambda: ZeroVariance, 1, "must be one of"),
        (lambda: ZeroVariance(0), 1, "order"),
        (lambda: ZeroVariance(10**9), 1, "order must be at most 20"),
        (lambda: ZeroVariance(penalty="l1"), 1, "penalty"),
        (lambda: ZeroVariance(3), 8, "too many for 40 unique"),
        (lambda: ZeroVariance(4, "lasso"), 30, "above the maximum of 2,500"),
        (lambda: ControlFunctional("both"), 1, "form"),
        (lambda: ControlFunctional(length_scale=0), 1, "length_scale"),
        (lambda: SemiExact(nugget=-1), 1, "nugget"),
        (lambda: SemiExact(centres=10**6), 1, "centres must be at most 1,024"),
        (lambda: Auto(budget=0), 1, "budget"),
        (lambda: "riemann", 2, "one dimension"),
        (lambda: "bayes_hermite", 1, "normal target"),
    ],
)
def test_an_invalid_method_raises_input_error(rng, build_method, dimension, message):
    x = rng.logistic(size=(2, 20, dimension))
    with pytest.raises(srmc.InputError, match=message):
        srmc.estimate(x, x, -np.tanh(x / 2), build_method())
