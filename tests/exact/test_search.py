import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from statistical_assertions import (
    FALSE_POSITIVE_RATE,
    assert_coverage,
    assert_mean,
    assert_within_mcse,
    compute_z_threshold,
)

import srmc
from benchmarks.exact import Quadrature, build_cauchy_regression, build_multimodal_problem
from srmc.exact import BrokenBound, OutOfBudget, astar, gaussian, lipschitz, os_star, search
from srmc.exact.bounds import Bound
from srmc.exact.budget import EvaluationBudget
from srmc.exact.measures import Uniform
from srmc.exact.partition import Partition

parametrize_samplers = pytest.mark.parametrize("sampler", [astar, os_star])
DRAW_COUNT = 20_000
TWO_PI = 2 * np.pi
# For the density exp(sin x) on [0, 2π]: log Z, E sin x, and the mean trial count under the constant bound 1.
SINE_LOG_EVIDENCE, SINE_MEAN, SINE_REJECTION_TRIAL_COUNT = 2.07379142, 0.44638997, 2.14703


def compute_gaussian_log_density(x, data):
    return data["offset"] - jnp.sum((x - data["center"]) ** 2) / (2 * data["sd"] ** 2)


def assert_distribution(result, distribution, log_evidence):
    assert stats.kstest(result.draws[:, 0], distribution.cdf).pvalue > FALSE_POSITIVE_RATE
    assert_within_mcse(*result.log_evidence, log_evidence, degrees_of_freedom=1000)


