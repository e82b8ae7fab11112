"""Call a C function or a Numba function from the compiled loop, with no Python in between."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.native import call_log_density
from srmc.runtime.native_calls import NativeCall
from srmc.targets.layout import flatten_with_paths
from srmc.types import PyTree

_C_FUNCTION_TYPE: type[Any] = ctypes.CFUNCTYPE(None).__mro__[1]  # The base class of all of them has no public name.
_INTEGER_TYPES = ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64, ctypes.c_uint64
_SIGNATURES = (
    "`double fn(int n, const double *x)`, or with gradient=True `double fn(int n, const double *x, double *gradient)`. "
    "A separate gradient is `void gradient(int n, const double *x, double *gradient)`"
)


def as_c_function(function: Any) -> Any:
    """Return the ctypes function of a Numba `cfunc` or a ctypes function, or None if it takes x as one argument."""
    function = getattr(function, "ctypes", function)
    is_c_function = isinstance(function, _C_FUNCTION_TYPE) and len(function.argtypes or ()) != 1
    return function if is_c_function else None


def is_numba_function(function: object) -> bool:
    return "numba" in sys.modules and isinstance(function, sys.modules["numba"].core.dispatcher.Dispatcher)


def wrap_c_function(fn: Any, gradient: Any, thread_safe: bool) -> Callable[[PyTree], jax.Array | float]:
    """`gradient` is None, True or a function like `fn`."""
    from srmc.native.user_functions import bind_c_function

    function = as_c_function(fn)
    _require_signature("fn", function, ctypes.c_double, 2 if gradient is True else 1)
    if callable(gradient):
        _require_signature("gradient", gradient := as_c_function(gradient), None, 2)
    attributes = NativeCall(gradient is not None, thread_safe)

    def log_density(x: PyTree) -> jax.Array | float:
        leaves = flatten_with_paths(x)[0].values()
        xp = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        vector = xp.concatenate([xp.ravel(xp.asarray(leaf, float)) for leaf in leaves])
        bound = bind_c_function(function, gradient, len(vector), thread_safe)
        if xp is np:
            return float(bound.map_rows(vector[None])[0, 0])
        return call_log_density(bound.address, vector, attributes)

    return log_density


def wrap_numba_function(fn: Any, gradient: Any, thread_safe: bool, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Call `fn` natively on a traced float64 vector. Any other arguments go to `fallback`, through Python."""
    from srmc.native.user_functions import bind_numba_function

    @functools.wraps(fallback, updated=())
    def log_density(x: PyTree, *data: PyTree) -> jax.Array:
        is_vector = isinstance(x, jax.core.Tracer) and x.ndim == 1 and x.dtype == np.float64
        if data or not is_vector or (result := bind_numba_function(fn, gradient, len(x), thread_safe)) is None:
            return fallback(x, *data)
        return call_log_density(result[0].address, x, NativeCall(gradient is not None, result[1]))

    return log_density


def _require_signature(label: str, function: Any, result_type: type | None, pointer_count: int) -> None:
    """A call with any other signature would corrupt memory, or silently read a wrong value."""
    size_type, *pointer_types = (function is not None and function.argtypes) or [None]
    has_arguments = size_type in _INTEGER_TYPES and len(pointer_types) == pointer_count
    if not (has_arguments and all(map(_is_double_pointer, pointer_types)) and result_type in (None, function.restype)):
        raise InputError(f"{label} must have `argtypes` and `restype` that match the C function {_SIGNATURES}.")


def _is_double_pointer(pointer_type: type) -> bool:
    is_ndpointer = getattr(pointer_type, "_dtype_", None) == np.dtype(float)
    return is_ndpointer or pointer_type in (ctypes.POINTER(ctypes.c_double), ctypes.c_void_p)
