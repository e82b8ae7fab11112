"""The duration of a trajectory, from the time in which the slowest coordinate crosses one of its sds.

That is 1 for a normal target whose metric is its precision. A metric has only local scales, so a funnel takes longer.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from srmc.kernels.base import tree_where
from srmc.types import Array, Scalar

WEIGHT_EXPONENT = 5  # The total weight of n draws grows as n⁵, which discounts the initial transient. Empirical.
MIN_DRAW_COUNT = 10  # Before the estimate is used. Empirical.


class TrajectoryLengthState(NamedTuple):
    position: Array  # This and the next are at the start of the last trajectory.
    velocity: Array
    mean: Array
    variance: Array
    speed: Array  # The velocity's sd, estimated from its mean absolute value because it can be heavy-tailed.
    count: Scalar = 0.0  # type: ignore[assignment]  # It shadows `tuple.count`.
    crossing_time: Scalar = 1.0

    @classmethod
    def from_dimension(cls, dimension: int) -> "TrajectoryLengthState":
        return cls(*np.zeros((5, dimension)))

    def update(self, is_tuning: Array | bool) -> "TrajectoryLengthState":
        """Add `position` and `velocity` to the running moments, if `is_tuning` and the results are finite."""
        count = self.count + 1
        weight = WEIGHT_EXPONENT / (count + WEIGHT_EXPONENT - 1)
        deviation = self.position - self.mean
        variance = (1 - weight) * (self.variance + weight * deviation**2)
        speed = self.speed + weight * (math.sqrt(math.pi / 2) * jnp.abs(self.velocity) - self.speed)
        times = jnp.sqrt(variance) / speed
        effective_count = count * (2 * WEIGHT_EXPONENT - 1) / WEIGHT_EXPONENT**2
        # The maximum of many noisy estimates is biased upward by about this fraction of their mean.
        selection_bias = jnp.sqrt(2 * math.log(deviation.size) / effective_count)
        crossing_time = jnp.where(
            (count < MIN_DRAW_COUNT) | (times.max() == 0),
            self.crossing_time,
            jnp.maximum(times.max() - selection_bias * times.mean(), times.mean()),
        )
        mean = self.mean + weight * deviation
        updated = TrajectoryLengthState(self.position, self.velocity, mean, variance, speed, count, crossing_time)
        return tree_where(is_tuning & jnp.isfinite(crossing_time + speed.sum()), updated, self)
