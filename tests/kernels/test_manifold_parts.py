"""The factors, the drift and the integrators, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import jit
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statistical_assertions import compute_z_threshold

import srmc
from srmc.kernels import Density
from srmc.kernels.manifold.factors import Banded, Dense, Diagonal, SoftAbs, factorize
from srmc.kernels.manifold.geometry import Geometry, PreparedMetric
from srmc.kernels.manifold.integrator import integrate_trajectory
from srmc.kernels.manifold.trajectory_length import TrajectoryLengthState

pytestmark = pytest.mark.usefixtures("use_float64")


def build_normal_geometry(metric, uses_forward_mode=False):
    return Geometry(
        Density(lambda x: (-x @ x / 2, -x), prepared=PreparedMetric(metric, uses_forward_mode=uses_forward_mode))
    )


def build_matrix(entries):
    if entries.ndim == 1:
        return jnp.diag(entries)
    if len(entries) == entries.shape[1]:
        return (entries + entries.T) / 2
    lower = sum(jnp.diag(band[: len(band) - k], -k) for k, band in enumerate(entries))
    return lower + jnp.tril(lower, -1).T


@jit
def compute_actual_and_expected(entries, tangent, v):
    factor, G = factorize(entries), build_matrix(entries)
    root = jax.jacfwd(factor.transform_normal)(v)
    log_volume, gradient = jax.value_and_grad(lambda entries: jnp.linalg.slogdet(build_matrix(entries))[1] / 2)(entries)
    return [
        (factor.multiply(v), G @ v),
        (G @ factor.solve(v), v),
        (G @ factorize(entries, is_reused=False).solve(v), v),
        (root @ root.T, G),
        (factor.compute_log_volume(), log_volume),
        (factor.compute_log_volume_gradient(), gradient),
        (factor.multiply_differential(tangent, v), build_matrix(tangent) @ v),
    ]


@pytest.mark.parametrize(("shape", "factor_type"), [((5,), Diagonal), ((5, 5), Dense), ((3, 5), Banded)])
@given(seed=st.integers(0, 2**31))
def test_each_factor_matches_its_dense_matrix(shape, factor_type, seed):
    entries, tangent = np.random.default_rng(seed).uniform(-1, 1, (2, *shape))
    if factor_type is Dense:
        entries = entries @ entries.T + np.eye(5)
    else:
        np.atleast_2d(entries)[0] += 6
    assert isinstance(jax.eval_shape(factorize, entries), factor_type)
    for actual, expected in compute_actual_and_expected(entries, tangent, tangent.ravel()[:5]):
        assert_allclose(actual, expected, atol=1e-12)


build_softabs = jit(SoftAbs.from_hessian)


def test_softabs_eigenvalues_match_the_formula():
    assert_allclose(build_softabs(np.diag([1.0, -2, 0]), 1.0).values, [2.07462944, 1, 1.31303529], atol=1e-8)


@pytest.mark.parametrize("curvatures", [(1, -2, 0), (3, 3, 3), (0, 0, 1e-4), (2, -2, 2 + 1e-9), (900, 900, -0.1)])
def test_softabs_has_a_derivative_at_repeated_eigenvalues(curvatures, rng):
    rotation, tangent, v = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=(3, 3)), rng.normal(size=3)
    hessian, tangent = rotation * curvatures @ rotation.T, tangent + tangent.T
    below, factor, above = (build_softabs(hessian + shift * tangent, 0.5) for shift in (-1e-5, 0, 1e-5))
    assert_allclose(factor.multiply_differential(tangent, v), (above.multiply(v) - below.multiply(v)) / 2e-5, atol=1e-5)
    derivative = (above.compute_log_volume() - below.compute_log_volume()) / 2e-5
    assert_allclose(np.sum(factor.compute_log_volume_gradient() * tangent), derivative, atol=1e-5)


def test_the_drift_is_that_of_xifara_et_al():
    def metric(x):
        return jnp.diag(jnp.array([1 + x[1] ** 2, 1]))

    x = np.array([0.0, 1.0])
    divergence = jit(build_normal_geometry(metric).compute_divergence)(x)[1]
    assert_allclose(divergence / 2, [0, 0], atol=1e-15)
    log_volume_gradient = jit(
        lambda: build_normal_geometry(metric).compute_local_metric(x).compute_kinetic_energy_gradient(0 * x)
    )()
    assert_allclose(
        divergence + np.linalg.solve(metric(x), log_volume_gradient), [0, 0.5]
    )  # Girolami and Calderhead's.


def test_the_drift_sums_over_every_axis_of_a_large_metric(rng):
    def metric(x):
        return jnp.eye(len(x)) + jnp.outer(x, jnp.ones(len(x))) @ jnp.outer(jnp.ones(len(x)), x) / 50

    x = rng.normal(size=35)
    jacobians = jit(jax.jacfwd(lambda x: jnp.linalg.inv(metric(x))))(x)
    assert_allclose(
        jit(build_normal_geometry(metric).compute_divergence)(x)[1], np.einsum("ijj->i", jacobians), atol=1e-10
    )


@pytest.mark.parametrize(("simplified", "mean", "log_ratio"), [(False, -0.02, 0.28247489), (True, 0.3, -0.58378274)])
def test_a_langevin_proposal_matches_its_closed_form(simplified, mean, log_ratio):
    kernel, geometry = srmc.ManifoldMALA(simplified=simplified), build_normal_geometry(lambda x: 1 + x**2)

    @jit
    def compute_move(x, y):
        forward, reverse = (kernel.build_proposal(geometry.density.at(z), 1.0, geometry) for z in (x, y))
        return forward.mean[0], (x @ x - y @ y) / 2 + reverse.compute_log_density(x) - forward.compute_log_density(y)

    assert_allclose(compute_move(np.array([0.5]), np.array([1.5])), (mean, log_ratio), atol=1e-8)


def take_step(scheme, geometry, x, q, step_size):
    root = jax.jacfwd(geometry.compute_factor(x).transform_normal)(q)
    return integrate_trajectory(scheme, geometry, geometry.density.at(x), jnp.linalg.solve(root, q), step_size, 1)


def test_a_generalized_leapfrog_step_matches_its_reference_value():
    geometry = build_normal_geometry(lambda x: 1 + x**2, uses_forward_mode=True)
    trajectory = jit(lambda: take_step("leapfrog", geometry, jnp.ones(1), jnp.full(1, 0.5), 0.3))()
    assert trajectory.is_valid
    assert_allclose(np.r_[trajectory.point.position, trajectory.momentum], [1.04085036, 0.04960637], atol=1e-7)


@pytest.mark.parametrize("scheme", ["midpoint", "leapfrog"])
def test_a_valid_step_is_reversible_and_preserves_volume(scheme, rng):
    geometry = build_normal_geometry(lambda x: 1 + 3 * x**2)

    def step_and_flip(state):
        trajectory = take_step(scheme, geometry, state[:1], state[1:], 1.0)
        return jnp.concatenate([trajectory.point.position, -trajectory.momentum]), trajectory.is_valid

    apply_involution = jit(lambda states: jax.lax.map(step_and_flip, states))
    start = rng.standard_normal((20_000, 2))
    start[:, 1] *= np.sqrt(1 + 3 * start[:, 0] ** 2)
    end, is_valid = jax.device_get(apply_involution(start))
    reverse, is_reverse_valid = jax.device_get(apply_involution(end))
    assert 0.3 < is_valid.mean() < 1, "this step must be long enough for some solves to fail"
    # The check does not refine its root, so a step at a fold of the equation can pass it.
    is_reversible = is_reverse_valid & (np.abs(reverse - start).max(1) < 1e-3)
    assert np.mean(~is_reversible[is_valid]) < 1e-3
    differences = [apply_involution(start + h)[0] - apply_involution(start - h)[0] for h in 1e-4 * np.eye(2)]
    jacobians = np.stack(differences, -1) / 2e-4
    assert np.quantile(np.abs(np.linalg.det(jacobians[is_valid]) + 1), 0.9) < 1e-3


def test_the_crossing_time_is_the_largest_ratio_of_sd_to_speed(rng):
    def update(state, draw):
        return state._replace(position=draw[0], velocity=draw[1]).update(True), None

    draws = rng.standard_normal((40_000, 2, 3)) * [[1, 30, 100], [1, 5, 100]]
    draws[:20, 0] += 1000  # An initial transient.
    state = jit(lambda draws: jax.lax.scan(update, TrajectoryLengthState.from_dimension(3), draws)[0])(draws)
    assert_allclose(state.crossing_time, 6, rtol=compute_z_threshold() / np.sqrt(len(draws) * 9 / 25))
    jax.tree.map(np.testing.assert_array_equal, jit(TrajectoryLengthState.update)(state, False), state)
