"""The step of an MCMC run, for warm-up and sampling alike: a transition and its record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.coupling import Coupling
from srmc.engine.state import ChainPosition, ChainState
from srmc.engine.sweep import BlockInfos, BlockSweep
from srmc.engine.transition import Transition, TransitionContext, TransitionResult
from srmc.kernels import Kernel
from srmc.kernels.base import is_built_in, tree_where
from srmc.recording.records import TransitionStatus
from srmc.repellence import BatchState, Repelled, RepellenceRule
from srmc.targets.conditionals import FullConditionals
from srmc.transforms import Preconditioner
from srmc.transforms.traced import TracedTransform
from srmc.types import PyTree


class KernelKey(NamedTuple):
    """Kernels as a static argument of a compiled program."""

    token: object  # Confines the program to one run, unless it is None. It is compared first.
    kernels: tuple[Kernel, ...]

    @classmethod
    def create(cls, kernels: tuple[Kernel, ...], run_token: object) -> Self:
        return cls(None if all(map(is_built_in, kernels)) else run_token, kernels)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SamplerStep:
    """No count, rate, seed or datum is static."""

    kernel_key: KernelKey = field(metadata={"static": True})  # The continuous kernel comes first.
    innovation_count: int = field(metadata={"static": True})  # In a record.
    log_density: Callable[[jax.Array], jax.Array]  # This and the next are pytrees, such as a `TracedFunction`.
    compute_outputs: Callable[[jax.Array], jax.Array]
    transform: TracedTransform | None
    prepared_for_kernel: PyTree
    prepared_for_transition: PyTree
    conditionals: list[FullConditionals | None]
    couplings: list[Coupling | None]
    preconditioner: Preconditioner
    rules: list[RepellenceRule | None]  # One for each kernel.
    transition: Transition
    target_accept: np.ndarray
    mask: jax.Array | None = None  # See `Density.mask`.

    def build_context(self, discrete: list[BatchState], index: jax.Array, rate: jax.Array) -> TransitionContext:
        continuous, *others = map(Repelled, self.kernel_key.kernels, self.rules)
        shapes = [batch.states.point.position.shape[-2:] for batch in discrete]
        sweep = BlockSweep(
            continuous,
            others,
            shapes,
            self.log_density,
            self.preconditioner,
            self.prepared_for_kernel,
            self.conditionals,
            self.couplings,
            mask=self.mask,
        )
        tune = partial(sweep.tune, rate, self.target_accept)
        return TransitionContext(sweep, self.prepared_for_transition, self.compute_outputs, index, tune)

    def __call__(self, chains: ChainState, index: jax.Array, rate: jax.Array) -> tuple[ChainState, jax.Array]:
        result = self.transition(self.build_context(chains.discrete, index, rate), chains)
        status = _compute_continuous_status(result.infos)
        chains = _update_worst_proposal(chains, result, status)._replace(
            continuous=result.states.continuous,
            discrete=result.states.discrete,
            transition_state=result.transition_state,
        )
        for info in result.infos.discrete:
            is_invalid = info.divergent & (status == TransitionStatus.OK.value)
            status = jnp.where(is_invalid, TransitionStatus.INVALID_DISCRETE_STATE.value, status)
        return chains, jax.vmap(self._build_record)(result._replace(transition_state=None), status)

    def _build_record(self, result: TransitionResult, status: jax.Array) -> jax.Array:
        """Of one chain: the columns of `build_full_layout`, then the transition's statistics."""
        point, info, dtype = result.states.continuous.states.point, result.infos.continuous, self.target_accept.dtype
        flat_position = result.states.position.flatten(self.preconditioner)
        log_determinant = self.transform.forward(flat_position)[1] if self.transform else 0
        scalars = point.log_density, info.acceptance, info.divergent, info.energy, result.gradient_count
        scalars_row = jnp.stack([jnp.asarray(x, dtype) for x in (*scalars, result.step_size, status, log_determinant)])
        innovations = [info.innovation for info in result.infos.discrete] or [result.innovation]
        if not self.innovation_count or innovations[0] is None:
            innovations = [jnp.zeros(self.innovation_count)]
        parts = point.position, point.score, *innovations, self.compute_outputs(flat_position), scalars_row
        return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in (*parts, *result.statistics)])  # type: ignore[arg-type]


def _compute_continuous_status(infos: BlockInfos) -> jax.Array:
    proposal = infos.continuous.proposal
    gradient_status = TransitionStatus.NONFINITE_GRADIENT.value * ~jnp.isfinite(proposal.score).all(1)
    return jnp.where(jnp.isfinite(proposal.log_density), gradient_status, TransitionStatus.NONFINITE_DENSITY.value)


def _update_worst_proposal(chains: ChainState, result: TransitionResult, status: jax.Array) -> ChainState:
    if chains.worst_proposal is None:
        return chains
    info = result.infos.continuous
    acceptance = info.acceptance if info.proposal_acceptance is None else info.proposal_acceptance
    acceptance = jnp.where(status == TransitionStatus.OK.value, jnp.where(info.divergent, 0, acceptance), -1)
    acceptance = acceptance.astype(chains.worst_acceptance.dtype)
    is_worst = acceptance <= chains.worst_acceptance
    proposal = ChainPosition(info.proposal.position, result.states.position.one_hot_arrays)
    return chains._replace(
        worst_proposal=jax.vmap(tree_where)(is_worst, proposal, chains.worst_proposal),
        worst_acceptance=jnp.where(is_worst, acceptance, chains.worst_acceptance),
    )
