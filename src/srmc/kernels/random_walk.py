"""Random-walk Metropolis (Metropolis et al. 1953)."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from srmc.kernels.base import Density, Info, Kernel, State, draw_normal_and_uniform, metropolis

OPTIMAL_STEP_SCALE = 2.38  # In sds, times d^-1/2. Roberts, Gelman and Gilks 1997.


@dataclass(frozen=True, kw_only=True)
class RandomWalk(Kernel):
    """Normal proposals whose sd is the step size. Preconditioning, repellence and estimates still use the score."""

    target_accept: float = 0.3
    uses_gradient: ClassVar[bool] = False

    def get_initial_step_size(self, dimension: int) -> float:
        return OPTIMAL_STEP_SCALE * dimension**-0.5

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        displacement, (uniform,) = draw_normal_and_uniform(key, state.point.position, 1)
        proposal = density.at(state.point.position + state.step_size * displacement)
        return metropolis(uniform, state, proposal, density.value(proposal) - density.value(state.point))
