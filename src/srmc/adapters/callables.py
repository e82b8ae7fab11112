"""Wrap a Python log density in a function that JAX can trace and, if its gradient is supplied, differentiate."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.runtime.callbacks import HostCallback
from srmc.targets.layout import flatten_with_paths, unflatten_from_paths
from srmc.types import Array, PyTree

UserFunction = Callable[..., Any]  # Takes pytrees of NumPy arrays. Its result is validated here.

_NONFINITE_INPUT = object()  # The result for a non-finite x, at which the user's function is not called.


def wrap_with_gradient(fn: UserFunction, gradient: UserFunction | bool) -> UserFunction:
    if not callable(gradient):
        return make_traceable(fn, None, fn)

    def compute_value_and_gradient(x: PyTree, *data: PyTree) -> tuple[float, PyTree]:
        value = fn(copy.deepcopy(x), *data)  # `fn` may modify its argument.
        return value, gradient(x, *data) if np.all(np.isfinite(value)) else None

    return make_traceable(fn, fn, compute_value_and_gradient)


def make_traceable(
    original: UserFunction, value_function: UserFunction | None, value_and_gradient: UserFunction | None
) -> UserFunction:
    """Return a traceable log density with the signature of `original`. At least one other argument is required."""
    compute_value = value_function or (
        lambda *arguments: _require_pair(value_and_gradient(*arguments))[0]  # type: ignore[misc]
    )

    @functools.wraps(original, updated=())
    def log_density(x: PyTree, *data: PyTree) -> ArrayLike:
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((x, data))):
            return compute_value(x, *data)
        return _TracedCall(x, data).evaluate(compute_value, value_and_gradient)

    return log_density


class _TracedCall:
    """The arguments of one call, split into arrays, which pass through the compiled program, and static leaves."""

    def __init__(self, x: PyTree, data: tuple[PyTree, ...]) -> None:
        self.leaves, tree_structure = flatten_with_paths({"x": x, "data": dict(enumerate(data))})
        self.argument_structures = [tree_structure["x"], *tree_structure["data"].values()]
        self.x_names = jax.tree.leaves(tree_structure["x"])
        self.x_treedef: Any = jax.tree.structure(tree_structure["x"])  # mypy cannot resolve `PyTreeDef`.
        self.array_names = [name for name, leaf in self.leaves.items() if isinstance(leaf, jax.Array)]
        self.gradient_shapes = {  # Of the floating-point leaves of x.
            name: self.leaves[name].shape
            for name in self.array_names
            if name in self.x_names and jnp.issubdtype(self.leaves[name].dtype, jnp.floating)
        }

    def evaluate(self, value_function: UserFunction, value_and_gradient: UserFunction | None) -> jax.Array:
        scalar_type = jax.ShapeDtypeStruct((), jnp.result_type(float))
        # Remove the tracers from `leaves`, which outlives the trace.
        arrays = [self.leaves.pop(name) for name in self.array_names]
        callback = HostCallback(
            lambda *host_arrays: [to_scalar(self._call_function(value_function, host_arrays))],
            lambda *host_arrays: self._flatten_result(self._call_function(value_and_gradient, host_arrays)),  # type: ignore[arg-type]
            has_gradient=value_and_gradient is not None,
        )

        def compute_value(*operands: Array) -> jax.Array:
            return callback.call(0, [scalar_type], *operands)[0]

        if value_and_gradient is None:
            return compute_value(callback.handle, *arrays)

        def forward(*operands: Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            gradient_types = [scalar_type.update(shape=shape) for shape in self.gradient_shapes.values()]
            value, *gradients = callback.call(1, [scalar_type, *gradient_types], *operands)
            return value, dict(zip(self.gradient_shapes, gradients, strict=True))

        def backward(gradients: dict[str, jax.Array], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
            return None, *(cotangent * gradients[name] if name in gradients else None for name in self.array_names)

        differentiable = jax.custom_vjp(compute_value)
        differentiable.defvjp(forward, backward)
        return differentiable(callback.handle, *arrays)

    def _call_function(self, function: UserFunction, arrays: tuple[np.ndarray, ...]) -> object:
        arrays_by_name = dict(zip(self.array_names, arrays, strict=True))
        if not all(np.isfinite(arrays_by_name[name]).all() for name in self.gradient_shapes):
            return _NONFINITE_INPUT
        leaves = self.leaves | {name: array[()] for name, array in arrays_by_name.items()}
        return function(*[unflatten_from_paths(structure, leaves) for structure in self.argument_structures])

    def _flatten_result(self, result: object) -> list[ArrayLike]:
        """Validate a (value, gradient) pair, and return the value followed by the leaves of the gradient."""
        if result is _NONFINITE_INPUT:
            return [np.nan] * (1 + len(self.gradient_shapes))
        raw_value, gradient = _require_pair(result)
        value = to_scalar(raw_value)
        if not np.isfinite(value):
            return [value, *[0.0] * len(self.gradient_shapes)]
        try:
            leaves_by_name = dict(zip(self.x_names, self.x_treedef.flatten_up_to(gradient), strict=True))
            leaves = [np.asarray(leaves_by_name[name], float) for name in self.gradient_shapes]
        except (TypeError, ValueError):
            leaves = []
        if [leaf.shape for leaf in leaves] != [*self.gradient_shapes.values()]:
            raise InputError(f"The gradient must have the structure and shapes of x, got {gradient!r}.")
        return [value, *leaves]


def _require_pair(result: object) -> tuple[PyTree, ...] | list[PyTree]:
    match result:
        case tuple([_, _]) | list([_, _]):
            return result
    raise InputError(f"With gradient=True the function must return (value, gradient), got {result!r}.")


def to_scalar(result: object) -> float:
    if isinstance(result, float):
        return result
    if result is _NONFINITE_INPUT:
        return np.nan
    array = np.asarray(None if isinstance(result, tuple) else result)
    if array.size != 1 or array.dtype.kind not in "fiu":
        raise InputError(f"The log density must return one real number, got {result!r}.")
    return float(array.item())
