"""What the compilation and the identity of a program need to know of its calls to machine code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

FFI_TARGET = "srmc_native"

# By the address of each live closure: what identifies its code in any process.
identities: dict[int, bytes] = {}
# By the same address: an exception that the function could not raise through XLA.
pending_errors: dict[int, BaseException] = {}


class NativeCall(NamedTuple):
    """The attributes of one call in a jaxpr."""

    has_gradient: bool = True
    is_thread_safe: bool = True


def replace_address(constant: jax.Array) -> jax.Array | np.ndarray:
    """Return the identity of a closure in place of its address, which differs between processes."""
    identity = identities.get(_read_address(constant))
    return constant if identity is None else np.frombuffer(identity, np.uint8)


def wrap_native_errors(program: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a compiled `program` so that it raises the first exception of its native functions."""

    def run_program(*arguments: Any) -> Any:
        results = jax.block_until_ready(program(*arguments))
        if pending_errors:
            # Inside a user's `jax.jit` the address is a constant, so any error may then be this program's.
            addresses = [*filter(None, map(_read_address, jax.tree.leaves(arguments)))] or [*pending_errors]
            if errors := [error for address in addresses if (error := pending_errors.pop(address, None))]:
                raise errors[0]
        return results

    return run_program


def _read_address(array: jax.Array) -> int:
    """Return 0 for any array that is not the address of a live closure."""
    is_pair = array.dtype == np.uint32 and array.shape == (2,)
    address = int(np.ascontiguousarray(array).view(np.uint64)[0]) if is_pair else 0
    return address if address in identities else 0
