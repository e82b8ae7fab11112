from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from compiled import jit
from statistical_assertions import assert_mean, assert_within_mcse

import srmc
from srmc.kernels import Density, metropolis
from srmc.kernels.base import TrajectoryTuning

NORMAL = Density(jax.value_and_grad(models.standard_normal))
KERNEL_TYPES = [srmc.NUTS, srmc.HMC, srmc.MALA, srmc.RandomWalk, srmc.ULA, srmc.UnderdampedLangevin]


@dataclass(frozen=True, kw_only=True)
class UniformWalk(srmc.Kernel):
    """A user-defined kernel."""

    target_accept: float = 0.35

    def step(self, key, state, density):
        proposal_key, acceptance_key = jax.random.split(key)
        position = state.point.position
        proposal = density.at(position + state.step_size * jax.random.uniform(proposal_key, position.shape, minval=-1))
        log_ratio = density.value(proposal) - density.value(state.point)
        return metropolis(jax.random.uniform(acceptance_key), state, proposal, log_ratio)


def run_chain(kernel, density, start, step_count, seed, rate=0.0):
    """Run a user-defined loop, with `init`, `step` and `tune` all inside one jit."""

    def take_step(state, key):
        state, info = kernel.step(key, state, density)
        return kernel.tune(state, info, rate, kernel.target_accept), (state, info)

    def run_steps(key):
        return jax.lax.scan(take_step, kernel.init(density.at(start)), jax.random.split(key, step_count))[1]

    return jax.device_get(jit(run_steps)(jax.random.key(seed)))


@pytest.mark.parametrize(
    ("kernel", "variance"),
    [
        (srmc.ULA(step_size=0.5), 1 / (1 - 0.5 / 2)),
        (srmc.UnderdampedLangevin(step_size=1.2), 1 / (1 - 1.2**2 / 4)),
        (srmc.UnderdampedLangevin(step_size=0.8, friction=0.5), 1 / (1 - 0.8**2 / 4)),
    ],
)
def test_an_unadjusted_kernel_has_its_known_stationary_variance(use_float64, kernel, variance, seed):
    states, _ = run_chain(kernel, NORMAL, np.zeros(20_000), 60, seed)
    assert_mean(states.point.position[-1] ** 2, variance)


@pytest.mark.parametrize("kernel_type", KERNEL_TYPES)
def test_tuning_reaches_the_target_acceptance_in_the_users_jit(kernel_type, seed):
    kernel = kernel_type(target_accept=0.9)
    narrow = Density(jax.value_and_grad(lambda x: models.standard_normal(2 * x)))  # HMC is exact for a unit sd.
    states, info = run_chain(kernel, narrow, jnp.ones(50), 3000, seed, rate=0.2)
    assert states.point.position.dtype == np.float32
    # The updates sum to the change in the log step size, so this tolerance allows that to change 50-fold.
    assert info.acceptance[1000:].mean() == pytest.approx(0.9, abs=0.01)


def test_a_fixed_step_size_is_not_tuned_and_equals_the_proposal_sd(use_float64, seed):
    flat_density = Density(lambda x: (0 * x.sum(), 0 * x))
    states, _ = run_chain(srmc.MALA(step_size=0.3), flat_density, np.zeros(5000), 2, seed, rate=1.0)
    assert states.step_size.tolist() == [0.3, 0.3]
    assert_mean(np.diff(states.point.position, axis=0)[0] ** 2, 0.09)


@pytest.mark.parametrize("kernel_type", [srmc.HMC, srmc.MALA, srmc.RandomWalk, srmc.ULA, srmc.UnderdampedLangevin])
def test_a_proposal_with_a_nan_density_is_rejected(kernel_type, seed):
    density = Density(jax.value_and_grad(lambda x: -jnp.sum(jnp.sqrt(x) ** 4)))
    states, info = run_chain(kernel_type(step_size=0.5), density, jnp.ones(1), 300, seed)
    assert np.all(states.point.position > 0)
    assert np.isnan(info.proposal.log_density).any()
    assert np.isfinite(info.acceptance).all()


@pytest.mark.parametrize(("kernel", "refresh_count"), [(srmc.HMC(), 2.0), (srmc.NUTS(), None), (srmc.MALA(), None)])
def test_the_reported_gradient_count_equals_the_evaluation_count(kernel, refresh_count):
    calls = []

    def evaluate_and_count(x):
        jax.debug.callback(lambda x: calls.append(x), x)
        return NORMAL.value_and_score(x)

    state = kernel.init(NORMAL.at(jnp.ones(2)))._replace(
        step_size=0.2, tuning=TrajectoryTuning(momentum_refresh_count=refresh_count)
    )
    _, info = jit(lambda key: kernel.step(key, state, Density(evaluate_and_count)))(jax.random.key(0))
    jax.effects_barrier()
    assert len(calls) == info.gradients


@pytest.mark.parametrize("kernel_type", [srmc.NUTS, srmc.MALA, UniformWalk])
def test_an_adjusted_kernel_matches_the_true_moments(kernel_type, seed):
    fit = models.sample(kernel=kernel_type(), draws=4000, seed=seed)
    table = fit.summary()
    assert_within_mcse(table["mean"], table["mean_error"], models.MEANS)
    assert_within_mcse(table["sd"], table["sd_error"], models.SDS)


@pytest.mark.parametrize("kernel_type", [srmc.ULA, srmc.UnderdampedLangevin])
def test_an_unadjusted_kernel_adds_a_note_about_bias(kernel_type, seed):
    fit = models.sample(kernel=kernel_type(), draws=4000, seed=seed)
    assert any("unadjusted" in note for note in fit.notes)
    # The scores of a normal are exact control variates for its mean, even under bias.
    np.testing.assert_allclose(fit.estimate().value["mu"], models.MEANS[:2], atol=1e-6)


@pytest.mark.parametrize(
    ("kernel_type", "name", "value"),
    [
        *((srmc.MALA, "step_size", value) for value in (0, -1, np.nan, np.inf, "0.1", True)),
        *((srmc.NUTS, "target_accept", value) for value in (0, 1, 80, None)),
        (srmc.NUTS, "max_depth", 0),
        (srmc.HMC, "steps", 0),
        (srmc.HMC, "steps", 2.5),
        (srmc.UnderdampedLangevin, "friction", 0),
    ],
)
def test_an_invalid_argument_raises_input_error(kernel_type, name, value):
    with pytest.raises(srmc.InputError, match=name):
        kernel_type(**{name: value})
