"""The base class of the manifold kernels: the metric, and the tuning of the eigenvalue floor of SoftAbs.

No single floor is adequate. The wide end of a funnel needs a very low one, but a low floor creates a barrier wherever
a curvature changes sign. So some steps use a floor of 1, the typical curvature of the whitened target. They keep every
region reachable, and only they tune the step size. The others use the lowest floor that this step size allows.

The constants are empirical.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.kernels.base import Density, Info, Kernel, Point, State
from srmc.kernels.manifold.geometry import Geometry, PreparedMetric
from srmc.kernels.manifold.preparation import prepare_metric
from srmc.kernels.manifold.trajectory_length import TrajectoryLengthState
from srmc.types import PyTree, Scalar
from srmc.validation import require_in_range

if TYPE_CHECKING:
    from srmc.targets import Target

UNIT_FLOOR_PROBABILITY = 0.3
INITIAL_NEGATIVE_LOG_FLOOR, MAX_NEGATIVE_LOG_FLOOR = 4.0, 9.0
ADAPTED_FLOOR_STEP_RATIO = 0.7  # Of the step size under the adapted floor to that under the unit floor.
ADAPTED_FLOOR_ACCEPTANCE_RATIO = 0.75  # Of the acceptance probability under the adapted floor to `target_accept`.
FLOOR_RATE_FACTOR = 2  # Multiplies the Robbins-Monro rate, for the log floor.
UNIT_FLOOR_RATE_FACTOR, MAX_UNIT_FLOOR_RATE = 2.5, 1.5  # The same for the step size, which few steps tune.


class ManifoldState(NamedTuple):
    negative_log_floor: Scalar = INITIAL_NEGATIVE_LOG_FLOOR
    used_adapted_floor: jax.Array | bool = False  # This and the next are both false if no floor is tuned.
    used_unit_floor: jax.Array | bool = False
    trajectory_length: TrajectoryLengthState | None = None  # Only for `RiemannHMC`.


@dataclass(frozen=True)
class ManifoldKernel(Kernel):
    # The metric is an argument of the compiled loop, so that another with the same jaxpr compiles nothing.
    metric: Callable[..., ArrayLike] | ArrayLike | None = field(default=None, compare=False)
    alpha: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            require_in_range("alpha", self.alpha)
            if self.metric is not None:
                raise InputError("alpha is a setting of the SoftAbs metric, so pass either alpha or metric.")
        if self.metric is not None and not callable(self.metric):
            with suppress(TypeError, ValueError):  # `prepare` raises for it. A stored run has a placeholder here.
                object.__setattr__(self, "metric", partial(_constant, np.array(self.metric, float)))

    @property
    def uses_preconditioner(self) -> bool:
        return self.metric is None and super().uses_preconditioner

    @property
    def uses_local_metric(self) -> bool:
        return getattr(self.metric, "func", None) is not _constant

    def prepare(self, target: "Target") -> PreparedMetric:
        return prepare_metric(self.metric, target)

    def get_cache_key(self) -> Kernel:
        return replace(self, metric=None)

    def init(self, point: Point) -> State:
        return super().init(point)._replace(memory=ManifoldState())

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        memory = state.memory
        excess_acceptance = info.acceptance - ADAPTED_FLOOR_ACCEPTANCE_RATIO * target_accept
        change = FLOOR_RATE_FACTOR * rate * memory.used_adapted_floor * excess_acceptance
        negative_log_floor = jnp.clip(memory.negative_log_floor + change, 0, MAX_NEGATIVE_LOG_FLOOR)
        state = state._replace(memory=memory._replace(negative_log_floor=negative_log_floor))
        unit_floor_rate = jnp.minimum(UNIT_FLOOR_RATE_FACTOR * rate, MAX_UNIT_FLOOR_RATE)
        rate = jnp.select([memory.used_adapted_floor, memory.used_unit_floor], [0, unit_floor_rate], rate)
        # The target is higher under the unit floor, because steps under the adapted floor are rejected more often.
        target_accept = jnp.where(memory.used_unit_floor, (1 + target_accept) / 2, target_accept)
        return super().tune(state, info, rate, target_accept)

    def select_geometry(self, uniform: jax.Array, state: State, density: Density) -> tuple[State, Geometry]:
        """Return this step's geometry, and the state with a record of which floor it has."""
        geometry = Geometry(density, 1 / (self.alpha or 1))
        if self.alpha or geometry.is_constant or geometry.prepared.function:
            return state, geometry
        is_adapted = uniform > UNIT_FLOOR_PROBABILITY
        floor = jnp.exp(-jnp.where(is_adapted, state.memory.negative_log_floor, 0)).astype(uniform.dtype)
        memory = state.memory._replace(used_adapted_floor=is_adapted, used_unit_floor=~is_adapted)
        return state._replace(memory=memory), Geometry(density, floor)

    def get_step_size(self, state: State) -> jax.Array:
        """Return the step size for the selected floor. A fixed `step_size` is not scaled."""
        is_scaled = state.memory.used_adapted_floor & (self.step_size is None)
        return jnp.where(is_scaled, ADAPTED_FLOOR_STEP_RATIO, 1) * state.step_size


def _constant(array: np.ndarray, x: PyTree) -> np.ndarray:
    """A constant metric. Stored runs identify it by this name, in the kernel's `repr`."""
    return array
