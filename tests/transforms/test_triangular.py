import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import create_random_map

from srmc.runtime.dtypes import use_dtype
from srmc.transforms.native_map import NativeMap
from srmc.transforms.tails import MAX_POWER, MIN_POWER
from srmc.transforms.triangular import EXPONENT, FORM_COUNT, LANE_COUNT, LEFT_POWER, RIGHT_POWER, SKEW, TriangularMap

pytestmark = pytest.mark.usefixtures("fast_compilation")

DIMENSION = 13
SEEDS, POWERS = st.integers(0, 2**32 - 1), st.floats(MIN_POWER, MAX_POWER)
SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)


@jax.jit
def differentiate(addresses, w, score):
    (x, log_determinant), pull_back = jax.vjp(addresses.forward, w)
    return x, log_determinant, pull_back((score, jnp.ones(())))[0], addresses.inverse(x)


def assert_consistent(transform, w, score):
    native, step, identity = NativeMap(transform), 1e-6, np.eye(w.shape[1])
    x, log_determinant = native.map_forward(w)
    upper, lower = (native.map_forward(w + sign * step * identity) for sign in (1, -1))
    jacobian, gradient = ((high - low) / (2 * step) for high, low in zip(upper, lower, strict=True))
    pulled_back = native.pull_back(w, score)
    np.testing.assert_allclose(native.map_inverse(x), w, atol=1e-8)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(jacobian)[1], atol=1e-5)
    np.testing.assert_allclose(pulled_back[0], jacobian @ score[0] + gradient, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(native.push_forward(w, pulled_back), (x, score), atol=1e-8)


@SETTINGS
@given(POWERS, POWERS, st.floats(-3, 3), st.floats(-30, 30))
def test_tails_have_their_inverse_log_determinant_and_scores(left_power, right_power, skew, z):
    terms, coefficients = (
        np.c_[[LEFT_POWER, RIGHT_POWER, SKEW], np.zeros((3, 2), int)],
        [left_power - 1, right_power - 1, skew],
    )
    fields = [0.0], [1.0], [0.0], [0], [0, 3], terms, coefficients
    assert_consistent(TriangularMap(*map(np.array, fields)), np.array([[z]]), np.ones((1, 1)))


@SETTINGS
@given(SEEDS)
def test_the_map_has_its_inverse_log_determinant_and_scores(seed):
    rng = np.random.default_rng(seed)
    assert_consistent(create_random_map(rng, DIMENSION), *rng.normal(size=(2, 1, DIMENSION)))


def create_hierarchical_map(rng, level_sizes):
    """Each coordinate has a random subset of its level's terms, some of them twice, and one parent of its own."""
    dimension, terms, starts = sum(level_sizes), [], [0]
    order = rng.permutation(dimension)
    for level, size in enumerate(level_sizes):
        parents = order[: sum(level_sizes[:level])]
        values = np.r_[0, 1 + parents, 1 + dimension + parents]
        shared = [(form, *rng.choice(values, 2)) for form in range(EXPONENT)] * 2
        shared += [(form, 0, 0) for form in range(FORM_COUNT)]
        frequencies = rng.random(len(shared)) ** 2
        for _ in range(size):
            terms += [term for term, frequency in zip(shared, frequencies, strict=True) if rng.random() < frequency]
            terms.append((rng.integers(EXPONENT), rng.choice(values), 0))
            starts.append(len(terms))
    vectors = rng.normal(size=dimension), rng.uniform(0.7, 1.4, dimension), np.full(dimension, 0.2)
    return TriangularMap(*vectors, order, np.array(starts), np.array(terms), rng.uniform(-0.2, 0.2, len(terms)))


def evaluate_formulas(transform, w):
    """The formulas of `conditionals` and `tails`, for one coordinate at a time."""
    center, scale, rates, order, starts, terms, coefficients = transform[:7]
    values, dimension = np.r_[1, np.zeros(2 * len(w))], len(w)
    for index, rows in zip(order, map(slice, starts, starts[1:]), strict=True):
        forms = np.bincount(terms[rows, 0], coefficients[rows] * values[terms[rows, 1:]].prod(1), FORM_COUNT)
        log_sd, switch, log_gain, mean, contrast, bump, exponent, left, right, skew = forms
        weight, t = 1 / (1 + np.exp(-switch)), np.arcsinh((w[index] - center[index]) / scale[index])
        y = np.exp(skew) * np.expm1((1 + right) * t) / (1 + right) - np.expm1(-(1 + left) * t) / (1 + left) / np.exp(
            skew
        )
        mean += weight * contrast + np.sqrt(weight * (1 - weight)) * np.exp(log_gain) * bump
        values[1 + index] = mean + np.exp(log_sd + exponent * np.logaddexp(0, switch)) * y / 2
        values[1 + dimension + index] = np.expm1(rates[index] * values[1 + index]) / rates[index]
    return center + scale * values[1 : 1 + dimension]


@SETTINGS
@given(SEEDS, st.lists(st.sampled_from([1, 3, 20, LANE_COUNT, 2 * LANE_COUNT + 1]), min_size=1, max_size=3))
def test_a_map_of_wide_levels_follows_its_formulas(seed, level_sizes):
    rng = np.random.default_rng(seed)
    transform, (z, score) = create_hierarchical_map(rng, level_sizes), rng.normal(size=(2, 1, sum(level_sizes)))
    w = transform.center + transform.scale * z
    np.testing.assert_allclose(NativeMap(transform).map_forward(w)[0][0], evaluate_formulas(transform, w[0]), 1e-9)
    assert_consistent(transform, w, score)


@SETTINGS
@given(SEEDS)
def test_the_map_is_finite_far_from_its_center(seed):
    rng = np.random.default_rng(seed)
    results = NativeMap(create_random_map(rng, DIMENSION)).map_forward(1e6 * rng.normal(size=(4, DIMENSION)))
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-4)])
def test_the_traced_map_equals_the_map(dtype, tolerance):
    rng = np.random.default_rng(0)
    native, (w, score) = NativeMap(create_random_map(rng, DIMENSION)), rng.normal(size=(2, 1, DIMENSION))
    with use_dtype(dtype):
        results = differentiate(native.addresses, w[0], score[0])
    for result, expected in zip(results, (*native.map_forward(w), native.pull_back(w, score), w), strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, expected[0], rtol=tolerance, atol=tolerance)
