"""Read the model file of `srmc sample`."""

import inspect
import runpy
import sys
import traceback
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from srmc.adapters import STAN_SUFFIXES, from_numpyro, from_pymc, from_stan
from srmc.errors import InputError
from srmc.runtime.dtypes import use_dtype
from srmc.targets.columns import InvalidColumn, TextColumn
from srmc.targets.model import Model
from srmc.types import PyTree

Data = dict[str, PyTree]  # The result of `read_data`.


class ModelFile:
    """A Stan program, or a Python file, which is executed once."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_stan = path, path.suffix.lower() in STAN_SUFFIXES
        self.namespace: dict[str, Any] = {}
        if not path.is_file():
            raise InputError(f"The model file {path} does not exist.")
        if self.is_stan:
            return
        if zipfile.is_zipfile(path):
            raise InputError(f"{path} is an archive, not a Python file. Pass data with --data.")
        # Like `python MODEL.py`, allow imports from the file's directory. Arrays that the file creates are float64.
        sys.path.insert(0, str(path.resolve().parent))
        with use_dtype("float64"):
            self.namespace = runpy.run_path(str(path), run_name="srmc_model")

    def build_model(self, data: Data | None) -> Model:
        """The labels of a `TextColumn` name the entries along a dimension of the same name."""
        columns = {name: value for name, value in (data or {}).items() if isinstance(value, TextColumn)}
        if self.is_stan:
            return from_stan(self.path, data and data | {name: column + 1 for name, column in columns.items()})
        with use_dtype("float64"):
            model = self._build_python_model(data)
        coords = {
            dim: columns[dim].labels
            for name, dims in (model.dims or {}).items()
            if isinstance(model.init, Mapping) and name in model.init
            for dim, size in zip([dims] if isinstance(dims, str) else dims, np.shape(model.init[name]), strict=False)
            if dim in columns and len(columns[dim].labels) == size
        }
        return replace(model, coords=coords | dict(model.coords or {})) if coords else model

    def _build_python_model(self, data: Data | None) -> Model:
        namespace, path = self.namespace, self.path
        if "model" in namespace and "log_density" not in namespace:
            return _convert_model(namespace["model"], path, data)
        if missing := [name for name in ("log_density", "init") if name not in namespace]:
            alternative = "" if "log_density" in namespace else ", or a NumPyro, PyMC or Bambi `model`"
            raise InputError(f"{path} must define {' and '.join(missing)}{alternative}.")
        init, dims = namespace["init"], namespace.get("dims")
        if callable(init):
            if data is None and inspect.signature(init).parameters:
                raise InputError(f"init in {path} needs the data. Pass it with --data.")
            init = init(data) if inspect.signature(init).parameters else init()
        model = Model.from_arguments(namespace["log_density"], init=init, data=data, support=namespace.get("support"))
        return replace(model, dims=dims) if _is_dims_mapping(dims) else model


def is_text_column(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "U" and value.ndim == 1


def _is_dims_mapping(value: object) -> bool:
    """A file may have another use for the name `dims`."""
    return isinstance(value, Mapping) and all(np.asarray(each).dtype.kind in "UO" for each in value.values())


def add_model_location(error: Exception, path: Path, data: Data | None) -> Exception:
    """Return an `InputError` with the line number if `error` arose in the model file, and otherwise `error`."""
    original_error = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
    frames = traceback.extract_tb(original_error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError):
        return InputError(f"{error.filename or path}, line {error.lineno}: {error.msg}.")
    invalid_columns = [column for column in (data or {}).values() if isinstance(column, InvalidColumn)]
    if any(type(column).__name__ in str(error) for column in invalid_columns):
        error = InputError(" ".join(column.message for column in invalid_columns))
    if not line_numbers:
        return error
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    key_hint = f". The data has {', '.join(map(repr, data))}." if isinstance(error, KeyError) and data else ""
    return InputError(f"{path}, line {line_numbers[-1]}: {cause}{key_hint}")


def _convert_model(model: object, path: Path, data: Data | None) -> Model:
    """Convert a `Model`, a PyMC or Bambi model, a function that returns one of those, or a NumPyro model."""
    if isinstance(model, Model) or _is_pymc_model(model):
        if data is not None:
            raise InputError(f"model in {path} already contains its data. To use --data, return it from a function.")
        return model if isinstance(model, Model) else from_pymc(model)
    if not callable(model):
        raise InputError(f"model in {path} must be a NumPyro function, a PyMC model or a function that returns one.")
    from srmc.adapters.numpyro_model import SiteReached, StopAtSite

    arguments = _bind_arguments(model, path, data)
    with suppress(SiteReached), StopAtSite():
        result = model(**arguments)
        if not (isinstance(result, Model) or _is_pymc_model(result)):
            raise InputError(f"model in {path} neither calls `numpyro.sample` nor returns a PyMC model.")
        return _convert_model(result, path, None)
    target = from_numpyro(model, **arguments)
    # A misspelled column name leaves `y=None`, and the run would silently sample the prior.
    parameters = inspect.signature(model).parameters
    unused_names = (data or {}).keys() - arguments.keys()
    unset_names = [
        name for name, parameter in parameters.items() if parameter.default is None and name not in arguments
    ]
    if unset_names and unused_names and target.log_likelihood is None:
        raise InputError(
            f"model in {path} observes nothing: it takes {unset_names[0]}, and the data has {min(unused_names)}."
        )
    return target


def _is_pymc_model(model: object) -> bool:
    return any(name in sys.modules and isinstance(model, sys.modules[name].Model) for name in ("pymc", "bambi"))


def _bind_arguments(function: Callable[..., Any], path: Path, data: Data | None) -> dict[str, Any]:
    """Return the entries of `data` that match parameters of `function`. A parameter `data` receives all entries."""
    parameters = inspect.signature(function).parameters.values()
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    named_parameters = {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic_kinds}
    accepts_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    available = dict(data or {})
    if data is not None and "data" in named_parameters:
        available = {"data": data} | data
    arguments = {name: value for name, value in available.items() if accepts_any_keyword or name in named_parameters}
    required_names = [name for name, parameter in named_parameters.items() if parameter.default is parameter.empty]
    if missing := [name for name in required_names if name not in arguments]:
        advice = "Pass it with --data" if data is None else f"The data has {', '.join(map(repr, data))}"
        raise InputError(f"model in {path} needs {', '.join(missing)}. {advice}.")
    for name, value in arguments.items():
        if name in named_parameters and isinstance(value, InvalidColumn):
            value.raise_error()
    return arguments
