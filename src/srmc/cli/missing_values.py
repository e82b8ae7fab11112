"""Missing cells of a CSV file: they reach a model that handles NaN, or their rows are dropped, or they are named."""

import sys
from collections.abc import Iterable

import numpy as np

from srmc.cli.column_use import BuildModel, affects_density, find_read_columns, trace_model
from srmc.cli.model_file import Data, is_text_column
from srmc.diagnostics.problems import format_names
from srmc.errors import InputError
from srmc.targets import Model, Target
from srmc.targets.columns import IncompleteColumn, InvalidColumn

PROBE_COUNT, PROBE_SD = 4, 0.3  # Of the positions around `init` at which densities are compared. Empirical.
# A comparison or a cast treats NaN as one of these. No model would impute them.
FILL_VALUES = -98765.4321, 0.0371, 98765.4321


def build_with_missing_values(build_model: BuildModel, data: Data, drops_rows: bool) -> Model:
    """Only the columns that the model uses matter. A cell that says NaN always reaches it, unless `drops_rows`."""
    names = [name for name, column in data.items() if drops_rows or isinstance(column, IncompleteColumn)]
    if not (names := [name for name in names if find_missing_cells(data[name]).any()]):
        return build_model(data)
    complete = data | fill_missing_cells({name: data[name] for name in names})
    Target.from_model(build_model(complete))  # An error here has another cause.
    read_names = find_read_columns(build_model, complete, names)
    used_names = [name for name in read_names if affects_density(build_model, complete, name)]
    for name in set(read_names) - set(used_names):
        data = data | {name: _fill_cells(data[name], "" if is_text_column(complete[name]) else np.nan)}
    if drops_rows:
        return build_model(drop_rows(data, used_names))
    if any(is_text_column(complete[name]) for name in used_names):
        raise build_missing_error(data, used_names)
    with_nan = data | {name: _fill_cells(data[name], np.nan) for name in used_names}
    if used_names and not _handles_nan(build_model, with_nan, used_names):
        raise build_missing_error(data, used_names)
    return build_model(with_nan)


def fill_missing_cells(data: Data) -> Data:
    """Each repeats another cell of its column. That is only for tracing the model."""
    return data | {name: _fill_cells(column) for name, column in data.items() if find_missing_cells(column).any()}


def find_missing_cells(column: object) -> np.ndarray:
    if isinstance(column, IncompleteColumn):
        return column.is_missing | find_missing_cells(column.values)
    return np.isnan(column) if isinstance(column, np.ndarray) and column.dtype.kind == "f" else np.zeros(1, bool)


def drop_rows(data: Data, names: list[str]) -> Data:
    """Drop the rows in which a column of `names` has a missing cell, and say so."""
    if not names:
        return data
    is_kept = ~np.any([find_missing_cells(data[name]) for name in names], 0)
    if not is_kept.any():
        raise InputError(f"Every row has a missing value in {format_names(names)}, so none is left.")
    print(f"Dropped {np.sum(~is_kept):,} of {len(is_kept):,} rows, which lack {format_names(names)}.", file=sys.stderr)

    def select_rows(column: np.ndarray | InvalidColumn) -> np.ndarray | InvalidColumn:
        if isinstance(column, IncompleteColumn) and not column.is_missing[is_kept].any():
            return column.values[is_kept]
        return column if isinstance(column, InvalidColumn) else column[is_kept]

    return {name: select_rows(column) for name, column in data.items()}


def build_missing_error(data: Data, names: Iterable[str]) -> InputError:
    locations = []
    for name in names:
        column, is_missing = data[name], find_missing_cells(data[name])
        has_lines = isinstance(column, IncompleteColumn)
        numbers = column.lines[is_missing] if has_lines else np.flatnonzero(is_missing) + 1
        unit = ("line" if has_lines else "data row") + "s" * (len(numbers) > 1)
        locations.append(f"column {name!r}, {unit} {format_names([*map(str, numbers)])}")
    return InputError(
        f"The model cannot handle the missing values in {'; '.join(locations)}. Fill them in, or pass --drop-missing "
        "to drop those rows."
    )


def _fill_cells(column: np.ndarray | IncompleteColumn, value: float | str | None = None) -> np.ndarray:
    """By default with another cell of the column."""
    values = column.values if isinstance(column, IncompleteColumn) else column
    is_missing = find_missing_cells(column)
    return np.where(is_missing, values.flat[is_missing.argmin()] if value is None else value, values)


def _handles_nan(build_model: BuildModel, data: Data, names: list[str]) -> bool:
    """Whether the density is finite, and differs from that with any number in place of a column's NaN."""

    def evaluate_density(data: Data) -> np.ndarray:
        if (target := trace_model(build_model, data)) is None:
            return np.full(PROBE_COUNT, np.nan)
        positions, dimension = np.tile(target.initial_position, (PROBE_COUNT, 1)), target.schema.dimension
        positions[:, :dimension] += np.random.default_rng(0).normal(0, PROBE_SD, (PROBE_COUNT, dimension))
        return target.evaluate(positions)[0]

    actual = evaluate_density(data)
    is_finite = np.isfinite(actual)
    filled = (data | {name: _fill_cells(data[name], value)} for name in names for value in FILL_VALUES)
    return bool(is_finite.any()) and not any(
        np.array_equal(evaluate_density(each)[is_finite], actual[is_finite]) for each in filled
    )
