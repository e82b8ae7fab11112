"""The names, shapes and supports of a Stan program's variables."""

from typing import NamedTuple

import numpy as np

from srmc.targets.layout import Layout
from srmc.targets.supports import Interval, Support, real, simplex

COMPLEX_PARTS = {"real": 1, "imag": 2}  # A complex variable gets a last axis of size 2, as in Stan's JSON format.
RELATIVE_TOLERANCE = 1e-9  # Empirical: it allows for the rounding of a constraining transform.


class Variables(NamedTuple):
    layout: Layout
    order: np.ndarray  # For each column of `layout`, which is row-major, the index of its name.


def parse_names(names: list[str]) -> Variables:
    """Group names such as `a.2.1`. A member of a tuple, as in `t.3:1.2`, is the variable `t:1`, with both indices."""
    elements: dict[str, list[tuple[int, ...]]] = {}
    for position, name in enumerate(names):
        members = [part.split(".") for part in name.split(":")]
        indices = [COMPLEX_PARTS.get(index) or int(index) for member in members for index in member[1:]]
        elements.setdefault(":".join(member[0] for member in members), []).append((*indices, position))
    # In row-major order the last element has the largest index on every axis, which is the 1-based size.
    ordered = {name: sorted(entries) for name, entries in elements.items()}
    layout = Layout({name: entries[-1][:-1] for name, entries in ordered.items()})
    return Variables(layout, np.array([entry[-1] for entries in ordered.values() for entry in entries], int))


def build_unconstrained_layout(names: list[str], parameter_layout: Layout) -> Layout:
    """The order of the coordinates of a matrix differs from that of its elements, so they have one axis."""
    slices = parse_names(names).layout.slices
    sizes = {name: slices[name].stop - slices[name].start if name in slices else 0 for name in parameter_layout.shapes}
    return Layout({name: (size,) if parameter_layout.shapes[name] else () for name, size in sizes.items()})


@np.errstate(all="ignore")
def infer_support(coordinates: np.ndarray, values: np.ndarray) -> Support:
    """Recognize fixed bounds from a parameter's coordinates and values at three points. Any other support is `real`.

    Stan's interface does not state the constraints, which the diagnostics and the step size limit use.
    """

    def is_constant(array: np.ndarray) -> bool:
        return bool(np.all(np.ptp(array, 0) <= RELATIVE_TOLERANCE * np.abs(values).max()))

    if coordinates.size < values.size:
        return simplex if np.allclose(values.sum(-1), 1, 0, RELATIVE_TOLERANCE) and values.min() > 0 else real
    if coordinates.shape != values.shape:
        return real
    if is_constant(bound := values - np.exp(coordinates)):
        return Interval(low=bound[0])
    if is_constant(bound := values + np.exp(coordinates)):
        return Interval(high=bound[0])
    fractions = 1 / (1 + np.exp(-coordinates))
    width = (values[1] - values[0]) / (fractions[1] - fractions[0])
    return Interval(bound[0], bound[0] + width) if is_constant(bound := values - width * fractions) else real
