"""The MCSE accounts for probability mass that the draws have not visited."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings
from scipy import stats
from statistical_assertions import assert_coverage, assert_mean, assert_within_mcse, compute_z_threshold, simulate_ar1

import srmc
from srmc.targets import Target
from srmc.tracing.switches import find_crossings

pytestmark = pytest.mark.usefixtures("fast_compilation")

NORMAL = stats.norm()


def normal_log_density(x):
    return -(x**2) / 2


def banded_log_density(x, band):
    return -(x**2) / 2 + band["height"] * ((x > 1) & (x < band["end"]))


def compute_band_mean(height, start, end):
    excess_ratio = np.expm1(height)
    normalizer = 1 + excess_ratio * (NORMAL.cdf(end) - NORMAL.cdf(start))
    return excess_ratio * (NORMAL.pdf(start) - NORMAL.pdf(end)) / normalizer


def get_estimates(fits, statistic):
    return np.array([fit.summary().iloc[0][[statistic, f"{statistic}_error"]] for fit in fits], float).T


def sample_repeatedly(log_density, run_count, seed, init=0.0, **arguments):
    return [
        call_without_warnings(srmc.sample, log_density, init, seed=run_count * seed + i, **arguments)
        for i in range(run_count)
    ]


@pytest.fixture(scope="module")
def normal_fits(seed):
    return sample_repeatedly(normal_log_density, 30, seed)


def test_mcse_covers_unsampled_gradient_discontinuity(seed):
    fits = sample_repeatedly(lambda x: normal_log_density(x) - 2 * jnp.maximum(x - 3.5, 0), 8, seed)
    value, mcse = get_estimates(fits, "mean")
    assert_within_mcse(value, mcse, -3.08e-4)
    assert mcse.max() < 0.01


@pytest.mark.parametrize(
    ("height", "end", "mean"), [(-30.0, 1.05, -0.0122), (2.0, 1.02, 0.0300), (-30.0, 1.001, -2.4e-4)]
)
def test_narrow_band_disables_control_variates(height, end, mean, seed):
    assert compute_band_mean(height, 1, end) == pytest.approx(mean, rel=0.02)
    fits = sample_repeatedly(banded_log_density, 3, seed, data={"height": height, "end": end})
    assert_within_mcse(*get_estimates(fits, "mean"), mean)
    for fit in fits:
        assert any("control variates are off" in note for note in fit.notes)
        assert fit.estimate().value == pytest.approx(fit.draws.mean())


def is_in_band_by_scan(x):
    def count_exceeded_bounds(total, bound):
        return total + jax.lax.cond(x > bound, lambda: 1, lambda: 0), None

    return jax.lax.scan(count_exceeded_bounds, 0, jnp.array([1.0, 1.002]))[0] == 1


# Equivalent tests of 1 < x < 1.002.
BAND_INDICATORS = {
    "square": lambda x: (x - 1.001) ** 2 < 1e-6,
    "floor": lambda x: jnp.floor(x * 500) == 500,
    "argmax": lambda x: jnp.argmax(jnp.array([1e-3, jnp.abs(x - 1.001)])) == 0,
    "cond in a scan": is_in_band_by_scan,
}


@pytest.mark.parametrize("name", BAND_INDICATORS)
def test_discontinuity_is_located_for_each_primitive(name, rng):
    def log_density(x):
        return normal_log_density(x).sum() - 30.0 * BAND_INDICATORS[name](x[0])

    target = Target.from_model(srmc.Model(log_density, np.zeros(20)))
    draws = rng.normal(size=(256, 20))
    draws[:, 0] += 0.008 * (np.abs(draws[:, 0] - 1.001) < 0.002)  # Move the draws out of the band.
    inner, outer = find_crossings(target.log_density, draws, np.ones(20, bool))[:2]
    if name == "floor":
        # `floor` is discontinuous at every multiple of 1/500, so the nearest crossing need not bound the band.
        assert np.abs(500 * outer[0, 0] % 1 - 0.5) > 0.49
    else:
        assert np.abs(target.evaluate(inner)[0] - target.evaluate(outer)[0]).max() == pytest.approx(30, abs=0.1)


def test_continuous_branch_keeps_control_variates(seed):
    fit = srmc.sample(lambda x: -jnp.where(jnp.abs(x) < 1, x**2 / 2, jnp.abs(x) - 0.5), 0.0, seed=seed)
    assert not any("off" in note for note in fit.notes)


@pytest.mark.usefixtures("optimized_compilation")
def test_laplace_median_has_nonzero_mcse(seed):
    value, mcse = get_estimates(sample_repeatedly(lambda x: -jnp.abs(x), 20, seed), "q50")
    assert_within_mcse(value, mcse, 0)
    assert mcse.min() > 1 / 4000


@pytest.mark.usefixtures("optimized_compilation")
def test_heavy_tail_quantile_coverage(seed):
    value, mcse = get_estimates(sample_repeatedly(lambda x: -2 * jnp.log1p(x**2 / 3), 30, seed), "q95")
    assert_coverage(value, mcse, 2.35336)


@pytest.mark.usefixtures("optimized_compilation")
def test_skewed_target_sd_coverage(seed):
    fits = sample_repeatedly(lambda x: jnp.sum(2 * x - jnp.exp(x)), 4, seed, init=np.zeros(60))
    value, mcse = np.hstack([fit.summary()[["sd", "sd_error"]].to_numpy().T for fit in fits])
    assert np.isfinite(mcse).all()
    assert np.sum(np.abs(value - stats.loggamma(2).std()) < 2 * mcse) >= stats.binom.ppf(1e-5, len(value), 0.92)


def test_stopping_rule_includes_unseen_mass(seed):
    fit = srmc.sample(normal_log_density, 0.0, until=srmc.Precision(5e-4), seed=seed)
    assert fit.draws.size * 5e-4 > np.abs(fit.draws).max()
    assert fit.estimate().error <= 5e-4 * 1.01


@pytest.mark.parametrize("linear_coefficient", [0.0, 1.0])
def test_rare_event_mcse_has_event_scale(normal_fits, linear_coefficient):
    value, mcse = np.transpose(
        [fit.estimate(lambda x: linear_coefficient * x + 1000.0 * (x > 3.5)) for fit in normal_fits]
    )
    assert_within_mcse(value, mcse, 0.2326)
    assert mcse.max() < 5


def test_tracked_or_derived_rare_event_is_covered(seed):
    def compute_loss(x):
        return {"loss": 1000.0 * (x > 4)}

    for argument in "track", "derived":
        summary = srmc.sample(normal_log_density, 0.0, seed=seed, **{argument: compute_loss}).summary()
        assert_within_mcse(*summary.loc["loss", ["mean", "mean_error"]], 1000 * NORMAL.sf(4))


def test_rare_nonnegative_quantity_has_nonnegative_mean(normal_fits):
    value, mcse = np.transpose([fit.estimate(lambda x: jnp.maximum(x - 3.3, 0)) for fit in normal_fits])
    assert value.min() >= 0
    assert_within_mcse(value, mcse, NORMAL.pdf(3.3) - 3.3 * NORMAL.sf(3.3))


@pytest.mark.usefixtures("optimized_compilation")
def test_tail_probability_of_draws_is_unbiased(seed):
    fits = sample_repeatedly(lambda x: normal_log_density(x).sum(), 20, seed, init=np.zeros(60))
    assert not any("Repellence" in note for fit in fits for note in fit.notes)
    fractions = [np.mean(np.abs(fit.draws) > NORMAL.isf(0.005)) for fit in fits]
    assert_mean(fractions, 0.01)
    assert compute_z_threshold(degrees_of_freedom=19) * np.std(fractions) / 20**0.5 < 0.0006, (
        "the test cannot detect a bias of 6%"
    )


def test_swapped_axes_raise(rng):
    draws = np.moveaxis(simulate_ar1(rng, 0.99, (4, 2, 1000)), -1, 0)
    with pytest.raises(srmc.InputError, match="transposed"):
        srmc.estimate(draws, draws, -draws)


def test_many_short_chains_are_accepted(rng):
    draws = simulate_ar1(rng, 0.99, (1000, 4))
    assert_within_mcse(*srmc.estimate(draws, draws, -draws, "plain"), 0)


@pytest.mark.parametrize("method", ["polynomial", "zero_variance"])
def test_misscaled_scores_are_covered_by_mcse(method, rng):
    for draws in rng.normal(size=(10, 4, 2000)):
        assert_within_mcse(*srmc.estimate(draws**2, draws, -0.9 * draws, method), 1)


def test_infinite_variance_gives_sample_mean_and_nan_mcse(rng):
    draws = rng.standard_cauchy((4, 1000))
    value, mcse = srmc.estimate(draws, draws, -2 * draws / (1 + draws**2))
    assert value == pytest.approx(draws.mean())
    assert np.isnan(mcse)


def test_narrow_event_is_covered(normal_fits):
    value, mcse = np.transpose([fit.estimate(lambda x: 1000.0 * ((x > 3.5) & (x < 3.6))) for fit in normal_fits[:6]])
    assert_within_mcse(value, mcse, 1000 * (NORMAL.sf(3.5) - NORMAL.sf(3.6)))


def test_small_disk_is_located(rng):
    def log_density(x):
        return normal_log_density(x).sum() + 8.0 * (jnp.sum((x - 1) ** 2) < 1e-4)

    target = Target.from_model(srmc.Model(log_density, np.zeros(2)))
    crossings = find_crossings(target.log_density, rng.normal(size=(256, 2)), np.ones(2, bool))
    assert np.linalg.norm(crossings.outer[0] - 1) == pytest.approx(0.01, rel=0.01)


def test_tail_probes_do_not_inflate_mcse_of_smooth_function(seed):
    fit = srmc.sample(lambda x: -x, 1.0, support=srmc.positive, seed=seed)
    value, mcse = fit.estimate(lambda x: jnp.exp(x / 4))
    assert_within_mcse(value, mcse, 4 / 3)
    assert mcse < 0.05
