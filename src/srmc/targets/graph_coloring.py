"""Graph coloring, which partitions discrete variables into conditionally independent blocks."""

import numpy as np

_UNCOLORED = -1


def color_graph(vertex_count: int, edges: np.ndarray) -> np.ndarray:
    """Return a color index per vertex, such that no row of `edges` joins two vertices of one color.

    Self-loops are ignored. A bipartite graph gets two colors.
    """
    first, second = edges[edges[:, 0] != edges[:, 1]].T
    sources, destinations = np.r_[first, second], np.r_[second, first]
    colors = _color_bipartite_components(vertex_count, sources, destinations)

    # Each color of the other components is a maximal independent set (Luby 1986), with high degrees first.
    priorities = np.bincount(sources, minlength=vertex_count) + np.random.default_rng(0).random(vertex_count)
    color = 0
    while (is_uncolored := colors == _UNCOLORED).any():
        sources, destinations = _select_edges(sources, destinations, is_uncolored)
        colors[_find_independent_set(sources, destinations, is_uncolored, priorities)] = color
        color += 1
    return colors


def _color_bipartite_components(vertex_count: int, sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """In the bipartite double cover, the two copies of a vertex are disconnected iff its component is bipartite."""
    from scipy.sparse import coo_array, csgraph

    cover_shape = (2 * vertex_count, 2 * vertex_count)
    cover = coo_array((np.ones(len(sources), bool), (sources, destinations + vertex_count)), cover_shape)
    first_labels, second_labels = csgraph.connected_components(cover, directed=False)[1].reshape(2, -1)
    return np.where(first_labels == second_labels, _UNCOLORED, first_labels > second_labels).astype(np.int32)


def _find_independent_set(
    sources: np.ndarray, destinations: np.ndarray, is_candidate: np.ndarray, priorities: np.ndarray
) -> np.ndarray:
    """Return the mask of a maximal independent set among the vertices `is_candidate`."""
    is_member = np.zeros_like(is_candidate)
    while is_candidate.any():
        is_local_maximum = is_candidate.copy()
        is_local_maximum[sources[priorities[sources] < priorities[destinations]]] = False
        is_member |= is_local_maximum
        is_candidate = is_candidate & ~is_local_maximum
        is_candidate[destinations[is_local_maximum[sources]]] = False
        sources, destinations = _select_edges(sources, destinations, is_candidate)
    return is_member


def _select_edges(sources: np.ndarray, destinations: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of the subgraph that the vertices in `mask` induce."""
    is_selected = mask[sources] & mask[destinations]
    return sources[is_selected], destinations[is_selected]
