"""Weighted undirected graphs, from a lattice, an edge list or a sparse matrix. The constants are empirical."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from srmc.errors import InputError
from srmc.runtime.memory import require_memory
from srmc.validation import require_integer

if TYPE_CHECKING:
    from scipy.sparse import sparray

BYTES_PER_SITE = 64  # For the memory check. A lattice needs this for each of its axes.
MIN_PERIODIC_LENGTH = 3  # Sites. On a shorter axis, the wraparound edge would be a self-loop or a duplicate.
SHAPE_CHECK_EDGE_COUNT = 99  # Leading edges whose shapes are compared, to detect a ragged list.

GraphLike: TypeAlias = "Graph | Iterable[Sequence[int]] | np.ndarray | sparray"


class Graph(NamedTuple):
    edges: np.ndarray  # Shaped (edge, 2), with indices into the flattened `shape`.
    weights: np.ndarray
    shape: tuple[int, ...]

    @property
    def site_count(self) -> int:
        return math.prod(self.shape)


def build_graph(graph: GraphLike, site_count: int | None) -> Graph:
    if isinstance(graph, Graph):
        return graph
    if hasattr(graph, "tocoo"):
        return _build_from_matrix(graph)
    return _build_from_edges(graph, site_count)


def _build_from_edges(pairs: Any, site_count: int | None) -> Graph:
    """`pairs` is the user's argument, which may be of any type."""
    if not np.iterable(pairs):
        pairs = []
    elif not hasattr(pairs, "shape"):
        pairs = list(pairs)
    is_rectangular = len({np.shape(edge) for edge in pairs[:SHAPE_CHECK_EDGE_COUNT]}) == 1
    edges = np.asarray(pairs) if is_rectangular else None
    if edges is None or edges.dtype.kind not in "iu" or edges.shape[1:] != (2,):
        raise InputError(
            "graph must be `srmc.energy.lattice(...)`, pairs of site indices shaped (edge, 2), or a symmetric "
            "SciPy sparse matrix. Wrap a dense matrix in `scipy.sparse.coo_array`."
        )
    if site_count is None:
        site_count = int(edges.max()) + 1
    require_integer("sites", site_count)
    if edges.min() < 0 or edges.max() >= site_count or np.any(edges[:, 0] == edges[:, 1]):
        raise InputError(f"Each edge must join two different sites from 0 to {site_count - 1}.")
    require_memory(BYTES_PER_SITE * site_count, f"A graph of {site_count:,} sites")
    return Graph(edges.astype(np.int64), np.ones(len(edges)), (site_count,))


def _build_from_matrix(matrix: "sparray") -> Graph:
    matrix = matrix.tocsr().astype(float)
    if matrix.shape[0] != matrix.shape[1] or (matrix != matrix.T).nnz or matrix.diagonal().any():
        raise InputError("The matrix `graph` must be finite, square and symmetric, with a zero diagonal.")
    entries = matrix.tocoo()
    is_upper = entries.row < entries.col
    edges = np.c_[entries.row, entries.col][is_upper].astype(np.int64)
    return Graph(edges, entries.data[is_upper], matrix.shape[:1])


def lattice(*shape: int, periodic: bool = True) -> Graph:
    """Return a grid of any dimension, with edges between nearest neighbors. Draws have the shape `shape`."""
    for length in shape or (None,):
        require_integer("Each side length of a lattice", length)
    require_memory(BYTES_PER_SITE * len(shape) * math.prod(shape), f"A lattice of shape {shape}")
    site_indices = np.arange(math.prod(shape)).reshape(shape)
    edges_by_axis = []
    for axis, length in enumerate(shape):
        pairs = np.stack([site_indices, np.roll(site_indices, -1, axis)], -1)
        edge_count = length if periodic and length >= MIN_PERIODIC_LENGTH else length - 1
        edges_by_axis.append(pairs.take(range(edge_count), axis).reshape(-1, 2))
    edges = np.concatenate(edges_by_axis)
    return Graph(edges, np.ones(len(edges)), shape)
