"""Figure 2: the MSE of the sample mean at several α, against steps and against seconds."""

import sys
import time

import numpy as np

from experiments import command, figures, means, runs, tables

ALPHAS = 0.5, 1, 2, 5


def build_rules(setup):
    return {f"α = {alpha}": setup.build_rule(alpha) for alpha in ALPHAS}


def measure_seconds_per_step(setup, repellence, repeat_count):
    """Return the marginal time of one step of one chain, per repeat. It excludes compilation and the checks."""

    def time_run(step_count):
        start_time = time.perf_counter()
        runs.sample_independent_chains(
            setup.model, setup.initial_positions[:1], repellence, step_count, setup.burn_in, setup.kernel
        )
        return time.perf_counter() - start_time

    time_run(setup.step_count)  # Compile.
    extra_seconds = [time_run(6 * setup.step_count) - time_run(setup.step_count) for _ in range(repeat_count)]
    extra_step_count = 5 * setup.step_count * setup.leapfrog_step_count
    return np.array(extra_seconds) / extra_step_count


def measure_timings(quick):
    """Return the seconds per step by setup name and arm name. They do not depend on α, so only one is timed."""
    repeat_count = 2 if quick else 10
    timings = {}
    for setup in means.generate_setups(quick):
        arms = runs.build_arms({"": setup.build_rule(ALPHAS[0])})
        timings[setup.name] = {
            name: measure_seconds_per_step(setup, repellence, repeat_count) for name, repellence in arms.items()
        }
    return timings


def run_experiment(options):
    return means.run_sweep(options.quick, build_rules), measure_timings(options.quick)


def report_results(results):
    curves_by_setup, timings = results
    means.print_mse_ratios(curves_by_setup)
    rows = [
        [name, *(tables.format_mean(1e6 * seconds_by_arm[name]) for seconds_by_arm in timings.values())]
        for name in next(iter(timings.values()))
    ]
    tables.print_table(["µs per step", *timings], rows)
    disabled_run_counts = [curves[runs.DEFAULT].disabled_run_count for curves in curves_by_setup.values()]
    tables.print_table(["Seeds", *curves_by_setup], [["default disabled", *disabled_run_counts]])

    figure, grid = figures.create_panels(2, len(curves_by_setup), width=2.9)
    for (step_axes, time_axes), (setup_name, curves) in zip(grid.T, curves_by_setup.items(), strict=True):
        seconds_per_step = {name: timings[setup_name][name.partition(",")[0]].mean() for name in curves}
        means.plot_error_curves(step_axes, curves)
        means.plot_error_curves(time_axes, curves, seconds_per_step)
        step_axes.set(title=setup_name, xlabel="steps")
        time_axes.set(xlabel="seconds")
    for axes in grid[:, 0]:
        axes.set_ylabel("squared error of the mean")
    figures.add_legend(figure, grid[0, 0])
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
