"""Adapters for models written in other libraries. A library is imported only when its adapter is called."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from srmc.errors import InputError
from srmc.runtime.atomic_write import PathLike
from srmc.targets.model import Model
from srmc.validation import require_integer, require_package, require_path

if TYPE_CHECKING:
    import bambi
    import pymc

STAN_SUFFIXES = ".stan", ".so", ".dylib", ".dll"


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """Convert a NumPyro model, with the arguments that `MCMC.run` would pass to it, to a target for `srmc.sample`.

    Its sites keep their names and supports, plates name the axes, and the prior is tempering's reference.
    """
    from srmc.adapters.numpyro_model import convert_numpyro_model

    return convert_numpyro_model(model, args, kwargs)


def from_pymc(model: "pymc.Model | None" = None) -> Model:
    """Convert a PyMC model, by default that of the enclosing `with` block, to a target for `srmc.sample`.

    Its variables keep their names, supports, dims and coords, and the prior is tempering's reference. The data is
    copied by this call, so call this again after `pm.set_data`: any use of the old copy then warns.
    """
    require_package("pymc")
    if "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model):
        return from_bambi(model)
    from srmc.adapters.pymc_model import convert_pymc_model

    return convert_pymc_model(model)


def from_bambi(model: "bambi.Model") -> Model:
    """Convert a Bambi model to a target for `srmc.sample`.

    The parameters have Bambi's names and scale, so its `predict` and `interpret` take `fit.to_arviz()`.
    """
    require_package("bambi")
    from srmc.adapters.bambi_model import convert_bambi_model

    return convert_bambi_model(model)


def from_stan(path: PathLike, data: Mapping[str, Any] | PathLike | None = None, *, seed: int = 0) -> Model:
    """Convert a Stan program to a target for `srmc.sample`.

    Its variables keep their names and shapes. Transformed parameters and generated quantities are derived quantities.

    Args:
        path: a `.stan` file, or a library that BridgeStan has compiled.
        data: a dict, or a .json, .csv, .tsv or .npz file.
        seed: of any random numbers in the `transformed data` block.
    """
    require_path(path)
    require_integer("seed", seed, minimum=0)
    if (file := Path(path).expanduser()).suffix.lower() not in STAN_SUFFIXES:
        raise InputError(f"path must be a file whose name ends in one of {', '.join(STAN_SUFFIXES)}, got {path!r:.80}.")
    for package in ("bridgestan", "numba", "stanli")[: 3 if file.suffix.lower() == ".stan" else 2]:
        require_package(package, "'srmc[stan]'")
    from srmc.adapters.stan_model import convert_stan_model

    return convert_stan_model(file, data, int(seed) % 2**32)


def from_callable(
    fn: Callable[..., Any],
    gradient: Callable[..., Any] | bool | None = None,
    *,
    prior: Any = None,
    pool: Any = None,
    vectorized: bool = False,
    blobs: Sequence[str] | None = None,
    thread_safe: bool = True,
) -> Any:
    """Wrap a log density that JAX cannot trace, for `srmc.sample` with `init`, `support` and `data`.

    Args:
        fn: `fn(x)`, or `fn(x, data)`, on NumPy arrays. Its exceptions propagate unchanged. A `numba.njit` function of
            one vector is called natively. So is a ctypes function or a `numba.cfunc` of type
            `double fn(int n, const double *x)`.
        gradient: a function like `fn` whose result is shaped like x, or True if `fn` returns (value, gradient).
            A C function writes it to a third argument. The next four arguments are for a function without one.
        prior: a frozen SciPy distribution, a list with one for each element of x, or a dict of those by name. `fn` is
            then the log likelihood, and the result is a `Model` with its own `init`, `support` and `reference`.
        pool: a number of processes, or an object with a `map` method, such as an executor or an MPI pool.
        vectorized: whether `fn` takes many points, along a leading axis, and returns a value for each.
        blobs: names for any results that `fn` returns after the log density. They become derived quantities.
        thread_safe: False serializes the calls of a native function.
    """
    from srmc.adapters import native_callables as native
    from srmc.adapters.callables import wrap_with_gradient
    from srmc.adapters.python_density import CallOptions, wrap_without_gradient

    _require_function(fn)
    if not (gradient is None or isinstance(gradient, bool) or callable(gradient)):
        raise InputError(f"gradient must be None, True or a function, got {gradient!r}.")
    gradient = None if gradient is False else gradient
    options = CallOptions.from_arguments(fn, prior, pool, vectorized, blobs)
    is_c_function = native.as_c_function(fn) is not None
    if options.is_special and (gradient is not None or is_c_function):
        raise InputError("prior, pool, vectorized and blobs need a Python function with no `gradient`.")
    if is_c_function:
        require_package("numba")
        return native.wrap_c_function(fn, gradient, bool(thread_safe))
    log_density = wrap_without_gradient(options, prior) if gradient is None else wrap_with_gradient(fn, gradient)
    is_numba = native.is_numba_function(fn) and (not callable(gradient) or native.is_numba_function(gradient))
    if is_numba and not options.is_special:
        return native.wrap_numba_function(fn, gradient, bool(thread_safe), log_density)
    return log_density


def from_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a PyTorch function or module like `from_callable`, with its gradient from autograd.

    `fn` receives CPU tensors in the dtype of the run.
    """
    require_package("torch")
    from srmc.adapters.torch_functions import build_log_density

    _require_function(fn)
    return build_log_density(fn)


def _require_function(fn: object) -> None:
    if not callable(fn):
        raise InputError(f"fn must be a function that returns a log density, got {fn!r}.")
