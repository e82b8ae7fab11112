"""One run of a large hierarchy. A subprocess imports it, which it cannot do from a package's `__main__`."""

import time

import numpy as np

from benchmarks.convergence import measure_convergence
from benchmarks.harness import format_number
from benchmarks.reliability.resources import get_peak_megabytes
from benchmarks.reparameterization.models import build_hierarchy


def measure_hierarchy(count, draw_count):
    """In a new process. The spread of the effects shrinks with their number, so that each size has a funnel."""
    model, start_time = build_hierarchy(count, 2 * count**-0.25), time.perf_counter()
    fit = model.sample(seed=0, keep=["mean", "log_sd"], draws=draw_count)
    seconds, size = time.perf_counter() - start_time, measure_convergence(np.dstack([*fit.draws.values()]))["ess"]
    return [f"{count:,}", *map(format_number, (size, seconds, get_peak_megabytes()))]
