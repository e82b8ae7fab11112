"""Map a function of one draw over all draws.

`runtime.batching` is unsuitable here: its padded buffer is sized by the inputs, but these functions have one output per
observation.
"""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from srmc.runtime.compilation import compile_cached
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.threads import parallel_map
from srmc.tracing.traced_function import TracedFunction, trace_with_metadata
from srmc.types import Array, PyTree
from srmc.validation import require_integer

# Draws in one call. A CPU runs the calls in threads, and an accelerator vectorizes each. Empirical.
CPU_CHUNK_SIZE, ACCELERATOR_CHUNK_SIZE = 125, 1024

Draws = dict[str, np.ndarray]  # Each array is shaped (chain, draw, ...).


def derive_seed(seed: int | None) -> int:
    """Validate a user's seed, and replace None with a random one."""
    if seed is not None:
        require_integer("seed", seed, minimum=0)
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def flatten_draws(draws: Draws) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """Return `draws` with the chain and draw axes merged, and the shape of those two axes."""
    draw_shape = next(iter(draws.values())).shape[:2]
    rows = {name: array.reshape(math.prod(draw_shape), *array.shape[2:]) for name, array in draws.items()}
    return rows, draw_shape


def map_draws(function: Callable[..., Mapping[str, Array]], draws: Draws, seed: int | None = None) -> Draws:
    """Return `function(x)` at each draw, in float64. With a `seed`, the call is `function(x, key)`."""
    draws = {name: array.astype(float) if array.dtype.kind == "f" else array for name, array in draws.items()}
    rows, draw_shape = flatten_draws(draws)
    draw_count = math.prod(draw_shape)
    key_data = np.random.default_rng(seed or 0).integers(2**32, size=(draw_count, 2), dtype=np.uint32)
    chunk_size = min(draw_count, CPU_CHUNK_SIZE if is_on_cpu() else ACCELERATOR_CHUNK_SIZE)

    def evaluate_row(_: list[jax.Array], row: PyTree) -> tuple[list[jax.Array], dict[str, jax.ShapeDtypeStruct]]:
        x, row_key_data = row
        keys = [] if seed is None else [jax.random.wrap_key_data(row_key_data, impl="threefry2x32")]
        arrays = {name: jnp.asarray(array) for name, array in function(x, *keys).items()}
        types = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
        return [*arrays.values()], types

    def select_rows(indices: int | slice) -> PyTree:
        return jax.tree.map(lambda array: array[indices], (rows, key_data))

    def evaluate_chunk(start: int) -> None:
        with use_dtype(float):
            arrays = program(traced, select_rows(slice(start, start + chunk_size)))
        for result, array in zip(results.values(), arrays, strict=True):
            result[start : start + chunk_size] = array

    with use_dtype(float):
        traced, types = trace_with_metadata(evaluate_row, [], select_rows(0))
        program = compile_cached(_map_rows, (), traced, select_rows(slice(chunk_size)))
    results = {name: np.empty((draw_count, *each.shape), each.dtype) for name, each in types.items()}
    starts = range(0, draw_count - chunk_size + 1, chunk_size)
    parallel_map(evaluate_chunk, starts)
    if draw_count % chunk_size:
        evaluate_chunk(draw_count - chunk_size)
    return {name: array.reshape(draw_shape + array.shape[1:]) for name, array in results.items()}


def _map_rows(traced: TracedFunction, rows: PyTree) -> list[jax.Array]:
    return jax.lax.map(traced.evaluate_leaves, rows) if is_on_cpu() else jax.vmap(traced.evaluate_leaves)(rows)
