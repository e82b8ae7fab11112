"""A user's C function or Numba function as a `NativeFunction`, whose output is the log density and its gradient."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from srmc.codegen.arrays import WORD_BYTE_COUNT
from srmc.errors import InputError
from srmc.native.function import NativeFunction, get_address
from srmc.native.intrinsics import (
    SIGNATURE,
    call_address,
    compile_function,
    fill_floats,
    view_floats,
    view_words,
)
from srmc.runtime.native_calls import pending_errors

# No binding is ever freed, since a traced function may outlive the wrapper that made it.
_c_functions: dict[tuple[int, ...], NativeFunction] = {}


def bind_c_function(function: Any, gradient: Any, dimension: int, is_thread_safe: bool) -> NativeFunction:
    """Both are ctypes functions. `gradient` may also be None, or True if `function` writes it."""
    addresses = [get_address(f) if callable(f) else 0 for f in (function, gradient)]
    closure = _call_c_function.address, dimension, gradient is True, *addresses
    if (key := (*closure, is_thread_safe)) not in _c_functions:
        _c_functions[key] = NativeFunction(closure, 1 + dimension, (function, gradient), b"", is_thread_safe)
    return _c_functions[key]


@compile_function()
def _call_c_function(closure: int, position: int, output: int) -> None:
    _, dimension, writes_gradient, function, compute_gradient = view_words(closure, 5)
    value, gradient = np.nan, output + WORD_BYTE_COUNT
    if not np.isfinite(view_floats(position, dimension)).all():
        pass
    elif writes_gradient:
        value = call_address(np.float64, function, (dimension, position, gradient))
    else:
        value = call_address(np.float64, function, (dimension, position))
        if compute_gradient and np.isfinite(value):
            call_address(None, compute_gradient, (dimension, position, gradient))
    fill_floats(output, 1, value)
    if not np.isfinite(value):
        fill_floats(gradient, dimension, 0.0)


@cache
def bind_numba_function(
    function: Any, gradient: Any, dimension: int, is_thread_safe: bool
) -> tuple[NativeFunction, bool] | None:
    """Return the function and whether it is thread-safe, or None if it does not compile for a vector.

    `gradient` is None, a Numba function, or True if `function` returns it too.
    """
    try:
        evaluate = _combine_functions(function, gradient)
        compiled = numba.cfunc(SIGNATURE)(_build_numba_caller(evaluate))
    except numba.core.errors.NumbaError:
        return None

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double))
    def repeat_failed_call(position: Any) -> None:
        """Numba discards an exception that it catches, so Python raises it again."""
        try:
            if bound.pointer not in pending_errors:
                shape = evaluate(np.array(position[:dimension]))[1].shape
                raise InputError(f"The gradient must have the shape of x, ({dimension},), got {shape}.")
        except BaseException as error:
            pending_errors[bound.pointer] = error

    closure = compiled.address, dimension, get_address(repeat_failed_call)
    # Numba's default threading layer aborts the process if two threads enter parallel code.
    is_thread_safe &= "numba_parallel_for" not in compiled.inspect_llvm()
    bound = NativeFunction(closure, 1 + dimension, (compiled, repeat_failed_call), b"", is_thread_safe)
    return bound, is_thread_safe


def _combine_functions(function: Any, gradient: Any) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    if gradient is True:
        return function

    def compute_value(x: np.ndarray) -> tuple[float, np.ndarray]:
        return function(x), np.zeros_like(x)

    def compute_value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        value = function(x.copy())
        return value, gradient(x) if np.isfinite(value) else x

    return numba.njit(compute_value if gradient is None else compute_value_and_gradient)


def _build_numba_caller(evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]]) -> Callable[..., None]:
    @numba.njit
    def write_row(x: np.ndarray, row: np.ndarray) -> bool:
        value, gradient = evaluate(x.copy())
        row[0] = value
        if np.isfinite(value) and gradient.shape == x.shape:
            for index in range(len(x)):
                row[1 + index] = gradient[index]
        return not np.isfinite(value) or gradient.shape == x.shape

    def call_function(closure: int, position: int, output: int) -> None:
        _, dimension, report_failure = view_words(closure, 3)
        x, row = view_floats(position, dimension), view_floats(output, 1 + dimension)
        row[0] = np.nan
        try:
            has_succeeded = not np.isfinite(x).all() or write_row(x, row)
        except Exception:
            has_succeeded = False
        if not has_succeeded:
            row[0] = np.nan
            call_address(None, report_failure, (position,))

    return call_function
