"""Named arrays, returned in the structure that the user gave."""

from collections.abc import Mapping

import jax
import numpy as np

from srmc.recording.placeholder import has_placeholder
from srmc.targets.layout import Layout, unflatten_from_paths
from srmc.targets.schema import VariableSchema
from srmc.types import PyTree


def build_tree(tree_structure: PyTree, arrays: Mapping[str, PyTree]) -> PyTree:
    """A fit that was loaded without the user's own classes gives a flat dict instead."""
    return arrays if has_placeholder(tree_structure) else unflatten_from_paths(tree_structure, arrays)


def build_draw_tree(schema: VariableSchema, arrays: Mapping[str, PyTree]) -> PyTree:
    """Shaped like `init`, or a flat dict if a parameter is missing. A dict also gets the derived quantities."""
    if not set(jax.tree.leaves(schema.tree_structure)) <= arrays.keys():
        return arrays
    tree = build_tree(schema.tree_structure, arrays)
    derived = {name: arrays[name] for name in schema.derived_dtypes if name in arrays}
    return tree | derived if isinstance(tree, dict) else tree


def split_scalars(layout: Layout, row: np.ndarray) -> dict[str, np.ndarray]:
    """`layout.split`, with a NumPy scalar in place of an array without axes."""
    return {name: array[()] for name, array in layout.split(row).items()}
