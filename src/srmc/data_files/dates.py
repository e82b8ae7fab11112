"""Dates as spreadsheets write them. In ISO 8601 they sort by time, and every spelling gives the same labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time
from itertools import product

from srmc.data_files.data_arrays import DescribeLocation
from srmc.errors import InputError

DATE_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%d{mark}%m{mark}{year}" for mark in "-/." for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "-/" for year in ("%Y", "%y")),
    *(f"%d{mark}{month}{mark}{year}" for mark in "- " for month in ("%b", "%B") for year in ("%Y", "%y")),
    *(f"{month} %d, %Y" for month in ("%b", "%B")),
)
TIME_FORMATS = "", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_FOUR_DIGITS = re.compile(r"\d{4}")


def convert_dates(cells: Sequence[str], describe_location: DescribeLocation) -> Sequence[str]:
    """Return the cells in ISO 8601 if they are all dates of one format, and otherwise unchanged."""
    distinct, readings = list(dict.fromkeys(cells)), []
    # Without a slash or a month's name, three short numbers may be a version or a code.
    if not (_FOUR_DIGITS.search(cells[0]) or re.search("[/A-Za-z]", cells[0])):
        return cells
    for parts in product(DATE_FORMATS, TIME_FORMATS):
        with suppress(ValueError):
            readings.append([datetime.strptime(cell, "".join(parts)) for cell in distinct])
    if not readings:
        return cells
    for cell, first, last in zip(distinct, readings[0], readings[-1], strict=True):
        if first != last:
            raise InputError(
                f"{describe_location(cells.index(cell))} is ambiguous: {first:%Y-%m-%d} or {last:%Y-%m-%d}. "
                "Write the dates as year-month-day"
            )
    has_time = any(value.time() != time() for value in readings[0])
    texts = [value.isoformat(" ") if has_time else value.date().isoformat() for value in readings[0]]
    return [*map(dict(zip(distinct, texts, strict=True)).__getitem__, cells)]
