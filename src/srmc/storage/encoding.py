"""Between objects and documents, which are trees of dicts, lists, strings, numbers and NumPy arrays.

In a document, every dict has a "type". Nothing is pickled: a user's object becomes a `Placeholder`.
"""

from collections import namedtuple
from typing import Any, TypeAlias

import jax
import numpy as np

from srmc.kernels import Kernel
from srmc.recording.placeholder import Placeholder
from srmc.storage.schema import RECORD_TYPES

Document: TypeAlias = Any

_BY_CLASS = {record_type.cls: record_type for record_type in RECORD_TYPES}
_BY_TAG = {record_type.tag: record_type for record_type in RECORD_TYPES}


def encode(node: Any) -> Document:
    kind = type(node)
    if isinstance(node, Kernel) and (kind not in _BY_CLASS or any(map(callable, vars(node).values()))):
        return encode(Placeholder(repr(node)))
    if record_type := _BY_CLASS.get(kind):
        return {"type": record_type.tag} | {
            name: encode(getattr(node, name)) for name in record_type.field_names.split()
        }
    if node is None or isinstance(node, bool | int | float | str | np.ndarray | np.generic):
        return node
    if isinstance(node, jax.Array):
        return np.asarray(node)
    if kind is list:
        return [encode(child) for child in node]
    if kind is tuple:
        return {"type": "tuple", "values": encode(list(node))}
    if kind is dict:
        return {"type": "dict", "keys": encode(list(node)), "values": encode(list(node.values()))}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return encode(node._asdict()) | {"type": "namedtuple"}
    return encode(Placeholder(kind.__name__, [leaf for leaf in jax.tree.leaves(node) if leaf is not node]))


def decode(document: Document) -> Any:
    match document:
        case list():
            return [decode(child) for child in document]
        case {"type": "tuple", "values": values}:
            return tuple(decode(values))
        case {"type": "dict", "keys": keys, "values": values}:
            return dict(zip(decode(keys), decode(values), strict=True))
        case {"type": "namedtuple", "keys": keys, "values": values}:
            # Pickle, as for worker processes, could not import a class that is created here.
            methods = {"__slots__": (), "__reduce__": lambda node: (decode, (encode(node),))}
            return type("Parameters", (namedtuple("Parameters", keys),), methods)(*decode(values))
        case {"type": tag, **fields}:
            return _BY_TAG[tag].cls(**{str(name): decode(child) for name, child in fields.items()})
    return document
