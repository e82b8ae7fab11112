"""The command line, kernel comparison and plots of the four manifold examples."""

import argparse
import warnings
from pathlib import Path

import numpy as np

import srmc

PLOTTED_DRAW_COUNT = 200  # Per trace.


def parse_options(description, default_draw_count):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="the data directory (default: simulate data)")
    parser.add_argument("--draws", type=int, default=default_draw_count, help="draws per chain, for two chains")
    parser.add_argument("--figure", type=Path, default=Path(Path(parser.prog).stem + ".png"), help="the output path")
    return parser.parse_args()


def compare_kernels(target, kernels, draw_count, **settings):
    """Return a fit by kernel name, and print its diagnostic summary. Some kernels are expected to mix slowly."""
    fits = {}
    for name, kernel in kernels.items():
        with warnings.catch_warnings(action="ignore", category=srmc.SamplingWarning):
            fits[name] = srmc.sample(target, kernel=kernel, chains=2, draws=draw_count, seed=0, **settings)
        print(f"{name}: {fits[name].verdict}\n")
    return fits


def create_panels(panel_count):
    import matplotlib.pyplot as plt

    return plt.subplots(1, panel_count, figsize=(3.6 * panel_count, 3), dpi=80, layout="constrained")


def plot_traces(axes, fits, select_quantity, label):
    """Plot `select_quantity(fit.draws)` for the first chain of each fit."""
    for index, (name, fit) in enumerate(fits.items()):
        axes.plot(select_quantity(fit.draws)[0, :PLOTTED_DRAW_COUNT], lw=0.8, label=name, zorder=-index)
    axes.set(xlabel="draw", ylabel=label)
    axes.legend(fontsize="small")


def plot_credible_band(axes, x, draws, label=None):
    """Plot the median and the central 90% interval of `draws`, shaped (chain, draw, len(x))."""
    lower, median, upper = np.quantile(draws, [0.05, 0.5, 0.95], axis=(0, 1))
    (line,) = axes.plot(x, median, lw=1, label=label)
    axes.fill_between(x, lower, upper, color=line.get_color(), alpha=0.3, lw=0)
