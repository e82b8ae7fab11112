"""The default rule: tilt the log density by a history of both first-order Stein features, at no extra gradient.

The constants are empirical. `benchmarks.accuracy` measures the variance reduction and the bias that they give.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.estimators.stein_features import compute_critical_value, compute_first_features
from srmc.kernels import Density, Point
from srmc.repellence.base import RepellenceRule
from srmc.repellence.tilt import NormalTiltedDensity, TiltedDensity
from srmc.types import Array

ALPHA = 50.0  # Dimensionless. The error of a feature's mean falls by at most this factor.
FEEDBACK_GAIN = 0.045  # α·γ, before its ramp and decay.
REFERENCE_TIME = 2.0  # A longer autocorrelation time lowers the gain and stretches its schedule in proportion.
SMOOTHING_AUTOCORRELATION_TIMES = 6.0  # Features are smoothed over this span before they reach the tilt.
RAMP_OFFSET, RAMP_DRAW_COUNT = 20, 150.0  # Over fewer draws, a strong tilt adds more bias than it removes variance.
DECAY_EXPONENT, DECAY_DRAW_COUNT = 0.6, 1000.0  # The exponent is that of the published rule.
MAX_TILT_VARIANCE = 0.15  # That the tilt may add to a proposal's energy error.
# The proposal gradient also misses the quartic terms of the scale features, which grow as d times their squared gain.
SCALE_GAIN_FRACTION, MAX_SCALE_TILT_VARIANCE = 0.5, 0.12  # The latter is times √d.
# A scale feature has variance 2 on a normal target, and less on a heavy tail, where it levels off. Its tilt then sends
# chains into the tail but cannot bring them back, so its gain falls with this power of the variance.
LIGHT_TAIL_SCALE_VARIANCE, HEAVY_TAIL_GAIN_EXPONENT = 1.8, 4
MAX_FEATURE_BIAS = 0.25  # In sds of a feature, beyond what chance explains.
# Of the coefficients, in sds of their features. The factor gives about twice the typical squared norm, which it adds.
MAX_SQUARED_NORM, NORM_FACTOR = 0.5, 0.25
# The gain of the aggregate features is proportional to the dimension, up to a limit. They are not smoothed, so in few
# dimensions they would bias heavy tails.
MAX_AGGREGATE_GAIN, UNIT_GAIN_DIMENSION = 0.3, 1000
MAX_MEASURED_COORDINATE_COUNT = 64  # For the autocorrelation time. It bounds the cost.


class FeatureHistory(NamedTuple):
    smoothed_features: Array  # (2, d)
    coefficients: Array  # (2, d): α·θ, divided by each feature's variance.
    aggregate_coefficients: Array  # (2,): the same for the two aggregate features.
    coefficient_sum: Array  # Over all steps.
    step_count: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DefaultRule(RepellenceRule):
    center: np.ndarray
    precision: np.ndarray  # The negated slope of each score on its own coordinate.
    weights: np.ndarray  # (2, d): the reciprocal of each feature's variance.
    aggregate_directions: np.ndarray  # (2, d): two sums of the features, which catch biases that add up.
    aggregate_weights: np.ndarray
    feedback_gain: np.ndarray  # It broadcasts with `weights`.
    autocorrelation_time: np.ndarray  # Of the features.

    @classmethod
    def create_disabled(cls, dimension: int) -> Self:
        vector, pair = np.zeros(dimension), np.zeros((2, dimension))
        return cls(vector, vector, pair, pair, np.zeros(2), np.zeros((2, 1)), np.ones(()))

    @classmethod
    def calibrate(cls, position: np.ndarray, score: np.ndarray, chains_per_history: int, stride: int) -> Self:
        """Choose the strength from every `stride`-th untilted draw, shaped (coordinate, chain, draw)."""
        dimension, center = len(position), position.mean((1, 2))
        centered = position - center[:, None, None]
        variance, covariance = np.mean(centered**2, (1, 2)), np.mean(centered * score, (1, 2))
        features = np.stack(compute_first_features(centered, score))
        # The Cramér-Rao bounds keep a short pilot from underestimating a feature's variance.
        feature_variances = np.maximum(features.var((2, 3)), [1 / variance, np.ones(dimension)])
        skew_signs = np.sign(np.einsum("dcn,dcn,dcn->d", *[score - score.mean((1, 2), keepdims=True)] * 3))
        directions = np.stack([skew_signs / np.sqrt(feature_variances[0]), np.ones(dimension)])
        aggregate_gain = min(dimension / UNIT_GAIN_DIMENSION, MAX_AGGREGATE_GAIN)
        aggregate_weights = aggregate_gain / FEEDBACK_GAIN / np.einsum("fd,fdcn->fcn", directions, features).var((1, 2))

        time = _estimate_autocorrelation_time(features, stride)
        # The proposal gradient misses the fraction of each score that its own coordinate does not explain.
        residual = 1 + np.sum(1 - covariance**2 / variance / score.var((1, 2)))
        max_gain = compute_max_gain(time) * min(1, chains_per_history / 2)
        location_gain = min(max_gain, MAX_TILT_VARIANCE * chains_per_history / (residual * time))
        scale_limit = MAX_SCALE_TILT_VARIANCE * chains_per_history / (dimension**0.5 * time)
        tail_factor = min(np.median(feature_variances[1]) / LIGHT_TAIL_SCALE_VARIANCE, 1) ** HEAVY_TAIL_GAIN_EXPONENT
        scale_gain = min(location_gain, tail_factor * SCALE_GAIN_FRACTION * max_gain, scale_limit)
        gain = np.array([[location_gain], [scale_gain]])
        precision, weights = -covariance / variance, 1 / feature_variances
        return cls(center, precision, weights, directions, aggregate_weights, gain, np.asarray(time))

    @property
    def is_active(self) -> bool:
        return bool(self.weights.any())

    def get_coordinate_times(self) -> np.ndarray:
        """The autocorrelation time of each coordinate, or one for all."""
        return self.autocorrelation_time

    def init_history(self, chain_count: int, *shape: int) -> FeatureHistory:
        zeros = np.zeros((chain_count, len(self.weights), *shape))
        return FeatureHistory(zeros, zeros, np.zeros((chain_count, 2)), zeros, np.zeros(chain_count, np.int32))

    def tilt_density(self, density: Density, history: FeatureHistory) -> Density:
        return self.build_tilted_density(density, history)

    def build_tilted_density(self, density: Density, history: FeatureHistory) -> TiltedDensity:
        aggregates = history.aggregate_coefficients[:, None] * self.aggregate_directions
        coefficients = history.coefficients + jnp.pad(aggregates, ((0, len(self.weights) - len(aggregates)), (0, 0)))
        # The coefficients grow while a chain is stuck. Unbounded, they would stop every chain of its batch.
        is_used = self.weights > 0
        relative_times = self.get_coordinate_times() / self.autocorrelation_time
        squared_norm = jnp.sum(coefficients**2 / jnp.where(is_used, self.weights, 1) / relative_times)
        limit = MAX_SQUARED_NORM + NORM_FACTOR * jnp.sum(is_used * self.feedback_gain) * self.autocorrelation_time
        coefficients = coefficients * jax.lax.rsqrt(jnp.maximum(squared_norm / limit, 1))
        return TiltedDensity(**vars(density), coefficients=coefficients, center=self.center, precision=self.precision)

    def compute_features(self, point: Point) -> jax.Array:
        return jnp.stack(compute_first_features(point.position - self.center, point.score))

    def update_history(self, history: FeatureHistory, points: Point) -> FeatureHistory:
        """The chains of a batch share a history of their mean features. That reduces bias and keeps R-hat valid."""
        features = jax.vmap(self.compute_features)(points).mean(0)
        features = jnp.where(jnp.isfinite(features), features, 0)
        # Without smoothing, d features would each raise the energy of the point that the next step starts from. That
        # relaxes the Metropolis test, and biases hierarchical scales at any gain.
        smoothing_time = SMOOTHING_AUTOCORRELATION_TIMES * self.autocorrelation_time
        smoothed = history.smoothed_features + (features - history.smoothed_features) / smoothing_time
        schedule, previous = (self._compute_schedule(history.step_count[0] + offset) for offset in (0, -1))
        # The coefficients stay the current gain times a sum, so errors from a time of lower gain are corrected in full.
        coefficients, aggregates = (schedule / previous * array for array in history[1:3])
        gain = schedule * self.feedback_gain
        coefficients += gain * (self.weights * smoothed - coefficients / ALPHA)
        aggregates += gain.max() * self.aggregate_weights * (self.aggregate_directions * features[:2]).sum(-1)
        total = history.coefficient_sum + coefficients
        return FeatureHistory(smoothed, coefficients, aggregates, total, history.step_count + 1)

    def _compute_schedule(self, step_count: Array) -> Array:
        """The fraction of `feedback_gain` in use."""
        count = step_count / jnp.maximum(self.autocorrelation_time / REFERENCE_TIME, 1)
        return (count + RAMP_OFFSET) / (count + RAMP_DRAW_COUNT) * (1 + count / DECAY_DRAW_COUNT) ** -DECAY_EXPONENT

    def disable(self) -> Self:
        return self.create_disabled(len(self.center))

    def estimate_score_bias(self, history: FeatureHistory) -> np.ndarray | float:
        return self._estimate_feature_bias(history)[0] / np.sqrt(self.weights[0]) if self.is_active else 0.0

    def find_biased_coordinate(self, history: FeatureHistory) -> int | None:
        bias = np.nan_to_num(np.abs(self._estimate_feature_bias(history)), nan=np.inf)
        noise = compute_critical_value(bias.size) * np.sqrt(self.get_coordinate_times() / history.step_count.sum())
        excess = (bias - MAX_FEATURE_BIAS - 2 * noise).max(0)
        return None if excess.max() < 0 else int(excess.argmax())

    def _estimate_feature_bias(self, history: FeatureHistory) -> np.ndarray:
        """The features' means without the tilt, in their own sds. The mean coefficients compensate for them."""
        return np.asarray(history.coefficient_sum.mean(0) / history.step_count[0] / np.sqrt(self.weights))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedRule(DefaultRule):
    """For the continuous parameters of a target that also has discrete ones."""

    def tilt_density(self, density: Density, history: FeatureHistory) -> TiltedDensity:
        return NormalTiltedDensity(**vars(self.build_tilted_density(density, history)))


def compute_max_gain(autocorrelation_time: float) -> float:
    return FEEDBACK_GAIN * min(1, REFERENCE_TIME / autocorrelation_time)


def _estimate_autocorrelation_time(features: np.ndarray, stride: int) -> float:
    """In steps: the larger of the two feature families' medians."""
    subset = features[:, :: -(-features.shape[1] // MAX_MEASURED_COORDINATE_COUNT)]
    times = compute_autocorrelation_time(subset.reshape(-1, *subset.shape[2:]))
    time = max(1.0, *np.nanmedian(times.reshape(2, -1), 1))
    # Assume that the correlation decays geometrically between thinned draws.
    correlation = ((time - 1) / (time + 1)) ** (1 / stride)
    return (1 + correlation) / (1 - correlation)
