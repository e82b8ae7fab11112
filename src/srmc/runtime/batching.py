"""Apply a function to any number of rows with one compiled program. The constants are empirical."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from srmc.runtime.compilation import compile_cached
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.dtypes import use_dtype
from srmc.types import PyTree

BUFFER_MAX_ELEMENTS = 2**15  # Input elements per call of the program.
BUFFER_MAX_ROW_COUNT = 512  # Rows per call of the program.
ACCELERATOR_BATCH_SIZE = 32  # Rows that an accelerator vectorizes.

RowFunction = Callable[[PyTree, jax.Array], jax.Array]


def map_in_batches(function: RowFunction, parameters: PyTree, rows: np.ndarray) -> np.ndarray:
    """Return `function(parameters, row)` for each row. The rows pass through a padded buffer of fixed shape."""
    column_count = rows.shape[1]
    capacity = int(np.clip(BUFFER_MAX_ELEMENTS // max(column_count, 1), 1, BUFFER_MAX_ROW_COUNT))
    buffer = np.zeros((capacity, column_count), rows.dtype)
    results = []
    with use_dtype(rows.dtype):
        program = compile_cached(_map_buffer, (function,), parameters, buffer, np.int32(0))
        for start in range(0, len(rows), capacity):
            row_count = min(capacity, len(rows) - start)
            buffer[:row_count] = rows[start : start + row_count]
            padded_results = np.asarray(program(parameters, buffer, np.int32(row_count)))
            results.append(padded_results[:row_count])
    return np.concatenate(results)


def _map_buffer(function: RowFunction, parameters: PyTree, buffer: jax.Array, row_count: jax.Array) -> jax.Array:
    """Apply `function` to the first `row_count` rows of `buffer`. The remaining results are unspecified."""
    evaluate_row = jax.jit(lambda row: function(parameters, row))
    result_type = evaluate_row.eval_shape(buffer[0])
    results = jnp.zeros((len(buffer), *result_type.shape), result_type.dtype)

    def fill_row(index: jax.Array, results: jax.Array) -> jax.Array:
        return results.at[index].set(evaluate_row(buffer[index]))

    if is_on_cpu():
        return jax.lax.fori_loop(0, row_count, fill_row, results)

    batch_size = min(ACCELERATOR_BATCH_SIZE, len(buffer))

    def fill_batch(batch_index: jax.Array, results: jax.Array) -> jax.Array:
        start = jnp.minimum(batch_index * batch_size, len(buffer) - batch_size)
        # Repeat the last valid row in place of the padding, on which a user's solver might not terminate.
        indices = jnp.minimum(start + jnp.arange(batch_size, dtype=row_count.dtype), row_count - 1)
        return jax.lax.dynamic_update_slice_in_dim(results, jax.vmap(evaluate_row)(buffer[indices]), start, 0)

    batch_count = -(-row_count // batch_size)
    return jax.lax.fori_loop(0, batch_count, fill_batch, results)
