"""The plot of each sampler's minimum ESS per second, relative to the best peer's."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.posteriordb.comparison import Comparison
from benchmarks.posteriordb.samplers import PEERS, SRMC


def plot_ratios(comparisons: list[Comparison], path: Path) -> None:
    comparisons = sorted(
        (each for each in comparisons if each.has_ratio(SRMC)), key=lambda each: each.compute_ratio(SRMC)
    )
    figure = Figure(figsize=(9, 2 + 0.2 * len(comparisons)), layout="constrained")
    axis = figure.subplots()
    axis.axvline(1, color="gray", linewidth=1, zorder=0)
    styles = [(peer, f"C{index}", "s^vD"[index], 20) for index, peer in enumerate(PEERS)] + [(SRMC, "black", "o", 50)]
    for sampler, color, marker, size in styles:
        axis.scatter([], [], size, color, marker=marker, label=sampler)
        for row, each in enumerate(comparisons):
            style = {"marker": "x", "color": color}
            if each.has_finished(sampler):
                style = {
                    "marker": marker,
                    "edgecolor": color,
                    "color": color if each.has_converged(sampler) else "none",
                }
            axis.scatter(each.compute_ratio(sampler), row, size, **style)
    labels = [each.name.partition("-")[2] + (" (hard)" if each.is_hard() else "") for each in comparisons]
    axis.set_yticks(range(len(labels)), labels, fontsize=8)
    axis.set(xscale="log", ylim=(-1, len(labels)))
    axis.set_xlabel(
        "Minimum ESS per second ÷ the best peer's, compiled\nHollow: not converged. ×: failed, with an imputed ESS"
    )
    axis.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(styles), frameon=False)
    figure.savefig(path, dpi=130)
