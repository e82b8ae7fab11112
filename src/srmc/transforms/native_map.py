"""A `TriangularMap` in machine code, for NumPy and for the compiled loop. A new fit compiles nothing."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.native import NativeFunction, call_native
from srmc.runtime.native_calls import NativeCall
from srmc.runtime.threads import parallel_map
from srmc.transforms.map_blocks import arrange_blocks
from srmc.transforms.triangular import Basis, TriangularMap
from srmc.types import Array

MAX_BLOCK_ELEMENTS = 2**17  # Of the rows of the forward pass, so that they stay in the cache.
NO_SCORES = np.zeros(0)

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class MapAddresses(NamedTuple):
    """It has the interface of a `Transform`."""

    forward_address: Array
    backward_address: Array
    inverse_address: Array
    row_template: Array  # Shaped (0, the size of the forward pass's row).
    outer: "MapAddresses | None"  # Of the map that follows.

    def forward(self, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, log_determinant = _forward(self.row_template.shape[1], self.forward_address, self.backward_address, w)
        x, outer_log_determinant = self.outer.forward(x) if self.outer else (x, 0)
        return x, log_determinant + outer_log_determinant

    def inverse(self, x: jax.Array) -> jax.Array:
        return call_native(self.inverse_address, self.outer.inverse(x) if self.outer else x, len(x), NativeCall())


class NativeMap:
    """Its methods take flat positions (position, column), and leave any discrete columns unchanged."""

    def __init__(self, source: TriangularMap) -> None:
        from srmc.transforms import map_passes  # Numba takes half a second to import.

        self._dimension = dimension = len(source.center)
        blocks = arrange_blocks(source)
        fields = source.center, source.scale, source.rates, *blocks, *(source.basis or ())
        arrays = [np.ascontiguousarray(array, float if array.dtype.kind == "f" else np.int64) for array in fields]
        addresses = [array.ctypes.data for array in arrays] + [0] * len(Basis._fields) * (source.basis is None)
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

        def bind(function: Any, size: int, flag: bool = False) -> NativeFunction:
            return NativeFunction(
                (function.address, dimension, *addresses, flag, len(blocks.blocks) - 1), size, arrays, digest
            )

        self._forward = bind(map_passes.run_forward, map_passes.count_row_entries(dimension))
        self._backward = bind(map_passes.run_backward, dimension)
        self._inverse = bind(map_passes.run_inverse, dimension)
        self._push_forward = bind(map_passes.run_backward, dimension, flag=True)
        self._log_density_address = map_passes.run_log_density.address
        self._outer = NativeMap(source.centering) if source.centering else None

    @property
    def addresses(self) -> MapAddresses:
        """They are valid while this object lives."""
        template = np.zeros((0, self._forward.output_size), np.int32)
        outer = self._outer.addresses if self._outer else None
        return MapAddresses(self._forward.address, self._backward.address, self._inverse.address, template, outer)

    def compose(self, log_density: NativeFunction) -> NativeFunction:
        """Return a native log density and its gradient in w."""
        parts = self._forward, self._backward, self._outer.compose(log_density) if self._outer else log_density
        closure = self._log_density_address, self._dimension, *(part.pointer for part in parts)
        return NativeFunction(closure, log_density.output_size, parts)

    def map_forward(self, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return x and the log determinant."""
        results = self._run_forward(w)[0]
        x = self._append_discrete(results[:, 1:], w)
        x, outer_log_determinants = self._outer.map_forward(x) if self._outer else (x, 0)
        return x, results[:, 0] + outer_log_determinants

    def map_inverse(self, x: np.ndarray) -> np.ndarray:
        return self._append_discrete(self._inverse.map_rows(self._outer.map_inverse(x) if self._outer else x), x)

    def evaluate(self, evaluate_image: Evaluate, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log densities and scores in w, given a function that returns those in x."""
        evaluate_image = partial(self._outer.evaluate, evaluate_image) if self._outer else evaluate_image
        log_densities, scores = np.empty(len(w)), np.empty((len(w), self._dimension))
        for rows in self._split_rows(w):
            block = self._forward.map_rows(w[rows])
            values, image_scores = evaluate_image(self._append_discrete(block[:, 1 : 1 + self._dimension], w[rows]))
            log_densities[rows] = values + block[:, 0]
            scores[rows] = self._map_scores(self._backward, block, image_scores)
        return log_densities, scores

    def pull_back(self, w: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the score in w, log determinant included, from the `scores` at its image."""
        if self._outer:
            scores = self._outer.pull_back(self._run_forward(w)[0][:, 1:], scores)
        return self._run_forward(w, self._backward, scores)[1]

    def push_forward(self, w: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the continuous part of x and its score, from the `scores` in w."""
        results, scores = self._run_forward(w, self._push_forward, scores)
        return self._outer.push_forward(results[:, 1:], scores) if self._outer else (results[:, 1:], scores)

    def _run_forward(
        self, w: np.ndarray, function: NativeFunction | None = None, scores: np.ndarray = NO_SCORES
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log determinant followed by this layer's image, and what `function` makes of the `scores`."""
        results, new_scores = np.empty((len(w), 1 + self._dimension)), np.empty(scores.shape)

        def fill_rows(rows: slice) -> None:
            block = self._forward.map_rows(w[rows])
            results[rows] = block[:, : 1 + self._dimension]
            if function:
                new_scores[rows] = self._map_scores(function, block, scores[rows])

        parallel_map(fill_rows, self._split_rows(w))
        return results, new_scores

    def _map_scores(self, function: NativeFunction, block: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """It overwrites the rows of the forward pass in `block`."""
        block[:, 0], block[:, 1 : 1 + self._dimension] = 1, scores
        return function.map_rows(block)

    def _split_rows(self, positions: np.ndarray) -> list[slice]:
        length = 1 + MAX_BLOCK_ELEMENTS // self._forward.output_size
        return [slice(start, start + length) for start in range(0, max(len(positions), 1), length)]

    def _append_discrete(self, continuous: np.ndarray, positions: np.ndarray) -> np.ndarray:
        has_discrete = positions.shape[1] > self._dimension
        return np.hstack([continuous, positions[:, self._dimension :]]) if has_discrete else continuous


def _run_forward(
    row_size: int, forward_address: Array, backward_address: Array, w: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple[Array, jax.Array]]:
    row = call_native(forward_address, w, row_size, NativeCall())
    return (row[1 : 1 + len(w)], row[0]), (backward_address, row)


def _run_backward(
    _row_size: int, residuals: tuple[Array, jax.Array], cotangents: tuple[jax.Array, jax.Array]
) -> tuple[None, None, jax.Array]:
    (address, row), (score, weight) = residuals, cotangents
    row = jax.lax.dynamic_update_slice_in_dim(row, jnp.concatenate([weight[None], score]), 0, 0)
    return None, None, call_native(address, row, len(score), NativeCall())


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(
    row_size: int, forward_address: Array, backward_address: Array, w: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _run_forward(row_size, forward_address, backward_address, w)[0]


_forward.defvjp(_run_forward, _run_backward)
