"""Call Python functions from compiled code, and propagate their exceptions unchanged."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import jax
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.types import Array, PyTree

HANDLE_SIZE = 3  # No other constant of srmc's has this shape.

HostFunction = Callable[..., Sequence[ArrayLike]]  # Its arguments are NumPy arrays.

_host_callbacks: "WeakValueDictionary[bytes, HostCallback]" = WeakValueDictionary()  # By handle.
_counter = itertools.count(1)


class HostCallback:
    """The calls of some Python functions in one trace. They are serialized, and stop after the first exception.

    A program finds them through `handle`, which is an operand. So it also serves other functions of the same shapes.
    """

    def __init__(self, *functions: HostFunction, has_gradient: bool = True) -> None:
        self.functions, self.has_gradient = functions, has_gradient
        self.error: BaseException | None = None
        self.defers_errors = False  # Whether `wrap_callback_errors` raises `error` after the program returns.
        self.lock = threading.Lock()
        self.handle = np.full(HANDLE_SIZE, next(_counter), np.uint32)
        _host_callbacks[self.handle.tobytes()] = self

    def call(
        self, index: int, shapes: list[jax.ShapeDtypeStruct], handle: Array, *arrays: Array, is_batched: bool = False
    ) -> list[jax.Array]:
        """Apply `functions[index]`, which returns floats of `shapes`. With `is_batched`, it accepts leading batch axes.

        A derivative rule must receive `handle` as an argument, or else a program would hold it as a constant.
        """
        # Unlike `pure_callback`, which takes ten times as long, this neither logs nor converts anything.
        from jax.experimental.buffer_callback import buffer_callback

        vmap_method = "broadcast_all" if is_batched else "sequential"
        callback = buffer_callback(Callback(index, self.has_gradient, self), tuple(shapes), vmap_method=vmap_method)
        return list(forbid_derivative(callback)(handle, *arrays))


@dataclass(frozen=True)
class Callback:
    """The callable in the jaxpr. It writes a function's results into XLA's buffers, or NaN after an exception."""

    index: int
    has_gradient: bool
    host_callback: HostCallback = field(compare=False)  # The jaxpr keeps it alive.

    def __call__(self, context: object, outputs: Sequence[ArrayLike], handle: ArrayLike, *inputs: ArrayLike) -> None:
        if not (key := np.asarray(handle).ravel()[:HANDLE_SIZE].tobytes()):
            return  # The batch is empty.
        owner = _host_callbacks[key]
        results: Sequence[ArrayLike] = [np.nan] * len(outputs)
        try:
            with owner.lock, np.errstate(all="ignore"):
                if owner.error is None:
                    # Copy the inputs: XLA owns the buffers, which are invalid after this call.
                    results = owner.functions[self.index](*[np.asarray(buffer).copy() for buffer in inputs])
        except BaseException as error:
            if not owner.defers_errors:
                raise
            owner.error = error
        for output, result in zip(outputs, results, strict=True):
            np.asarray(output)[...] = result


def find_host_callback(constant: Array) -> HostCallback | None:
    """Return None unless `constant` is the handle of a live callback."""
    is_handle = constant.dtype == np.uint32 and constant.shape == (HANDLE_SIZE,)
    return _host_callbacks.get(np.asarray(constant).tobytes()) if is_handle else None


def wrap_callback_errors(
    program: Callable[..., Any], callbacks: list[HostCallback], arguments: PyTree
) -> Callable[..., Any]:
    """Wrap a `program` that was compiled for `arguments`, so that it raises any exception that a callback recorded."""

    def find_passed_callbacks(arguments: PyTree) -> list[HostCallback]:
        return [*filter(None, map(find_host_callback, jax.tree.leaves(arguments)))]

    # Inside a user's `jax.jit` a handle is a constant. The other callbacks belong to whichever call passes them.
    constant_callbacks = {*callbacks}.difference(find_passed_callbacks(arguments))

    def run_program(*arguments: Any) -> Any:
        host_callbacks = [*find_passed_callbacks(arguments), *constant_callbacks]
        for callback in host_callbacks:
            callback.defers_errors = True
        try:
            results = jax.block_until_ready(program(*arguments))
        except jax.errors.JaxRuntimeError as error:
            # KeyboardInterrupt can also be raised in JAX's wrapper of a callback.
            raise KeyboardInterrupt if "KeyboardInterrupt" in str(error) else error from None
        for callback in host_callbacks:
            callback_error, callback.error = callback.error, None
            if callback_error is not None:
                raise callback_error
        return results

    return run_program if callbacks else program


def forbid_derivative(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with a derivative rule that raises `InputError`."""
    guarded = jax.custom_jvp(function)
    guarded.defjvp(_raise_no_derivative)
    return guarded


def _raise_no_derivative(*_: object) -> NoReturn:
    raise InputError(
        "A function outside JAX has no derivative other than its supplied gradient. Leave `kernel` and `repellence` at "
        'their defaults, give a manifold kernel its `metric`, or give published repellence `force="difference"`.'
    )
