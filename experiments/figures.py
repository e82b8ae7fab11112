"""The layout, colors and file format of the figures."""

import itertools

from matplotlib.figure import Figure
from PIL import Image

from experiments import runs

ARM_COLORS = {runs.BASE: "#222222", runs.DEFAULT: "#1f6fb2", runs.TEMPERING: "#009e73"}
PUBLISHED_COLORS = "#e6b800", "#e67e00", "#d62728", "#a0349b", "#8c564b"  # One per setting of the published rule.
PALETTE_SIZE = 128


def create_panels(row_count, column_count, height=2.7, width=3.3):
    """Return a figure and its grid of axes. `height` and `width` are per panel, in inches."""
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in grid.flat:
        style_axes(axes)
    return figure, grid


def style_axes(axes):
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(which="both", labelsize=8)
    return axes


def assign_colors(arm_names):
    """Return a color by arm name. A single published arm is red."""
    published_count = sum(name not in ARM_COLORS for name in arm_names)
    published_colors = itertools.cycle(PUBLISHED_COLORS if published_count > 1 else PUBLISHED_COLORS[2:])
    return {name: ARM_COLORS.get(name) or next(published_colors) for name in arm_names}


def plot_curves(axes, curves):
    """Plot each arm's mean with a band of one standard error. `curves` maps its name to x and y (seed, len(x))."""
    for name, color in assign_colors(curves).items():
        x, y = curves[name]
        mean, error = runs.average_over_seeds(y)
        axes.plot(x, mean, color=color, label=name, linewidth=1.3)
        axes.fill_between(x, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)


def add_legend(figure, axes, column_count=6):
    """Add the legend of `axes` at the bottom of `figure`."""
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=column_count, frameon=False)


def save_figure(figure, path):
    """Write a PNG, quantized to `PALETTE_SIZE` colors to reduce its size."""
    figure.savefig(path, format="png", dpi=90)
    with Image.open(path) as image:
        quantized = image.convert("RGB").quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    quantized.save(path, "png", optimize=True)
