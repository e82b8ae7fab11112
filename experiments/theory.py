"""The theorem: variance against α, asymptotic normality, constant memory, and two violations of its conditions."""

import sys
import tracemalloc
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import srmc
from experiments import command, figures, runs, tables

KERNEL = srmc.MALA(step_size=1.0)
DIMENSION = 4
OFFSET = 100  # In the history's step size (n + 100)^-ρ. It keeps the first steps stable at a large α.
REFERENCE_ALPHA = 10  # For the measurements that do not vary α.
BURN_IN = 200
GUIDE_COLOR = "#8a8f98"


class Results(NamedTuple):
    alphas: np.ndarray
    step_count: int
    errors_by_decay: dict[float, np.ndarray]  # Scaled errors, shaped (α, seed, coordinate).
    errors_by_arm: dict[str, dict[int, np.ndarray]]  # Scaled errors by step count, shaped (seed, coordinate).
    memory_step_counts: list[int]
    peak_megabytes: dict[str, list[float]]
    violations: dict[str, dict[str, tuple[np.ndarray, list[str]]]]  # `measure_violation` by target and arm.


def normal_log_density(x):
    return -0.5 * x @ x


def half_normal_log_density(x):
    return jnp.where(x > 0, -0.5 * x**2, -jnp.inf).sum()


def log_gamma_log_density(x):
    return jnp.sum(x - jnp.exp(x))


# The log density, true mean and α of each target that violates a condition of the theorem.
VIOLATING_TARGETS = {
    "Half-normal: hard boundary": (half_normal_log_density, np.sqrt(2 / np.pi), 3),
    "Log-gamma: improper tilted density": (log_gamma_log_density, special.digamma(1), 10),
}


def build_rule(alpha, decay=1.0):
    return srmc.Repellence.published(alpha, decay=decay, offset=OFFSET)


def measure_scaled_errors(repellence, seed_count, step_count):
    """Return √n times the error of the sample mean (seed, coordinate), for stationary chains on a standard normal."""
    initial_positions = np.random.default_rng(0).normal(size=(seed_count, DIMENSION))
    burn_in = BURN_IN if isinstance(repellence, srmc.Repellence) else 0
    draws, _ = runs.sample_independent_chains(
        normal_log_density, initial_positions, repellence, step_count + burn_in, burn_in, KERNEL
    )
    return np.sqrt(step_count) * draws.mean(1)


def measure_peak_megabytes(repellence, step_count, **settings):
    """Return the peak allocation of Python and NumPy. XLA's buffers are not traced, but their size is constant."""
    settings |= {"kernel": KERNEL, "repellence": repellence, "chains": 1, "warmup": 200, "seed": 0, "progress": False}
    srmc.sample(normal_log_density, np.zeros(DIMENSION), draws=100, **settings)  # Compile.
    tracemalloc.start()
    srmc.sample(normal_log_density, np.zeros(DIMENSION), draws=step_count, **settings)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def measure_violation(log_density, true_mean, repellence, seed_count, step_count):
    """Return the error of the running mean (seed, draw), and the kinds of the reported problems."""
    initial_positions = np.ones((seed_count, 1))
    draws, fits = runs.sample_independent_chains(
        log_density, initial_positions, repellence, step_count, BURN_IN, KERNEL
    )
    running_means = draws[..., 0].cumsum(1) / np.arange(1, draws.shape[1] + 1)
    problem_kinds = sorted({problem.kind for fit in fits for problem in fit.problems})
    return running_means - true_mean, problem_kinds


def run_experiment(options):
    seed_count, step_count = (4, 500) if options.quick else (50, 10_000)
    alphas = [REFERENCE_ALPHA] if options.quick else [0.1, 0.3, 1, 3, REFERENCE_ALPHA, 30, 100, 300, 1000]
    decays = [1.0] if options.quick else [1.0, 0.6]
    errors_by_decay = {
        decay: np.array([measure_scaled_errors(build_rule(alpha, decay), seed_count, step_count) for alpha in alphas])
        for decay in decays
    }

    arms = runs.build_arms({"": build_rule(REFERENCE_ALPHA)})
    step_counts = step_count // 4, step_count, 4 * step_count
    errors_by_arm = {
        name: {count: measure_scaled_errors(repellence, seed_count, count) for count in step_counts}
        for name, repellence in arms.items()
    }

    memory_step_counts = [1000, 4000] if options.quick else [1000, 10_000, 100_000, 400_000]
    peak_megabytes = {
        name: [measure_peak_megabytes(repellence, count, track=lambda x: x) for count in memory_step_counts]
        for name, repellence in arms.items()
    }
    peak_megabytes[f"{runs.DEFAULT}, storing all draws"] = [
        measure_peak_megabytes(srmc.Repellence(), count) for count in memory_step_counts
    ]

    violations = {}
    for title, (log_density, true_mean, alpha) in VIOLATING_TARGETS.items():
        violations[title] = {
            name: measure_violation(log_density, true_mean, repellence, min(seed_count, 20), step_count)
            for name, repellence in runs.build_arms({"": build_rule(alpha, 0.6)}).items()
        }
        if options.quick:
            break
    return Results(
        np.array(alphas), step_count, errors_by_decay, errors_by_arm, memory_step_counts, peak_megabytes, violations
    )