def test_draws_and_evidence_match_quadrature_on_a_multimodal_density(seed):
    problem, quadrature = build_multimodal_problem(3)
    for sampler in astar, os_star:
        result = sampler(*problem, draws=DRAW_COUNT, seed=seed)
        assert result.draws.shape == (DRAW_COUNT, 3)
        assert quadrature.compute_p_value(result.draws) > FALSE_POSITIVE_RATE
        assert_within_mcse(*result.log_evidence, quadrature.log_evidence, degrees_of_freedom=1000)
        # The first draws come from the coarsest envelope, and consecutive draws from one batch.
        assert quadrature.compute_p_value(result.draws[: DRAW_COUNT // 10]) > FALSE_POSITIVE_RATE
        assert stats.spearmanr(result.draws[1:, 0], result.draws[:-1, 0]).pvalue > FALSE_POSITIVE_RATE
    assert quadrature.compute_p_value(result.draws * 0.97) < FALSE_POSITIVE_RATE  # The test has power.


@parametrize_samplers
@pytest.mark.parametrize("bound", [None, lipschitz(1), lambda low, high: 1.0])
def test_each_bound_type_gives_the_expected_evidence_and_mean(sampler, bound, seed):
    result = sampler(jnp.sin, 0, TWO_PI, bound=bound, draws=DRAW_COUNT, seed=seed)
    assert_within_mcse(*result.log_evidence, SINE_LOG_EVIDENCE, degrees_of_freedom=1000)
    assert_mean(np.sin(result.draws), SINE_MEAN)


def run_single_draw_searches(run_search, compute_bound, rng, count=1000):
    """Yield the point, log time and evaluation count of searches for one draw of exp(sin x), in NumPy for speed."""
    bound = Bound(lambda low, high: (compute_bound(low[:, 0], high[:, 0]), None), "")
    low, high = np.zeros(1), np.full(1, TWO_PI)
    for _ in range(count):
        budget = EvaluationBudget.from_arguments(None, 1, "")
        partition = Partition(lambda x: np.sin(x[:, 0]), bound, Uniform(), low, high, budget, rng)
        points, log_time = run_search(partition, 1)
        yield points[0, 0], log_time, budget.density_evaluation_count


def compute_sine_maximum(low, high):
    return np.maximum(np.sin(np.clip(np.pi / 2, low, high)), np.sin(high))


@pytest.mark.parametrize("run_search", [search.run_astar, search.run_os_star])
def test_single_draw_is_exact_and_its_value_is_gumbel(run_search, rng):
    x, log_times, evaluations = np.transpose(list(run_single_draw_searches(run_search, compute_sine_maximum, rng)))
    assert Quadrature(lambda x: jnp.sin(x[0]), [0], [TWO_PI], 20).compute_p_value(x[:, None]) > FALSE_POSITIVE_RATE
    assert stats.kstest(-log_times, stats.gumbel_r(SINE_LOG_EVIDENCE).cdf).pvalue > FALSE_POSITIVE_RATE
    # Sequential A*, which splits at the trial point, averages 1.76.
    assert evaluations.mean() < 1.76 + compute_z_threshold() * stats.sem(evaluations) < SINE_REJECTION_TRIAL_COUNT


def test_astar_with_a_constant_bound_costs_the_same_as_rejection_sampling(rng):
    runs = run_single_draw_searches(search.run_astar, lambda low, high: np.ones(len(low)), rng)
    assert_mean([evaluations for *_, evaluations in runs], SINE_REJECTION_TRIAL_COUNT)


def test_evidence_interval_has_nominal_coverage_with_three_draws(rng):
    seeds = rng.integers(2**32, size=100)
    runs = [astar(jnp.sin, 0, TWO_PI, bound=lipschitz(1), draws=3, seed=seed).log_evidence for seed in seeds]
    assert_coverage(*np.transpose(runs), SINE_LOG_EVIDENCE)
    assert_mean(np.array(runs)[:, 0], SINE_LOG_EVIDENCE)


@pytest.mark.parametrize(
    ("sampler", "center", "sd", "prior_sd"),
    # Near the prior mean, far in each tail, and much narrower than the prior.
    [(astar, 1.0, 0.5, 2.0), (os_star, 300.0, 0.5, 2.0), (astar, -300.0, 0.5, 2.0), (os_star, 3.0, 1e-6, 1e6)],
)
def test_gaussian_prior_gives_the_conjugate_posterior(sampler, center, sd, prior_sd, seed):
    data, marginal_sd = {"center": center, "sd": sd, "offset": 0.0}, np.hypot(sd, prior_sd)
    result = sampler(compute_gaussian_log_density, prior=gaussian(-1, prior_sd), data=data, draws=DRAW_COUNT, seed=seed)
    posterior = stats.norm((center * prior_sd**2 - sd**2) / marginal_sd**2, sd * prior_sd / marginal_sd)
    assert_distribution(result, posterior, stats.norm(-1, marginal_sd).logpdf(center) + np.log(sd * np.sqrt(TWO_PI)))


def test_prior_can_be_truncated_in_some_coordinates(seed):
    domain, prior = ([40, -np.inf], np.inf), gaussian([0, 5], [1, 2])
    result = astar(lambda x: 0.0, *domain, prior=prior, bound=lambda low, high: 1.0, draws=DRAW_COUNT, seed=seed)
    assert_distribution(result, stats.truncnorm(40, np.inf), special.log_ndtr(-40))
    assert stats.kstest(result.draws[:, 1], stats.norm(5, 2).cdf).pvalue > FALSE_POSITIVE_RATE


@parametrize_samplers
@pytest.mark.parametrize(("sd", "half_width", "offset"), [(1e-7, 1e7, 0.0), (1.0, 50, 1e9), (1.0, 50, -1e9)])
def test_draws_are_exact_at_extreme_scales_and_offsets(sampler, sd, half_width, offset, seed):
    data = {"center": 0.3, "sd": sd, "offset": offset}
    result = sampler(compute_gaussian_log_density, -half_width, half_width, data=data, draws=DRAW_COUNT, seed=seed)
    assert_distribution(result, stats.norm(0.3, sd), offset + np.log(sd * np.sqrt(TWO_PI)))


def test_very_large_initial_bound_loses_no_precision(seed):
    def compute_bound(low, high):
        return jnp.where(high - low > 1, 1e200, 1.0)

    result = astar(jnp.sin, 0, TWO_PI, bound=compute_bound, draws=DRAW_COUNT, seed=seed)
    assert_within_mcse(*result.log_evidence, SINE_LOG_EVIDENCE, degrees_of_freedom=1000)
    assert_mean(np.sin(result.draws), SINE_MEAN)


@parametrize_samplers
def test_density_can_be_zero_beyond_a_curved_discontinuity(sampler, seed):
    """The density is x₀² on a half disk, so r⁴ is uniform. The excluded branch is NaN for x₀ < 0."""

    def compute_log_density(x):
        return jnp.where((x @ x < 1) & (x[0] > 0), 2 * jnp.log(x[0]), -jnp.inf)

    result = sampler(compute_log_density, [-0.7, -1], [1, 1], draws=DRAW_COUNT, seed=seed)
    assert stats.kstest(np.sum(result.draws**2, 1) ** 2, "uniform").pvalue > FALSE_POSITIVE_RATE
    assert_within_mcse(*result.log_evidence, np.log(np.pi / 8), degrees_of_freedom=1000)


def test_concentrated_posterior_needs_under_a_tenth_of_the_evaluations_of_rejection_sampling(seed):
    log_density, _ = build_cauchy_regression(100)
    quadrature = Quadrature(log_density, [-0.5, 0.5], [2.5, 3.5], cells=30, nodes=4)  # ±10 sds.
    with jax.enable_x64(True):
        evaluate = jax.jit(log_density)
        max_log_density = -optimize.minimize(lambda x: -float(evaluate(x)), [1, 2], method="Nelder-Mead").fun
    result = astar(log_density, [-10, -10], [10, 10], draws=10_000, seed=seed)
    assert quadrature.compute_p_value(result.draws) > FALSE_POSITIVE_RATE
    assert result.evaluations < 10_000 * 400 * np.exp(max_log_density - quadrature.log_evidence) / 10


@given(st.floats(-1e3, 1e3), st.floats(1e-6, 1e2), st.integers(1, 50), st.integers(0, 2**32))
def test_draws_are_in_the_domain_and_reproducible(low, width, draw_count, seed):
    first, second = (astar(jnp.sin, low, low + width, draws=draw_count, seed=seed) for _ in range(2))
    assert first.draws.shape == (draw_count, 1)
    assert ((low <= first.draws) & (first.draws <= low + width)).all()
    assert (first.draws == second.draws).all()
    assert first.log_evidence == second.log_evidence


def test_draws_are_float64_and_jax_configuration_is_unchanged(seed):
    draws = astar(jnp.sin, 0, TWO_PI, seed=seed).draws
    assert type(draws) is np.ndarray
    assert draws.dtype == np.float64
    assert not jax.config.jax_enable_x64


@parametrize_samplers
def test_violated_bound_raises_broken_bound_with_the_point(sampler, seed):
    with pytest.raises(BrokenBound, match=r"violated at x = \[") as exception_info:
        sampler(jnp.sin, 0, TWO_PI, bound=lambda low, high: 0.9, seed=seed)
    assert np.sin(exception_info.value.point[0]) > 0.9
    with pytest.raises(BrokenBound, match="Increase the Lipschitz constant"):
        sampler(jnp.sin, 0, TWO_PI, bound=lipschitz(0.9), seed=seed)


def test_lipschitz_bound_raises_if_a_cell_center_has_zero_density():
    with pytest.raises(BrokenBound, match="-inf, so it has no Lipschitz"):
        astar(lambda x: jnp.log(jnp.abs(x)), -1, 1, bound=lipschitz(100))


@parametrize_samplers
def test_exhausted_budget_raises_out_of_budget(sampler, seed):
    with pytest.raises(OutOfBudget, match="max_evaluations=500 was reached") as exception_info:
        sampler(jnp.sin, 0, TWO_PI, draws=1000, seed=seed, max_evaluations=500)
    assert 500 <= exception_info.value.missing <= 1000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"low": 7}, "low must be below high"),
        ({"low": [0, 0], "high": [1, 1, 1]}, "low has 2, high has 3"),
        ({"high": np.inf}, "must be finite, unless"),
        ({"high": "1"}, "high must be a real number"),
        ({"high": np.inf, "prior": gaussian()}, "bounded domain"),
        ({"prior": stats.norm()}, "prior must be"),
        ({"bound": 1.0}, "bound must be"),
        ({"bound": lambda low, high: None}, "must return a scalar"),
        ({"bound": lambda low, high: max(low[0], 0.5)}, "The bound cannot be compiled"),
        ({"bound": lambda low, high: np.nan}, "The bound is NaN"),
        ({"bound": lambda low, high: -np.inf}, "entire domain"),
        ({"bound": lambda low, high: jnp.where(low > 0, 1, np.inf)}, r"No finite bound .* from \[0.0\]"),
        ({"bound": lambda low, high: np.inf}, "No finite bound"),
        ({"log_density": lambda x: jnp.sqrt(-x)}, "is nan at x ="),
        ({"log_density": lambda x: x[1]}, "out of bounds"),
        ({"log_density": np.sin}, "cannot be compiled"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10**13}, "GB"),
        ({"seed": -1}, "seed must be"),
        ({"max_evaluations": 0}, "max_evaluations must be"),
    ],
)
def test_invalid_arguments_raise_input_error(overrides, message):
    with pytest.raises(srmc.InputError, match=message):
        astar(**{"log_density": jnp.sin, "low": 0, "high": TWO_PI, "bound": lipschitz(1), "seed": 0} | overrides)


@pytest.mark.parametrize("build", [lambda: lipschitz(-1), lambda: lipschitz(np.inf), lambda: gaussian(0, 0)])
def test_invalid_bound_and_prior_parameters_raise_input_error(build):
    with pytest.raises(srmc.InputError, match="must be"):
        build()


def test_outer_broadcast_warns():
    column, y = np.ones((3, 1)), np.zeros(3)
    with pytest.warns(srmc.SamplingWarning, match="broadcast to"):
        astar(lambda x: -jnp.sum((y - column * x) ** 2), 0, 1, bound=lambda low, high: 0.0, draws=1)
