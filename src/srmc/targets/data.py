"""The user's data. Arrays and floats are traced, and all other leaves are static."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from srmc.errors import InputError
from srmc.targets.columns import InvalidColumn, TextColumn
from srmc.targets.layout import flatten_with_paths, is_list_of_numbers, unflatten_from_paths
from srmc.types import Array, PyTree


@dataclass(frozen=True)
class Data:
    tree_structure: PyTree
    traced: dict[str, np.ndarray]
    static: dict[str, object]

    @classmethod
    def from_tree(cls, data: PyTree, dtype: np.dtype) -> Self:
        if pandas := sys.modules.get("pandas"):
            data = _convert_frames_to_dicts(data, pandas.DataFrame)
        leaves, tree_structure = flatten_with_paths(data, "data")
        arrays = {name: _copy_to_array(name, leaf, dtype) for name, leaf in leaves.items()}
        traced = {name: array for name, array in arrays.items() if array is not None}
        static = {name: leaf for name, leaf in leaves.items() if name not in traced}
        return cls(tree_structure, traced, static)

    @property
    def is_present(self) -> bool:
        """False for `data=None`."""
        return self.tree_structure is not None

    def rebuild(self, arrays: Sequence[Array]) -> PyTree:
        """Return the user's pytree, with `arrays` in place of the values of `traced`."""
        return unflatten_from_paths(self.tree_structure, self.static | dict(zip(self.traced, arrays, strict=True)))

    def describe_nan_data(self) -> str:
        """Return a sentence that locates the first NaN in the data, or an empty string."""
        for name, array in self.traced.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                element = _format_first_element(name, np.isnan(array))
                return f" The data has a NaN at {element}: drop or fill it before sampling."
        return ""


def _convert_frames_to_dicts(data: PyTree, frame_type: type[Mapping]) -> PyTree:
    if isinstance(data, (frame_type, Mapping)):
        return {key: _convert_frames_to_dicts(child, frame_type) for key, child in data.items()}
    return data


def _is_array_like(leaf: object) -> bool:
    """Integer scalars may be used as shapes, so they are static. So are PRNG keys, and codes with their labels."""
    if isinstance(leaf, InvalidColumn | TextColumn | int | np.integer | np.bool_):
        return False
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
        return False
    return isinstance(leaf, float) or hasattr(leaf, "__array__") or is_list_of_numbers(leaf)


def _copy_to_array(name: str, leaf: PyTree, dtype: np.dtype) -> np.ndarray | None:
    """Return a copy of `leaf` with the bit width of `dtype`, or None if it is static."""
    if not _is_array_like(leaf):
        return None
    if np.ma.is_masked(leaf):
        element = _format_first_element(name, np.ma.getmaskarray(leaf))
        raise InputError(
            f"The data is masked at {element}, and JAX would ignore the mask. "
            "Pass the unmasked elements, or the filled array and its mask as separate entries."
        )
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise InputError(f"The rows of {name} in the data differ in length.") from None
    if array.dtype.kind == "f":
        return array.astype(dtype)
    has_python_integers = array.dtype.kind == "O" and all(isinstance(element, int) for element in array.flat)
    if array.dtype.kind in "iu" or has_python_integers:
        # Narrow and unsigned integers would wrap around in the arithmetic of the log density.
        limits = np.iinfo(f"int{8 * dtype.itemsize}")
        is_out_of_range = np.asarray((array > limits.max) | (array < limits.min))
        if is_out_of_range.any():
            element = _format_first_element(name, is_out_of_range)
            raise InputError(f"The integer at {element} overflows {limits.dtype}. Pass it as a float.")
        return array.astype(limits.dtype)
    return array.copy() if array.dtype.kind in "bc" else None


def _format_first_element(name: str, mask: np.ndarray) -> str:
    """Return `name` with the first index at which `mask` is true, as in y[1, 0]."""
    return f"{name}{np.argwhere(mask)[0].tolist() if mask.ndim else ''}"
