"""Names for the leaves of a pytree, and their slices of one flat row."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from numbers import Number
from typing import Any

import jax
import numpy as np

from srmc.errors import InputError
from srmc.types import Array, PyTree

ROOT_NAME = "x"  # Of a parameter that is not in a mapping.
MAX_DESCRIBED_NAME_COUNT = 8  # Arrays that a message lists.
MAX_DESCRIBED_ELEMENT_COUNT = 8  # A message abbreviates a larger array.
DESCRIBED_DIGIT_COUNT = 4  # After the decimal point.


def is_list_of_numbers(value: object) -> bool:
    """Whether `value` is an array written as a list, which may be nested."""
    return isinstance(value, list) and all(isinstance(item, Number) or is_list_of_numbers(item) for item in value)


def flatten_with_paths(tree: PyTree, root: str = ROOT_NAME) -> tuple[dict[str, PyTree], PyTree]:
    """Return the leaves by dotted path in the user's order, and the tree structure, whose leaves are those paths.

    A path that would otherwise be empty or begin with an index begins with `root`.
    """
    leaves: dict[str, PyTree] = {}

    def add_leaf(name: str, leaf: PyTree) -> str:
        if name in leaves:
            raise InputError(f"Two leaves are both named {name!r}. Rename one.")
        leaves[name] = leaf
        return name

    def stops_traversal(node: PyTree) -> bool:
        # JAX would sort the keys of a mapping, and split a list into scalars.
        return isinstance(node, Mapping) or is_list_of_numbers(node)

    def visit_node(node: PyTree, path: tuple[str, ...]) -> PyTree:
        if isinstance(node, Mapping):
            return {key: visit_node(child, (*path, str(key))) for key, child in node.items()}

        def visit_child(key_path: jax.tree_util.KeyPath, child: PyTree) -> PyTree:
            has_name = path or (key_path and isinstance(key_path[0], jax.tree_util.GetAttrKey))
            prefix = path if has_name else (root,)
            child_path = (*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in key_path))
            if isinstance(child, Mapping):
                return visit_node(child, child_path)
            return add_leaf(".".join(child_path), child)

        return jax.tree.map_with_path(visit_child, node, is_leaf=stops_traversal)

    tree_structure = visit_node(tree, ())
    return leaves, tree_structure


def unflatten_from_paths(tree_structure: PyTree, leaves: Mapping[str, PyTree]) -> PyTree:
    """Invert `flatten_with_paths`."""
    return map_leaves(leaves.__getitem__, tree_structure)


def map_leaves(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """Like `jax.tree.map`, but it preserves the order of a dict."""
    if isinstance(tree, np.ndarray | str):
        return function(tree)
    if type(tree) is dict:
        return {key: map_leaves(function, child) for key, child in tree.items()}
    return jax.tree.map(
        lambda child: map_leaves(function, child) if type(child) is dict else function(child),
        tree,
        is_leaf=lambda child: type(child) is dict,
    )


def has_path_prefix(name: str, prefix: object) -> bool:
    return name == str(prefix) or name.startswith(f"{prefix}.")


@dataclass(frozen=True)
class Layout:
    """The names and shapes of arrays that are concatenated into one flat row."""

    shapes: dict[str, tuple[int, ...]]
    # By name, the coordinate labels of each axis, or None for its indices. They are derived, so they are not stored.
    axis_labels: dict[str, list[np.ndarray | None]] = field(default_factory=dict, compare=False)

    @cached_property
    def slices(self) -> dict[str, slice]:
        slices, start = {}, 0
        for name, shape in self.shapes.items():
            slices[name] = slice(start, start + math.prod(shape))
            start = slices[name].stop
        return slices

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, rows: Array) -> dict[str, Any]:
        """Split the last axis of `rows` into the named arrays, which have the type of `rows`."""
        batch_shape = rows.shape[:-1]
        return {name: rows[..., self.slices[name]].reshape(batch_shape + shape) for name, shape in self.shapes.items()}

    def get_columns(self, names: Iterable[str]) -> np.ndarray:
        columns = np.arange(self.size)
        return np.concatenate([columns[:0], *(columns[self.slices[name]] for name in names)])

    def select(self, names: Iterable[str]) -> "Layout":
        return Layout({name: self.shapes[name] for name in names}, self.axis_labels)

    def concatenate(self, other: "Layout") -> "Layout":
        return Layout(self.shapes | other.shapes, self.axis_labels | other.axis_labels)

    def get_label(self, column: int) -> str:
        name = next(name for name, columns in self.slices.items() if column < columns.stop)
        index = np.unravel_index(column - self.slices[name].start, self.shapes[name])
        return _format_label(name, [axis[entry] for axis, entry in zip(self._list_axes(name), index, strict=True)])

    def get_labels(self) -> list[str]:
        return [_format_label(name, index) for name in self.shapes for index in product(*self._list_axes(name))]

    def _list_axes(self, name: str) -> list[np.ndarray | range]:
        shape = self.shapes[name]
        axes = zip(shape, self.axis_labels.get(name, [None] * len(shape)), strict=True)
        return [range(size) if labels is None else labels for size, labels in axes]

    def describe(self, row: np.ndarray) -> str:
        """Format `row` on one line, for a message."""
        entries = [
            f"{name} = {np.array2string(array, precision=DESCRIBED_DIGIT_COUNT, threshold=MAX_DESCRIBED_ELEMENT_COUNT)}"
            for name, array in list(self.split(row).items())[:MAX_DESCRIBED_NAME_COUNT]
        ]
        if len(entries) < len(self.shapes):
            entries.append("...")
        return " ".join(", ".join(entries).split())


def build_layout(arrays: Mapping[str, Array]) -> Layout:
    return Layout({name: array.shape for name, array in arrays.items()})


def _format_label(name: str, index: Sequence[object]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name
