"""Markdown tables of estimates."""

import numpy as np

from experiments import runs

MIN_FIXED_POINT_MAGNITUDE, MAX_FIXED_POINT_MAGNITUDE = 1e-3, 1e5


def format_estimate(estimate):
    """Return "value ± error", rounded to one or two significant digits of the error."""
    value, error = estimate
    if not np.isfinite(value):
        return "n/a"
    if not error > 0:
        return f"{value:.3g}"
    if not MIN_FIXED_POINT_MAGNITUDE < max(abs(value), error) < MAX_FIXED_POINT_MAGNITUDE:
        return f"{value:.3g} ± {error:.1g}"
    decimal_count = max(0, 1 - int(np.floor(np.log10(4 * error))))
    return f"{value:z.{decimal_count}f} ± {error:.{decimal_count}f}"


def format_mean(values):
    """Format the mean and standard error of `values`, which has one entry per seed."""
    return format_estimate(runs.average_over_seeds(values))


def print_table(header, rows):
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
