"""The interface between the sampler's step and what it does to the chains: one sweep, or a tempered move."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import jax

from srmc.engine.loop import derive_keys
from srmc.engine.state import ChainState, SamplerState
from srmc.engine.sweep import BlockInfos, BlockStates, BlockSweep
from srmc.recording.findings import Findings
from srmc.recording.records import StatisticsLayout
from srmc.runtime.devices import is_on_cpu
from srmc.targets import Target
from srmc.targets.schema import VariableSchema
from srmc.types import Array, PyTree, Scalar


class TransitionContext(NamedTuple):
    sweep: BlockSweep
    prepared: PyTree  # What `Transition.prepare` returned.
    compute_outputs: Callable[[jax.Array], jax.Array]
    step_index: jax.Array
    tune: Callable[[BlockStates, BlockInfos], BlockStates]


class TransitionResult(NamedTuple):
    states: BlockStates
    transition_state: PyTree
    infos: BlockInfos
    step_size: Scalar
    gradient_count: jax.Array
    innovation: jax.Array | None = None  # Of a jump between modes.
    statistics: tuple[Array, ...] = ()  # In the order of `get_statistics_layout`.


class Transition(ABC):
    """A pytree that moves a batch of chains by one draw."""

    kernel_name: ClassVar[str | None] = None  # If it makes its moves without the kernel.
    crosses_modes: ClassVar[bool] = False  # If so, the run needs no search for missed modes.

    @abstractmethod
    def __call__(self, context: TransitionContext, chains: ChainState) -> TransitionResult: ...

    def prepare(self, target: Target) -> PyTree:
        """What it needs of the target besides the sweep."""
        return None

    def allows_conditionals(self, target: Target) -> bool:
        """Whether the target's full conditionals hold for the densities that it samples."""
        return True

    def get_statistics_layout(self, schema: VariableSchema) -> StatisticsLayout | None:
        return None

    def update_findings(self, findings: Findings, target: Target, sampler: SamplerState) -> Findings:
        """Add what its own state shows of the target."""
        return findings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SingleSweep(Transition):
    def __call__(self, context: TransitionContext, chains: ChainState) -> TransitionResult:
        sweep, get_keys = context.sweep, partial(derive_keys, chains.prng_seed, index=context.step_index)
        if not is_on_cpu():
            # Vectorized chains all wait for the longest trajectory, so they share its random length.
            key = get_keys(1 + len(chains.discrete))[0]
            sweep = replace(sweep, jitter=jax.random.uniform(key, (2,), chains.worst_acceptance.dtype))
        states, infos = sweep.step(get_keys, BlockStates(chains.continuous, chains.discrete))
        step_size = states.continuous.states.step_size
        return TransitionResult(context.tune(states, infos), None, infos, step_size, infos.count_gradients())
