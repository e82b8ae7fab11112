"""The thresholds of the convergence checks, and the quantities that a problem affects."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm
from models import call_without_warnings, get_problem_kinds
from scipy import special, stats
from statistical_assertions import assert_within_mcse, simulate_ar1

import srmc
from benchmarks.reliability.healthy_models import SMOOTH_MODELS, WELL_SPECIFIED_MODELS
from srmc.diagnostics.convergence_checks import check_energy, check_mixing
from srmc.diagnostics.problems import format_headline
from srmc.recording.records import RecordBatch
from srmc.targets.layout import Layout

pytestmark = pytest.mark.usefixtures("fast_compilation")


def find_mixing_problems(series):
    problems = check_mixing(series, series.__getitem__, lambda indices: [f"x[{i}]" for i in indices])
    return [(problem.kind, problem.quantities) for problem in problems]


def test_ess_below_400_reports_quantity(rng):
    series = rng.normal(size=(30, 4, 1000))
    series[7] = simulate_ar1(rng, 0.95, (4, 1000))  # The ESS is 100.
    assert [quantities for _, quantities in find_mixing_problems(series)] == [("x[7]",)]


def test_r_hat_above_threshold_reports_quantities(rng):
    series = rng.normal(size=(30, 4, 1000))
    series[[3, 20], 0] += 0.6  # R-hat is 1.035.
    ((kind, quantities),) = find_mixing_problems(series)
    assert (kind, set(quantities)) == ("disagreement", {"x[3]", "x[20]"})


@pytest.mark.parametrize("shape", [(1, 4, 1000), (500, 4, 1000), (10, 4, 100), (10, 1, 1000), (10, 200, 20)])
def test_false_positive_rate_of_mixing_checks(shape, rng):
    repetition_count = 3 if shape[0] > 100 else 40
    failure_count = sum(bool(find_mixing_problems(simulate_ar1(rng, 0.4, shape))) for _ in range(repetition_count))
    assert failure_count <= stats.binom.isf(1e-4, repetition_count, 1 / 50)


@pytest.mark.parametrize(("correlation", "expected_kinds"), [(0.9, ["low_bfmi"]), (0.8, [])])
def test_bfmi_threshold(correlation, expected_kinds, rng):
    # E-BFMI is 2 (1 - correlation), and the threshold is 0.3.
    records = RecordBatch(simulate_ar1(rng, correlation, (1, 4, 4000)), Layout({"energy": ()}))
    assert [problem.kind for problem in check_energy(records)] == expected_kinds


def test_centered_schools_has_problem_or_correct_tail(seed):
    y, sigma = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)

    def log_density(x):
        prior = norm.logpdf(x["mu"], 0, 5) + cauchy.logpdf(x["tau"], 0, 5)
        return prior + (norm.logpdf(x["theta"], x["mu"], x["tau"]) + norm.logpdf(y, x["theta"], sigma)).sum()

    init = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(8)}
    for seed_offset in range(3):
        fit = call_without_warnings(
            srmc.sample, log_density, init, support={"tau": srmc.positive}, seed=3 * seed + seed_offset
        )
        assert fit.problems or np.mean(fit.draws["tau"] < 0.2) == pytest.approx(0.041, abs=0.02)


@pytest.mark.parametrize("name", ["horseshoe", "Poisson Gaussian process", "cubic logistic regression"])
def test_smooth_density_has_no_discontinuity(name, seed):
    findings = (WELL_SPECIFIED_MODELS | SMOOTH_MODELS)[name].sample(draws=500, seed=seed).result.findings
    assert (findings.discontinuity_location, findings.gradient_mismatch_location) == (None, None)


def test_heavy_tails_affect_only_their_quantities(seed):
    def log_density(x):
        return -jnp.log1p(x["local"] ** 2).sum() + norm.logpdf(x["weight"])

    init = {"local": np.ones(2), "weight": 0.0}
    fit = call_without_warnings(srmc.sample, log_density, init, support={"local": srmc.positive}, seed=seed)
    (problem,) = fit.problems
    assert (problem.kind, set(problem.quantities)) == ("heavy_tails", {"local[0]", "local[1]"})
    assert "Do not rely" not in fit.verdict
    assert_within_mcse(*fit.summary().loc["weight", ["mean", "mean_error"]], 0)


def test_problem_is_picklable_pair():
    problem = srmc.Problem("few_draws", "Take more.", ["tau"])
    assert dict([problem]) == {"few_draws": "Take more."}
    assert pickle.loads(pickle.dumps(problem)).quantities == ("tau",)
    assert "Do not rely" in format_headline([problem, srmc.Problem("divergences", "")])


@pytest.mark.parametrize(("concentration", "direction"), [(20.0, np.pi), (1.0, 2.0)])
def test_periodic_parameter_has_circular_summary(concentration, direction, seed):
    def log_density(angle, data):
        return data["concentration"] * jnp.cos(angle - data["direction"])

    data = {"concentration": concentration, "direction": direction}
    support = srmc.periodic(-np.pi, np.pi)
    fit = call_without_warnings(srmc.sample, log_density, 3.0, data=data, support=support, seed=seed)
    assert not get_problem_kinds(fit)
    row = fit.summary().iloc[0]
    assert -np.pi <= row["mean"] <= np.pi
    assert row["mean"] == fit.estimate().value
    period_offset = 2 * np.pi * np.round((row["mean"] - direction) / (2 * np.pi))
    sd = np.sqrt(-2 * np.log(special.i1(concentration) / special.i0(concentration)))
    quantiles = direction + period_offset + stats.vonmises(concentration).ppf([0.05, 0.5, 0.95])
    columns = ["mean", "sd", "q5", "q50", "q95"]
    mcses = row[[f"{column}_error" for column in columns]].to_numpy()
    assert_within_mcse(row[columns], mcses, [direction + period_offset, sd, *quantiles])
