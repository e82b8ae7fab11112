"""Detect the bounds at which a density diverges as a power of the distance, for `singular_extrapolation`.

The depth of a coordinate is minus the log of its distance to the bound, up to a constant. Its decay rate is minus the
derivative of the log density with respect to depth: a for Beta(a, b) at 0, and at least 1 wherever the density is
bounded. The constants are empirical, except for `ROUNDING_DEPTH`.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from srmc.targets.singular_extrapolation import DepthLimits, get_max_anchor_depth
from srmc.targets.supports import Interval, Support, simplex

if TYPE_CHECKING:
    from srmc.targets.target import Target

MAX_DECAY_RATE = 0.75  # In log density per unit of depth.
MAX_DECAY_RATE_CHANGE = 0.05  # Relative, beyond the anchor. A larger change is not a power law.
POWER_LAW_CHECK_FRACTION = 0.15  # That change is measured over this fraction of the depth from the anchor to one ulp.
MAX_LOG_DENSITY_DROP = 15.0  # From the mode to the anchor. Beyond it the mass is negligible.
PROBE_STEPS = (2, 2, 2, 3, 3, 4, 8, 8, 16, 32, 64, 128)  # Increments of depth.
MIN_RESOLVED_ULPS = 16  # The distance to the bound from which the anchor is placed halfway, in depth, to the mode.
HYPERPARAMETER_SHIFT = -4.0  # Of the log of positive parameters, which may be the exponents of the others.
INITIAL_JITTER = 0.1  # In unconstrained units.
ROUNDING_DEPTH = 23.0  # At this depth before one ulp, rounding changes the distance by a relative exp(-23) = 1e-10.


class _Bound(NamedTuple):
    name: str  # Of the parameter.
    sign: int  # The direction in which the coordinates approach the bound.
    columns: np.ndarray
    max_depths: np.ndarray  # For each column, the depth at which the distance is one ulp.


def find_singular_bounds(target: "Target") -> DepthLimits | None:
    """Probe each bound with the target's compiled gradient. Return None if no bound is singular."""
    layout, dimension = target.schema.unconstrained_layout, target.schema.dimension
    supports = target.parameters.resolve(target.init)
    limits = DepthLimits(np.full((2, dimension), np.inf), np.full((2, dimension), np.inf))
    # At exact zeros in the initial position, the density of a hierarchical scale would diverge at 0.
    jitter = np.random.default_rng(0).uniform(-INITIAL_JITTER, INITIAL_JITTER, dimension)
    base_position = target.initial_position + np.pad(jitter, (0, len(target.initial_position) - dimension))
    positive_names = [name for name, support in supports.items() if _has_only_lower_bound(support)]
    for bound in _iterate_bounds(target, supports):
        shifted_columns = layout.get_columns(name for name in positive_names if name != bound.name)
        for shift in (0, HYPERPARAMETER_SHIFT) if len(shifted_columns) else (0,):
            position = base_position.copy()
            position[shifted_columns] += shift
            anchor_depths = _find_anchor_depths(target, position, bound)
            rounding_depths = np.minimum(anchor_depths, bound.max_depths - ROUNDING_DEPTH)
            is_singular = np.isfinite(anchor_depths)
            index = int(bound.sign > 0), bound.columns[is_singular]
            limits.anchor[index] = anchor_depths[is_singular]
            limits.rounding[index] = rounding_depths[is_singular]
            if is_singular.all():
                break
    return limits if np.isfinite(limits.anchor).any() else None


def _has_only_lower_bound(support: Support) -> bool:
    return isinstance(support, Interval) and support.high is None and support.low is not None


