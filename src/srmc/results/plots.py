"""Figures of a fit. This module is imported on first use, since Matplotlib is optional and slow to load.

The constants are choices of layout and style.
"""

from collections.abc import Collection, Iterable

import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.errors import InputError
from srmc.results.plot_data import (
    RunningEstimate,
    Series,
    compute_plot_range,
    compute_running_estimates,
    get_series,
    is_discrete,
)
from srmc.results.plot_selection import DEFAULT_PLOT_COUNT, Quantity, select_quantities
from srmc.results.rows import convert_to_list
from srmc.results.summary import make_printable
from srmc.validation import require_choice

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.ticker import MaxNLocator, NullLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots and reports need Matplotlib: pip install matplotlib", name=error.name) from error

COLUMN_TITLES = {
    "marginals": "Draws, with the estimated mean",
    "traces": "Trace of each chain",
    "running": "Estimate ± 2 MCSE; sample mean in gray",
}
KINDS = (*COLUMN_TITLES, "pairs")
PRIMARY_COLOR, BASELINE_COLOR, WARNING_COLOR = "#1f6fb2", "#8a8f98", "#d62728"
CHAIN_COLORS = ("#1f6fb2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#555555", "#9467bd")
MAX_TRACE_DRAW_COUNT, MAX_SCATTER_DRAW_COUNT, BIN_COUNT = 1000, 4000, 40
MAX_ECDF_POINT_COUNT = 200
MAX_LABEL_LENGTH, LABEL_SUFFIX_LENGTH = 18, 8  # In characters. A longer label is shortened in its middle.
MAX_LOG_AXIS_RATIO = 0.02  # Of the ends of a positive range, below which a pair plot uses a log axis.
JITTER_HALF_WIDTH = 0.3  # Of discrete values in a pair plot, in levels.
COLUMN_INCHES, ROW_INCHES, PAIR_INCHES, MIN_PAIR_GRID_INCHES = 3.6, 1.25, 1.5, 2.5
COLUMN_MARGIN_INCHES, ROW_MARGIN_INCHES, PAIR_MARGIN_INCHES = 0.6, 0.7, 0.8


def plot_fit(diagnosis: Diagnosis, names: str | Iterable[str] | None, kinds: str | Iterable[str] | None) -> Figure:
    """Validate the arguments of `Fit.plot`, and return a figure that pyplot manages."""
    from matplotlib import pyplot

    kinds = KINDS if kinds is None else convert_to_list(kinds)
    if not kinds:
        raise InputError(f"kinds must contain at least one of {', '.join(KINDS)}, got none.")
    for kind in kinds:
        require_choice("kinds", kind, KINDS)
    quantities = select_quantities(diagnosis, names)
    if set(kinds) == {"pairs"} and not select_pair_quantities(quantities):
        raise InputError("kinds='pairs' needs at least two non-constant quantities.")
    return draw_panels(pyplot.figure(), quantities, kinds)


def draw_panels(figure: Figure, quantities: list[Quantity], kinds: Collection[str]) -> Figure:
    """Draw a row of panels for each quantity, and the pair plots below those."""
    columns = [kind for kind in COLUMN_TITLES if kind in kinds]
    pair_quantities = select_pair_quantities(quantities) if "pairs" in kinds else []
    width = COLUMN_INCHES * len(columns) + COLUMN_MARGIN_INCHES
    heights = [ROW_INCHES * len(quantities) + ROW_MARGIN_INCHES] if columns else []
    if pair_quantities:
        pair_size = max(PAIR_INCHES * (len(pair_quantities) - 1), MIN_PAIR_GRID_INCHES) + PAIR_MARGIN_INCHES
        width = max(width, pair_size)
        heights.append(pair_size)
    figure.set_size_inches(width, sum(heights))
    figure.set_layout_engine("constrained")
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    with np.errstate(all="ignore"):
        if columns:
            _draw_rows(subfigures[0], quantities, columns)
        if pair_quantities:
            _draw_pairs(subfigures[-1], pair_quantities)
    return figure


def select_pair_quantities(quantities: list[Quantity]) -> list[Quantity]:
    """Return the first `DEFAULT_PLOT_COUNT` non-constant quantities, or none if there is no pair of them."""
    varying = [
        quantity
        for quantity, values in zip(quantities, get_series(quantities).values, strict=True)
        if len(np.unique(values[np.isfinite(values)])) > 1
    ]
    return varying[:DEFAULT_PLOT_COUNT] if len(varying) > 1 else []


