"""The cost of crossing a barrier, with the base kernel, with repellence and with tempering.

python examples/escape_time.py FIGURE.png
"""

import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np

import srmc

BARRIER_HEIGHTS = np.arange(2.0, 15, 2)
CHAIN_COUNT = 8
WELL_THRESHOLD = 0.8  # A draw is in a well if |x| exceeds this.
KERNEL = srmc.MALA(step_size=0.2)
ARMS = {
    "base kernel": {"repellence": None, "draws": 100_000},
    "repelled": {"draws": 100_000},
    "tempered": {"tempering": srmc.ParallelTempering(rungs=5, jumps=False, scans=1), "draws": 2000},
}


def log_density(x, height):
    """A double well with modes at ±1."""
    return -height * (x**2 - 1) ** 2


def count_escapes(draws: np.ndarray) -> int:
    """Return the number of transitions between the two wells, over all chains."""
    escape_count = 0
    for chain in draws:
        is_right_well = chain[np.abs(chain) > WELL_THRESHOLD] > 0
        escape_count += int(np.count_nonzero(np.diff(is_right_well)))
    return escape_count


def measure_escapes(height, settings):
    """Return the gradient count and the escape count of one run."""
    fit = srmc.sample(log_density, -1.0, data=height, kernel=KERNEL, chains=CHAIN_COUNT, seed=0, **settings)
    return fit.stats["gradients"].sum(), count_escapes(fit.draws)


warnings.simplefilter("ignore", srmc.SamplingWarning)  # Untempered runs are expected to report `missed_mode`.
figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
for name, settings in ARMS.items():
    gradient_counts, escape_counts = np.array([measure_escapes(height, settings) for height in BARRIER_HEIGHTS]).T
    costs = gradient_counts / np.maximum(escape_counts, 1)
    is_censored = escape_counts == 0  # The cost is then a lower bound.
    prefixes = np.where(is_censored, ">", "")
    print(name, ", ".join(f"{prefix}{cost:.0f}" for prefix, cost in zip(prefixes, costs, strict=True)))
    (line,) = axes.plot(BARRIER_HEIGHTS[~is_censored], costs[~is_censored], ".-", label=name)
    axes.plot(BARRIER_HEIGHTS[is_censored], costs[is_censored], "^", color=line.get_color())
axes.set(xlabel="barrier height, in log density", ylabel="gradients per escape", yscale="log")
axes.legend()
figure.savefig(sys.argv[1], dpi=90)
