"""The components of tempering, with kernels simple enough to have closed-form results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from statistical_assertions import assert_mean, assert_within_mcse

from srmc.energy import RBM
from srmc.estimators.evidence import estimate_log_mean_weight, estimate_log_product
from srmc.modes import mixture
from srmc.tempering import moves, schedule

pytestmark = pytest.mark.usefixtures("use_float64")

# The conjugate model: the prior is N(0, 1), and one observation with value 1 is N(x, 1).
BETAS = (np.arange(5) / 4) ** 5
LOG_EVIDENCE = -1.51551212


def draw_keys(rng, count):
    return jax.random.split(jax.random.key(rng.integers(2**31)), count)


def draw_conjugate_posterior(key, state, beta_index):
    beta = jnp.asarray(BETAS)[beta_index]
    return beta / (1 + beta) + jax.random.normal(key) / jnp.sqrt(1 + beta)


def test_tempered_transition_probability_on_three_states(rng):
    log_ratios = np.array([0.0, -4, 1])
    betas = np.array([0.2, 0.5, 1])

    def get_log_ratio(state):
        return jnp.asarray(log_ratios)[state]

    def run_metropolis_step(key, state, beta):
        direction_uniform, acceptance_uniform = jax.random.uniform(key, (2,))
        proposal = jnp.clip(state + jnp.where(direction_uniform < 0.5, 1, -1), 0, 2)
        is_accepted = jnp.log(acceptance_uniform) < beta * (get_log_ratio(proposal) - get_log_ratio(state))
        return jnp.where(is_accepted, proposal, state)

    def update_state(key, state, beta_index):
        return jnp.where(beta_index == 2, state, run_metropolis_step(key, state, jnp.asarray(betas)[beta_index]))

    def update_at_lowest_beta(key, state):
        state = run_metropolis_step(key, state, betas[0])
        return run_metropolis_step(jax.random.fold_in(key, 1), state, betas[0])

    def estimate_transition_probability(key):
        """From state 0 to state 2."""
        reverse = moves.AnnealingPass(betas, get_log_ratio, update_state, True)
        forward = moves.AnnealingPass(betas, get_log_ratio, update_state, False)
        proposal, reverse_log_weight, forward_log_weight = moves.propose_transition(
            key, jnp.array(0), reverse, update_at_lowest_beta, forward
        )
        return (proposal == 2) * jnp.minimum(1, jnp.exp(reverse_log_weight + forward_log_weight))

    estimates = jax.jit(jax.vmap(estimate_transition_probability))(draw_keys(rng, 200_000))
    assert_mean(np.asarray(estimates), 0.17414567)


def test_swap_and_round_trip_rates_with_independent_draws(rng):
    precisions = np.geomspace(1, 10, 5)
    betas = jnp.asarray((precisions - 1) / 9)
    rejection_rate, round_trip_rate = 0.280130, 0.195575

    def run_swap_round(directions, inputs):
        round_index, key = inputs
        draw_key, acceptance_key = jax.random.split(key)
        log_ratios = -9 * jax.random.exponential(draw_key, (5,)) / precisions
        uniforms = jax.random.uniform(acceptance_key, (4,))
        permutation, acceptance_probabilities = moves.swap_replicas(uniforms, round_index, betas, log_ratios)
        directions, round_trip_count = moves.update_round_trips(directions[permutation])
        return directions, jnp.append(1 - acceptance_probabilities, round_trip_count)

    _, rates = jax.lax.scan(run_swap_round, jnp.zeros(5, int), (jnp.arange(100_100), draw_keys(rng, 100_100)))
    batch_means = np.asarray(rates)[100:].reshape(100, -1, 5).mean(1)
    assert_mean(batch_means, [*[rejection_rate] * 4, round_trip_rate])
    barrier = schedule.compute_cumulative_barrier(np.full(4, rejection_rate))[-1]
    assert barrier == pytest.approx(np.log(10) / 2, rel=0.01)


def test_betas_converge_to_equal_rejection_rates():
    betas = np.linspace(0, 1, 5)
    for _ in range(10):
        # Between bivariate normals of precisions a > b, the rejection rate is (a - b) / (a + b).
        precisions = 1 + 9 * betas
        rejection_rates = np.diff(precisions) / (precisions[1:] + precisions[:-1])
        betas = schedule.space_betas(betas, schedule.compute_cumulative_barrier(rejection_rates), 5, 0.05)
    np.testing.assert_allclose(1 + 9 * betas, np.geomspace(1, 10, 5), rtol=1e-4)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.integers(2, 50), st.floats(1e-12, 10))
def test_betas_increase_for_any_rejection_rates(rejection_rates, temperature_count, beta_scale):
    initial_betas = np.linspace(0, 1, len(rejection_rates) + 1)
    barrier = schedule.compute_cumulative_barrier(np.array(rejection_rates))
    betas = schedule.space_betas(initial_betas, barrier, temperature_count, beta_scale)
    assert (betas[0], betas[-1], len(betas)) == (0, 1, temperature_count)
    assert (np.diff(betas) > 0).all()


@pytest.mark.parametrize(("is_reversed", "expected_bound"), [(False, -1.70423236), (True, -1.38540078)])
def test_annealing_bounds_log_evidence(is_reversed, expected_bound, rng):
    initial_index, sign = (4, -1) if is_reversed else (0, 1)
    annealing = moves.AnnealingPass(
        jnp.asarray(BETAS), lambda x: norm.logpdf(1, x), draw_conjugate_posterior, is_reversed
    )

    def draw_log_weight(key):
        initial_state = draw_conjugate_posterior(jax.random.fold_in(key, 99), None, initial_index)
        return annealing.run(key, initial_state)[1]

    log_weights = np.asarray(jax.jit(jax.vmap(draw_log_weight))(draw_keys(rng, 100_000)))
    assert_mean(sign * log_weights, expected_bound)
    assert_within_mcse(*estimate_log_mean_weight(log_weights), sign * LOG_EVIDENCE)


def test_stepping_stone_estimates_log_evidence(rng):
    betas = BETAS[:-1, None, None]
    draws = betas / (1 + betas) + rng.normal(size=(4, 2, 500)) / np.sqrt(1 + betas)
    weights = np.exp(np.diff(BETAS)[:, None, None] * np.asarray(norm.logpdf(1, draws)))
    assert_within_mcse(*estimate_log_product(weights, np.ones(500)), LOG_EVIDENCE)


def test_mode_jump_is_invariant_with_misspecified_modes(rng):
    approximations = [
        mixture.LaplaceApproximation(np.array([center]), np.eye(1) * sd, np.eye(1) / sd, np.log(sd), log_mass)
        for center, sd, log_mass in [(-1, 0.3, 0), (2, 2, 1), (0, 1, 0)]
    ]
    modes = jax.tree.map(jnp.asarray, mixture.stack_modes(approximations))

    def run_mode_jump(key, position):
        return mixture.jump_between_modes(key, modes, position, lambda x: -x @ x / 2)

    initial_positions = rng.normal(size=(50_000, 1))
    positions, innovations = jax.device_get(jax.jit(jax.vmap(run_mode_jump))(draw_keys(rng, 50_000), initial_positions))
    assert np.mean(positions != initial_positions) > 0.2
    assert_mean(np.c_[positions, positions**2, positions > 1, innovations[:, :3]], [0, 1, 0.158655, 0, 0, 0])


def enumerate_rbm(rbm):
    """Return p(visible), and the matrices p(hidden | visible) and p(visible | hidden)."""
    visible, hidden = (np.array([*itertools.product([0, 1], repeat=size)]) for size in rbm.data["weights"].shape)

    def compute_conditional(probabilities, states):
        return np.where(states, probabilities[:, None], 1 - probabilities[:, None]).prod(2)

    weights = np.exp(-rbm.free_energy(visible))
    hidden_given_visible = compute_conditional(rbm.encode(visible), hidden)
    visible_given_hidden = compute_conditional(rbm.decode(hidden), visible)
    return weights / weights.sum(), hidden_given_visible, visible_given_hidden


def test_rbm_gibbs_eigenvalue_and_transposed_marginal():
    weights = np.array([[2, -1], [-1, 2], [1, 1]])
    visible_bias, hidden_bias = [-0.5, 0, 0.5], [-1, 0.5]
    marginal, hidden_given_visible, visible_given_hidden = enumerate_rbm(RBM(weights, visible_bias, hidden_bias))
    eigenvalues = np.linalg.eigvals(hidden_given_visible @ visible_given_hidden).real
    assert np.sort(eigenvalues)[-2] == pytest.approx(0.30523846)
    hidden_marginal, _, _ = enumerate_rbm(RBM(weights.T, hidden_bias, visible_bias))
    np.testing.assert_allclose(hidden_marginal @ visible_given_hidden, marginal)


def test_the_predicted_barrier_of_a_shift_is_its_length_over_root_pi():
    barrier = schedule.predict_cumulative_barrier(np.array([3.0, -4]), np.ones(2))
    np.testing.assert_allclose(barrier, 5 * schedule.PREDICTED_BETAS / np.sqrt(np.pi))


def test_the_predicted_barrier_grows_with_the_log_of_the_ratio_of_sds():
    barrier = schedule.predict_cumulative_barrier(np.zeros(50), np.full(50, 1e3))
    assert barrier[-1] == pytest.approx(np.sqrt(50 / 2 / np.pi) * np.log(1e6), rel=0.01)
