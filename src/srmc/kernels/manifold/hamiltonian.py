"""Riemann manifold Hamiltonian Monte Carlo (Girolami and Calderhead 2011). The constants are empirical."""

import math
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp

from srmc.kernels.base import Density, Info, Point, State, TrajectoryTuning, draw_normal_and_uniform, metropolis
from srmc.kernels.manifold.base import ManifoldKernel
from srmc.kernels.manifold.integrator import integrate_trajectory
from srmc.kernels.manifold.schemes import SCHEMES
from srmc.kernels.manifold.trajectory_length import TrajectoryLengthState
from srmc.types import Scalar
from srmc.validation import require_choice, require_integer

MAX_INTEGRATION_STEPS = 256  # In a trajectory of tuned length.
# The step size is scaled by min(1, MIN_STEP_FACTOR + STEP_JITTER_SLOPE * uniform), which shortens one step in five.
MIN_STEP_FACTOR, STEP_JITTER_SLOPE = 0.2, 4
# A trajectory that reaches a hard boundary after this many steps is tuned as if its acceptance probability were this
# fraction of `target_accept`.
MIN_BOUNDARY_STEP_COUNT, BOUNDARY_ACCEPTANCE_RATIO = 3, 0.9


@dataclass(frozen=True)
class RiemannHMC(ManifoldKernel):
    """Hamiltonian dynamics whose mass is a metric G(x). A step that cannot be solved or reversed is rejected.

    Args:
        metric: `metric(x)` or `metric(x, data)`, or a constant array: G in the flat unconstrained coordinates, as a
            matrix (d, d), a diagonal (d,) or lower bands (k, d). By default SoftAbs of the negative Hessian.
        max_steps: Each trajectory takes a uniform number of steps from 1 to this. By default it lasts about a quarter
            period of the slowest coordinate, which warm-up measures.
        integrator: The implicit "midpoint" rule, or the generalized "leapfrog", which is published and cheaper where
            the gradient is expensive relative to the metric.
        alpha: Fixes the sharpness of SoftAbs, which is otherwise tuned.
    """

    _: KW_ONLY
    max_steps: int | None = None
    integrator: str = "midpoint"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("integrator", self.integrator, SCHEMES)
        if self.max_steps is not None:
            require_integer("max_steps", self.max_steps)

    def init(self, point: Point) -> State:
        state = super().init(point)
        memory = state.memory._replace(trajectory_length=TrajectoryLengthState.from_dimension(point.position.size))
        return state._replace(tuning=TrajectoryTuning(), memory=memory)

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        start = state.point
        normal, (uniform, floor_uniform, *jitters) = draw_normal_and_uniform(key, start.position, 4)
        length_jitter, step_jitter = jitters if density.jitter is None else density.jitter
        state, geometry = self.select_geometry(floor_uniform, state, density)
        step_size, step_count = self._plan_trajectory(state, length_jitter, step_jitter)
        trajectory = integrate_trajectory(self.integrator, geometry, start, normal, step_size, step_count)
        log_ratio = jnp.where(trajectory.is_valid, trajectory.initial_energy - trajectory.energy, -jnp.inf)
        state, info = metropolis(uniform, state, trajectory.point, log_ratio)
        # Warm-up changes the preconditioner, so the crossing time is estimated in unconstrained coordinates.
        position, velocity = jax.jvp(
            lambda z: density.get_flat_position(z)[: z.size], (start.position,), (trajectory.initial_velocity,)
        )
        trajectory_length = state.memory.trajectory_length._replace(position=position, velocity=velocity)
        info = info._replace(
            gradients=trajectory.step_count, divergent=trajectory.is_divergent, energy=trajectory.initial_energy
        )
        return state._replace(memory=state.memory._replace(trajectory_length=trajectory_length)), info

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        # A trajectory can reach a hard boundary at any step size, so that rejection should barely reduce the step size.
        has_hit_boundary = ~jnp.isfinite(info.proposal.log_density) & (info.gradients >= MIN_BOUNDARY_STEP_COUNT)
        acceptance = jnp.where(has_hit_boundary, BOUNDARY_ACCEPTANCE_RATIO * target_accept, info.acceptance)
        state = super().tune(state, info._replace(acceptance=acceptance), rate, target_accept)
        trajectory_length = state.memory.trajectory_length.update(rate > 0)
        return state._replace(memory=state.memory._replace(trajectory_length=trajectory_length))

    def _plan_trajectory(
        self, state: State, length_jitter: jax.Array, step_jitter: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the step size and the number of steps."""
        step_size = nominal_step_size = self.get_step_size(state)
        duration = math.pi / 2 * state.memory.trajectory_length.crossing_time * (0.5 + length_jitter)
        if self.step_size is None:
            # On a normal target the midpoint rule is accepted at any step, but a large one only reflects x.
            nominal_step_size = jnp.minimum(nominal_step_size, duration)
            # An occasional short step can cross regions where the solver otherwise fails.
            step_size = nominal_step_size * jnp.minimum(1, MIN_STEP_FACTOR + STEP_JITTER_SLOPE * step_jitter)
        if self.max_steps is not None:
            return step_size, jnp.ceil(self.max_steps * length_jitter)
        max_step_count = jnp.minimum(state.tuning.max_leapfrog_steps, MAX_INTEGRATION_STEPS) * (1 + length_jitter) / 2
        return step_size, jnp.clip(jnp.round(duration / nominal_step_size), 1, jnp.ceil(max_step_count))
