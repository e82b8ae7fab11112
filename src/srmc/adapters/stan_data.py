"""A Stan program's data, in Stan's JSON format."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from srmc.data_files import read_data
from srmc.errors import InputError
from srmc.targets.columns import InvalidColumn
from srmc.types import PyTree

MAX_STAN_INTEGER = 2**31 - 1


def convert_data(data: PyTree, declarations: Mapping[str, object] | None) -> dict[str, PyTree]:
    """Return the declared entries of a file or a mapping, or the numeric ones if the declarations are unknown."""
    if isinstance(data, str | os.PathLike):
        data = read_data(data)
    if data is not None and not hasattr(data, "items"):
        raise InputError(f"data must be a dict or the path of a file, got {data!r:.80}.")
    entries = {} if data is None else {str(name): value for name, value in data.items()}
    if declarations is not None:
        _require_names(declarations, entries)
        return {name: _convert_value(name, entries[name], declarations[name] is None) for name in declarations}
    converted = {}
    for name, value in entries.items():
        with suppress(InputError):
            converted[name] = _convert_value(name, value, allows_tuples=True)
    return converted


def dump_data(entries: Mapping[str, PyTree]) -> str:
    def to_list(array: np.ndarray) -> PyTree:
        if np.isfinite(array).all():
            return array.tolist()
        # JSON has no such numbers, so Stan reads them from strings.
        names = np.where(np.isnan(array), "NaN", np.where(array > 0, "Inf", "-Inf"))
        return np.where(np.isfinite(array), array.astype(object), names).tolist()

    return json.dumps(entries, default=to_list, sort_keys=True)


def require_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    """stanli compares only the numbers of elements, so it would silently scramble a transposed matrix."""
    is_equal = [size for size in shape if size != 1] == [size for size in array.shape if size != 1]
    if not (is_equal or (0 in shape and not array.size)):
        raise InputError(f"{name} in the data has shape {array.shape}, but the program declares {shape}.")


def _require_names(names: Collection[str], entries: Collection[str]) -> None:
    if missing := [name for name in names if name not in entries]:
        present = f"The data has {', '.join(entries)}" if entries else "No data was passed"
        raise InputError(f"The program's data block declares {', '.join(missing)}. {present}.")


def _convert_value(name: str, value: PyTree, allows_tuples: bool) -> PyTree:
    if isinstance(value, InvalidColumn):
        value.raise_error()
    if allows_tuples and isinstance(value, tuple | Mapping):  # A Stan tuple, as in CmdStanPy.
        members = enumerate(value, 1) if isinstance(value, tuple) else value.items()
        return {str(key): _convert_value(name, member, True) for key, member in members}
    if allows_tuples and isinstance(value, list) and any(isinstance(item, tuple | Mapping | list) for item in value):
        return [_convert_value(name, item, True) for item in value]
    if np.ma.is_masked(value):
        raise InputError(f"{name} in the data has masked elements. Pass the others, or fill them.")
    try:
        array = np.asarray(value)
        array = np.asarray(array.tolist()) if array.dtype.kind == "O" else array
    except ValueError:
        raise InputError(f"The rows of {name} in the data differ in length.") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} in the data is not numeric.")
    array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array.astype(float)
    # Stan promotes an integer to a real but refuses the reverse, and counts often arrive as floats.
    is_integer = np.all((array == np.round(array)) & (np.abs(array) <= MAX_STAN_INTEGER))
    return array.astype(int) if is_integer else array
