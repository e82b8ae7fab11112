"""The default kernel for latent targets, which are multimodal and, with ReLU networks, not smooth."""

from dataclasses import dataclass

import jax

from srmc.kernels import MALA, Density, Info, State, metropolis
from srmc.kernels.base import draw_normal_and_uniform


@dataclass(frozen=True, kw_only=True)
class RedrawMALA(MALA):
    """An independence proposal from N(0, I), then a MALA step, each with its own Metropolis-Hastings test.

    The first moves chains between modes, and the second moves them where independence proposals are rarely accepted.
    At a discontinuity of the gradient, one short step loses less acceptance than a trajectory does.
    """

    @property
    def uses_preconditioner(self) -> bool:
        # Independence proposals must come from the prior, which covers every mode, and not from a fit to some modes.
        return False

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        redraw_key, mala_key = jax.random.split(key)
        current = state.point
        position, (uniform,) = draw_normal_and_uniform(redraw_key, current.position, 1)
        proposal = density.at(position)
        log_density_ratio = density.value(proposal) - density.value(current)
        log_proposal_ratio = (position @ position - current.position @ current.position) / 2
        state, _ = metropolis(uniform, state, proposal, log_density_ratio + log_proposal_ratio)
        state, info = super().step(mala_key, state, density)
        return state, info._replace(gradients=2)
