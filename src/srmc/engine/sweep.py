"""One update of every parameter, for a batch of chains: each discrete one in turn, then the continuous ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from srmc.engine.coupling import Coupling
from srmc.engine.state import ChainPosition
from srmc.kernels import Density, Info, Point
from srmc.kernels.discrete import DiscreteDensity
from srmc.repellence.wrapper import BatchState, Repelled, map_chains
from srmc.targets.conditionals import FullConditionals
from srmc.targets.layout import Layout
from srmc.tracing.derivatives import compute_value_and_score
from srmc.transforms import Preconditioner
from srmc.types import PyTree, Scalar


class BlockStates(NamedTuple):
    continuous: BatchState
    discrete: list[BatchState]

    @property
    def position(self) -> ChainPosition:
        return ChainPosition.from_states(*self)


class BlockInfos(NamedTuple):
    continuous: Info
    discrete: list[Info]

    def count_gradients(self) -> jax.Array:
        return jnp.asarray(sum(info.gradients for info in (self.continuous, *self.discrete)))


@dataclass(frozen=True)
class BlockSweep:
    """No block's tilt depends on another block, so each block needs only its own."""

    continuous: Repelled
    discrete: list[Repelled]
    one_hot_shapes: list[tuple[int, ...]]
    log_density: Callable[[jax.Array], jax.Array]
    preconditioner: Preconditioner
    prepared: PyTree  # By the continuous kernel.
    conditionals: list[FullConditionals | None]
    couplings: list[Coupling | None]
    is_reversed: bool = False
    jitter: jax.Array | None = None  # See `Density.jitter`.
    mask: jax.Array | None = None  # See `Density.mask`.

    def step(
        self, get_keys: Callable[[int], jax.Array], states: BlockStates, is_stale: bool = False
    ) -> tuple[BlockStates, BlockInfos]:
        """`get_keys(block)` gives a key for each chain. Block 0 is continuous, and ends stale in reverse."""
        continuous, discrete, infos = states.continuous, list(states.discrete), {}
        for block in [*range(1, 1 + len(discrete)), 0][:: -1 if self.is_reversed else 1]:
            current = ChainPosition.from_states(continuous, discrete)
            if block:
                index, keys, couplings = block - 1, get_keys(block), None
                if coupling := self.couplings[index]:
                    keys, subset_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
                    couplings = jax.vmap(coupling.draw_subset)(subset_keys)
                build_density, given = partial(self._build_discrete_density, index), (current, couplings)
                discrete[index], infos[block] = self.discrete[index].step(keys, discrete[index], build_density, given)
                if couplings:
                    move = partial(self._move_coefficients, index)
                    position = map_chains(move, current, couplings, discrete[index].states.point.position)
                    continuous = continuous.with_states(point=continuous.states.point._replace(position=position))
            elif current.position.size:
                if is_stale := is_stale or bool(discrete):
                    points = map_chains(lambda chain: self._build_density(chain).at(chain.position), current)
                    continuous = continuous.with_states(point=points)
                continuous, info = self.continuous.step(get_keys(0), continuous, self._build_density, current)
                infos[0] = info._replace(gradients=info.gradients + is_stale)
        if 0 not in infos:
            # Without continuous parameters, their empty block reports the log density and the mean acceptance.
            empty = jnp.asarray(current.position)
            point = Point(empty, discrete[-1].states.point.log_density, empty)
            acceptance = sum(info.acceptance for info in infos.values()) / len(infos)
            continuous = continuous.with_states(point=point)
            infos[0] = jax.vmap(partial(Info, gradients=0))(acceptance, point)
        discrete_infos = [infos[block + 1] for block in range(len(discrete))]
        return BlockStates(continuous, discrete), BlockInfos(infos[0], discrete_infos)

    def tune(self, rate: Scalar, target_accept: Scalar, states: BlockStates, infos: BlockInfos) -> BlockStates:
        blocks = zip(self.discrete, states.discrete, infos.discrete, strict=True)
        discrete = [sampler.tune(batch, info, rate, sampler.kernel.target_accept) for sampler, batch, info in blocks]
        return BlockStates(self.continuous.tune(states.continuous, infos.continuous, rate, target_accept), discrete)

    def remove_discrete_rules(self) -> Self:
        return replace(self, discrete=[Repelled(sampler.kernel, None) for sampler in self.discrete])

    def get_one_hot_arrays(self, flat_position: jax.Array) -> list[jax.Array]:
        layout = Layout({str(index): shape for index, shape in enumerate(self.one_hot_shapes)})
        return list(layout.split(flat_position[..., self.preconditioner.dimension :]).values())

    def move_chains(self, states: BlockStates, flat_positions: jax.Array) -> BlockStates:
        """Put the chains at other positions. Their cached log densities and scores become stale."""

        def move(batch: BatchState, position: jax.Array) -> BatchState:
            return batch.with_states(point=batch.states.point._replace(position=position))

        discrete, one_hot_arrays = [], self.get_one_hot_arrays(flat_positions)
        for sampler, batch, one_hot in zip(self.discrete, states.discrete, one_hot_arrays, strict=True):
            if sampler.rule:
                history = sampler.rule.move_history(batch.history, one_hot - batch.states.point.position)
                batch = batch._replace(history=history)
            discrete.append(move(batch, one_hot))
        position = jax.vmap(self.preconditioner.whiten)(flat_positions[:, : self.preconditioner.dimension])
        return BlockStates(move(states.continuous, position), discrete)

    def _build_density(self, current: ChainPosition) -> Density:
        def compute_log_density(position: jax.Array) -> jax.Array:
            return self.log_density(jnp.concatenate([position, *(array.ravel() for array in current.one_hot_arrays)]))

        def compute_whitened(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, score = compute_value_and_score(compute_log_density, self.preconditioner.unwhiten(z))
            return value, self.preconditioner.whiten_score(score)

        def flatten(z: jax.Array) -> jax.Array:
            return current._replace(position=z).flatten(self.preconditioner)

        return Density(
            compute_whitened, prepared=self.prepared, get_flat_position=flatten, jitter=self.jitter, mask=self.mask
        )

    def _move_coefficients(
        self, index: int, previous: ChainPosition, coupling: Coupling, one_hot: jax.Array
    ) -> jax.Array:
        """Return the whitened position that goes with the new value `one_hot` of a coupled block."""
        position = self.preconditioner.unwhiten(jnp.asarray(previous.position))
        levels = coupling.compute_levels(position, jnp.asarray(previous.one_hot_arrays[index]))
        return self.preconditioner.whiten(levels.select_position(position, one_hot))

    def _build_discrete_density(self, index: int, given: tuple[ChainPosition, Coupling | None]) -> DiscreteDensity:
        current, coupling = given
        position, conditionals = self.preconditioner.unwhiten(jnp.asarray(current.position)), self.conditionals[index]

        def flatten(one_hot: jax.Array, position: jax.Array = position) -> jax.Array:
            arrays = [*current.one_hot_arrays[:index], one_hot, *current.one_hot_arrays[index + 1 :]]
            return jnp.concatenate([position, *(array.ravel() for array in arrays)])

        if coupling:
            levels = coupling.compute_levels(position, jnp.asarray(current.one_hot_arrays[index]))

            def compute_coupled(one_hot: jax.Array) -> jax.Array:
                flat_position = flatten(one_hot, levels.select_position(position, one_hot))
                return self.log_density(flat_position) + levels.compute_log_determinant(one_hot)

            return DiscreteDensity(compute_coupled, is_reversed=self.is_reversed)
        density = DiscreteDensity(lambda one_hot: self.log_density(flatten(one_hot)), is_reversed=self.is_reversed)
        if conditionals is None:
            return density
        logits, indices, _ = conditionals
        return replace(density, logits=lambda one_hot: logits(flatten(one_hot)), block_indices=jnp.asarray(indices))
