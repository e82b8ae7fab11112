"""A hash of a `Fingerprint` that is the same in every process. It is part of the stored format."""

import enum
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from srmc.tracing.fingerprint import AtomKey, Fingerprint, hash_array

DIGEST_BYTE_COUNT = 32  # The size of a SHA-256 hash.


class Digest(NamedTuple):
    value: bytes
    is_complete: bool  # False if it omits code that has no jaxpr, such as a Python callback.


def compute_digest(fingerprint: Fingerprint, constants: Sequence[ArrayLike]) -> Digest:
    """Hash the expression that a jaxpr computes, with its leading inputs bound to the arrays `constants`.

    Each value is hashed from its operands, so the digest does not depend on the order of independent operations or of
    the terms of a sum, which can vary between processes, nor on unused operations or `jax.jit`.
    """
    hasher = _ExpressionHasher()
    value = hasher.hash_function(fingerprint._replace(constants=tuple(map(hash_array, constants))))
    return Digest(value.to_bytes(DIGEST_BYTE_COUNT), hasher.is_complete)


class _ExpressionHasher:
    def __init__(self) -> None:
        self.is_complete = True

    def hash_function(self, fingerprint: Fingerprint) -> int:
        avals = fingerprint.inputs[len(fingerprint.constants) :]
        arguments = [self._hash_parts("argument", index, aval) for index, aval in enumerate(avals)]
        return self._hash_parts(*self._hash_outputs(fingerprint, arguments))

    def _hash_outputs(self, fingerprint: Fingerprint, arguments: list[int]) -> list[int]:
        values = [*map(self._hash_parts, fingerprint.constants, fingerprint.inputs), *arguments]

        def read_hashes(keys: tuple[AtomKey, ...]) -> list[int]:
            return [values[key] if isinstance(key, int) else self._hash_parts(*key) for key in keys]

        for primitive, inputs, outputs, parameters in fingerprint.operations:
            operands = read_hashes(inputs)
            if primitive.name == "jit":
                values += self._hash_outputs(dict[str, Any](parameters)["jaxpr"], operands)
            elif primitive.name == "add":
                values.append(sum(operands) % 2 ** (8 * DIGEST_BYTE_COUNT))
            else:
                call = self._hash_parts(primitive.name, *operands, *sorted(parameters))
                values += [self._hash_parts(call, index, aval) for index, aval in enumerate(outputs)]
        return read_hashes(fingerprint.outputs)

    def _hash_parts(self, *parts: object) -> int:
        return int.from_bytes(hashlib.sha256(self._serialize_value(parts).encode()).digest())

    def _serialize_value(self, value: object) -> str:
        if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum | np.generic | np.dtype):
            return repr(value)
        if isinstance(value, Fingerprint):
            return repr(self.hash_function(value))
        if isinstance(value, tuple):
            return f"({','.join(map(self._serialize_value, value))})"
        if isinstance(value, frozenset):
            return repr(sorted(map(self._serialize_value, value)))
        if isinstance(value, jax.core.ShapedArray):
            return f"{value.dtype}{value.shape}"
        if type(value).__module__ == "jax._src.flattree":  # The structure of the operands of `scan`.
            return repr(value)
        self.is_complete = False  # The repr of any other object may contain its address.
        return type(value).__name__
