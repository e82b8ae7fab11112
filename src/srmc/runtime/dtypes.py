"""The floating-point type of a computation."""

from contextlib import AbstractContextManager

import jax
import numpy as np
from numpy.typing import DTypeLike

from srmc.types import PyTree


def use_dtype(dtype: DTypeLike) -> AbstractContextManager[None]:
    """Return a context with `dtype` as JAX's default float type. It is thread-local, and changes no global setting."""
    return jax.enable_x64(np.dtype(dtype) == np.float64)


def cast_floats(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Return `tree` with its floating-point leaves as NumPy arrays of `dtype`."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype) if leaf.dtype.kind == "f" else leaf, tree)
