"""Import PyTensor's translation of graphs to JAX without its side effects on JAX and PyMC."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import pytensor.link.jax
from pymc.distributions import multivariate
from pymc.distributions.dist_math import SplineWrapper
from pymc.logprob.utils import CheckParameterValue
from pytensor.raise_op import Assert
from pytensor.scalar.math import Erfcx

DISPATCH_PACKAGE = "pytensor.link.jax.dispatch"
_IMPORT_LOCK = threading.RLock()
_private_modules: dict[str, ModuleType] = {}


@contextmanager
def use_jax_dispatch() -> Iterator[Callable[..., Any]]:
    """Yield `jax_funcify`. PyTensor's JAX rewrites import the package too, so they must run in this context.

    Importing `DISPATCH_PACKAGE` sets `jax_enable_x64`, and PyMC's JAX samplers rely on that side effect. It is
    reverted here, so the modules must stay out of `sys.modules` between uses, for PyMC's import to repeat it.
    """
    with _IMPORT_LOCK:
        if DISPATCH_PACKAGE in sys.modules:  # The user may have imported it to register translations.
            yield _register_translations(sys.modules[DISPATCH_PACKAGE].jax_funcify)
            return
        was_x64_enabled = jax.enable_x64.get_global()
        sys.modules.update(_private_modules)
        try:
            package = importlib.import_module(DISPATCH_PACKAGE)
            jax.config.update("jax_enable_x64", was_x64_enabled)
            yield _register_translations(package.jax_funcify)
        finally:
            for name in [name for name in list(sys.modules) if f"{name}.".startswith(f"{DISPATCH_PACKAGE}.")]:
                _private_modules[name] = sys.modules.pop(name)
            vars(pytensor.link.jax).pop("dispatch", None)


@cache
def _register_translations(jax_funcify: Any) -> Callable[..., Any]:
    """Add translations to the single-dispatch function `jax_funcify`, keeping those that others registered."""
    translations: dict[type, Callable[..., Any]] = {
        Assert: _translate_assertion,
        CheckParameterValue: _translate_assertion,
        # Every truncated or censored normal needs this, and PyTensor's translation may require TensorFlow Probability.
        Erfcx: lambda op, **_: jax.scipy.special.erfcx,
        SplineWrapper: _translate_spline,
    }
    if hasattr(multivariate, "PosDefMatrix"):  # PyMC 5
        translations[multivariate.PosDefMatrix] = lambda op, **_: _is_positive_definite
    for op_type, translation in translations.items():
        registered = jax_funcify.registry.get(op_type)
        if registered is None or registered.__module__.startswith(DISPATCH_PACKAGE):
            jax_funcify.register(op_type, translation)
    return jax_funcify


def _translate_assertion(op: Assert, **_: object) -> Callable[..., jax.Array]:
    return lambda value, *conditions: value  # Compiled JAX code cannot raise.


def _translate_spline(op: SplineWrapper, **_: object) -> Callable[..., jax.Array]:
    knots, coefficients = op.spline.get_knots(), op.spline.get_coeffs()
    if len(knots) != len(coefficients) or op.spline.ext != 1:
        raise NotImplementedError("Only a linear spline with ext='zeros' has a JAX translation")
    return partial(jnp.interp, xp=knots, fp=coefficients, left=0.0, right=0.0)


def _is_positive_definite(matrix: jax.Array) -> jax.Array:
    return jnp.isfinite(jnp.linalg.cholesky(matrix)).all((-2, -1))
