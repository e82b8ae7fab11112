"""Small models with known moments. Tests share them, because each distinct model is compiled separately."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import srmc
from srmc.transforms.triangular import EXPONENT, FORM_COUNT, Basis, TriangularMap

# The shared model: mu ~ N(center, [1, 0.5]²) and, independently, scale ~ Gamma(shape).
DATA = {"center": np.array([1.0, -2.0]), "shape": 5.0}
INIT = {"mu": np.zeros(2), "scale": 1.0}
SUPPORT = {"scale": srmc.positive}
LABELS = ["mu[0]", "mu[1]", "scale", "total"]
MEANS = np.array([1, -2, 5, 4])
SDS = np.sqrt([1, 0.25, 5, 6.25])


def log_density(x, data):
    z = (x["mu"] - data["center"]) * jnp.array([1.0, 2.0])
    return -0.5 * z @ z + (data["shape"] - 1) * jnp.log(x["scale"]) - x["scale"]


def compute_derived(x):
    return {"total": x["mu"].sum() + x["scale"]}


def standard_normal(x):
    return -0.5 * jnp.sum(x**2)


def discontinuous_log_density(x, data):
    """A standard normal log density, minus `data["penalty"]` where x < `data["threshold"]`."""
    return -0.5 * x**2 - jnp.where(x < data["threshold"], data["penalty"], 0)


def call_without_warnings(function, *arguments, **keywords):
    """Call `function` with `SamplingWarning` suppressed, for runs that may fail the diagnostics."""
    with warnings.catch_warnings(action="ignore", category=srmc.SamplingWarning):
        return function(*arguments, **keywords)


def build_arguments(**overrides):
    """Return the arguments of `srmc.sample` for the shared model."""
    defaults = {
        "target": log_density,
        "init": INIT,
        "data": DATA,
        "support": SUPPORT,
        "derived": compute_derived,
        "seed": 0,
    }
    return defaults | overrides


def sample(**overrides):
    """Sample the shared model, with `SamplingWarning` suppressed."""
    return call_without_warnings(srmc.sample, **build_arguments(**overrides))


def get_problem_kinds(fit):
    return [problem.kind for problem in fit.problems]


def assert_bit_identical(actual, expected):
    """Two pytrees have the same structure, and their arrays the same shapes, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)


def assert_same_run(actual, expected):
    assert_bit_identical(actual.draws, expected.draws)
    assert_bit_identical(actual.stats, expected.stats)
    assert_bit_identical(actual.estimate(), expected.estimate())


def create_random_map(rng, dimension):
    """A `TriangularMap` that has nothing to do with any target."""
    order, terms, starts = rng.permutation(dimension), [], [0]
    for count in range(dimension):
        values = np.r_[0, 1 + order[:count], 1 + dimension + order[:count]]
        terms += [(form, 0, 0) for form in range(FORM_COUNT)]
        terms += [(form, rng.choice(values), rng.choice(values) * rng.integers(2)) for form in range(EXPONENT)]
        starts.append(len(terms))
    terms = np.array(terms)
    terms[:, 1:] = np.sort(terms[:, 1:])[:, ::-1]
    coefficients = rng.uniform(-0.3, 0.3, len(terms)) * 0.3 ** np.count_nonzero(terms[:, 1:], 1)
    center, scale, rates = rng.uniform(-0.5, 0.5, dimension), rng.uniform(0.7, 1.4, dimension), np.full(dimension, 0.2)
    basis = Basis.from_matrix(np.eye(dimension) + rng.normal(0, 0.3 / np.sqrt(dimension), (dimension, dimension)))
    return TriangularMap(center, scale, rates, order, np.array(starts), terms, coefficients, basis)
