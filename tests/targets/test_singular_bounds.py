"""Densities with mass nearer to a bound than floating point can represent."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings
from scipy.special import digamma, expit, log_expit
from statistical_assertions import assert_mean_of_draws, assert_within_mcse

import srmc
from srmc.targets import Target

LOGITS = np.array([[-2000.0], [-750], [-141], [-40], [-17], [-14], [-1], [0.5], [14], [17], [30], [40], [2000]])


def compute_beta_log_density(x, data):
    return (data["a"] - 1) * jnp.log(x - data["low"]) + (data["b"] - 1) * jnp.log(data["low"] + 1 - x)


def compute_dirichlet_log_density(x, concentration):
    return jnp.sum((concentration - 1) * jnp.log(x))


def build_beta_model(a, b, low=0.0):
    return srmc.Model(compute_beta_log_density, low + 0.5, {"a": a, "b": b, "low": low}, srmc.interval(low, low + 1))


def assert_beta_log_density(target, a, b, tolerance):
    """The value and the score are those of the logit of a Beta(a, b)."""
    values, scores = target.evaluate(LOGITS)
    np.testing.assert_allclose(values, (a * log_expit(LOGITS) + b * log_expit(-LOGITS))[:, 0], tolerance)
    if target.backend.has_gradient:
        np.testing.assert_allclose(scores, a - (a + b) * expit(LOGITS), tolerance)


def assert_no_density_problem(fit):
    assert not {problem.kind for problem in fit.problems} & {"wall", "wrong_gradient", "nan_gradient", "divergences"}


@pytest.mark.parametrize(("a", "b", "low", "tolerance"), [(0.1, 0.1, 0.0, 1e-6), (0.05, 0.3, -1e6, 1e-3)])
def test_the_density_is_exact_beyond_the_resolution_of_the_value(a, b, low, tolerance):
    assert_beta_log_density(Target.from_model(build_beta_model(a, b, low)), a, b, tolerance)


@pytest.mark.parametrize("gradient", [None, lambda x: 0.9 / (1 - x) - 0.95 / x], ids=["no gradient", "gradient"])
def test_a_function_outside_jax_is_extrapolated(gradient):
    function = srmc.from_callable(lambda x: -0.95 * math.log(x) - 0.9 * math.log(1 - x), gradient)
    assert_beta_log_density(Target.from_model(srmc.Model(function, 0.5, support=srmc.interval(0, 1))), 0.05, 0.1, 1e-5)


def test_an_exponent_that_is_a_parameter_gets_its_gradient():
    def log_density(x):
        return (x["shape"] - 1) * jnp.log(x["x"]) - x["x"] - x["shape"]

    target = Target.from_model(srmc.Model(log_density, {"shape": 2.0, "x": 1.0}, support=srmc.positive))
    values, scores = target.evaluate(np.array([[math.log(0.01), -900]]))
    np.testing.assert_allclose(values, [-9.01 + math.log(0.01)])
    np.testing.assert_allclose(scores, [[-8.01, 0.01]])


@pytest.mark.parametrize(
    "model",
    [
        build_beta_model(1.0, 1.0),
        build_beta_model(3.0, 400.0),
        build_beta_model(0.0, -0.5),
        srmc.Model(lambda x: -0.5 * (jnp.log(x) / 100) ** 2 - jnp.log(x), 1.0, support=srmc.positive),
    ],
    ids=["uniform", "bounded", "improper", "not a power law"],
)
def test_other_densities_are_not_extrapolated(model):
    assert not Target.from_model(model).log_density.graph.uses_primitive("cond")


@pytest.mark.parametrize("a", [0.3, 0.1])
def test_a_beta_samples_without_problems(a, seed):
    fit = srmc.sample(build_beta_model(a, a), seed=seed)
    assert not fit.problems
    assert_mean_of_draws(fit.draws, 0.5)
    assert_mean_of_draws(fit.unconstrained.draws[..., 0] > 0, 0.5)


def test_a_gamma_with_a_tiny_shape_does_not_diverge(seed):
    fit = call_without_warnings(srmc.sample, lambda x: -0.99 * jnp.log(x) - x, 1.0, support=srmc.positive, seed=seed)
    assert_no_density_problem(fit)
    assert_within_mcse(*fit.estimate(), 0.01)
    assert_mean_of_draws(fit.unconstrained.draws[..., 0], digamma(0.01))


def test_a_sparse_dirichlet_has_the_conjugate_means(seed):
    concentration = np.array([12, 5, 0, 0, 0, 0]) + 0.01
    fit = call_without_warnings(
        srmc.sample,
        compute_dirichlet_log_density,
        np.full(6, 1 / 6),
        data=concentration,
        support=srmc.simplex,
        seed=seed,
    )
    assert_no_density_problem(fit)
    assert not fit.problems
    assert_within_mcse(*fit.estimate(), concentration / concentration.sum())
    assert_mean_of_draws(fit.draws[..., :2], concentration[:2] / concentration.sum())
    # Coordinate k is a shifted logit of Beta(concentration[k], sum of the later ones).
    remainder = np.cumsum(concentration[:0:-1])[::-1]
    expected = digamma(concentration[:-1]) - digamma(remainder) + np.log([5, 4, 3, 2, 1])
    assert_mean_of_draws(fit.unconstrained.draws, expected)


def test_a_narrow_normal_in_a_hyperrectangle_outside_jax_has_no_hard_boundary(seed):
    function = srmc.from_callable(lambda x: (-0.5e6 * np.sum((x - 0.3) ** 2), -1e6 * (x - 0.3)), gradient=True)
    fit = srmc.sample(function, np.full(2, 0.5), support=srmc.interval(0, 1), draws=400, seed=seed)
    assert not fit.problems
    assert not any("wall" in note or "boundary" in note for note in fit.notes)
    assert_mean_of_draws(fit.draws, 0.3)
