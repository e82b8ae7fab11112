"""Compiling with Numba, and raw addresses in its code. An address is an int64."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, sigutils
from numba.extending import intrinsic

from srmc.codegen.transcendental import emit_transcendental

# The type of every `NativeFunction`: it takes the addresses of its closure, its input and its output.
SIGNATURE = "void(int64, int64, int64)"
_FAST_MATH = {"reassoc", "contract"}
_LOOP_OPTIONS: dict[str, Any] = {"fastmath": _FAST_MATH, "no_cfunc_wrapper": True}
_symbols: dict[str, object] = {}  # It keeps their code alive.

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_function(signature: str = SIGNATURE) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a C function."""
    return partial(_compile_with_cache, partial(numba.cfunc, signature))


def compile_kernel(function: Function) -> Function:
    """For loops over arrays that Python calls. It releases the GIL, and may reorder sums so as to vectorize them."""
    return _compile_with_cache(partial(numba.njit, nogil=True, **_LOOP_OPTIONS), function)


def compile_helper(function: Function) -> Function:
    """`compile_kernel` for a function that only compiled code calls. Wrappers would take much of its compile time."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, **_LOOP_OPTIONS)


def compile_symbol(signature: str) -> Callable[[Function], Function]:
    """`compile_helper` for a long function of numbers. Numba would compile a helper again inside each caller."""

    def compile_and_link(function: Function) -> Function:
        name, create_decorator = f"srmc_{function.__name__}", partial(numba.cfunc, signature, fastmath=_FAST_MATH)
        _symbols[name] = compiled = _compile_with_cache(create_decorator, function)
        binding.add_symbol(name, compiled.address)
        arguments, result = sigutils.normalize_signature(signature)
        return numba.types.ExternalFunction(name, result(*arguments))

    return compile_and_link


def compile_inline(function: Function) -> Function:
    """For a small function that only compiled code calls.

    It would otherwise inherit `fastmath` from its first caller, and a seed's draws would depend on the order of calls.
    """
    options: dict[str, Any] = {"fastmath": {"contract"}, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", forceinline=True, **options)


def _compile_with_cache(create_decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return create_decorator(cache=True, error_model="numpy")(function)
    except RuntimeError:  # No directory is writable.
        return create_decorator(error_model="numpy")(function)


@intrinsic
def _cast_to_pointer(_typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), generate


@intrinsic
def call_address(_typing_context: Any, result_type: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of arguments. `result_type` is `np.int32` or such, or None."""
    is_void = result_type == numba.types.none
    signature = (result_type if is_void else result_type.instance_type)(result_type, numba.int64, arguments)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        operands = [builder.extract_value(values[2], index) for index in range(len(arguments))]
        llvm_result_type = ir.VoidType() if is_void else context.get_value_type(signature.return_type)
        function_type = ir.FunctionType(llvm_result_type, [operand.type for operand in operands])
        result = builder.call(builder.inttoptr(values[1], function_type.as_pointer()), operands)
        return context.get_dummy_value() if is_void else result

    return signature, generate


@intrinsic(prefer_literal=True)
def allocate_floats(_typing_context: Any, count: Any) -> Any:
    """Return the address of a constant number of floats on the caller's stack."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.DoubleType(), count.literal_value), ir.IntType(64))

    return numba.int64(count), generate


@intrinsic(prefer_literal=True)
def _call_transcendental(_typing_context: Any, name: Any, _x: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_transcendental(builder, name.literal_value, arguments[1])

    return numba.float64(name, numba.float64), generate


@compile_inline
def exp(x: float) -> float:
    """Unlike `math.exp`, it can be vectorized. As a function of its own, it does not inherit `reassoc`."""
    return _call_transcendental("exponential.float64", x)


@compile_inline
def log(x: float) -> float:
    return _call_transcendental("log.float64", x)


@compile_helper
def dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@compile_inline
def view_words(address: int, count: int) -> np.ndarray:
    return numba.carray(_cast_to_pointer(address), count, np.int64)


@compile_inline
def view_floats(address: int, count: int) -> np.ndarray:
    return numba.carray(_cast_to_pointer(address), count, np.float64)


@compile_inline
def view_matrix(address: int, row_count: int, column_count: int) -> np.ndarray:
    return numba.carray(_cast_to_pointer(address), (row_count, column_count), np.float64)


@compile_inline
def get_array_address(array: np.ndarray) -> int:
    """Numba frees an array after its last use, so the caller must use it again after the address."""
    return numba.int64(array.ctypes.data)


@compile_inline
def read_word(address: int, index: int) -> int:
    return view_words(address, index + 1)[index]


@compile_inline
def fill_floats(address: int, count: int, value: float) -> None:
    floats = view_floats(address, count)
    for index in range(count):
        floats[index] = value


@compile_inline
def call_closure(closure: int, vector: int, output: int) -> None:
    """Call a `NativeFunction`."""
    call_address(None, read_word(closure, 0), (closure, vector, output))
