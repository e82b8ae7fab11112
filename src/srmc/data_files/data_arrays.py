"""Build arrays from the parsed values of a data file, within the size limits."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from srmc.errors import InputError

MAX_ARRAY_BYTES = 2000 * 10**6  # Per string array or unpacked archive. Empirical.
BYTES_PER_CHARACTER = np.dtype("U1").itemsize
MIN_INT64, MAX_INT64 = np.iinfo(np.int64).min, np.iinfo(np.int64).max

Item = TypeVar("Item")
DescribeLocation = Callable[[int], str]  # From the index of a value to its location in the file, for error messages.


def describe_excess_size(byte_count: int, max_byte_count: int) -> str:
    return f"it takes {byte_count / 1e6:,.1f} MB, above the maximum of {max_byte_count / 1e6:,.0f} MB"


def find_first_index(predicate: Callable[[Item], object], values: Iterable[Item]) -> int | None:
    return next((index for index, value in enumerate(values) if predicate(value)), None)


def build_numeric_array(values: Sequence[object], dtype: type, describe_location: DescribeLocation) -> np.ndarray:
    index = find_first_index(lambda value: type(value) is int and not MIN_INT64 <= value <= MAX_INT64, values)
    if index is not None:
        raise InputError(
            f"{describe_location(index)} overflows a 64-bit integer. "
            "If it may be rounded, write it with a decimal point"
        )
    return np.array(values, dtype)


def build_string_array(values: Sequence[str], describe_location: DescribeLocation) -> np.ndarray:
    longest = max(values, key=len)
    byte_count = BYTES_PER_CHARACTER * len(longest) * len(values)  # NumPy pads every string to the longest.
    if byte_count > MAX_ARRAY_BYTES:
        location = describe_location(values.index(longest))
        raise InputError(f"{location} is too long: as an array {describe_excess_size(byte_count, MAX_ARRAY_BYTES)}")
    return np.array([normalize_text(value) for value in values])


def normalize_text(text: str) -> str:
    """Normalize to NFC and replace no-break spaces, so that visually identical strings compare equal."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")
