from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpyro.distributions import biject_to, constraints

import srmc
from srmc.targets.supports import as_support

# Each support, a shape, and the indices of the elements of a value that determine the others.
CASES = {
    "real": (srmc.real, (3,), ...),
    "positive": (srmc.positive, (3,), ...),
    "lower bound": (srmc.interval(2, np.inf), (), ...),
    "upper bound": (srmc.interval(-np.inf, 2), (2,), ...),
    "both bounds": (srmc.interval(-1, 3), (2, 2), ...),
    "array bounds": (srmc.interval([0, -5], [[1], [2]]), (2, 2), ...),
    "simplex": (srmc.simplex, (4,), np.s_[:-1]),
    "simplices": (srmc.simplex, (2, 3), np.s_[:, :-1]),
    "ordered": (srmc.ordered, (3,), ...),
    "numpyro interval": (as_support(constraints.interval(1.0, 4.0)), (2,), ...),
    "numpyro cholesky": (as_support(constraints.corr_cholesky), (3, 3), np.tril_indices(3, -1)),
}


@cache
def compile_constrain_with_jacobian(name):
    support, _, independent_indices = CASES[name]
    jacobian = jax.jacfwd(lambda unconstrained: support.constrain(unconstrained)[0][independent_indices])
    return jax.jit(lambda unconstrained: (*support.constrain(unconstrained), jacobian(unconstrained)))


@pytest.mark.parametrize("name", CASES)
@given(st.data())
def test_the_jacobian_matches_autodiff_and_unconstrain_is_the_inverse(name, data):
    support, shape, _ = CASES[name]
    unconstrained = data.draw(arrays(float, support.get_unconstrained_shape(shape), elements=st.floats(-4, 4)))
    with jax.enable_x64(True):
        value, log_jacobian, jacobian = jax.device_get(compile_constrain_with_jacobian(name)(unconstrained))
        assert value.shape == shape
        assert support.contains(value)
        np.testing.assert_allclose(support.unconstrain(value), unconstrained, atol=1e-7)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian.reshape(unconstrained.size, -1))[1], abs=1e-8)


@given(st.floats(-50, 50))
def test_an_angle_is_wrapped_into_its_period(angle):
    support = srmc.periodic(1, 4)
    with jax.enable_x64(True):
        value = float(support.constrain(support.unconstrain(np.asarray(angle)))[0])
    assert 1 <= value <= 4
    assert np.cos((value - angle) * 2 * np.pi / 3) == pytest.approx(1)


def test_a_constant_density_gives_uniform_angles(use_float64):
    plane = np.stack(np.meshgrid(*[np.linspace(-5, 5, 300)] * 2), -1).reshape(-1, 2)
    angle, log_weight = jax.device_get(jax.jit(jax.vmap(srmc.periodic(0, 1).constrain))(plane))
    for harmonic in range(1, 5):
        assert abs(np.average(np.exp(2j * np.pi * harmonic * angle), weights=np.exp(log_weight))) < 1e-5


def test_the_jacobian_is_finite_at_extreme_coordinates(use_float64):
    assert srmc.interval(0, 1).constrain(np.array([-800.0, 800.0]))[1] == pytest.approx(-1600)


def test_the_simplex_matches_numpyro_and_preserves_tiny_elements(use_float64, rng):
    unconstrained, constrain = rng.normal(size=(2, 4)), jax.jit(srmc.simplex.constrain)
    np.testing.assert_allclose(
        constrain(unconstrained)[0], jax.jit(lambda x: biject_to(constraints.simplex)(x))(unconstrained)
    )
    value = np.array([[1e-200, 1, 1e-30, 1e-300, 1e-20]] * 2)
    np.testing.assert_allclose(constrain(srmc.simplex.unconstrain(value))[0], value)


@pytest.mark.parametrize("build_support", [srmc.interval, srmc.periodic])
@pytest.mark.parametrize("bounds", [(1, 0), (1, 1), (0, np.nan), ("a", 1), (None, 1), ([0, 0], [1, 2, 3])])
def test_invalid_bounds_raise_input_error(build_support, bounds):
    with pytest.raises(srmc.InputError, match="low < high"):
        build_support(*bounds)


def test_a_period_must_be_finite():
    with pytest.raises(srmc.InputError, match="finite"):
        srmc.periodic(0, np.inf)
