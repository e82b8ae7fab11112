"""Weighted sums over the neighbors of each site, in time linear in the edge count. The constants are empirical."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from srmc.energy.graph import Graph
from srmc.types import Array

MAX_SINGLE_TABLE_DEGREE_RATIO = 2  # Of the maximum to the mean degree. Above it, sites are bucketed by degree.
MAX_UNROLLED_DEGREE = 8  # Up to it, the sum is unrolled, which XLA fuses into one pass.


class NeighborTables(TypedDict):
    """Padded adjacency lists. The keys enter the data digest of a saved run, so they must not change."""

    tables: list[tuple[Array, Array]]  # For each degree bucket, site indices and weights, shaped (neighbor, site).
    order: Array | None  # Restores the site order after concatenating the buckets.


def build_neighbor_tables(graph: Graph, edge_weights: np.ndarray) -> NeighborTables:
    """Sites whose degrees round up to the same power of two share a table, which limits the padding."""
    sources, destinations = np.r_[graph.edges, graph.edges[:, ::-1]].T
    order = np.argsort(sources, kind="stable")
    degrees = np.bincount(sources, minlength=graph.site_count)
    offsets = degrees.cumsum() - degrees
    # The appended element, at index -1, is the padding.
    destinations = np.r_[destinations[order], 0]
    weights = np.r_[np.tile(edge_weights, 2)[order], 0]
    uses_single_table = degrees.max() <= MAX_SINGLE_TABLE_DEGREE_RATIO * degrees.mean()
    buckets = np.zeros(len(degrees)) if uses_single_table else np.ceil(np.log2(np.maximum(degrees, 1)))
    tables: list[tuple[Array, Array]] = []
    for bucket in np.unique(buckets):
        sites = np.flatnonzero(buckets == bucket)
        ranks = np.arange(degrees[sites].max())[:, None]
        edge_indices = np.where(ranks < degrees[sites], offsets[sites] + ranks, -1)
        tables.append((destinations[edge_indices], weights[edge_indices]))
    site_order = None if uses_single_table else np.argsort(np.argsort(buckets, kind="stable"))
    return {"tables": tables, "order": site_order}


def sum_over_neighbors(values: jax.Array, neighbors: NeighborTables) -> jax.Array:
    """Return the weighted sum of the neighbors' values for each site. Sites are the last axis of `values`."""
    bucket_sums = []
    for indices, weights in neighbors["tables"]:
        if len(indices) <= MAX_UNROLLED_DEGREE:
            rows = zip(indices, weights, strict=True)
            terms = (weight * values.take(index, -1, mode="clip") for index, weight in rows)
            bucket_sums.append(sum(terms, jnp.zeros(values.shape[:-1] + indices.shape[1:], values.dtype)))
        else:
            bucket_sums.append(jnp.sum(weights * values.take(indices, -1, mode="clip"), -2))
    if len(bucket_sums) == 1 or neighbors["order"] is None:
        return bucket_sums[0]
    return jnp.concatenate(bucket_sums, -1).take(neighbors["order"], -1, mode="clip")
