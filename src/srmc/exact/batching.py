"""Evaluate a traced function on any number of rows with one compiled program. The constants are empirical."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import jax
import numpy as np

from srmc.runtime.batching import map_in_batches
from srmc.runtime.threads import CORE_COUNT, parallel_map
from srmc.tracing.traced_function import HashableJaxpr, TracedFunction

MAX_CHUNK_SIZE = 32  # Rows that are vectorized together.
CHUNK_MAX_ELEMENTS = 2**13  # In the largest intermediate array of a chunk, so that it fits in the CPU cache.
MIN_ELEMENTS_PER_THREAD = 2**16
MAX_CACHED_GRAPH_COUNT = 16

RowFunction = Callable[[TracedFunction, jax.Array], jax.Array]


def evaluate_rows(function: RowFunction, traced: TracedFunction, rows: np.ndarray) -> np.ndarray:
    """Return `function(traced, row)` for each row, at a cost proportional to the row count."""
    row_count, column_count = rows.shape
    elements_per_row = max(column_count, _get_max_array_size(traced.graph))
    chunk_size = int(np.clip(CHUNK_MAX_ELEMENTS // elements_per_row, 1, MAX_CHUNK_SIZE))
    chunk_count = max(1, math.ceil(row_count / chunk_size))
    chunks = np.resize(rows, (chunk_count, chunk_size * column_count))
    thread_count = np.clip(row_count * elements_per_row // MIN_ELEMENTS_PER_THREAD, 1, min(CORE_COUNT, chunk_count))
    evaluate_chunks = partial(map_in_batches, _vectorize_over_chunk(function, column_count), traced)
    results = np.concatenate(parallel_map(evaluate_chunks, np.array_split(chunks, thread_count)))
    return results.reshape(-1, *results.shape[2:])[:row_count]


@lru_cache(MAX_CACHED_GRAPH_COUNT)
def _get_max_array_size(graph: HashableJaxpr) -> int:
    sizes = (math.prod(variable.aval.shape) for equation in graph.equations for variable in equation.outvars)
    return max(sizes, default=1)


@cache  # The cache of compiled programs is keyed by the identity of the function.
def _vectorize_over_chunk(function: RowFunction, column_count: int) -> RowFunction:
    return lambda traced, chunk: jax.vmap(function, (None, 0))(traced, chunk.reshape(-1, column_count))
