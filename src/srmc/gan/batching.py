"""Evaluate a function of one point on many points, in batches. The constants are empirical."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.runtime.compilation import compile_cached
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.threads import parallel_map
from srmc.tracing.traced_function import TracedFunction, trace_function

DEFAULT_BATCH_SIZE = 512  # Points.
SMALL_BATCH_SIZE = 4  # Up to this many points use a separate program, to avoid the cost of a full batch.


def get_default_dtype() -> np.dtype:
    """Return JAX's current default float dtype, which the user's networks are assumed to use."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


@dataclass(frozen=True)
class BatchedFunction:
    """Maps a function over the first axis. Each core holds the activations of one batch at a time."""

    function: TracedFunction
    dtype: np.dtype
    batch_size: int
    input_dtype: np.dtype

    @classmethod
    def from_function(
        cls,
        function: Callable[[jax.Array], jax.Array],
        input_shape: tuple[int, ...],
        dtype: np.dtype,
        batch_size: int,
        input_dtype: np.dtype | type = float,
    ) -> Self:
        """Float inputs are cast to `dtype`. Other inputs, such as integer tokens, keep `input_dtype`."""
        with use_dtype(dtype):
            is_float = jnp.issubdtype(input_dtype, jnp.floating)
            input_dtype = dtype if is_float else np.dtype(jax.dtypes.canonicalize_dtype(input_dtype))
            input_type = jax.ShapeDtypeStruct(input_shape, input_dtype)
            traced = trace_function(lambda _, point: function(point), [], input_type)
        return cls(traced, dtype, batch_size, input_dtype)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        output_type = self.function.graph.jaxpr.outvars[0].aval
        point_count = len(points)
        results = np.empty((point_count, *output_type.shape), output_type.dtype)
        if not point_count:
            return results
        batch_size = self.batch_size if point_count > SMALL_BATCH_SIZE else min(self.batch_size, SMALL_BATCH_SIZE)

        def get_batch(start: int) -> np.ndarray:
            batch = points.take(np.arange(start, start + batch_size), 0, mode="wrap")
            return batch.astype(self.input_dtype, copy=False)

        def evaluate_batch(start: int) -> None:
            with use_dtype(self.dtype):
                outputs = np.asarray(program(self.function, get_batch(start)))
            results[start : start + batch_size] = outputs[: point_count - start]

        with use_dtype(self.dtype):
            program = compile_cached(_map_over_batch, (), self.function, get_batch(0))
        parallel_map(evaluate_batch, range(0, point_count, batch_size))
        return results


def _map_over_batch(function: TracedFunction, batch: jax.Array) -> jax.Array:
    return jax.vmap(function)(batch)
