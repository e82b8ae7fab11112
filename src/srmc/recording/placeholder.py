"""What a file holds in place of a user's object, since it is never pickled."""

from dataclasses import dataclass, field

import jax

from srmc.errors import InputError
from srmc.types import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Placeholder:
    """A pytree with the leaves of the object that it replaces. A function has none."""

    description: str = field(metadata={"static": True})
    leaves: list[PyTree] = field(default_factory=list)


def has_placeholder(tree: PyTree) -> bool:
    def is_placeholder(node: object) -> bool:
        return isinstance(node, Placeholder)

    return any(map(is_placeholder, jax.tree.leaves(tree, is_leaf=is_placeholder)))


def restore_tree(stored: PyTree, template: PyTree, name: str) -> PyTree:
    """Return the leaves of `stored` in the classes of `template`, which the user's code has just created."""
    leaves, structure = jax.tree.leaves(stored), jax.tree.structure(template)
    if len(leaves) == len(jax.tree.leaves(template)):
        return jax.tree.unflatten(structure, leaves)
    if has_placeholder(stored):
        raise InputError(f"The stored {name} has {len(leaves)} arrays, which do not fit its structure, {structure}.")
    return stored  # Warm-up has changed its structure, which needs none of the user's classes.
