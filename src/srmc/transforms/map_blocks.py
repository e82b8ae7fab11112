"""A `TriangularMap` in the order of its passes: blocks of independent coordinates, whose terms form runs.

The coordinates of a hierarchy have the same terms with other coefficients, so one run adds a term to many lanes.
"""

from typing import NamedTuple

import numpy as np

from srmc.transforms.triangular import FORM_COUNT, LANE_COUNT, LEFT_POWER, TriangularMap

MAX_RUN_GAP = 8  # In lanes, which get a coefficient of 0. Empirical: a longer gap costs more than another run.


class MapBlocks(NamedTuple):
    order: np.ndarray  # Within a block, the coordinates with tails come first.
    blocks: np.ndarray  # (block + 1, 3): its first entry of `order`, its first run, and its number of lanes with tails.
    runs: np.ndarray  # (run, 5): its first entry of a table, its first coefficient, its length, and its two values.
    coefficients: np.ndarray


def arrange_blocks(source: TriangularMap) -> MapBlocks:
    dimension, (forms, left_values, right_values) = len(source.order), source.terms.T
    nodes = np.repeat(np.arange(dimension), np.diff(source.term_starts))
    node_starts = _partition_nodes(source, nodes)
    node_blocks, has_tails = np.searchsorted(node_starts, np.arange(dimension), "right") - 1, np.zeros(dimension, bool)
    has_tails[nodes[forms >= LEFT_POWER]] = True
    permutation, blocks = np.lexsort([~has_tails, node_blocks]), node_blocks[nodes]
    lanes = permutation.argsort()[nodes] - node_starts[blocks]
    keys = np.array([lanes, left_values * (1 + 2 * dimension) + right_values, blocks * FORM_COUNT + forms])
    steps = np.diff(keys[:, order := np.lexsort(keys)], prepend=-1)
    is_first = (steps[0] > MAX_RUN_GAP) | steps[1:].any(0)
    indices = np.cumsum(np.where(is_first, 1, steps[0])) - 1
    coefficients, starts, first_terms = (
        np.bincount(indices, source.coefficients[order]),
        indices[is_first],
        order[is_first],
    )
    entries, lengths = forms * LANE_COUNT + lanes, np.diff(starts, append=len(coefficients))
    run_starts = np.searchsorted(blocks[first_terms], np.arange(len(node_starts)))
    tail_counts = np.bincount(node_blocks[has_tails], minlength=len(node_starts))
    return MapBlocks(
        source.order[permutation],
        np.column_stack([node_starts, run_starts, tail_counts]),
        np.column_stack([entries[first_terms], starts, lengths, left_values[first_terms], right_values[first_terms]]),
        coefficients,
    )


def _partition_nodes(source: TriangularMap, nodes: np.ndarray) -> np.ndarray:
    """Return where each block begins in `order`, and then its length. `nodes` has that index for each term."""
    last_parents, nodes_by_value = np.full(len(source.order), -1), np.concatenate([[-1], *[source.order.argsort()] * 2])
    np.maximum.at(last_parents, nodes, np.maximum(*nodes_by_value[source.terms[:, 1:].T]))
    starts = [0]
    for node, parent in enumerate(last_parents.tolist()):
        if parent >= starts[-1] or node == starts[-1] + LANE_COUNT:
            starts.append(node)
    return np.array([*starts, len(last_parents)])
