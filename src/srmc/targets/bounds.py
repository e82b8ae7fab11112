"""Properties of the declared supports that determine how a parameter is fitted and summarized."""

import numpy as np

from srmc.targets.layout import Layout
from srmc.targets.mixed_interval import MixedInterval
from srmc.targets.supports import MAX_COUNT, Constrained, Discrete, Interval, Periodic, Support, SupportSpec

_BOUNDED_CONSTRAINTS = ("simplex", "corr_cholesky", "corr_matrix", "unit_interval", "l1_ball", "sphere")


def get_periods(supports: dict[str, SupportSpec], layout: Layout) -> dict[str, np.ndarray]:
    """Return the lower and upper bounds of each periodic parameter, shaped (2, element)."""
    periods = {}
    for name, support in supports.items():
        if isinstance(support, Periodic):
            bounds = [np.broadcast_to(bound, layout.shapes[name]).ravel() for bound in (support.low, support.high)]
            periods[name] = np.array(bounds, float)
    return periods


def get_count_names(supports: dict[str, SupportSpec]) -> list[str]:
    return [name for name, support in supports.items() if isinstance(support, Discrete) and support.is_count]


def get_bounded_names(supports: dict[str, SupportSpec]) -> list[str]:
    """Return the parameters whose fixed support is bounded, so that all their moments exist."""
    return [name for name, support in supports.items() if _is_bounded(support)]


def count_bounds(supports: dict[str, Support], layout: Layout) -> np.ndarray:
    """For each unconstrained coordinate: 1 if it is the log of a distance to a bound, 2 if a logit, and otherwise 0."""
    counts = np.zeros(layout.size, int)
    for name, support in supports.items():
        if isinstance(support, Interval):
            counts[layout.slices[name]] = (support.low is not None) + (support.high is not None)
        elif isinstance(support, MixedInterval):
            counts[layout.slices[name]] = np.isfinite([support.low, support.high]).sum(0).ravel()
    return counts


def _is_bounded(support: SupportSpec) -> bool:
    if isinstance(support, Interval):
        return support.low is not None and support.high is not None
    if isinstance(support, Discrete):
        return support.level_count < MAX_COUNT
    if isinstance(support, Constrained):
        return repr(support) in _BOUNDED_CONSTRAINTS
    return isinstance(support, Periodic)
