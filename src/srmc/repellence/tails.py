"""The default rule in low dimension, where it also repels from each parameter's tails.

A tail feature is Stein's operator applied to a bounded function of one parameter, so its mean is zero under any smooth
target. On a normal one it is nearly the indicator of the tail. The tilt weights that tail. The constants are empirical.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.estimators.marginals import QUANTILES
from srmc.kernels import Density, Point
from srmc.repellence.default import DefaultRule, FeatureHistory
from srmc.repellence.tilt import TiltedDensity
from srmc.transforms import Preconditioner
from srmc.types import Array

MAX_TAIL_DIMENSION = 32  # Beyond it, `MAX_TAIL_VARIANCE` leaves too little gain to repay the matrix products.
MAX_TAIL_VARIANCE = 0.1  # That the tails add to a proposal's energy error. The proposal gradient cannot follow a step.
MAX_TAIL_COEFFICIENT = 0.7  # It keeps each weight positive.
TAIL_PROBABILITY = min(QUANTILES.values())
NORMAL_QUANTILE = -NormalDist().inv_cdf(TAIL_PROBABILITY)
NORMAL_DENSITY = NormalDist().pdf(NORMAL_QUANTILE)
# The solution of Stein's equation for a normal's tail has this value at the quantile, and these relative slopes.
PEAK = TAIL_PROBABILITY * (1 - TAIL_PROBABILITY) / NORMAL_DENSITY
INNER_SLOPE, OUTER_SLOPE = NORMAL_QUANTILE + TAIL_PROBABILITY / PEAK, (1 - TAIL_PROBABILITY) / PEAK - NORMAL_QUANTILE
MAX_QUANTILE_CHANGE, QUANTILE_ITERATION_COUNT = 0.3, 3  # In sds.
SIGNS: np.ndarray = np.array([[-1], [1]], np.float32)  # Of the lower and the upper tail. float32 promotes no dtype.


def compute_tail_features(excess: Array, score: Array) -> Array:
    """`excess` is the distance beyond a quantile, in sds, and `score` is the derivative of the log density in it."""
    xp = excess.__array_namespace__()
    inner, outer = 1 / (1 + INNER_SLOPE / 2 * xp.abs(excess)), 1 / (1 + OUTER_SLOPE * xp.abs(excess))
    return PEAK * xp.where(
        excess > 0, outer * (OUTER_SLOPE * outer - score), -(inner**2) * (INNER_SLOPE * inner + score)
    )


@dataclass(frozen=True, kw_only=True)
class TailTiltedDensity(TiltedDensity):
    directions: Array
    thresholds: Array

    def value(self, point: Point) -> jax.Array:
        is_in_tail = SIGNS * jnp.dot(self.directions, point.position) > self.thresholds
        # The weight is linear in its coefficient, so it averages to 1.
        weights = 1 - jnp.clip(self.coefficients[2:], -MAX_TAIL_COEFFICIENT, MAX_TAIL_COEFFICIENT)
        return super().value(point) + jnp.log(jnp.where(is_in_tail, weights, 1).prod())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TailRule(DefaultRule):
    """Its arrays have two more rows of features, for the lower and the upper tails."""

    directions: np.ndarray  # (d, d): each row gives one parameter in its sds, up to a constant.
    thresholds: np.ndarray  # (2, d): the quantiles, times `SIGNS`.

    @classmethod
    def create_disabled(cls, dimension: int) -> Self:
        rule = replace(DefaultRule.create_disabled(dimension), weights=np.zeros((4, dimension)))
        fields = vars(rule) | {"feedback_gain": np.zeros((4, 1))}
        return cls(**fields, directions=np.zeros((dimension, dimension)), thresholds=np.zeros((2, dimension)))

    @classmethod
    def extend_rule(
        cls,
        rule: DefaultRule,
        preconditioner: Preconditioner,
        position: np.ndarray,
        score: np.ndarray,
        chains_per_history: int,
    ) -> Self:
        """Add the tails to `rule`, from the whitened draws that calibrated it."""
        dimension = len(position)
        directions = preconditioner.linear_map.apply(np.eye(dimension))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        values, scores = (directions @ array.reshape(dimension, -1) for array in (position, score))
        # The scores give the sds and the quantiles far more precisely than the draws alone.
        sds = np.sqrt(values.std(1) / scores.std(1))[:, None]
        values, scores = SIGNS[..., None] * values / sds, SIGNS[..., None] * scores * sds
        thresholds = (values + scores).mean(2) + NORMAL_QUANTILE
        for _ in range(QUANTILE_ITERATION_COUNT):
            excess = values - thresholds[..., None]
            features = compute_tail_features(excess, scores)
            change = (np.mean((excess > 0) - features, 2) - TAIL_PROBABILITY) / NORMAL_DENSITY
            thresholds += np.clip(change, -MAX_QUANTILE_CHANGE, MAX_QUANTILE_CHANGE)
        variances = np.maximum(features.var(2), TAIL_PROBABILITY * (1 - TAIL_PROBABILITY))
        gain = MAX_TAIL_VARIANCE * chains_per_history / (2 * dimension * rule.autocorrelation_time)
        fields = vars(rule) | {
            "weights": np.r_[rule.weights, 1 / variances],
            "feedback_gain": np.r_[rule.feedback_gain, np.full((2, 1), min(rule.feedback_gain[0, 0], gain))],
        }
        return cls(**fields, directions=directions / sds, thresholds=thresholds)

    def tilt_density(self, density: Density, history: FeatureHistory) -> Density:
        fields = vars(self.build_tilted_density(density, history))
        return TailTiltedDensity(**fields, directions=self.directions, thresholds=self.thresholds)

    def compute_features(self, point: Point) -> jax.Array:
        values, scores = (SIGNS * jnp.dot(self.directions, array) for array in (point.position, point.score))
        squared_norms = jnp.square(self.directions).sum(1)
        scores = scores / jnp.where(squared_norms > 0, squared_norms, 1)
        return jnp.concatenate(
            [super().compute_features(point), compute_tail_features(values - self.thresholds, scores)]
        )
