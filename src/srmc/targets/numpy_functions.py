"""Functions of a draw that JAX cannot trace, such as those that use NumPy or SciPy. They are called for each draw."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from srmc.errors import InputError
from srmc.runtime.callbacks import HostCallback
from srmc.runtime.dtypes import use_dtype
from srmc.targets.layout import build_layout, flatten_with_paths, map_leaves, unflatten_from_paths
from srmc.targets.outputs import flatten_numbers
from srmc.tracing.traced_function import TracedFunction
from srmc.types import PyTree

COMPARED_DRAW_COUNT, COMPARISON_TOLERANCE = 128, 1e-4  # The latter is relative, and allows for float32. Empirical.


def try_tracing(trace: Callable[[], TracedFunction]) -> TracedFunction | None:
    """Return None if tracing fails, or if it would turn NumPy's random numbers into constants."""
    try:
        first, second = trace(), trace()
    except Exception:  # A NumPy function can raise anything for a tracer. A real error recurs when it is called.
        return None
    return first if first.compute_digest() == second.compute_digest() else None


def runs_without_jax(function: Callable[[PyTree], PyTree], draw: PyTree) -> bool:
    """Whether it takes NumPy arrays, and calls no JAX function. Staging any such call avoids its compilation."""
    try:
        with np.errstate(all="ignore"):
            return not jax.make_jaxpr(lambda: [function(_copy_draw(draw))][:0])().eqns
    except Exception:  # As above.
        return False


class NumpyFunction:
    """`function` with flat results, which are floats. They have the names and shapes of its result at `example`."""

    def __init__(self, label: str, function: Callable[[PyTree], PyTree], example: PyTree, dtype: np.dtype) -> None:
        self.label, self.function, self.dtype = label, function, dtype
        with np.errstate(all="ignore"):
            arrays, self.tree_structure = self._call_function(example)
        self.layout = build_layout(arrays)

    def compute_row(self, draw: PyTree) -> np.ndarray:
        try:
            arrays = self._call_function(draw)[0]
        except InputError:
            raise
        except Exception:  # The checks probe far into the tails, where JAX would give NaN.
            return np.full(self.layout.size, np.nan)
        if (shapes := build_layout(arrays).shapes) != self.layout.shapes:
            raise InputError(f"{self.label} must always return the shapes {self.layout.shapes}, got {shapes}.")
        return np.concatenate([np.zeros(0), *(arrays[name].ravel() for name in self.layout.shapes)])

    def matches_rows(self, draws: Sequence[PyTree], traced_rows: np.ndarray) -> bool:
        """A trace can succeed and differ: `sort` is not in place in JAX, and a rare random event becomes a constant."""
        with np.errstate(all="ignore"):
            rows = np.array([*map(self.compute_row, draws)])
            is_finite = np.isfinite(rows) & np.isfinite(traced_rows)
            scales = np.abs(np.where(is_finite, rows, 0)).mean(0) + np.abs(rows)
            return not np.any(is_finite & (np.abs(rows - traced_rows) > COMPARISON_TOLERANCE * scales))

    def __call__(self, draw: PyTree) -> PyTree:
        """The result for a traced draw, through a callback."""
        leaves, tree_structure = flatten_with_paths(draw)
        names = list(leaves)

        def call_on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            return [self.compute_row(unflatten_from_paths(tree_structure, dict(zip(names, arrays, strict=True))))]

        callback, shape = HostCallback(call_on_host), jax.ShapeDtypeStruct((self.layout.size,), self.dtype)
        (row,) = callback.call(0, [shape], callback.handle, *jax.lax.stop_gradient([*leaves.values()]))
        return unflatten_from_paths(self.tree_structure, self.layout.split(row))

    def _call_function(self, draw: PyTree) -> tuple[dict[str, np.ndarray], PyTree]:
        with use_dtype(self.dtype):  # It may call JAX too, in any thread.
            result = self.function(_copy_draw(draw))
        leaves, tree_structure = flatten_numbers(self.label, result)
        return {name: np.asarray(leaf, float) for name, leaf in leaves.items()}, tree_structure


def _copy_draw(draw: PyTree) -> PyTree:
    return map_leaves(lambda leaf: np.array(leaf)[()], draw)
