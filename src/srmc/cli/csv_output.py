"""Write CSV files for spreadsheets and data frames."""

import csv
from collections.abc import Mapping, Sequence

import numpy as np

from srmc.runtime.atomic_write import PathLike, write_atomically

CHUNK_MAX_ELEMENTS = 100_000  # Cells that are converted to Python objects at a time. Empirical.


def write_csv(path: PathLike, columns: Mapping[str, np.ndarray]) -> None:
    """Write 1-D columns of equal length atomically. Floats round-trip exactly, and booleans become 0 and 1."""
    arrays = [np.asarray(column) for column in columns.values()]
    shapes = {array.shape for array in arrays}
    if len(shapes) != 1 or arrays[0].ndim != 1:
        raise ValueError(f"A table needs 1-D columns of equal length, got shapes {sorted(shapes)}.")
    chunk_row_count = max(1, CHUNK_MAX_ELEMENTS // len(arrays))
    # Without the byte-order mark, Excel decodes names such as σ incorrectly.
    with write_atomically(path) as temporary_path, open(temporary_path, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_formula, columns))
        for start in range(0, len(arrays[0]), chunk_row_count):
            chunk = [_convert_cells(array[start : start + chunk_row_count]) for array in arrays]
            writer.writerows(zip(*chunk, strict=True))


def _convert_cells(column: np.ndarray) -> Sequence[float | str]:
    if column.dtype.kind in "biuf":
        return (column.astype(int) if column.dtype == bool else column).tolist()
    return [_escape_formula(str(cell)) for cell in column]


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that would be parsed as a formula, or that starts with one, to keep names unique."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