def _iterate_bounds(target: "Target", supports: dict[str, Support]) -> Iterator[_Bound]:
    layout, float_info = target.schema.unconstrained_layout, np.finfo(target.dtype)
    for name, support in supports.items():
        if name in target.parameters.discrete or not math.prod(layout.shapes[name]):
            continue
        columns = layout.get_columns([name]).reshape(layout.shapes[name])
        declared_support = target.parameters.supports[name]
        if declared_support == simplex:
            # Only the last element vanishes as the last coordinate grows.
            for sign, selected in (-1, columns.ravel()), (1, columns[..., -1].ravel()):
                yield _Bound(name, sign, selected, np.full(len(selected), -math.log(float_info.tiny)))
        elif isinstance(support, Interval):
            bounds = [np.asarray(bound, float) for bound in (support.low, support.high) if bound is not None]
            width = bounds[1] - bounds[0] if len(bounds) > 1 else 1.0
            # A bound that depends on other parameters may be 0 only at the initial position.
            magnitude = np.asarray(1.0 if callable(declared_support) else 0.0)
            for sign, bound in zip((-1, 1), bounds, strict=False):
                magnitude = np.maximum(magnitude, np.abs(bound))  # `constrain` adds to `low` at both bounds.
                ulp = np.maximum(float(float_info.eps) * magnitude, float(float_info.tiny))
                max_depths = np.broadcast_to(np.log(width) - np.log(ulp), columns.shape)
                yield _Bound(name, sign, columns.ravel(), max_depths.ravel())


def _find_anchor_depths(target: "Target", position: np.ndarray, bound: _Bound) -> np.ndarray:
    """Return the anchor depth of each column, or inf where the density is not a singular power law.

    Each column approaches the bound only until its mass is negligible, so the model receives few extreme values.
    """
    sign, columns, max_depths = bound.sign, bound.columns, bound.max_depths
    depths = mode_depths = sign * position[columns]
    drops, is_active = np.zeros(len(columns)), np.ones(len(columns), bool)
    rates = _compute_decay_rates(target, position, sign, columns, depths)

    def compute_active_rates(depths: np.ndarray) -> np.ndarray:
        rates = np.full(len(columns), np.nan)
        if is_active.any():
            rates[is_active] = _compute_decay_rates(target, position, sign, columns[is_active], depths[is_active])
        return rates

    with np.errstate(all="ignore"):
        for step in PROBE_STEPS:
            # Halfway to one ulp, the rounding error balances the deviation from a power law.
            halfway_depths = (mode_depths + max_depths - math.log(MIN_RESOLVED_ULPS)) / 2
            anchor_depths = np.minimum(halfway_depths, get_max_anchor_depth(target.dtype))
            previous_depths, previous_rates = depths, rates
            depths = np.minimum(depths + step, anchor_depths)
            if np.all((depths == previous_depths) | ~is_active):
                break
            rates = compute_active_rates(depths)
            drops = np.maximum(drops + np.minimum(rates, previous_rates) * (depths - previous_depths), 0)
            mode_depths = np.where(rates < 0, depths, mode_depths)
            is_active &= (drops < MAX_LOG_DENSITY_DROP) & (rates < MAX_LOG_DENSITY_DROP)
        is_active &= (rates > 0) & (rates < MAX_DECAY_RATE)
        deeper_rates = compute_active_rates(depths + POWER_LAW_CHECK_FRACTION * (max_depths - depths))
        is_power_law = np.abs(deeper_rates - rates) < MAX_DECAY_RATE_CHANGE * rates
    return np.where(is_power_law, depths, np.inf)


def _compute_decay_rates(
    target: "Target", position: np.ndarray, sign: int, columns: np.ndarray, depths: np.ndarray
) -> np.ndarray:
    """Use the gradient, or else a finite difference over one unit of depth."""
    has_gradient = target.backend.has_gradient
    positions = np.tile(position, (1 if has_gradient else 1 + len(columns), 1))
    positions[:, columns] = sign * depths
    if not has_gradient:
        positions[1 + np.arange(len(columns)), columns] -= sign
    try:
        log_densities, scores = target.evaluate(positions)
    except (ArithmeticError, RuntimeError, ValueError):
        # The function fails at a position that the chains may never visit. If they do, it raises there.
        return np.full(len(columns), np.nan)
    with np.errstate(invalid="ignore"):
        return -sign * scores[0, columns] if has_gradient else log_densities[1:] - log_densities[0]
