"""The MSE of the sample mean under MALA and HMC, on a Gaussian and a logistic regression (figures 2, 4, 5 and 6)."""

import re
from typing import NamedTuple

import jax
import numpy as np

import srmc
from experiments import figures, runs, tables

BURN_IN_FRACTION = 0.3
EVALUATION_POINT_COUNT = 35  # Per error curve.
MIN_REPORTED_RATIO = 1e-3  # An arm with a lower MSE ratio is reported as divergent.


class Setup(NamedTuple):
    name: str
    model: srmc.Model
    initial_positions: np.ndarray  # One draw of the target per seed.
    true_mean: np.ndarray
    kernel: srmc.Kernel
    gain: float  # c in the history's step size c·n^-ρ.
    step_count: int
    leapfrog_step_count: int = 1  # Per step.

    @property
    def burn_in(self):
        return round(BURN_IN_FRACTION * self.step_count)

    def build_rule(self, alpha, force="shifted", **settings):
        return srmc.Repellence.published(alpha, self.gain, force=force, **settings)


class ErrorCurve(NamedTuple):
    step_counts: np.ndarray  # In leapfrog steps, for HMC.
    squared_errors: np.ndarray  # Of the running mean, averaged over coordinates. Shaped (seed, len(step_counts)).
    disabled_run_count: int  # Runs in which a validity check disabled the repellence.


def gaussian_log_density(x, data):
    return -0.5 * x @ data["precision"] @ x


def logistic_log_density(x, data):
    return jax.nn.log_sigmoid(data["signed_design"] @ x).sum() - 0.5 * x @ x


def generate_setups(quick):
    rng = np.random.default_rng(0)
    seed_count, step_count = (3, 1000) if quick else (40, 10_000)

    covariance = 0.9 + 0.1 * np.eye(20)
    model = srmc.Model(gaussian_log_density, data={"precision": np.linalg.inv(covariance)})
    initial_positions = rng.multivariate_normal(np.zeros(20), covariance, seed_count)
    target = model, initial_positions, np.zeros(20)
    yield Setup("Gaussian, MALA", *target, srmc.MALA(step_size=0.2**0.5), 1.0, step_count)
    if not quick:
        yield Setup("Gaussian, HMC", *target, srmc.HMC(step_size=0.2, steps=20), 1.0, step_count // 20, 20)

    design = rng.normal(size=(200, 10))
    signs = np.sign(design @ rng.normal(size=10) + rng.logistic(size=200))
    model = srmc.Model(logistic_log_density, data={"signed_design": signs[:, None] * design})
    # With control variates, the reference mean has a much lower MCSE than the sample means compared with it.
    reference_fit = srmc.sample(model, np.zeros(10), draws=step_count, repellence=None, seed=0, progress=False)
    initial_positions = reference_fit.draws[0, :: step_count // seed_count][:seed_count]
    target = model, initial_positions, reference_fit.estimate().value
    if not quick:
        yield Setup("Logistic, MALA", *target, srmc.MALA(step_size=0.01**0.5), 0.3, step_count)
    yield Setup("Logistic, HMC", *target, srmc.HMC(step_size=0.025, steps=10), 0.03, step_count // 10, 10)


def measure_error_curve(setup, repellence):
    draws, fits = runs.sample_independent_chains(
        setup.model, setup.initial_positions, repellence, setup.step_count, setup.burn_in, setup.kernel
    )
    draw_counts = np.linspace(0, draws.shape[1], EVALUATION_POINT_COUNT + 1).round().astype(int)[1:]
    running_means = draws.cumsum(1)[:, draw_counts - 1] / draw_counts[:, None]
    return ErrorCurve(
        step_counts=(setup.burn_in + draw_counts) * setup.leapfrog_step_count,
        squared_errors=np.mean((running_means - setup.true_mean) ** 2, 2),
        disabled_run_count=sum(bool(re.search("Repellence (is|was switched) off", fit.verdict)) for fit in fits),
    )


def run_sweep(quick, build_rules):
    """Return an `ErrorCurve` by setup name and arm name. `build_rules(setup)` returns the published rules by label."""
    results = {}
    for setup in generate_setups(quick):
        arms = runs.build_arms(build_rules(setup), quick)
        results[setup.name] = {name: measure_error_curve(setup, repellence) for name, repellence in arms.items()}
    return results


def estimate_mse_ratio(base_curve, arm_curve):
    """Return the final MSE of the base kernel over that of an arm. The standard error is paired by seed."""
    base_errors = base_curve.squared_errors[:, -1]
    arm_errors = arm_curve.squared_errors[:, -1]
    ratio = base_errors.mean() / arm_errors.mean()
    relative_differences = base_errors / base_errors.mean() - arm_errors / arm_errors.mean()
    return srmc.Estimate(ratio, ratio * runs.average_over_seeds(relative_differences).error)


def format_mse_ratio(base_curve, arm_curve):
    ratio = estimate_mse_ratio(base_curve, arm_curve)
    return tables.format_estimate(ratio) if ratio.value > MIN_REPORTED_RATIO else "diverges"


def print_mse_ratios(results):
    arm_names = [name for name in next(iter(results.values())) if name != runs.BASE]
    rows = [
        [name, *(format_mse_ratio(curves[runs.BASE], curves[name]) for curves in results.values())]
        for name in arm_names
    ]
    tables.print_table(["MSE ratio", *results], rows)


def plot_error_curves(axes, curves, seconds_per_step=None):
    """Plot against steps, or against seconds if `seconds_per_step` gives them by arm. Divergent arms are clipped."""
    scales = seconds_per_step or dict.fromkeys(curves, 1)
    scaled_curves = {name: (curve.step_counts * scales[name], curve.squared_errors) for name, curve in curves.items()}
    figures.plot_curves(axes, scaled_curves)
    min_mse = np.nanmin([curve.squared_errors.mean(0).min() for curve in curves.values()])
    max_base_mse = curves[runs.BASE].squared_errors.mean(0).max()
    axes.set(yscale="log", ylim=(min_mse / 2, 4 * max_base_mse))


def report_results(results):
    print_mse_ratios(results)
    figure, (panels,) = figures.create_panels(1, len(results), height=3, width=2.9)
    for axes, (setup_name, curves) in zip(panels, results.items(), strict=True):
        plot_error_curves(axes, curves)
        axes.set(title=setup_name, xlabel="steps")
    panels[0].set_ylabel("squared error of the mean")
    figures.add_legend(figure, panels[0], column_count=4)
    return figure
