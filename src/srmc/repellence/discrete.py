"""The default rule for a discrete parameter: the history of its drift acts as a field on its variables.

Each chain has its own history. Under Gibbs, the field converges to a normal of variance gain / 2 that is independent of
the variables, for any target. So the rule needs neither a pilot run nor a scale.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels import Point
from srmc.kernels.discrete import DiscreteDensity
from srmc.repellence.base import RepellenceRule
from srmc.types import Array


class GainSchedule(NamedTuple):
    max_gain: float
    decay_draw_count: float  # Over all variables and chains.
    decay_exponent: float


# The bias must shrink as fast as the MCSE. It is of second order in the gain for Gibbs and of first order for a
# Metropolis kernel, which gives the exponents. The other values are empirical: see `benchmarks.discrete.accuracy`.
GIBBS_SCHEDULE = GainSchedule(1.0, 2e5, 0.25)
METROPOLIS_SCHEDULE = GainSchedule(0.02, 1e5, 0.5)
GAIN_STEP_OFFSET = 1000  # So that the gain changes slowly from the first step on.
NEGLIGIBLE_GAIN = 1e-9  # Zero would make the update divide by zero.


class DriftHistory(NamedTuple):
    field: Array  # α·θ, shaped like the one-hot array.
    step_count: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiscreteRule(RepellenceRule):
    max_gain: np.ndarray
    decay_rate: np.ndarray
    decay_exponent: np.ndarray

    @classmethod
    def from_schedule(cls, schedule: GainSchedule, row_count: int, variable_count: int) -> Self:
        max_gain = schedule.max_gain / min(row_count, 2)  # A one-hot move changes two rows.
        return cls(*map(np.asarray, (max_gain, variable_count / schedule.decay_draw_count, schedule.decay_exponent)))

    def init_history(self, chain_count: int, *shape: int) -> DriftHistory:
        return DriftHistory(np.zeros((chain_count, *shape)), np.zeros(chain_count))

    def tilt_density(self, density: DiscreteDensity, history: DriftHistory) -> DiscreteDensity:
        return replace(density, field=history.field, gain=self.compute_gain(history.step_count))

    def update_history(self, history: DriftHistory, points: Point) -> DriftHistory:
        gain, next_gain = self.compute_gain(history.step_count[0]), self.compute_gain(history.step_count[0] + 1)
        return DriftHistory((history.field + gain * points.score) * jnp.sqrt(next_gain / gain), history.step_count + 1)

    def move_history(self, history: DriftHistory, displacement: jax.Array) -> DriftHistory:
        """Under Gibbs, what is independent of the variables is the field minus half the gain times them."""
        return history._replace(field=history.field + self.compute_gain(history.step_count[0]) * displacement / 2)

    def disable(self) -> Self:
        return replace(self, max_gain=np.asarray(NEGLIGIBLE_GAIN))

    def compute_gain(self, step_count: Array) -> Array:
        return self.max_gain * (1 + self.decay_rate * (step_count + GAIN_STEP_OFFSET)) ** -self.decay_exponent
