"""The default rule for a kernel without a preconditioner: it acts along the principal axes of a normal fit.

Such a kernel is slow along some axes. The strength is the inverse covariance of the scores (arXiv:2611.08909), so a
slow axis gets the same gain as a fast one. Its chain then lags behind the tilt and oscillates. That is unbiased as far
as the target is normal, so each axis's gain is limited by its misfit. The constants are empirical.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels import Density, Point
from srmc.recording.records import RecordBatch
from srmc.repellence.default import (
    MAX_TILT_VARIANCE,
    SMOOTHING_AUTOCORRELATION_TIMES,
    DefaultRule,
    FeatureHistory,
    compute_max_gain,
)
from srmc.repellence.tilt import TiltedDensity
from srmc.types import Array

MIN_RESIDUAL_COUNT = 8  # The degrees of freedom of the regression of each score on the pilot's positions.
MAX_LAG_BIAS = 0.1  # Of the gain times an axis's autocorrelation time and the relative sd of its score's residual.
MAX_TIME_RATIO = 1e4  # Of an axis's autocorrelation time to that of rejections.


@dataclass(frozen=True, kw_only=True)
class RotatedDensity(Density):
    tilted: TiltedDensity  # It takes points along the axes.
    axes: Array

    def value(self, point: Point) -> jax.Array:
        return self.tilted.value(self._rotate(point))

    def rough_value(self, point: Point) -> jax.Array:
        return self.tilted.rough_value(self._rotate(point))

    def force(self, point: Point) -> jax.Array:
        return jnp.dot(self.axes, self.tilted.force(self._rotate(point)))

    def _rotate(self, point: Point) -> Point:
        return Point(point.position @ self.axes, point.log_density, super().force(point) @ self.axes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RotatedRule(DefaultRule):
    """The inherited fields and the history refer to the axes, and `autocorrelation_time` is that of rejections."""

    axes: np.ndarray  # In columns.
    axis_times: np.ndarray

    @classmethod
    def fit_pilot(cls, pilot: RecordBatch, chains_per_history: int) -> Self | None:
        """Return None if the pilot is too short, or its scores are not those of a log-concave target on average."""
        position, score = (pilot[name].astype(float) for name in ("position", "score"))
        dimension, jumps = len(position), np.diff(position)
        if (move_count := np.count_nonzero(jumps[0])) < dimension + MIN_RESIDUAL_COUNT:
            return None
        x, y = ((array - array.mean((1, 2), keepdims=True)).reshape(dimension, -1).T for array in (position, score))
        slopes = np.linalg.lstsq(x, -y)[0]
        precision, axes = np.linalg.eigh((slopes + slopes.T) / 2)
        if not precision[0] > 0:
            return None
        position, score, jumps = (np.tensordot(axes, array, (0, 0)) for array in (position, score, jumps))
        # Unlike the draws' variances and autocorrelations, the slopes and the jumps need no mixing.
        residual_variances = np.var(score + precision[:, None, None] * position, (1, 2))
        misfits = residual_variances / precision * move_count / (move_count - dimension)
        correlations = 1 - np.square(jumps).mean((1, 2)) * precision / 2
        correlations = np.maximum(correlations, 0) ** (1 / pilot.stride)
        time = _estimate_rejection_time(pilot)
        times = np.maximum((1 + correlations) / np.maximum(1 - correlations, 2 / MAX_TIME_RATIO / time), time)

        rule = DefaultRule.calibrate(position, score, chains_per_history, pilot.stride)
        max_gains = MAX_LAG_BIAS * chains_per_history / times / np.sqrt(np.maximum(misfits, np.finfo(float).eps))
        gains = np.minimum(compute_max_gain(time), max_gains)
        gains /= max(1, np.sum(gains * times * misfits) / chains_per_history / MAX_TILT_VARIANCE)
        # The slowest axes would drive the sum of the scale features, and the others would have to compensate.
        loadings, aggregate_gain = np.minimum(np.median(times) / times, 1), min(1, dimension * time / np.median(times))
        fields = vars(rule) | {
            "center": rule.center + score.mean((1, 2)) / precision,
            "precision": precision,
            "weights": np.stack([1 / precision, rule.weights[1]]),
            "aggregate_directions": np.stack([np.zeros(dimension), loadings]),
            "aggregate_weights": np.array([0, aggregate_gain / np.sum(loadings**2 / rule.weights[1])]),
            "feedback_gain": np.stack(
                [gains, gains * time / times * min(1, chains_per_history / 2)]
            ),  # A large scale coefficient is improper.
            "autocorrelation_time": np.asarray(time),
        }
        return cls(**fields, axes=axes, axis_times=times)

    def get_coordinate_times(self) -> np.ndarray:
        return self.axis_times

    def tilt_density(self, density: Density, history: FeatureHistory) -> Density:
        # The bias of a linear tilt is the gain times the shorter of the chain's lag and the smoothing time.
        smoothing_time = SMOOTHING_AUTOCORRELATION_TIMES * self.autocorrelation_time - 1
        curvature = 1 / (1 + (self.axis_times - self.autocorrelation_time) / (2 * smoothing_time))
        tilted = replace(self.build_tilted_density(density, history), curvature=curvature)
        return RotatedDensity(**vars(density), tilted=tilted, axes=self.axes)

    def compute_features(self, point: Point) -> jax.Array:
        position, score = (jnp.dot(array, self.axes) for array in (point.position, point.score))
        return super().compute_features(Point(position, point.log_density, score))

    def estimate_score_bias(self, history: FeatureHistory) -> np.ndarray:
        return self.axes @ super().estimate_score_bias(history)

    def find_biased_coordinate(self, history: FeatureHistory) -> int | None:
        axis = super().find_biased_coordinate(history)
        return None if axis is None else int(np.abs(self.axes[:, axis]).argmax())

    def disable(self) -> DefaultRule:  # type: ignore[override]
        return DefaultRule.create_disabled(len(self.axes))


def _estimate_rejection_time(pilot: RecordBatch) -> float:
    """The autocorrelation time if accepted proposals were independent draws. Rejections may come in long runs."""
    has_moved = np.diff(pilot["position"][0], prepend=np.nan) != 0
    run_lengths = np.diff(np.flatnonzero(has_moved), append=has_moved.size)
    repeat_count = np.square(run_lengths).sum() / has_moved.size - 1
    return float(max(2 / pilot["acceptance"].mean() - 1, 1 + pilot.stride * repeat_count))
