"""The interface of a nonlinear reparameterization."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from functools import partial

import jax
import numpy as np

from srmc.errors import InputError
from srmc.types import Array, PyTree


class Transform(ABC):
    """A differentiable bijection of the continuous unconstrained coordinates, written with `jax.numpy`.

    The chains sample w, where x = forward(w). Draws, statistics and the evidence stay in the user's parameters.

    A subclass is a pytree without registration. The arrays and floats among its attributes are traced, so new values
    compile nothing, and a saved run stores them. Any other attribute is static.
    """

    def __init_subclass__(cls) -> None:
        if vars(cls).get("__slots__"):
            raise InputError(f"{cls.__name__} must not have slots, since a transform is flattened by its `__dict__`.")
        jax.tree_util.register_pytree_node(cls, _flatten, partial(_unflatten, cls))

    @abstractmethod
    def forward(self, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return x, shaped (d,) like `w`, and the log of the absolute determinant of dx/dw."""

    @abstractmethod
    def inverse(self, x: jax.Array) -> jax.Array:
        """Return w. It need not be differentiable."""


def copy_transform(transform: Transform) -> Transform:
    """A run keeps its own copy, since its chains would be in the wrong coordinates if the user changed the original."""
    return jax.tree.map(np.array, transform)


def _flatten(transform: Transform) -> tuple[list[Array | float], Hashable]:
    leaves, structure = jax.tree.flatten(vars(transform))
    is_traced = [isinstance(leaf, jax.Array | np.ndarray | np.floating | float) for leaf in leaves]
    static = tuple(None if flag else leaf for leaf, flag in zip(leaves, is_traced, strict=True))
    return [leaf for leaf, flag in zip(leaves, is_traced, strict=True) if flag], (structure, static)


def _unflatten(cls: type[Transform], metadata: PyTree, arrays: Iterable[Array]) -> Transform:
    (structure, static), remaining = metadata, iter(arrays)
    transform = object.__new__(cls)
    vars(transform).update(structure.unflatten([next(remaining) if leaf is None else leaf for leaf in static]))
    return transform
