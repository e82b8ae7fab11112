"""Read the columns of a CSV or TSV data file."""

import re
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np

from srmc.data_files.csv_layout import (
    HEADER_ADVICE,
    INTEGER_PATTERN,
    MISSING_MARKERS,
    NUMBER_PATTERN,
    Table,
    check_summary_rows,
    is_numeric,
    parse_table,
)
from srmc.data_files.data_arrays import build_numeric_array, build_string_array, find_first_index, normalize_text
from srmc.data_files.dates import convert_dates
from srmc.errors import InputError
from srmc.targets.columns import IncompleteColumn, InvalidColumn
from srmc.types import PyTree

MIN_NUMERIC_FRACTION = 0.5  # Of a column's cells, from which text in it is an error. Empirical.

_AMBIGUOUS_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SWAP_DECIMAL_MARKS = str.maketrans(".,", ",.")


def read_csv(file: Path) -> dict[str, PyTree]:
    table = parse_table(file.read_text(encoding="utf-8-sig"))
    header_line, *lines = table.lines
    names, *rows = table.rows
    decimal_mark = _find_decimal_mark(table)
    check_summary_rows(table, decimal_mark or ".")
    data: dict[str, PyTree] = {}
    errors = []
    columns = zip(map(normalize_text, names), zip(*rows, strict=True), strict=True)
    for column_number, (name, cells) in enumerate(columns, 1):
        if name in data:
            raise InputError(f"line {header_line} names two columns {name!r}. {HEADER_ADVICE}")
        if name:
            _check_end_cells(name, cells, table)
            try:
                data[name] = _read_column(file, name, cells, np.array(lines), decimal_mark, table.separator)
            except InputError as error:
                data[name] = InvalidColumn(f"Cannot read {file}: {error}.")
                errors.append(error)
        elif column_number > 1 and any(cells):  # pandas and R write row labels in an unnamed first column.
            raise InputError(f"column {column_number} has no name in line {header_line}. {HEADER_ADVICE}")
    if errors and len(errors) == len(data):
        raise errors[0]
    return data


def _find_decimal_mark(table: Table) -> str | None:
    """Return the decimal mark if the separator or a cell determines it, as 0,5 does and 1,250 does not, or None."""
    if table.separator == "," and len(table.rows[0]) > 1:
        return "."
    for cell in chain.from_iterable(table.rows[1:]):
        for decimal_mark in ".,":
            is_decimal = decimal_mark in cell and NUMBER_PATTERN.fullmatch(cell.replace(",", "."))
            if is_decimal and not _AMBIGUOUS_THOUSANDS.fullmatch(cell):
                return decimal_mark
    return None


def _check_end_cells(name: str, cells: Sequence[str], table: Table) -> None:
    """Raise `InputError` if a numeric column starts or ends with text, since that row is not an observation."""
    end_cells = [
        (cells[-1], cells[:-1], table.lines[-1], "Correct it, or remove the line if it is a footer or a total")
    ]
    if not any(map(is_numeric, table.rows[1])):
        end_cells.append((cells[0], cells[1:], table.lines[1], HEADER_ADVICE))
    for cell, other_cells, line, advice in end_cells:
        if not (is_numeric(cell) or cell in MISSING_MARKERS) and other_cells and all(map(is_numeric, other_cells)):
            raise InputError(f"{cell!r:.40} in column {name!r}, line {line} is not a plain number. {advice}")


def _read_column(
    file: Path, name: str, cells: Sequence[str], lines: np.ndarray, decimal_mark: str | None, separator: str
) -> np.ndarray | IncompleteColumn:
    is_missing = np.array([cell in MISSING_MARKERS for cell in cells])
    if not is_missing.any():
        return _parse_column(name, cells, lines, decimal_mark, separator)
    index = int(is_missing.argmax())
    message = f"{cells[index]!r} in column {name!r}, line {lines[index]} is a missing value"
    if is_missing.all():
        raise InputError(f"{message}, as are all its cells")
    present = _parse_column(name, list(compress(cells, ~is_missing)), lines[~is_missing], decimal_mark, separator)
    values = present[np.maximum(np.cumsum(~is_missing) - 1, 0)]
    return IncompleteColumn(f"Cannot read {file}: {message}. Fill it in, or remove the row.", values, is_missing, lines)


def _parse_column(
    name: str, cells: Sequence[str], lines: np.ndarray, decimal_mark: str | None, separator: str
) -> np.ndarray:
    def describe_location(index: int) -> str:
        return f"{cells[index]!r:.40} in column {name!r}, line {lines[index]}"

    normalized_cells = [cell.replace("−", "-") for cell in cells]
    if all(map(INTEGER_PATTERN.fullmatch, normalized_cells)):
        return build_numeric_array(list(map(int, normalized_cells)), np.int64, describe_location)
    if decimal_mark == ",":
        normalized_cells = [cell.translate(_SWAP_DECIMAL_MARKS) for cell in normalized_cells]
    # Three decimals in every cell are a fixed format. Next to integers, or with semicolons, they may be thousands.
    if decimal_mark is None and (separator == ";" or any(map(INTEGER_PATTERN.fullmatch, normalized_cells))):
        index = find_first_index(_AMBIGUOUS_THOUSANDS.fullmatch, normalized_cells)
        if index is not None:
            raise InputError(
                f"{describe_location(index)} is ambiguous: a fraction or thousands. "
                "Remove thousands separators, or add a decimal 0"
            )
    if (index := find_first_index(lambda cell: not NUMBER_PATTERN.fullmatch(cell), normalized_cells)) is None:
        return np.array(normalized_cells, np.float64)
    if (dates := convert_dates(cells, describe_location)) is not cells:
        return np.array(dates)
    if sum(map(is_numeric, cells)) >= MIN_NUMERIC_FRACTION * len(cells):
        raise InputError(
            f"{describe_location(index)} is not a plain number such as -1234{decimal_mark or '.'}5, "
            "with no unit or thousands separator"
        )
    if all(cell.lower() in ("true", "false") for cell in cells):
        return np.array([cell.lower() == "true" for cell in cells])
    return build_string_array(cells, describe_location)
