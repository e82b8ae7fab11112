"""The results of a user's functions, validated and flattened into one row."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import flatten_with_paths, has_path_prefix
from srmc.types import PyTree

_NUMERIC_TYPES = (jax.Array, np.ndarray, np.number, int, float)


def to_scalar_log_density(result: object) -> jax.Array:
    if not isinstance(result, _NUMERIC_TYPES) or jnp.iscomplexobj(result):
        raise InputError(f"The log density must return one real number, but it returned {result!r}.")
    if jnp.size(result) != 1:
        raise InputError(
            f"The log density must return one number, but it returned shape {jnp.shape(result)}. "
            "Sum the terms: `return jnp.sum(terms)`."
        )
    return jnp.reshape(result, ())


def flatten_numbers(label: str, result: PyTree) -> tuple[dict[str, PyTree], PyTree]:
    """Apply `flatten_with_paths` to the result of the function `label`, whose leaves must be real arrays."""
    leaves, tree_structure = flatten_with_paths(result, label)
    for name, leaf in leaves.items():
        if not isinstance(leaf, (*_NUMERIC_TYPES, np.bool, list)) or np.iscomplexobj(leaf):
            raise InputError(f"{label} must return real numbers or arrays of them, but {name} is {leaf!r}.")
    return leaves, tree_structure


def flatten_result(label: str, result: PyTree) -> tuple[dict[str, jax.Array], PyTree]:
    leaves, tree_structure = flatten_numbers(label, result)
    return {name: jnp.asarray(leaf) for name, leaf in leaves.items()}, tree_structure


def flatten_derived(result: PyTree, reserved_names: Iterable[str]) -> dict[str, jax.Array]:
    """Flatten the result of `derived`, which must be a mapping that reuses none of `reserved_names`."""
    if not isinstance(result, Mapping):
        raise InputError('derived must return a dict by name, such as {"ratio": a / b}.')
    arrays = flatten_result("derived", result)[0]
    for key in result:
        if any(has_path_prefix(name, key) for name in reserved_names):
            raise InputError(f"derived returns {key!r}, which is already the name of a parameter.")
    return arrays


def concatenate_arrays(arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0, dtype), *(array.ravel().astype(dtype) for array in arrays)])
