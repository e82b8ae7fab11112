"""Find out how a model file uses the columns of its data, by tracing it with substitutes for them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from srmc.cli.model_file import Data, ModelFile, is_text_column
from srmc.targets import Model, Target
from srmc.targets.columns import InvalidColumn, TextColumn

BuildModel = Callable[[Data], Model]


class _StrictText(np.ndarray):
    """Text whose comparison with a number is an error, and not false."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [*map(np.asarray, inputs)]
        if ufunc in (np.equal, np.not_equal) and any(array.dtype.kind in "biuf" for array in arrays):
            raise ValueError("Text is compared with a number.")
        return getattr(ufunc, method)(*arrays, **options)


def trace_model(build_model: BuildModel, data: Data) -> Target | None:
    """Return None if the model fails on `data`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Target.from_model(build_model(data))
    except Exception:  # The model's own code decides how it fails.
        return None


def find_coded_columns(file: ModelFile, data: Data) -> list[str]:
    """The text columns that the model needs as integer codes. It handles the others itself, or does not use them."""
    text = {name: column.view(_StrictText) for name, column in data.items() if is_text_column(column)}
    codes = {name: TextColumn.from_text(data[name]) for name in text}
    return _find_required_columns(file.build_model, data | codes, text)


def find_read_columns(build_model: BuildModel, data: Data, names: list[str]) -> list[str]:
    return _find_required_columns(build_model, data, {name: InvalidColumn(name) for name in names})


def affects_density(build_model: BuildModel, data: Data, name: str) -> bool:
    """A model may read a column and not use it, as by putting all of them in a data frame."""
    shifted = np.roll(data[name], 1)
    original = trace_model(build_model, data)
    if not original or original.data.is_present or original.program or np.array_equal(shifted, data[name]):
        return True
    changed = trace_model(build_model, data | {name: shifted})
    return not changed or changed.log_density.compute_digest() != original.log_density.compute_digest()


def _find_required_columns(build_model: BuildModel, data: Data, substitutes: Data) -> list[str]:
    """Bisect `substitutes` for those with which the model fails."""
    if not substitutes or trace_model(build_model, data | substitutes):
        return []
    entries = list(substitutes.items())
    if len(entries) == 1:
        return list(substitutes)
    halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    return [name for half in halves for name in _find_required_columns(build_model, data, dict(half))]
