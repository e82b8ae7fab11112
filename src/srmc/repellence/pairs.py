"""The default rule of block Gibbs on a sparse graph, where it also repels from the agreement of neighbors.

Each edge has a coupling that accumulates the drift of its agreement, as a variable's field does that of its value.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.kernels import Point
from srmc.kernels.discrete import DiscreteDensity
from srmc.repellence.discrete import DiscreteRule, DriftHistory
from srmc.targets.conditionals import FullConditionals
from srmc.types import Array

MAX_DEGREE = 8  # The time of a sweep grows with it.
PAIR_GAIN_FRACTION = 0.25  # Of a variable's gain, that its edges share. Empirical.


class PairHistory(NamedTuple):
    variables: DriftHistory
    couplings: Array  # (neighbor, variable). Both ends of an edge hold the same value.
    position: Array  # Before the step.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PairRule(DiscreteRule):
    neighbors: np.ndarray  # (neighbor, variable)
    order: np.ndarray  # -1 if that neighbor is drawn before the variable, 1 if after, and 0 for padding.

    @classmethod
    def extend_rule(cls, rule: DiscreteRule, conditionals: FullConditionals) -> Self | None:
        """Return None unless the graph is known and sparse."""
        if conditionals.edges is None:
            return None
        blocks, edges = np.asarray(conditionals.block_indices), np.asarray(conditionals.edges, np.int64)
        edges = edges[blocks[edges[:, 0]] != blocks[edges[:, 1]]]
        keys = np.unique(np.r_[edges, edges[:, ::-1]] @ [len(blocks), 1])
        sources, destinations = np.divmod(keys, len(blocks))
        ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
        if not len(ranks) or ranks.max() >= MAX_DEGREE:
            return None
        neighbors = np.tile(np.arange(len(blocks), dtype=np.int32), (ranks.max() + 1, 1))
        neighbors[ranks, sources] = destinations
        fields = vars(rule) | {"max_gain": np.asarray(rule.max_gain * (1 - PAIR_GAIN_FRACTION))}
        return cls(**fields, neighbors=neighbors, order=np.sign(blocks[neighbors] - blocks).astype(np.int32))

    def init_history(self, chain_count: int, *shape: int) -> PairHistory:  # type: ignore[override]
        variables = super().init_history(chain_count, *shape)
        return PairHistory(variables, np.zeros((chain_count, *self.neighbors.shape)), np.zeros((chain_count, *shape)))

    def tilt_density(self, density: DiscreteDensity, history: PairHistory) -> DiscreteDensity:  # type: ignore[override]
        def compute_pair_field(one_hot: jax.Array, drift: jax.Array) -> jax.Array:
            signs = _compute_signs(one_hot)
            couplings = self._add_drift(history, signs, signs, drift)
            rows = zip(couplings, self.neighbors, strict=True)
            return jnp.asarray(sum(row * _gather(signs, indices) for row, indices in rows))

        return replace(super().tilt_density(density, history.variables), compute_pair_field=compute_pair_field)

    def update_history(self, history: PairHistory, points: Point) -> PairHistory:  # type: ignore[override]
        def update_couplings(history: PairHistory, point: Point) -> jax.Array:
            before, after = _compute_signs(history.position), _compute_signs(point.position)
            return jnp.stack(self._add_drift(history, before, after, point.score))

        step_count = history.variables.step_count[0]
        decay = jnp.sqrt(self.compute_gain(step_count + 1) / self.compute_gain(step_count))
        # The position before the first step is unknown.
        couplings = jax.vmap(update_couplings)(history, points) * decay * (step_count > 0)
        return PairHistory(super().update_history(history.variables, points), couplings, points.position)

    def _add_drift(self, history: PairHistory, before: Array, after: Array, drift: jax.Array) -> list[jax.Array]:
        """The couplings, by neighbor. The end that is drawn first sees the other's sign `before` the sweep."""
        gain = self.compute_gain(history.variables.step_count) / len(self.neighbors)
        gain *= PAIR_GAIN_FRACTION / (1 - PAIR_GAIN_FRACTION)
        rows = []
        for couplings, indices, order in zip(history.couplings, self.neighbors, self.order, strict=True):
            own = drift * jnp.where(order < 0, _gather(after, indices), _gather(before, indices))
            other = _gather(drift, indices) * jnp.where(order < 0, before, after)
            rows.append(couplings + jnp.where(order == 0, 0, gain * (own + other).sum(0)))
        return rows


def _compute_signs(one_hot: Array) -> Array:
    """The gradient of an edge's agreement in its other end."""
    return 2 * one_hot - 1 if len(one_hot) == 1 else one_hot


def _gather(values: Array, indices: Array) -> jax.Array:
    return jnp.take(values, indices, -1, mode="clip")