def draw_score_errors(figure: Figure, steps: np.ndarray, errors: np.ndarray, chain_count: int) -> Figure:
    """Plot the convergence of the mean score to zero, with the rate of independent draws as a baseline."""
    figure.set_size_inches(6, 3)
    figure.set_layout_engine("constrained")
    axes = _style_axes(figure.subplots())
    axes.loglog(steps, errors, color=PRIMARY_COLOR, label="this run")
    axes.loglog(steps, (chain_count * steps) ** -0.5, "--", color=BASELINE_COLOR, label="independent draws")
    axes.set(xlabel="draws per chain", ylabel="mean score, in sds")
    axes.legend(frameon=False)
    axes.tick_params(which="minor", labelsize=7)
    return figure


def draw_predictive_check(figure: Figure, name: str, observed: np.ndarray, replicates: np.ndarray) -> Figure:
    """Plot the empirical distribution function of the observations over that of each replicate."""
    figure.set_size_inches(6, 3)
    figure.set_layout_engine("constrained")
    axes = _style_axes(figure.subplots())
    styles: list[dict] = [{"color": PRIMARY_COLOR, "alpha": 0.15, "linewidth": 1}] * len(replicates) + [
        {"color": "black"}
    ]
    for values, style in zip([*replicates, observed], styles, strict=True):
        values = np.sort(values[np.isfinite(values)]).astype(float)
        ranks = np.linspace(0, len(values) - 1, min(len(values), MAX_ECDF_POINT_COUNT)).astype(int)
        axes.step(values[ranks], (ranks + 1) / max(len(values), 1), where="post", **style)
    axes.legend([axes.lines[-1], axes.lines[0]], ["observed", "posterior predictive"], frameon=False)
    axes.set_xlabel(make_printable(name), parse_math=False, usetex=False)
    axes.set_ylabel("cumulative fraction")
    return figure


def _draw_rows(subfigure: SubFigure, quantities: list[Quantity], columns: list[str]) -> None:
    grid = subfigure.subplots(len(quantities), len(columns), squeeze=False)
    for row, quantity, running in zip(grid, quantities, compute_running_estimates(quantities), strict=True):
        series = get_series([quantity])
        for axes, kind in zip(row, columns, strict=True):
            _draw_panel(_style_axes(axes), kind, series, running)
        row[0].set_ylabel(_format_label(quantity), parse_math=False, usetex=False)
    for top, bottom, kind in zip(grid[0], grid[-1], columns, strict=True):
        top.set_title(COLUMN_TITLES[kind], fontsize=9)
        bottom.set_xlabel("" if kind == "marginals" else "draws per chain", fontsize=9)


def _draw_panel(axes: Axes, kind: str, series: Series, running: RunningEstimate) -> None:
    if not np.isfinite(series.values).any():
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "no finite draw", ha="center", color=WARNING_COLOR)
        return
    if kind == "marginals":
        _draw_marginal(axes, series, np.asarray(running.estimate.value)[-1])
    elif kind == "traces":
        _draw_trace(axes, series)
    else:
        _draw_running_estimate(axes, running)
    axes.locator_params("x", nbins=5)


def _draw_marginal(axes: Axes, series: Series, mean: float) -> None:
    values = series.values[np.isfinite(series.values)]
    if is_discrete(values):
        levels, counts = np.unique(values, return_counts=True)
        axes.bar(levels, counts / len(values), color=PRIMARY_COLOR, alpha=0.45)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        low, high = compute_plot_range(values)
        edges = np.linspace(low, high, BIN_COUNT + 1)
        axes.stairs(np.histogram(values, edges)[0] / len(values), edges, fill=True, color=PRIMARY_COLOR, alpha=0.45)
        axes.set(yticks=[], xlim=(low, high))
    axes.axvline(mean, color=PRIMARY_COLOR)


