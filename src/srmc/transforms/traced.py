"""A `Transform` as traced functions, so that compiled programs are keyed by its graph and not by its class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.runtime.batching import map_in_batches
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.dtypes import cast_floats
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.tracing.user_functions import call_user_function
from srmc.transforms.base import Transform
from srmc.transforms.native_map import MapAddresses
from srmc.types import PyTree

MAX_CACHED_TRACE_COUNT = 32  # Four for each model with a learned transform.


class TracedTransform(NamedTuple):
    """Acts on a flat position, whose discrete part it leaves unchanged."""

    forward_function: TracedFunction  # returns the image, followed by the log determinant
    inverse_function: TracedFunction

    @classmethod
    def from_transform(cls, transform: Transform | MapAddresses, dimension: int, template: np.ndarray) -> Self:
        """Trace for flat positions like `template`, of which the first `dimension` entries are continuous."""
        is_learned = isinstance(transform, MapAddresses)
        tree = cast_floats(jax.tree.map(np.asarray, transform), template.dtype)
        functions = _Forward(dimension), _Inverse(dimension)
        return cls(*(trace_with_leaves(function, tree, template, is_pure=is_learned) for function in functions))

    def forward(self, flat_position: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = self.forward_function(flat_position)
        return result[:-1], result[-1]

    def map_forward(self, flat_positions: np.ndarray) -> np.ndarray:
        return _map_function(self.forward_function, flat_positions)[:, :-1]

    def map_inverse(self, flat_positions: np.ndarray) -> np.ndarray:
        return _map_function(self.inverse_function, flat_positions)


@dataclass(frozen=True)
class _Forward:
    dimension: int

    def __call__(self, transform: Transform, flat_position: jax.Array) -> jax.Array:
        position, rest = jnp.split(flat_position, [self.dimension])
        match call_user_function("transform.forward", transform.forward, position):
            case tuple((image, log_determinant)):
                image = _require_shape("The first result of transform.forward", image, position)
                log_determinant = _require_shape(
                    "The log determinant of transform.forward", log_determinant, position[0]
                )
                return jnp.concatenate([image, rest, log_determinant])
        raise InputError("transform.forward must return a tuple: x and the log determinant of its Jacobian.")


@dataclass(frozen=True)
class _Inverse:
    dimension: int

    def __call__(self, transform: Transform, flat_position: jax.Array) -> jax.Array:
        position, rest = jnp.split(flat_position, [self.dimension])
        result = call_user_function("transform.inverse", transform.inverse, position)
        return jnp.concatenate([_require_shape("The result of transform.inverse", result, position), rest])


def trace_with_leaves(
    function: Callable[[PyTree, jax.Array], jax.Array],
    tree: PyTree,
    template: np.ndarray,
    data_count: int = 0,
    is_pure: bool = False,
) -> TracedFunction:
    """Trace `function(tree, ·)` with the leaves of `tree` as inputs. The last `data_count` of them are data.

    If `is_pure`, the structure and shapes of `tree` determine the graph, so an earlier trace is reused.
    """
    leaves, structure = jax.tree.flatten(jax.device_put(tree))
    argument = jax.ShapeDtypeStruct(template.shape, template.dtype)
    if is_pure:
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type) for leaf in leaves)
        traced = _trace_cached(function, structure, shapes, argument, is_on_cpu())
    else:
        traced = _trace(function, structure, leaves, argument)
    split = len(leaves) - data_count
    return TracedFunction([*traced.captured, *leaves[:split]], leaves[split:], traced.graph)


def _trace(function: Callable[..., jax.Array], structure: PyTree, leaves: PyTree, argument: PyTree) -> TracedFunction:
    return trace_function(lambda leaves, x: function(jax.tree.unflatten(structure, leaves), x), list(leaves), argument)


@lru_cache(MAX_CACHED_TRACE_COUNT)
def _trace_cached(
    function: Callable[..., jax.Array], structure: PyTree, shapes: PyTree, argument: PyTree, _is_on_cpu: bool
) -> TracedFunction:
    return _trace(function, structure, shapes, argument)


def _require_shape(name: str, value: PyTree, like: jax.Array) -> jax.Array:
    if np.shape(value) != like.shape:
        raise InputError(f"{name} must have shape {like.shape}, got {np.shape(value)}.")
    return jnp.asarray(value, like.dtype).ravel()


def _map_function(function: TracedFunction, flat_positions: np.ndarray) -> np.ndarray:
    dtype = function.graph.jaxpr.invars[-1].aval.dtype
    return map_in_batches(TracedFunction.__call__, function, flat_positions.astype(dtype)).astype(float)
