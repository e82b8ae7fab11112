"""The default rule of `GWG` and `DiscreteMALA`, whose bias comes from their rejections.

So each variable's gain is inversely proportional to the mean squared rejection probability of its proposals. The
constants are empirical: see `benchmarks.discrete.accuracy`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels import Info, Point
from srmc.kernels.discrete import DiscreteDensity
from srmc.repellence.discrete import DiscreteRule, DriftHistory, GainSchedule
from srmc.types import Array

SCHEDULE = GainSchedule(0.3, 1e5, 0.5)
MIN_VARIABLE_COUNT = 64  # Over all chains, in the gain's decay. The bias of one pair does not shrink with their number.
MAX_SQUARED_REJECTION = 0.01  # Up to it a variable has the full gain.
PRIOR_SQUARED_REJECTION_SUM = 0.5  # So that the gain starts low.


class RejectionHistory(NamedTuple):
    drift: DriftHistory
    sums: Array  # Of `Info.rejections`.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientInformedRule(DiscreteRule):
    @classmethod
    def create(cls, row_count: int, variable_count: int) -> Self:
        return cls.from_schedule(SCHEDULE, row_count, max(variable_count, MIN_VARIABLE_COUNT))

    def init_history(self, chain_count: int, *shape: int) -> RejectionHistory:  # type: ignore[override]
        return RejectionHistory(super().init_history(chain_count, *shape), np.zeros((chain_count, 2, shape[-1])))

    def tilt_density(self, density: DiscreteDensity, history: RejectionHistory) -> DiscreteDensity:  # type: ignore[override]
        tilted = super().tilt_density(density, history.drift)
        return replace(tilted, gain=tilted.gain * _compute_gain_factors(history.sums))

    def update_history(self, history: RejectionHistory, points: Point) -> RejectionHistory:  # type: ignore[override]
        points = points._replace(score=points.score * _compute_gain_factors(history.sums))
        return history._replace(drift=super().update_history(history.drift, points))

    def record_info(self, history: RejectionHistory, info: Info) -> RejectionHistory:
        return history._replace(sums=jnp.add(history.sums, jnp.asarray(info.rejections)))


def _compute_gain_factors(sums: Array) -> jax.Array:
    squared_rejections, counts = sums[..., :1, :], sums[..., 1:, :]
    return jnp.minimum(MAX_SQUARED_REJECTION * counts / (squared_rejections + PRIOR_SQUARED_REJECTION_SUM), 1)
