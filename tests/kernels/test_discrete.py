"""Every discrete kernel, with and without repellence, against enumeration."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from compiled import jit
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean, assert_within_mcse

import srmc
from benchmarks.discrete.exact import enumerate_states
from srmc.kernels import Point
from srmc.kernels.discrete import DiscreteDensity

KERNELS = [srmc.Gibbs(), srmc.GWG(), srmc.DiscreteMALA()]
for_each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
REPELLED_CASES = [(kernel, srmc.Repellence()) for kernel in KERNELS]
PAIR_POTENTIALS = np.array([[0.4, -0.9, 0.2], [1.1, 0.0, -0.5], [-0.3, 0.6, 0.8]])


def parametrize_cases(*cases):
    return pytest.mark.parametrize(("kernel", "repellence"), cases, ids=lambda value: type(value).__name__)


def binary_log_density(x):
    value = x[0] * x[1] - 1.5 * x[1] * x[2] + jnp.sin(x @ jnp.array([1.0, 0.5, -1, 2])) - 0.3 * x[3]
    return jnp.where(x[0] + x[2] + x[3] > 2.5, -jnp.inf, value)


def categorical_log_density(x):
    return jnp.where(x[0, 2] * x[1, 0] > 0.5, -jnp.inf, x[0] @ PAIR_POTENTIALS @ x[1] + 0.5 * x[0, 1] ** 3)


def assert_matches_enumeration(fit, states, probabilities):
    def compute_indicators(x):
        return (x == states).all(1)

    assert fit.problems == []
    is_visited = (fit.draws[:, :, None] == states).all(-1)
    assert not is_visited[..., probabilities == 0].any()
    value, mcse = fit.estimate(compute_indicators)
    assert_within_mcse(value[probabilities > 0], mcse[probabilities > 0], probabilities[probabilities > 0])
    # Also test the sample mean, since control variates could correct a biased kernel.
    assert_mean(is_visited[..., probabilities > 0].mean(1), probabilities[probabilities > 0])


@parametrize_cases(*REPELLED_CASES, (srmc.Gibbs(), None))
def test_binary_variables_match_enumeration(kernel, repellence, seed):
    fit = srmc.sample(
        binary_log_density, np.zeros(4), support=srmc.binary, kernel=kernel, repellence=repellence, chains=32, seed=seed
    )
    assert_matches_enumeration(fit, *enumerate_states(binary_log_density, (4,)))


@parametrize_cases(*REPELLED_CASES, (srmc.DiscreteMALA(), None))
def test_categorical_variables_match_enumeration(kernel, repellence, seed):
    support = srmc.categorical(3, one_hot=True)
    fit = srmc.sample(
        categorical_log_density, [0, 0], support=support, kernel=kernel, repellence=repellence, chains=32, seed=seed
    )
    assert_matches_enumeration(fit, *enumerate_states(lambda x: categorical_log_density(jax.nn.one_hot(x, 3)), (2,), 3))


def mixed_log_density(x):
    """y given z is normal with sd 1 + z[1] / 2 around z[0] - z[1], and z = (1, 1) has zero probability."""
    z, sd = x["z"], 1 + x["z"][1] / 2
    value = -0.5 * ((x["y"] - z[0] + z[1]) / sd) ** 2 - jnp.log(sd) + np.log(2) * z[0]
    return jnp.where(z.sum() > 1.5, -jnp.inf, value)


@parametrize_cases((srmc.Gibbs(), srmc.Repellence()), (srmc.GWG(), None), (srmc.DiscreteMALA(), srmc.Repellence()))
def test_a_mixed_target_matches_its_closed_form(kernel, repellence, seed):
    arguments = {"kernel": {"z": kernel}, "repellence": repellence, "draws": 4000, "seed": seed}
    fit = srmc.sample(mixed_log_density, {"y": 0.0, "z": [0, 0]}, support={"z": srmc.binary}, **arguments)
    assert fit.problems == []
    assert_within_mcse(*fit.estimate(lambda x: jnp.r_[x["z"], x["y"], x["y"] ** 2]), [0.5, 0.25, 0.25, 2.0625])


def test_a_lookup_table_needs_no_gradient(seed):
    fit = srmc.sample(
        lambda x: jnp.asarray(PAIR_POTENTIALS)[x[0], x[1]], [0, 0], support=srmc.categorical(3), chains=32, seed=seed
    )
    assert fit.draws.dtype.kind == "i"
    assert_matches_enumeration(fit, *enumerate_states(lambda x: jnp.asarray(PAIR_POTENTIALS)[x[0], x[1]], (2,), 3))


@pytest.mark.parametrize("kernel", [*KERNELS, srmc.GWG(proposals=2)], ids=repr)
def test_the_chain_is_aperiodic_on_uniform_binary_variables(kernel, seed):
    fit = srmc.sample(lambda x: 0 * x.sum(), starts=np.zeros((4, 2)), support=srmc.binary, kernel=kernel, seed=seed)
    assert_within_mcse(*fit.estimate(lambda x: x[0] == x[1]), 0.5)


@dataclass(frozen=True, kw_only=True)
class UncorrectedGWG(srmc.GWG):
    """Omits the Hastings correction."""

    def _compute_log_proposal_probability(self, logits, one_hot, proposed):
        return 0.0


def run_invariance_test(kernel, rng):
    """Step from exact draws, where the proposal is asymmetric. Return the p-value, drifts and innovations."""
    states, probabilities = enumerate_states(lambda x: categorical_log_density(jax.nn.one_hot(x, 3)), (2,), 3)
    density, count = DiscreteDensity(lambda one_hot: categorical_log_density(one_hot.T)), 20_000

    def step(key, start):
        one_hot = jax.nn.one_hot(start, 3, axis=0)
        state, info = kernel.step(key, kernel.init(Point(one_hot, 0.0, one_hot)), density)
        return state.point.position.argmax(0) @ jnp.array([3, 1]), state.point.score, info.innovation

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), count)
    ends, drifts, innovations = jax.device_get(jit(jax.vmap(step))(keys, rng.choice(states, count, p=probabilities)))
    observed = np.bincount(ends, minlength=9)[probabilities > 0]
    return stats.chisquare(observed, count * probabilities[probabilities > 0]).pvalue, drifts, innovations


@pytest.mark.usefixtures("use_float64")
@for_each_kernel
def test_a_step_is_invariant_with_zero_mean_drift_and_innovation(kernel, rng):
    p_value, drifts, innovations = run_invariance_test(kernel, rng)
    assert p_value > FALSE_POSITIVE_RATE
    assert_mean(np.c_[drifts, innovations], 0)


@pytest.mark.usefixtures("use_float64")
def test_the_invariance_test_rejects_an_incorrect_kernel(rng):
    assert run_invariance_test(UncorrectedGWG(proposals=3), rng)[0] < FALSE_POSITIVE_RATE


@pytest.mark.parametrize("score", ["ratio", "relaxed"])
def test_the_published_rule_is_exact_only_with_the_ratio_score(score, seed):
    def log_density(x):
        return 0.8 * x[0] * x[1] + 0.5 * x[2] - 0.3 * x[0]

    repellence = srmc.Repellence.published(0.3, score=score)
    arguments = {"support": srmc.binary, "kernel": srmc.GWG(proposals=1), "repellence": repellence, "draws": 8000}
    fit = models.call_without_warnings(srmc.sample, log_density, np.zeros(3), seed=seed, **arguments)
    states, probabilities = enumerate_states(log_density, (3,))
    if score == "ratio":
        assert fit.problems == []
        assert_within_mcse(*fit.estimate(), probabilities @ states)
    else:
        assert "repellence" in models.get_problem_kinds(fit)
    for x, value in itertools.islice(zip(fit.draws[0], fit.stats["log_density"][0], strict=True), 20):
        assert value == pytest.approx(log_density(x))


def test_gwg_is_unbiased_where_the_gradient_mispredicts_a_flip(seed):
    fit = srmc.sample(
        lambda x: 2 * x[0] - 3 * x[0] * x[1] ** 2 + x[1],
        np.zeros(2),
        support=srmc.binary,
        kernel=srmc.GWG(),
        draws=20_000,
        seed=seed,
    )
    assert_within_mcse(*fit.estimate(lambda x: x[0] == x[1]), 2 / (2 + np.e + np.e**2))