def estimate_variance(scaled_errors):
    """Return n times the variance of the sample mean, from `scaled_errors` (..., seed, coordinate)."""
    return runs.average_over_seeds(np.mean(scaled_errors**2, -1).T)


def report_variance(axes, results):
    alphas = results.alphas
    arm_variances = {
        name: estimate_variance(errors[results.step_count]).value for name, errors in results.errors_by_arm.items()
    }
    variances_by_decay = {decay: estimate_variance(errors) for decay, errors in results.errors_by_decay.items()}
    predicted_variances = arm_variances[runs.BASE] / (1 + 2 * alphas)
    rows = [["theory", *(f"{variance:.2g}" for variance in predicted_variances)]]
    for decay, variances in variances_by_decay.items():
        rows.append([f"ρ = {decay:g}", *map(tables.format_estimate, zip(*variances, strict=True))])
    tables.print_table(["n·variance at α", *(f"{alpha:g}" for alpha in alphas)], rows)

    for (decay, variances), color in zip(variances_by_decay.items(), figures.PUBLISHED_COLORS[2:], strict=False):
        axes.errorbar(alphas, *variances, color=color, marker=".", label=f"{runs.PUBLISHED}, ρ = {decay:g}")
    axes.plot(alphas, arm_variances[runs.BASE] / (2 * alphas), "--", color=GUIDE_COLOR, label="O(1/α)")
    for name in runs.BASE, runs.DEFAULT:
        axes.axhline(arm_variances[name], color=figures.ARM_COLORS[name], label=name)
    axes.set(title="Variance of the mean", xlabel="α", ylabel="n × variance")
    axes.set(xscale="log", yscale="log", ylim=(1e-3, 20))


def report_normality(axes, errors_by_arm):
    rows = []
    for name, color in figures.assign_colors(errors_by_arm).items():
        errors_by_step_count = errors_by_arm[name]
        sorted_errors = np.sort(errors_by_step_count[max(errors_by_step_count)], None)
        standardized_errors = sorted_errors / np.sqrt(np.mean(sorted_errors**2))
        quantiles = stats.norm.ppf((np.arange(len(sorted_errors)) + 0.5) / len(sorted_errors))
        axes.plot(quantiles, standardized_errors, ".", color=color, markersize=3, label=name)
        variances = map(estimate_variance, errors_by_step_count.values())
        rows.append([name, *map(tables.format_estimate, variances), f"{stats.shapiro(sorted_errors).pvalue:.2f}"])
    header = ["n·variance at n", *(f"{count:,}" for count in errors_by_arm[runs.BASE]), "Shapiro-Wilk p"]
    tables.print_table(header, rows)
    axes.axline((0, 0), slope=1, color=GUIDE_COLOR, linewidth=0.8)
    axes.set(title="Errors over seeds", xlabel="normal quantile", ylabel="standardized error")


def report_memory(axes, step_counts, peak_megabytes):
    rows = [[name, *(f"{peak:.1f}" for peak in peaks)] for name, peaks in peak_megabytes.items()]
    tables.print_table(["MB at n", *(f"{count:,}" for count in step_counts)], rows)
    for name, peaks in peak_megabytes.items():
        arm_name, _, variant = name.partition(",")
        color = figures.assign_colors([arm_name])[arm_name]
        axes.loglog(step_counts, peaks, ".--" if variant else ".-", color=color, label=name)
    axes.set(title="Peak memory", xlabel="steps", ylabel="MB")


def report_violations(panels, violations):
    rows = []
    for axes, (title, results_by_arm) in zip(panels, violations.items(), strict=False):
        curves = {}
        for name, (errors, problem_kinds) in results_by_arm.items():
            curves[name] = np.arange(errors.shape[1]), errors
            rows.append([title, name, tables.format_mean(errors[:, -1]), ", ".join(problem_kinds)])
        figures.plot_curves(axes, curves)
        axes.set(title=title, xlabel="steps", ylabel="error of the mean")
    tables.print_table(["Target", "Arm", "Error of the mean", "Problems reported"], rows)


def report_results(results):
    figure, grid = figures.create_panels(2, 3, height=3)
    variance_axes, normality_axes, memory_axes = grid[0]
    report_variance(variance_axes, results)
    report_normality(normality_axes, results.errors_by_arm)
    report_memory(memory_axes, results.memory_step_counts, results.peak_megabytes)
    report_violations(grid[1], results.violations)
    for axes in grid.flat:
        if axes.has_data():
            axes.legend(fontsize=7, loc="lower left" if axes is variance_axes else "best")
        else:
            axes.remove()
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
