"""The convergence rate of each estimator of E sin(πx) under N(0, 1).

This is the first example of Oates, Girolami and Chopin (2017).

    python examples/convergence.py convergence.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import srmc

DRAW_COUNTS = [16, 32, 64, 128, 256]
REPEAT_COUNT = 50


def compute_rmse(repeats, method):
    """Return the root mean square error over `repeats`. The true mean is 0, and the score of N(0, 1) is -x."""
    errors = [srmc.estimate(np.sin(np.pi * x), x, -x, method).value for x in repeats]
    return np.sqrt(np.mean(np.square(errors)))


rng = np.random.default_rng(0)
samples = [rng.normal(size=(REPEAT_COUNT, 1, draw_count)) for draw_count in DRAW_COUNTS]
figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
for method in ("plain", "zero_variance", "riemann", "control_functional"):
    rms_errors = [compute_rmse(repeats, method) for repeats in samples]
    slope, _ = np.polyfit(np.log(DRAW_COUNTS), np.log(rms_errors), 1)
    label = f"{method}, slope {slope:.1f}"
    axes.loglog(DRAW_COUNTS, rms_errors, "o-", label=label)
    print(label)
axes.set(xlabel="Draws", ylabel="Root mean square error")
axes.set_xticks(DRAW_COUNTS, [str(draw_count) for draw_count in DRAW_COUNTS])
axes.set_xticks([], minor=True)
axes.legend()
figure.savefig(sys.argv[1] if sys.argv[1:] else "convergence.png")
