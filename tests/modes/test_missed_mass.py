"""Mass that the draws lack is reported, at any dimension, whenever it would change a reported value."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from models import call_without_warnings, get_problem_kinds
from scipy import stats

import srmc

STANDARD_MAIN_COMPONENT = {"main_mean": 0.0, "main_sd": 1.0}


def mixture_log_density(x, data):
    """Coordinates are independent normals within each of two components."""
    first = jnp.log1p(-data["weight"]) + norm.logpdf(x, data["main_mean"], data["main_sd"]).sum()
    return jnp.logaddexp(first, jnp.log(data["weight"]) + norm.logpdf(x, data["mean"], data["sd"]).sum())


def sample_mixture(dimension, weight, mean, sd, seed, axes=slice(1)):
    data = {"weight": weight, "mean": np.zeros(dimension), "sd": np.ones(dimension), **STANDARD_MAIN_COMPONENT}
    data["mean"][axes], data["sd"][axes] = mean, sd
    return call_without_warnings(srmc.sample, mixture_log_density, np.zeros(dimension), data=data, seed=seed)


def assert_missed_mass(fit, expected_mass):
    assert "missed_mode" in get_problem_kinds(fit), fit
    assert fit.result.findings.missed_regions[0].mass == pytest.approx(expected_mass, rel=0.3)


@pytest.mark.parametrize("weight", [0.015, 0.001])
def test_a_minor_mode_is_reported_and_increases_the_mcse(weight, seed):
    fit = sample_mixture(1, weight, 10, 1, seed)
    assert_missed_mass(fit, weight)
    row = fit.summary().iloc[0]
    assert abs(row["mean"] - 10 * weight) < 2 * row["mean_error"]
    assert abs(row["sd"] - np.sqrt(1 + 100 * weight * (1 - weight))) < 2 * row["sd_error"]


def test_a_negligible_mode_is_not_reported(seed):
    fit = sample_mixture(1, 1e-7, 12, 1, seed)
    assert fit.result.findings.missed_regions
    assert not fit.problems


def test_a_mode_in_one_of_129_coordinates_is_reported_for_that_coordinate(seed):
    fit = sample_mixture(129, 0.5, 16, 1, seed, axes=slice(70, 71))
    assert_missed_mass(fit, 0.5)
    assert [problem.quantities for problem in fit.problems] == [("x[70]",)]
    assert "x[70] = 16" in fit.problems[0].message
    assert "only affects x[70]" in fit.verdict


def test_a_mode_of_another_width_in_all_129_coordinates_is_reported(seed):
    assert_missed_mass(sample_mixture(129, 0.3, 3, 1.5, seed, axes=slice(None)), 0.3)


@pytest.mark.parametrize(("dimension", "axes"), [(1, slice(1)), (129, slice(1)), (129, slice(None))])
def test_a_wide_component_is_sampled_or_reported(dimension, axes, seed):
    fit = sample_mixture(dimension, 0.05, 0, 100, seed, axes)
    row = fit.summary().iloc[0]
    assert fit.problems or abs(row["sd"] - 22.4) < 5 * row["sd_error"]


@pytest.mark.parametrize("has_other_parameter", [False, True])
def test_the_mirror_image_of_a_curved_mode_is_reported_with_its_mass(has_other_parameter, seed):
    """With y ~ N(a·b, 0.1²) and b ~ N(0, 1), only the prior N(0.5, 1) of a tells the two signs apart."""
    y = np.linspace(-1, 2, 6)

    def log_density(x, data):
        a, b, other = x[0], x[1:-1], x[-1]
        prior = norm.logpdf(a, 0.5) + norm.logpdf(b).sum() + norm.logpdf(other, data["other_mean"])
        return prior + norm.logpdf(y, a * b, 0.1).sum()

    data = {"other_mean": 20.0 * has_other_parameter}
    starts = np.tile(np.r_[1, y, data["other_mean"]], (4, 1))
    fit = call_without_warnings(srmc.sample, log_density, starts=starts, data=data, seed=seed)
    grid = np.linspace(-6, 6, 1200)
    weights = stats.norm.pdf(grid, 0.5) * stats.norm.pdf(y, 0, np.hypot(grid, 0.1)[:, None]).prod(1)
    assert_missed_mass(fit, weights[grid < 0].sum() / weights.sum())


@pytest.mark.parametrize("init", [0.0, 0.6])
def test_a_spike_is_reported_with_its_mass(init, seed):
    """The posterior of x given 0.6 ~ N(x, 0.3²), under equal prior weights on N(0, 1e-4²) and N(0, 1)."""
    slab = {"main_mean": 0.5505, "main_sd": 0.2873}
    data = {"weight": 1 - 0.3539 / 0.5505, "mean": np.zeros(1), "sd": np.full(1, 1e-4), **slab}
    fit = call_without_warnings(srmc.sample, mixture_log_density, np.full(1, init), data=data, seed=seed)
    assert_missed_mass(fit, 1 - 0.3539 / 0.5505)
    value, mcse = fit.estimate()
    assert abs(value[0] - 0.3539) < 2 * mcse[0]


@pytest.mark.parametrize("seed_offset", range(4))
def test_a_spike_that_only_unstable_trajectories_reach_is_not_silently_missed(seed_offset, seed):
    fit = sample_mixture(40, 0.15, -0.5, 0.004, seed + seed_offset)
    row = fit.summary().iloc[0]
    median = norm.ppf(0.35 / 0.85)
    assert fit.problems or abs(row["q50"] - median) < 4 * row["q50_error"]


@pytest.mark.parametrize("seed_offset", range(4))
@pytest.mark.parametrize(("start", "end", "height"), [(5.5, 100.0, 16.0), (1.0, 1.00001, 12.0), (1.0, 1.000001, 14.0)])
def test_mass_behind_a_discontinuity_is_reported(start, end, height, seed_offset, seed):
    def log_density(x, data):
        return -(x**2) / 2 + data["height"] * ((x > data["start"]) & (x < data["end"]))

    fit = call_without_warnings(
        srmc.sample, log_density, 0.0, data={"start": start, "end": end, "height": height}, seed=seed + seed_offset
    )
    assert set(get_problem_kinds(fit)) & {"missed_mode", "disagreement", "frozen"}


def test_a_narrow_mode_among_the_draws_is_reported(seed):
    fit = sample_mixture(5, 0.5, 1, 0.2, seed, axes=slice(None))
    assert set(get_problem_kinds(fit)) & {"missed_mode", "missed_mass", "disagreement", "frozen"}


def test_the_search_supports_discrete_parameters(seed):
    def log_density(x):
        return (
            mixture_log_density(x["mu"], {"weight": 0.1, "mean": 12.0, "sd": 1.0, **STANDARD_MAIN_COMPONENT})
            + 0.5 * x["bit"]
        )

    fit = call_without_warnings(
        srmc.sample, log_density, {"mu": 0.0, "bit": 0}, support={"bit": srmc.binary}, seed=seed
    )
    assert_missed_mass(fit, 0.1)


def test_a_callback_that_raises_far_from_the_draws_does_not_end_the_run(seed):
    def value_and_gradient(x):
        if abs(x) > 15:
            raise OverflowError("math range error")
        return -(x**2) / 2, -x

    assert not srmc.sample(srmc.from_callable(value_and_gradient, True), 0.0, draws=300, seed=seed).problems
