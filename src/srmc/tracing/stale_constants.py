"""Tracing that avoids JAX's cached copies of NumPy constants in another dtype.

While a float32 trace is alive, JAX reuses its float32 copy of a NumPy array in a float64 trace, and vice versa.
"""

import gc
import sys
import weakref
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from srmc.errors import InputError
from srmc.tracing.jaxprs import iterate_equations, iterate_nested_jaxprs

# The constants in the other dtype of each accepted trace, by id. They recur in any trace that evaluates its graph.
_verified_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def trace_without_stale_copies(make_jaxpr: Callable[[], ClosedJaxpr]) -> ClosedJaxpr:
    """Return `make_jaxpr()`. If it contains a cached copy, clear the caches of JAX and trace again."""
    closed_jaxpr = _trace_and_verify(make_jaxpr)
    _verified_copies.update({id(constant): constant for constant in _list_other_dtype_constants(closed_jaxpr)})
    return closed_jaxpr


def _trace_and_verify(make_jaxpr: Callable[[], ClosedJaxpr]) -> ClosedJaxpr:
    closed_jaxpr = make_jaxpr()
    copies = _find_converted_copies(closed_jaxpr)
    if not copies:
        return closed_jaxpr
    # A temporary array that the function creates is a new object in every trace, whereas a cached copy recurs.
    recurring_ids = copies.keys() & _find_converted_copies(make_jaxpr()).keys()
    stale_references = [copies[array_id] for array_id in recurring_ids]
    if not stale_references:
        return closed_jaxpr
    del closed_jaxpr
    jax.clear_caches()
    gc.collect()
    closed_jaxpr = make_jaxpr()
    copies = _find_converted_copies(closed_jaxpr)
    if any(id(reference()) in copies for reference in stale_references):
        raise InputError(
            "A NumPy array that the function closes over has already been used by JAX in another precision. "
            "Pass the array through `data=`, or close over a copy of it."
        )
    return closed_jaxpr


def _list_other_dtype_constants(closed_jaxpr: ClosedJaxpr) -> list[np.ndarray]:
    other_dtypes = ("float32", "complex64") if jax.enable_x64.value else ("float64", "complex128")
    constants = list(closed_jaxpr.consts)
    for equation in iterate_equations(closed_jaxpr.jaxpr):
        constants += [atom.val for atom in equation.invars if isinstance(atom, Literal)]
        for nested in iterate_nested_jaxprs(equation):
            constants += getattr(nested, "consts", ())
    return [each for each in constants if isinstance(each, np.ndarray) and each.dtype in other_dtypes]


def _find_converted_copies(closed_jaxpr: ClosedJaxpr) -> dict[int, weakref.ref[np.ndarray]]:
    """Return, by id, the NumPy constants in the other dtype whose buffer only JAX refers to."""
    unshared_reference_count = _count_buffer_references(np.empty(1).view())
    return {
        id(constant): weakref.ref(constant)
        for constant in _list_other_dtype_constants(closed_jaxpr)
        # A float32 trace cannot evaluate a float64 literal, even one that shares the user's buffer.
        if (_count_buffer_references(constant) == unshared_reference_count or _is_float64_literal(constant))
        and id(constant) not in _verified_copies
    }


def _is_float64_literal(constant: np.ndarray) -> bool:
    return constant.ndim == 0 and constant.dtype == np.float64


def _count_buffer_references(view: np.ndarray) -> int:
    return sys.getrefcount(view.base)
