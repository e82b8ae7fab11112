"""The state of the chains between calls of the loop."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.coupling import Coupling
from srmc.kernels import Kernel, Point, State
from srmc.kernels.discrete import DiscreteKernel
from srmc.recording.records import RecordBatch
from srmc.repellence import BatchState, Repelled, RepellenceRule
from srmc.targets import Target
from srmc.transforms import Preconditioner, Transform
from srmc.transforms.triangular import TriangularMap
from srmc.types import Array, PyTree

if TYPE_CHECKING:
    from srmc.engine.transition import Transition


class ChainPosition(NamedTuple):
    position: Array  # Of the continuous parameters, whitened.
    one_hot_arrays: list[Array]  # One for each discrete parameter.

    @classmethod
    def from_states(cls, continuous: BatchState, discrete: list[BatchState]) -> Self:
        return cls(continuous.states.point.position, [batch.states.point.position for batch in discrete])

    def flatten(self, preconditioner: Preconditioner) -> jax.Array:
        """The target's flat position of one chain."""
        position = preconditioner.unwhiten(jnp.asarray(self.position))
        return jnp.concatenate([position, *(one_hot.ravel() for one_hot in self.one_hot_arrays)])


class ChainState(NamedTuple):
    """Every array has a leading chain axis."""

    continuous: BatchState
    discrete: list[BatchState]
    prng_seed: Array  # Two 32-bit words.
    worst_proposal: ChainPosition | None  # The last with the lowest acceptance. None if no parameter is continuous.
    worst_acceptance: Array  # -1 if its log density or score was not finite, and 0 if it diverged.
    transition_state: PyTree = None  # Such as the replicas of tempering.


class DiscreteBlock(NamedTuple):
    """One discrete parameter."""

    name: str
    kernel: DiscreteKernel
    rule: RepellenceRule | None
    coupling: Coupling | None = None

    def init_state(self, target: Target, flat_positions: np.ndarray) -> BatchState:
        one_hot = target.parameters.flat_layout.split(flat_positions)[self.name]
        points = Point(one_hot, np.zeros(len(one_hot)), np.zeros_like(one_hot))  # type: ignore[arg-type]
        return Repelled(self.kernel, self.rule).init(points)


@dataclass(frozen=True)
class SamplerState:
    """All chains, with what they share. Each `with_` method returns a new state."""

    kernel: Kernel  # This and the next four are of the continuous parameters.
    target_accept: float
    preconditioner: Preconditioner
    transform: Transform | TriangularMap | None
    rule: RepellenceRule | None
    blocks: tuple[DiscreteBlock, ...]
    transition: "Transition"
    chains: ChainState
    batch_count: int
    step_count: int = 0  # Per chain, warm-up included. It indexes the random numbers.
    gradient_count: int = 0  # Over all chains.

    @property
    def states(self) -> State:
        """The state of the continuous kernel, with a leading chain axis."""
        return self.chains.continuous.states

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.kernel, *(block.kernel for block in self.blocks)

    @property
    def chain_count(self) -> int:
        return len(self.chains.prng_seed)

    def get_flat_positions(self, position: ChainPosition | None = None) -> np.ndarray:
        """The target's flat position of each chain, by default the current one."""
        z, one_hot_arrays = position or ChainPosition.from_states(self.chains.continuous, self.chains.discrete)
        discrete = (one_hot.reshape(len(z), -1) for one_hot in one_hot_arrays)
        return np.column_stack([self.preconditioner.unwhiten(np.asarray(z, float)), *discrete])

    def with_chains(self, **fields: PyTree) -> Self:
        return replace(self, chains=self.chains._replace(**fields))

    def with_states(self, **fields: PyTree) -> Self:
        """Replace fields of `states`. Their arrays have a leading chain axis, but a scalar applies to every chain."""

        def broadcast(leaf: PyTree) -> PyTree:
            return np.full(self.chain_count, leaf, float) if np.ndim(leaf) == 0 else leaf

        return self.with_chains(continuous=self.chains.continuous.with_states(**jax.tree.map(broadcast, fields)))

    def with_shared_states(self, **fields: PyTree) -> Self:
        """Replace fields of `states` with values that all chains share, which have no chain axis."""
        return self.with_states(**jax.tree.map(lambda leaf: np.repeat([leaf], self.chain_count, 0), fields))

    def with_positions(self, target: Target, flat_positions: np.ndarray, preconditioner: Preconditioner) -> Self:
        """Move the continuous parameters, or change their preconditioner. It costs one gradient per chain."""
        points = evaluate_points(target, preconditioner, flat_positions)
        return replace(self, preconditioner=preconditioner).with_states(point=points)

    def with_rule(self, rule: RepellenceRule | None) -> Self:
        """Start `rule` with an empty history: on the continuous parameters or, if there are none, on the others."""

        def clear_history(batch: BatchState) -> BatchState:
            return batch._replace(history=rule.init_history(*batch.states.point.position.shape) if rule else None)

        if self.preconditioner.dimension:
            return replace(self, rule=rule).with_chains(continuous=clear_history(self.chains.continuous))
        blocks = tuple(block._replace(rule=rule) for block in self.blocks)
        return replace(self, blocks=blocks).with_chains(discrete=[*map(clear_history, self.chains.discrete)])


def evaluate_points(target: Target, preconditioner: Preconditioner, flat_positions: np.ndarray) -> Point:
    log_densities, scores = target.evaluate(flat_positions)
    position = preconditioner.whiten(flat_positions[:, : preconditioner.dimension])
    return Point(position, log_densities, preconditioner.whiten_score(scores))  # type: ignore[arg-type]


def get_draw_positions(
    target: Target,
    preconditioner: Preconditioner,
    records: RecordBatch,
    indices: np.ndarray,
    z: np.ndarray | None = None,
) -> np.ndarray:
    """The target's flat position at some draws, indexed through all chains. `z` replaces their continuous part."""
    chain, step = np.divmod(indices, len(records))
    positions, outputs = (records[name][:, chain, step].T for name in ("position", "outputs"))
    slices = target.schema.output_layout.slices
    one_hot_arrays = [
        support.to_one_hot(outputs[:, slices[name]] - support.low).reshape(len(indices), -1)
        for name, support in target.parameters.discrete.items()
    ]
    return np.column_stack([preconditioner.unwhiten(positions.astype(float) if z is None else z), *one_hot_arrays])
