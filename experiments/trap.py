"""Figure 1: the time that Langevin dynamics takes to escape a narrow mode, with and without the tilted gradient."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from matplotlib.figure import Figure

import srmc
from experiments import command, figures, runs, tables

INITIAL_POSITION = np.array([-2.0, 0.0])  # The center of the narrow mode.
ESCAPE_THRESHOLD = 0.0  # A chain has escaped once its first coordinate exceeds this.
TRUE_ESCAPED_MASS = 0.2 * 0.97725  # The mass above the threshold: the broad mode's weight times Φ(2).
NARROW_MODE_RADIUS = 0.4  # The first panel shows the last step within this distance before the escape.
KERNEL = srmc.ULA(step_size=0.01)
ALPHA, GAIN, DECAY = 1.53, 0.1, 0.6
PUBLISHED_RULE = srmc.Repellence.published(ALPHA, GAIN, DECAY)
ESCAPE_STEP_COUNT = 4000
BURN_IN = 200
X_LIMITS, Y_LIMITS = (-3.5, 4), (-2.5, 2.5)


def log_density(x):
    narrow = jnp.log(0.8) + norm.logpdf(x, INITIAL_POSITION, 0.18).sum()
    broad = jnp.log(0.2) + norm.logpdf(x, -INITIAL_POSITION).sum()
    return jnp.logaddexp(narrow, broad)


def tilted_log_density(x, history):
    return log_density(x) - ALPHA * history @ jax.grad(log_density)(x)


def is_escaped(draws):
    return draws[..., 0] > ESCAPE_THRESHOLD


def sample_chains(repellence, seed_count, step_count):
    initial_positions = np.tile(INITIAL_POSITION, (seed_count, 1))
    draws, _ = runs.sample_independent_chains(log_density, initial_positions, repellence, step_count, BURN_IN, KERNEL)
    return draws


def compute_weight_errors(draws):
    """Return the absolute error of the running fraction of draws above `ESCAPE_THRESHOLD`."""
    running_fractions = is_escaped(draws).cumsum(-1) / np.arange(1, draws.shape[-2] + 1)
    return np.abs(running_fractions - TRUE_ESCAPED_MASS)


def find_first_escape(seed_count):
    """Return the trajectory of the first published chain that escapes, as in the paper, and its history per step."""
    settings = {"kernel": KERNEL, "repellence": PUBLISHED_RULE, "warmup": 0, "seed": 0, "progress": False}
    starts = np.tile(INITIAL_POSITION, (seed_count, 1))
    trajectories, scores = srmc.sample(log_density, starts=starts, draws=ESCAPE_STEP_COUNT, **settings).unconstrained
    chain_index = is_escaped(trajectories).any(1).argmax()
    histories = [np.zeros(2)]
    for step, score in enumerate(scores[chain_index], 1):
        step_size = GAIN * (step + 1) ** -DECAY
        histories.append(histories[-1] + step_size * (score - histories[-1]))
    return trajectories[chain_index], np.array(histories[1:])


def run_experiment(options):
    escape_seed_count, weight_seed_count, gradient_budget = (4, 2, 12_000) if options.quick else (400, 20, 100_000)
    costs = np.geomspace(1000, gradient_budget, 40).round()
    escape_masks, weight_errors = {}, {}
    for name, repellence in runs.build_arms({"": PUBLISHED_RULE}).items():
        draws = sample_chains(repellence, escape_seed_count, ESCAPE_STEP_COUNT)
        escape_masks[name] = np.maximum.accumulate(is_escaped(draws), 1)
        min_gradients_per_step = 2 if name == runs.PUBLISHED else 1
        draws = sample_chains(repellence, weight_seed_count, gradient_budget // min_gradients_per_step)
        draw_indices = (costs // min_gradients_per_step).astype(int) - BURN_IN - 1
        weight_errors[name] = compute_weight_errors(draws)[:, draw_indices]

    settings = {"kernel": srmc.MALA(), "tempering": srmc.ParallelTempering(jumps=False)}
    tempering_errors = []
    for seed in range(weight_seed_count):
        fit = runs.sample_with_budget(
            gradient_budget, log_density, starts=INITIAL_POSITION[None], seed=seed, **settings
        )
        errors = compute_weight_errors(fit.draws[0])
        tempering_errors.append(runs.get_values_at_costs(costs, runs.compute_cumulative_cost(fit), errors))
    weight_errors[runs.TEMPERING] = np.array(tempering_errors)
    return escape_masks, costs, weight_errors, find_first_escape(escape_seed_count)


def evaluate_on_grid(function, history, column_count, row_count):
    """Return the x and y of a grid over the panel, and `function(point, history)` at each point."""
    x, y = np.meshgrid(np.linspace(*X_LIMITS, column_count), np.linspace(*Y_LIMITS, row_count))
    evaluate_points = jax.jit(jax.vmap(jax.vmap(lambda point: function(point, history))))
    return x, y, np.asarray(evaluate_points(np.stack([x, y], -1)))


def plot_gradient_field(axes, trajectory, history):
    """Plot the trajectory, the density tilted by `history`, and the tilted and untilted gradients."""
    x, y, log_densities = evaluate_on_grid(tilted_log_density, history, 150, 100)
    axes.contourf(x, y, log_densities, np.arange(-16, 5, 2), cmap="Greys", alpha=0.35, extend="both")
    axes.plot(*trajectory.T, color=figures.PUBLISHED_COLORS[0], linewidth=0.5)
    for plotted_history, color in [(np.zeros(2), "#555555"), (history, figures.PUBLISHED_COLORS[2])]:
        x, y, gradients = evaluate_on_grid(jax.grad(tilted_log_density), plotted_history, 16, 11)
        arrows = gradients / np.maximum(np.linalg.norm(gradients, axis=-1, keepdims=True), 5)
        axes.quiver(x, y, *np.moveaxis(arrows, -1, 0), color=color, scale=19, width=0.005, zorder=3)
    axes.set(xlim=X_LIMITS, ylim=Y_LIMITS, xticks=[], yticks=[], title=f"step {len(trajectory)}")


def select_plotted_steps(trajectory):
    """Return the step at which the chain leaves the narrow mode, the step of its escape, and the last step."""
    escape_step = max(int(is_escaped(trajectory).argmax()), 2)
    reversed_distances = np.linalg.norm(trajectory[escape_step::-1] - INITIAL_POSITION, axis=1)
    departure_step = max(1, escape_step - int(np.argmax(reversed_distances < NARROW_MODE_RADIUS)))
    return departure_step, escape_step, len(trajectory)


def report_results(results):
    escape_masks, costs, weight_errors, (trajectory, histories) = results
    rows = [
        [
            name,
            tables.format_mean(100 * escape_masks[name][:, -1]) if name in escape_masks else "",
            tables.format_mean(errors[:, -1]),
        ]
        for name, errors in weight_errors.items()
    ]
    header = ["", f"% escaped in {ESCAPE_STEP_COUNT:,} steps", f"Weight error at {costs[-1]:,.0f} gradients"]
    tables.print_table(header, rows)

    figure = Figure((10, 5.6), layout="constrained")
    field_figure, curve_figure = figure.subfigures(2, height_ratios=[2.4, 3.2])
    for axes, step in zip(field_figure.subplots(1, 3), select_plotted_steps(trajectory), strict=True):
        plot_gradient_field(axes, trajectory[:step], histories[step - 1])
    escape_axes, weight_axes = map(figures.style_axes, curve_figure.subplots(1, 2))
    steps = np.arange(BURN_IN, ESCAPE_STEP_COUNT)
    figures.plot_curves(escape_axes, {name: (steps, 100 * mask) for name, mask in escape_masks.items()})
    figures.plot_curves(weight_axes, {name: (costs, errors) for name, errors in weight_errors.items()})
    escape_axes.set(xlabel="steps", ylabel="% of runs escaped")
    weight_axes.set(xlabel="gradients", ylabel="error of the broad mode's weight", xscale="log", yscale="log")
    figures.add_legend(figure, weight_axes)
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
