"""Find the table in the text of a CSV file: its separator, its header, and rows that are not observations.

The constants are empirical. tests/cli/test_data_files.py has the layouts that they must accept and reject.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from srmc.errors import InputError

NONFINITE_PATTERN = re.compile(r"[-+]?(inf|infinity|nan)", re.I | re.A)
INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,400}")
NUMBER_PATTERN = re.compile(
    rf"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|{NONFINITE_PATTERN.pattern}", re.I | re.A
)
MISSING_MARKERS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})
HEADER_ADVICE = "One line must name all columns, with no units or second header below it"
SEPARATOR_SAMPLE_LENGTH = 100_000  # Characters that are searched for the separator.
MAX_TITLE_ROW_COUNT = 50  # Rows above the header.
HEADER_SAMPLE_ROW_COUNT = 4 * MAX_TITLE_ROW_COUNT  # The second half of these rows determines the table's width.
MIN_YEAR, MAX_YEAR = 1800, 2200  # Integer column names in this range may be years.
MIN_LABEL_INDICATOR_COUNT = 2  # Of the four indicators that integers in the first row are column names.

MAX_FOOTER_ROW_COUNT = 3  # Final rows in which a label such as "Total" marks a summary row.
MIN_AGGREGATED_VALUE_COUNT = 2  # Values above a sum or mean.
MAX_AGGREGATED_MAGNITUDE = 1e100  # Far enough below the float64 maximum that no sum overflows.
AGGREGATE_RELATIVE_TOLERANCE = 1e-12  # Allows for the rounding error of a float64 sum.
MAX_COINCIDENCE_PROBABILITY = 1e-3  # That an observation equals the sum or the mean of the others.
# A sum that exceeds every value by this ratio has its coincidence probability multiplied by this factor.
OUTLIER_RATIO, OUTLIER_PROBABILITY_FACTOR = 2, 0.001
# The mean of a few round numbers is often round, so for this many values or fewer the probability has a lower bound.
SMALL_SAMPLE_SIZE, MIN_SMALL_SAMPLE_PROBABILITY = 4, 0.1

# Such as 1,234.5, (12), 5% and $3, but not the date 31.01.2024.
_FORMATTED_NUMBER = re.compile(r"(?!\d\d?\.\d\d?\.\d+$)[-+($€£¥\s]*\d([\d.,'’]|\s+-?\d|e[-+]\d)*[-)%$€£¥\s]*", re.I)
_DATE_OR_BOOLEAN = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}([ T][\d:.+Z-]+)?|true|false", re.I)
_SUMMARY_LABEL = re.compile(
    r"\W*((grand|sub|column|overall|weighted)[ -]?)?"
    r"(totals?|sum|averages?|avg|means?|median|all|overall|summary|sd|std|st\.? ?dev|minimum|maximum)"
    r"( (of|for|across|all)\b.*| \w+s| ?[(\[].*|[ ,:]+n ?=.*)?\W*",
    re.I,
)

Row = tuple[str, ...]


class Table(NamedTuple):
    separator: str
    lines: list[int]  # The line number of each row.
    rows: list[Row]  # Stripped cells, with the header first.


def parse_table(text: str) -> Table:
    """Return the table without its title and blank rows, or raise `InputError` if it has no valid header."""
    separator = _choose_separator(text)
    lines, rows = _read_rows(text, separator)
    nonblank_indices = [index for index, row in enumerate(rows) if any(row)]
    if len(nonblank_indices) <= 1:
        raise InputError("it needs a line of column names and at least one line of data")
    nonblank_lines = [lines[index] for index in nonblank_indices]
    nonblank_rows = [rows[index] for index in nonblank_indices]
    nonblank_indices = nonblank_indices[_find_header(text, nonblank_lines, nonblank_rows) :]
    # With one column, a blank line is a missing cell.
    header_index, last_index = nonblank_indices[0], nonblank_indices[-1]
    kept_indices = range(header_index, last_index + 1) if len(rows[header_index]) == 1 else nonblank_indices
    lines, rows = [lines[index] for index in kept_indices], [rows[index] for index in kept_indices]
    for line, row in zip(lines, rows, strict=True):
        if len(row) != len(rows[0]):
            raise InputError(
                f"line {line} has {len(row)} cells, but line {lines[0]} has {len(rows[0])}. {HEADER_ADVICE}. "
                f"A cell that contains {separator!r} must be quoted"
            )
    if value := _find_value_among_names(rows):
        raise InputError(
            f"line {lines[0]} contains values such as {value!r}, not names, so the header seems to be missing. "
            "Add a line that names the columns, with a letter in each name"
        )
    return Table(separator, lines, rows)


def is_numeric(cell: str) -> bool:
    cell = cell.replace("−", "-")
    return bool(NUMBER_PATTERN.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell))


def check_summary_rows(table: Table, decimal_mark: str) -> None:
    """Raise `InputError` for a row of totals or averages, detected by its label or its values."""
    lines, rows = table.lines[1:], table.rows[1:]
    if len(rows[0]) == 1:
        return
    for cells in zip(*rows, strict=True):
        for label in filter(_SUMMARY_LABEL.fullmatch, counts := Counter(cells)):
            # A label that repeats is a category, and one in the middle of the table may be a name or a word.
            is_at_end = counts[label] == 1 and label in (cells[0], *cells[-MAX_FOOTER_ROW_COUNT:])
            if is_at_end or label.lower().startswith("sub"):
                line = lines[cells.index(label)]
                raise InputError(f"line {line} looks like a row of totals or averages. Remove it, or rename {label!r}")
    if _is_last_row_aggregate(rows, decimal_mark):
        raise InputError(
            f"line {lines[-1]} looks like a row of totals or averages: its numbers are the sums or means of the rows "
            "above. Remove it, or move it up if it is an observation"
        )


def _choose_separator(text: str) -> str:
    """Return the separator that occurs in the most consecutive lines, so that a title has no effect."""
    lines = map(str.strip, re.sub(r'"[^"]*"', "_", text[:SEPARATOR_SAMPLE_LENGTH]).split("\n"))
    separated_lines = [line for line in lines if re.search("[\t;,]", line)]

    def count_consecutive_lines(separator: str) -> int:
        runs = groupby(separator in line for line in separated_lines)
        return max((sum(run) for _, run in runs), default=0)

    # The comma has the lowest priority in a tie, since it also occurs inside the cells of the other two formats.
    return max("\t;,", key=count_consecutive_lines) if separated_lines else ","


def _read_rows(text: str, separator: str) -> tuple[list[int], list[Row]]:
    # In strict mode an unmatched quote is an error, and does not consume the following lines.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    lines, rows = [1], []
    try:
        for cells in reader:
            rows.append(tuple(map(str.strip, cells)) or ("",))
            lines.append(reader.line_num + 1)
    except csv.Error as error:
        raise InputError(f"line {lines[-1]} is not valid CSV ({error}). Look for an unmatched quote") from error
    return lines[:-1], rows


def _find_header(text: str, lines: list[int], rows: list[Row]) -> int:
    """Return the index of the first row that is not part of a title. No row is blank."""
    sample = rows[:HEADER_SAMPLE_ROW_COUNT]
    source_lines = text.split("\n", maxsplit=lines[len(sample) - 1])
    body = sample[len(sample) // 2 :]
    cell_count = Counter(map(len, body)).most_common(1)[0][0]
    width = min(Counter(map(_count_used_cells, body)).most_common(1)[0][0], cell_count)
    for index, row in enumerate(rows[:-1][:MAX_TITLE_ROW_COUNT]):
        if len(row) != cell_count or _count_used_cells(row) < width:
            continue
        # A title can be as wide as the table. It then precedes a blank line, has a number or is prose,
        # and a row of names follows it.
        line, next_line = lines[index : index + 2]
        prose_mark = ", " if cell_count > 1 else " "
        is_prose = prose_mark in source_lines[line - 1] and prose_mark not in source_lines[next_line - 1]
        is_title_like = next_line > line + 1 or _has_value(row) or is_prose
        has_names_below = not _has_value(rows[index + 1]) and not MISSING_MARKERS.issuperset(rows[index + 1])
        if is_title_like and has_names_below and any(map(_has_value, rows[index + 2 : index + 3])):
            continue
        # If this is data, then the header is above it and is malformed, which the caller reports.
        return 0 if _find_value_among_names(sample[index:]) else index
    return 0


def _count_used_cells(row: Row) -> int:
    return max(index for index, cell in enumerate(row) if cell) + 1


def _is_value(cell: str) -> bool:
    return is_numeric(cell) or bool(_DATE_OR_BOOLEAN.fullmatch(cell))


def _has_value(row: Row) -> bool:
    return any(map(_is_value, row))


def _find_value_among_names(rows: list[Row]) -> str | None:
    """Return a cell of the first row that is a value of the same type as the cells below it, if there is one."""
    names, *columns = rows[0], *zip(*rows[1:MAX_TITLE_ROW_COUNT], strict=False)
    candidates = [
        (name, cells)
        for name, cells in zip(names, columns, strict=False)
        if _is_value(name) and any(_is_value(cell) and is_numeric(cell) == is_numeric(name) for cell in cells)
    ]
    if not candidates:
        return None
    # A wide table names its columns by increasing integers, such as years or doses.
    if not all(map(_is_value, names)) and all(INTEGER_PATTERN.fullmatch(name) for name, _ in candidates):
        labels = [int(name) for name, _ in candidates]
        label_indicators = [
            len(labels) > 1,
            not names[0],
            all(MIN_YEAR <= label <= MAX_YEAR for label in labels),
            not any(INTEGER_PATTERN.fullmatch(cell) for _, cells in candidates for cell in cells),
        ]
        is_increasing = all(first < second for first, second in pairwise(labels))
        if sum(label_indicators) >= MIN_LABEL_INDICATOR_COUNT and is_increasing:
            return None
    return candidates[0][0]


def _is_last_row_aggregate(rows: Sequence[Row], decimal_mark: str) -> bool:
    """Return whether the last row has a unique label, and numbers that match sums or means too well for chance."""
    last_row = [cell.replace(decimal_mark, ".") for cell in rows[-1]]
    label_indices = [index for index, cell in enumerate(last_row) if not is_numeric(cell)]
    has_unique_label = any(all(row[index] != rows[-1][index] for row in rows[:-1]) for index in label_indices)
    if len(rows) <= MIN_AGGREGATED_VALUE_COUNT or not has_unique_label:
        return False
    probability = 1.0
    for index, cell in enumerate(last_row):
        if not re.fullmatch(r"[-+]?[0-9]{1,30}(\.[0-9]+)?", cell):
            continue
        cells = (row[index].replace(decimal_mark, ".") for row in rows[:-1])
        values = np.array([float(text) for text in cells if NUMBER_PATTERN.fullmatch(text)])
        if len(values) < MIN_AGGREGATED_VALUE_COUNT or not (np.abs(values) < MAX_AGGREGATED_MAGNITUDE).all():
            continue
        resolution = 10.0 ** -len(cell.partition(".")[2])
        is_sum, is_mean = (
            math.isclose(float(cell), aggregate, rel_tol=AGGREGATE_RELATIVE_TOLERANCE, abs_tol=resolution / 2)
            for aggregate in (values.sum(), values.mean())
        )
        if not (is_sum or is_mean):
            return False
        is_outlier = is_sum and abs(float(cell)) > OUTLIER_RATIO * np.abs(values).max()
        min_probability = 0 if is_sum or len(values) > SMALL_SAMPLE_SIZE else MIN_SMALL_SAMPLE_PROBABILITY
        match_probability = max(resolution / max(np.ptp(values), resolution), min_probability)
        probability *= match_probability * (OUTLIER_PROBABILITY_FACTOR if is_outlier else 1)
    return probability < MAX_COINCIDENCE_PROBABILITY
