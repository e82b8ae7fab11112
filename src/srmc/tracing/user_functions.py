"""Calls of a user's function on tracers, with JAX's tracing errors translated into suggested fixes."""

import inspect
from collections.abc import Callable

import jax

from srmc.errors import InputError
from srmc.types import PyTree

# A subclass precedes its base class, since the first match is reported.
_TRACING_ERROR_MESSAGES = {
    jax.errors.TracerBoolConversionError: (
        "uses `if`, `while`, `and`, `or`, `min` or `max` on a parameter or on data. "
        "Write `jnp.where(x > 0, a, b)` for `a if x > 0 else b`, or declare the bound with `support=`"
    ),
    jax.errors.TracerArrayConversionError: (
        "passes a parameter or data to NumPy or SciPy. Use `import jax.numpy as jnp` and write `jnp.exp(x)` for "
        "`np.exp(x)`; to index a NumPy array, wrap it in `jnp.asarray` first"
    ),
    jax.errors.NonConcreteBooleanIndexError: "indexes with a mask. Write `jnp.where(mask, x, 0)` for `x[mask]`",
    jax.errors.TracerIntegerConversionError: (
        "uses an array as a count or as an index into a list. Pass counts as Python ints, and index JAX arrays"
    ),
    jax.errors.ConcretizationTypeError: (
        "converts a parameter or data to a Python scalar. Write `jnp.log(x)` for `math.log(x)`, "
        "remove `float(x)`, and pass sizes as Python ints"
    ),
}


def call_user_function(label: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)`. If JAX cannot trace it, raise an `InputError` that begins with `label`."""
    try:
        return function(*arguments)
    except tuple(_TRACING_ERROR_MESSAGES) as error:
        message = next(text for error_type, text in _TRACING_ERROR_MESSAGES.items() if isinstance(error, error_type))
        raise InputError(f"{label} cannot be compiled: it {message}.") from error


def accepts_argument_count(function: Callable[..., PyTree], count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments. True if it has no readable signature."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        pass
    return True