def _draw_trace(axes: Axes, series: Series) -> None:
    values = series.values[0]
    chain_count, draw_count = values.shape
    # Of many chains, select evenly spaced ranks of the chain means, including both extremes.
    ranks = np.unique(np.linspace(0, chain_count - 1, len(CHAIN_COLORS)).round().astype(int))
    chains = np.sort(np.argsort(values.mean(1))[ranks])
    stride = -(-draw_count // MAX_TRACE_DRAW_COUNT)
    steps = series.stride * np.arange(1, draw_count + 1)
    thinned = values[chains, ::stride]
    if is_discrete(values):
        extent = (0, steps[-1], len(chains) - 0.5, -0.5)
        low, high = values.min(), max(values.max(), values.min() + 1)
        axes.imshow(thinned, "Blues", vmin=low, vmax=high, aspect="auto", interpolation="nearest", extent=extent)
        axes.set_yticks(range(len(chains)), [f"chain {chain}" for chain in chains])
    else:
        for line, color in zip(thinned, CHAIN_COLORS, strict=False):
            axes.plot(steps[::stride], line, color=color, linewidth=0.5, alpha=0.7, rasterized=True)
    divergent_steps = steps[series.is_divergent.any(0)]
    if len(divergent_steps):
        ticks = divergent_steps[:: -(-len(divergent_steps) // MAX_TRACE_DRAW_COUNT)]
        axes.plot(ticks, np.full(len(ticks), 0.03), "|", color=WARNING_COLOR, transform=axes.get_xaxis_transform())


def _draw_running_estimate(axes: Axes, running: RunningEstimate) -> None:
    mean, mcse = map(np.asarray, running.estimate)
    marker = "." if len(running.steps) == 1 else None
    axes.plot(running.steps, running.sample_mean, color=BASELINE_COLOR, linewidth=1, marker=marker)
    axes.fill_between(running.steps, mean - 2 * mcse, mean + 2 * mcse, color=PRIMARY_COLOR, alpha=0.25, linewidth=0)
    axes.plot(running.steps, mean, color=PRIMARY_COLOR, marker=marker)
    if np.isnan(mcse[-1]):
        axes.text(0.98, 0.95, "MCSE unknown", ha="right", va="top", color=WARNING_COLOR, transform=axes.transAxes)


def _draw_pairs(subfigure: SubFigure, quantities: list[Quantity]) -> None:
    series = get_series(quantities)
    values = series.values.reshape(len(quantities), -1)
    is_divergent = series.is_divergent.ravel()
    rng = np.random.default_rng(0)
    regular_draws = rng.permutation(np.flatnonzero(~is_divergent))[:MAX_SCATTER_DRAW_COUNT]
    divergent_draws = rng.permutation(np.flatnonzero(is_divergent))[:MAX_SCATTER_DRAW_COUNT]
    layers = [(regular_draws, PRIMARY_COLOR, 2, 0.25), (divergent_draws, WARNING_COLOR, 4, 0.9)]
    scales = [_choose_axis_scale(row) for row in values]
    discrete_mask = np.array([is_discrete(row) for row in values])
    values[discrete_mask] += rng.uniform(-JITTER_HALF_WIDTH, JITTER_HALF_WIDTH, values[discrete_mask].shape)
    grid_size = len(quantities) - 1
    grid = subfigure.add_gridspec(grid_size, grid_size)
    for y, x in np.transpose(np.tril_indices(len(quantities), -1)).tolist():
        axes = _style_axes(subfigure.add_subplot(grid[y - 1, x], xscale=scales[x], yscale=scales[y]))
        for draws, color, size, alpha in layers:
            points = values[x, draws], values[y, draws]
            axes.plot(*points, "o", color=color, markersize=size, markeredgewidth=0, alpha=alpha, rasterized=True)
        for axis, index, is_outer in [(axes.xaxis, x, y == grid_size), (axes.yaxis, y, x == 0)]:
            axis.set_minor_locator(NullLocator())
            if discrete_mask[index]:
                axis.set_major_locator(MaxNLocator(4, integer=True))
            if is_outer:
                axis.set_label_text(_format_label(quantities[index]), parse_math=False, usetex=False)
            else:
                axis.set_major_locator(NullLocator())
    divergence_count = quantities[0].diagnosis.inputs.trace.events.divergence_count
    suffix = f"; {len(divergent_draws)} of {divergence_count} divergences shown in red" if divergence_count else ""
    subfigure.suptitle(f"Pairs{suffix}", size=9)


def _choose_axis_scale(values: np.ndarray) -> str:
    """The neck of a funnel is visible only on a log axis."""
    if not np.all(values > 0) or is_discrete(values):
        return "linear"
    low, high = compute_plot_range(values)
    return "log" if low / high < MAX_LOG_AXIS_RATIO else "linear"


def _format_label(quantity: Quantity) -> str:
    label = make_printable(quantity.label)
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return f"{label[: MAX_LABEL_LENGTH - LABEL_SUFFIX_LENGTH - 1]}…{label[-LABEL_SUFFIX_LENGTH:]}"


def _style_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_offset_text().set_fontsize(8)
    return axes
