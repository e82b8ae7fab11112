"""The tree of NUTS. `test_invariance.py` checks its stationary distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statistical_assertions import assert_mean

import srmc
from srmc.kernels import Density
from srmc.kernels.nuts import _push_leaf, _Span

pytestmark = pytest.mark.usefixtures("use_float64")

CHAIN_COUNT, DIMENSION = 200, 200
# A standard normal with a hard boundary in its first coordinate.
DENSITY = Density(jax.value_and_grad(lambda x: jnp.where(x[0] < 10, -0.5 * x @ x, jnp.nan)))


@jax.jit
def step_chains(seed, positions, step_size):
    def step_chain(key, position):
        return srmc.NUTS().step(key, srmc.NUTS().init(DENSITY.at(position))._replace(step_size=step_size), DENSITY)

    return jax.vmap(step_chain)(jax.random.split(jax.random.key(seed), CHAIN_COUNT), positions)


@pytest.fixture
def positions(rng):
    return rng.standard_normal((CHAIN_COUNT, DIMENSION))


@pytest.mark.parametrize("step_size", [0.1, 0.204, 0.42])
def test_a_trajectory_lasts_at_most_about_one_period(step_size, positions, seed):
    state, info = jax.device_get(step_chains(seed, positions, step_size))
    assert info.gradients.max() * step_size < 1.05 * 2 * np.pi
    assert info.gradients.mean() * step_size > 0.9 * np.pi
    assert not info.divergent.any()
    assert_mean(-state.point.log_density, DIMENSION / 2)
    # E-BFMI needs the Hamiltonian at the selected point, whose kinetic part is chi-squared / 2.
    assert_mean(info.energy + state.point.log_density, DIMENSION / 2)


def test_the_proposal_is_the_point_with_the_largest_energy_error(positions, seed):
    state, info = jax.device_get(step_chains(seed, positions, 0.42))
    # On a normal target, leapfrog's energy error is proportional to the change in the log density.
    initial = -0.5 * np.sum(positions**2, 1)
    largest, selected = (np.abs(point.log_density - initial) for point in (info.proposal, state.point))
    assert np.all(largest >= selected - 1e-9)
    assert np.mean(largest > selected + 1e-9) > 0.5


def test_the_proposal_is_the_point_of_divergence(positions, seed):
    positions[:, 0] = -20
    state, info = jax.device_get(step_chains(seed, positions, 0.1))
    assert info.divergent.any()
    np.testing.assert_array_equal(np.isnan(info.proposal.log_density), info.divergent)
    assert np.all(info.proposal.position[info.divergent, 0] >= 10)
    assert np.all(state.point.position[:, 0] < 10)
    assert np.isfinite([info.acceptance, info.energy]).all()


def has_u_turn(momenta):
    """Stan's criterion, recursively, for a power of two of leaves."""
    if not (half := len(momenta) // 2):
        return False
    spans = momenta, momenta[: half + 1], momenta[half - 1 :]
    is_turning = any(np.any(span[[0, -1]] @ span.sum(0) <= 0) for span in spans)
    return is_turning or has_u_turn(momenta[:half]) or has_u_turn(momenta[half:])


def test_the_stack_matches_the_recursive_criterion(rng):
    def push_leaf(stack, leaf):
        stack, _, is_turning = _push_leaf(stack, *leaf)
        return stack, is_turning

    def check_leaves(momenta):
        leaves = jnp.arange(16, dtype=jnp.int32), momenta
        return jax.lax.scan(push_leaf, _Span(*jnp.zeros((3, 5, 3))), leaves)[1].any()

    momenta = np.cumsum(rng.standard_normal((500, 16, 3)), 1) + 2 * rng.standard_normal((500, 1, 3))
    expected = [has_u_turn(leaves) for leaves in momenta]
    assert 0.1 < np.mean(expected) < 0.9
    np.testing.assert_array_equal(jax.jit(jax.vmap(check_leaves))(momenta), expected)
