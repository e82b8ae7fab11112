"""A function in machine code, called from NumPy or from a JAX program."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srmc.codegen.program import load_function
from srmc.errors import InputError
from srmc.native import callers
from srmc.runtime.callbacks import forbid_derivative
from srmc.runtime.native_calls import FFI_TARGET, NativeCall, identities
from srmc.runtime.threads import CORE_COUNT, parallel_map
from srmc.types import Array

# Of the rows that a thread takes at once. Empirical: for fewer, waking it costs more than a cheap model's rows.
MIN_BLOCK_LENGTH, MAX_BLOCK_ELEMENTS = 32, 2**15

# Python's own portable lock, which needs no GIL. These prototypes release the GIL while they wait.
_LOCK = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
_acquire_lock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release_lock = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


def get_address(function: Any) -> int:
    """Of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextmanager
def serialize_calls(is_required: bool) -> Iterator[None]:
    """Hold the lock of the functions that are not thread-safe."""
    is_held = is_required and _acquire_lock(_LOCK, 1)
    try:
        yield
    finally:
        if is_held:
            _release_lock(_LOCK)


class NativeFunction:
    """Maps one float64 vector to another. It must outlive every program that has its `address`.

    Args:
        closure: the address of a function of type `intrinsics.SIGNATURE`, followed by the constants that it reads.
        owner: what keeps the addresses in `closure` valid.
        identity: identifies the function across processes, where that is possible.
        is_thread_safe: if not, each call holds a lock that all such functions share, since they may share a library.
    """

    def __init__(
        self,
        closure: Sequence[int],
        output_size: int,
        owner: object,
        identity: bytes = b"",
        is_thread_safe: bool = True,
    ) -> None:
        if not is_thread_safe:
            address = load_function(callers.build_locked_call).address
            closure = address, _LOCK, get_address(_acquire_lock), get_address(_release_lock), *closure
        self._closure, self._owner = np.array(closure, np.int64), owner
        self.output_size, self.pointer = output_size, self._closure.ctypes.data
        # It is an operand, so that no cached program holds a pointer and one program serves all functions.
        self.address = np.array([self.pointer], np.uint64).view(np.uint32)  # A float32 program has no wider integer.
        identities[self.pointer] = identity
        weakref.finalize(self, identities.pop, self.pointer)

    def map_rows(self, rows: np.ndarray) -> np.ndarray:
        """Apply the function to each row, without the GIL."""
        rows, results = np.ascontiguousarray(rows, float), np.zeros((len(rows), self.output_size))
        sizes = rows.itemsize * rows.shape[1], results.itemsize * self.output_size
        _load_row_loop()(self.pointer, len(rows), rows.ctypes.data, results.ctypes.data, *sizes)
        return results

    def map_rows_in_parallel(self, rows: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`map_rows(rows)[:, columns]`, in column-major order as records are. Each block is transposed in the cache."""
        if len(rows) <= MIN_BLOCK_LENGTH:
            return self.map_rows(rows)[:, columns]
        results = np.empty((len(np.empty(self.output_size)[columns]), len(rows)))
        length = min(-(-len(rows) // CORE_COUNT), MAX_BLOCK_ELEMENTS // max(self.output_size, 1))
        length = max(length, MIN_BLOCK_LENGTH)

        def fill_block(start: int) -> None:
            results[:, start : start + length] = self.map_rows(rows[start : start + length]).T[columns]

        parallel_map(fill_block, range(0, len(rows), length))
        return results.T


@cache
def _load_row_loop() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(load_function(callers.build_row_loop).address)


def call_native(address: Array, vector: jax.Array, output_size: int, attributes: NativeCall) -> jax.Array:
    """Trace a call that has no derivative. `vector` and the result may be longer than the function's own."""
    callers.register_handler()
    call = jax.ffi.ffi_call(FFI_TARGET, jax.ShapeDtypeStruct((output_size,), vector.dtype), vmap_method="sequential")
    return forbid_derivative(lambda *operands: call(*operands, **attributes._asdict()))(address, vector)


def call_log_density(address: Array, position: jax.Array, attributes: NativeCall) -> jax.Array:
    """Trace a function whose output is the log density and then its gradient."""
    if position.dtype != np.float64:
        raise InputError(
            f'A Stan model or a C function computes in float64, so it needs dtype="float64", got {position.dtype}.'
        )

    def compute_row(address: jax.Array, position: jax.Array) -> jax.Array:
        return call_native(address, position, 1 + len(position), attributes)

    def differentiate(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        row = compute_row(*primals)
        return row[0], jnp.sum(row[1:] * tangents[1])

    compute_value = jax.custom_jvp(lambda address, position: compute_row(address, position)[0])
    compute_value.defjvp(differentiate)
    return compute_value(address, position)
