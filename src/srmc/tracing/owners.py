"""The one variable that each element of an array depends on, its owner, followed through an equation."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from srmc.tracing.fusibility import ELEMENTWISE
from srmc.tracing.jaxprs import bind_equation, get_shape

NO_OWNER, SEVERAL_OWNERS = -1, -2
MAX_OWNER_COUNT = 2**24  # An owner passes through an operation as a float32, which holds this exactly.

RESHAPING_PRIMITIVES = {"broadcast_in_dim", "concatenate", "reshape", "rev", "squeeze", "stack", "transpose"}
_ELEMENTWISE = ELEMENTWISE | {"asinh", "atan", "copy", "cosh", "exp2", "igamma", "igammac", "sinh", "stop_gradient"}
_SLICING_PRIMITIVES = {"pad", "slice", "split", "unstack"}
_REDUCTIONS = {"argmax", "argmin", *(f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum"))}


def merge_owners(*owners: np.ndarray) -> np.ndarray:
    """Return the owners of an elementwise operation's result, given those of its operands."""

    def merge_pair(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(left == NO_OWNER, right, np.where((right == NO_OWNER) | (left == right), left, SEVERAL_OWNERS))

    return reduce(merge_pair, owners)


def propagate_owners(
    equation: JaxprEqn, owners: list[np.ndarray], evaluators: Sequence[Callable[[], Any] | None]
) -> list[np.ndarray] | None:
    """Return the owners of each result, or None unless every element has at most one.

    `evaluators` give the concrete value of each operand that depends only on data.
    """
    name, shape = equation.primitive.name, get_shape(equation.outvars[0])
    if name in _ELEMENTWISE and name != "bitcast_convert_type":  # A bitcast may add or remove an axis.
        results = [np.broadcast_to(merge_owners(*owners), shape)]
    elif name in RESHAPING_PRIMITIVES or name in _SLICING_PRIMITIVES:
        results = _reindex_owners(equation, owners)
    elif name in _REDUCTIONS:
        results = [_reduce_owners(owners[0], equation.params["axes"])]
    elif name == "dot_general":
        results = [_multiply_owners(equation, *owners).reshape(shape)]
    elif name == "gather" and evaluators[1]:
        results = _reindex_owners(equation, owners[:1], evaluators[1]())
    elif name == "gather" and (owners[0] == NO_OWNER).all():
        window_axes = equation.params["dimension_numbers"].offset_dims
        results = [np.broadcast_to(np.expand_dims(_reduce_owners(owners[1], [-1]), window_axes), shape)]
    else:
        return None
    return None if any((result == SEVERAL_OWNERS).any() for result in results) else results


def _reindex_owners(equation: JaxprEqn, owners: list[np.ndarray], *indices: jax.Array) -> list[np.ndarray]:
    if equation.primitive.name == "gather":
        equation = equation.replace(params=equation.params | {"fill_value": NO_OWNER})
    with jax.ensure_compile_time_eval():
        results = bind_equation(equation, *(array.astype(np.float32) for array in owners), *indices)
    return [np.asarray(result, np.int32) for result in results]


def _reduce_owners(owners: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    highest = owners.max(tuple(axes), initial=NO_OWNER, keepdims=True)
    is_shared = ((owners == highest) | (owners == NO_OWNER)).all(tuple(axes))
    return np.where(is_shared, highest.reshape(is_shared.shape), SEVERAL_OWNERS)


def _multiply_owners(equation: JaxprEqn, *operands: np.ndarray) -> np.ndarray:
    """Return (batch, free axes of the left operand, those of the right one)."""
    factors = []
    for owners, summed_axes, batch_axes in zip(operands, *equation.params["dimension_numbers"], strict=True):
        reduced = np.expand_dims(_reduce_owners(owners, summed_axes), tuple(summed_axes))
        reduced = np.moveaxis(reduced, batch_axes, range(len(batch_axes)))
        factors.append(reduced.reshape(*reduced.shape[: len(batch_axes)], -1))
    return merge_owners(factors[0][..., None], factors[1][..., None, :])
