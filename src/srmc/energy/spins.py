"""Ising and Potts models on any sparse graph."""

from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.energy.arguments import validate_parameter
from srmc.energy.graph import Graph, GraphLike, build_graph
from srmc.energy.neighbors import NeighborTables, build_neighbor_tables, sum_over_neighbors
from srmc.kernels import Gibbs
from srmc.targets.graph_coloring import color_graph
from srmc.targets.model import Model
from srmc.targets.supports import Support, binary, categorical
from srmc.types import Array


class _SpinData(TypedDict):
    """The keys enter the data digest of a saved run, so their spelling must not change."""

    neighbours: NeighborTables
    field: Array


_SpinFunction = Callable[[jax.Array, _SpinData], jax.Array]


class _SpinModel(Model):
    def __init__(
        self,
        graph: Graph,
        coupling: ArrayLike,
        field: np.ndarray,
        support: Support,
        log_density: _SpinFunction,
        conditionals: _SpinFunction,
    ) -> None:
        edge_weights = graph.weights * validate_parameter("coupling", coupling, graph.weights.shape)
        block_indices = color_graph(graph.site_count, graph.edges).reshape(graph.shape)
        data = _SpinData(neighbours=build_neighbor_tables(graph, edge_weights), field=field)
        kernel = Gibbs(conditionals=conditionals, blocks=block_indices, edges=graph.edges)
        super().__init__(log_density, np.zeros(graph.shape, int), data, support, kernel)


class Ising(_SpinModel):
    """p(x) ∝ exp(Σ coupling·s_i·s_j over the edges + Σ field·s_i), with spins s = 2x - 1. Draws are 0 and 1.

    Args:
        graph: a `lattice`, pairs of site indices, or a symmetric SciPy sparse matrix, which multiplies the coupling.
        coupling: divided by the temperature; a scalar, or one value per edge.
        field: divided by the temperature; a scalar, or one value per site.
        sites: the site count, if `graph` is an edge list that omits the last sites.
    """

    def __init__(
        self, graph: GraphLike, coupling: ArrayLike = 1.0, field: ArrayLike = 0.0, *, sites: int | None = None
    ) -> None:
        graph = build_graph(graph, sites)
        field = validate_parameter("field", field, graph.shape)
        super().__init__(graph, coupling, field, binary, _compute_ising_log_density, _compute_ising_log_odds)

    def energy(self, x: Array) -> jax.Array:
        """Return the negative log density of one draw: its energy / temperature. Use it with `track` or `estimate`."""
        return -_compute_ising_log_density(jnp.asarray(x, float), self.data)


class Potts(_SpinModel):
    """p(x) ∝ exp(Σ coupling·[x_i = x_j] over the edges + Σ field[i, x_i]), with x_i from 0 to states - 1.

    The other arguments are as for `Ising`, except that `field` has a last axis of length `states`.
    """

    def __init__(
        self,
        graph: GraphLike,
        states: int,
        coupling: ArrayLike = 1.0,
        field: ArrayLike = 0.0,
        *,
        sites: int | None = None,
    ) -> None:
        graph = build_graph(graph, sites)
        support = categorical(states, one_hot=True)
        field = validate_parameter("field", field, (*graph.shape, states))
        super().__init__(graph, coupling, field, support, _compute_potts_log_density, _compute_potts_logits)

    def energy(self, x: Array) -> jax.Array:
        """Return the negative log density of one draw: its energy / temperature."""
        return -_compute_potts_log_density(jax.nn.one_hot(x, self.support.level_count), self.data)


def _compute_ising_neighbor_field(x: jax.Array, data: _SpinData) -> jax.Array:
    return sum_over_neighbors(2 * x.ravel() - 1, data["neighbours"]).reshape(x.shape)


def _compute_ising_log_density(x: jax.Array, data: _SpinData) -> jax.Array:
    return jnp.sum((2 * x - 1) * (_compute_ising_neighbor_field(x, data) / 2 + data["field"]))


def _compute_ising_log_odds(x: jax.Array, data: _SpinData) -> jax.Array:
    return 2 * (_compute_ising_neighbor_field(x, data) + data["field"])


def _compute_potts_neighbor_field(x: jax.Array, data: _SpinData) -> jax.Array:
    return sum_over_neighbors(x.reshape(-1, x.shape[-1]).T, data["neighbours"]).T.reshape(x.shape)


def _compute_potts_log_density(x: jax.Array, data: _SpinData) -> jax.Array:
    return jnp.sum(x * (_compute_potts_neighbor_field(x, data) / 2 + data["field"]))


def _compute_potts_logits(x: jax.Array, data: _SpinData) -> jax.Array:
    return _compute_potts_neighbor_field(x, data) + data["field"]
