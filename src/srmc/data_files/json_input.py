"""Read a JSON data file."""

import json
from itertools import chain
from pathlib import Path

import numpy as np

from srmc.data_files.csv_layout import NONFINITE_PATTERN
from srmc.data_files.data_arrays import build_numeric_array, build_string_array, find_first_index, normalize_text
from srmc.errors import InputError
from srmc.types import PyTree


def read_json(file: Path) -> dict[str, PyTree]:
    try:
        # Objects are parsed as tuples of pairs, since a dict would hide duplicate keys.
        root = json.loads(file.read_bytes(), object_pairs_hook=tuple)
        if not isinstance(root, tuple):
            raise InputError('the top level must be an object, such as {"N": 2, "y": [0.5, 1.5]}')
        return _convert_value(root, "")
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno} is not valid JSON, at {error.doc[error.pos :][:20]!r} "
            f"({error.msg}). JSON allows no comments, code fences, single quotes or trailing commas"
        ) from error
    except (InputError, UnicodeDecodeError):
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(f"it is nested too deeply, or a number is too long ({error})") from error


def _convert_value(value: PyTree, location: str) -> PyTree:
    if isinstance(value, list):
        return _convert_array(value, location)
    if not isinstance(value, tuple):
        return _convert_array(value, location).item()
    members = {}
    for key, member in value:
        key = normalize_text(key)
        member_location = f"{location}.{key}" if location else key
        if key in members:
            raise InputError(f"the key {member_location!r} appears twice. Keep one")
        members[key] = _convert_value(member, member_location)
    return members


def _convert_array(value: PyTree, location: str) -> PyTree:
    """Convert nested lists, or one value, to an array. Lists of objects (Stan's arrays of tuples) stay lists."""
    shape: list[int] = []
    items = [value]

    def describe_location(index: int) -> str:
        return repr(location + "".join(f"[{axis_index}]" for axis_index in np.unravel_index(index, shape)))

    def describe_length(item: object) -> str:
        return f"a list of {len(item)}" if isinstance(item, list) else "not a list"

    while True:
        item_types = set(map(type, items))
        if type(None) in item_types:
            raise InputError(
                f'{describe_location(items.index(None))} is null. Give a value or "NaN", or omit that observation'
            )
        if list not in item_types:
            break
        expected_length = describe_length(items[0])
        if (index := find_first_index(expected_length.__ne__, map(describe_length, items))) is not None:
            raise InputError(
                f"{describe_location(index)} is {describe_length(items[index])}, "
                f"but {describe_location(0)} is {expected_length}. "
                "Pad ragged lists, or give one flat list and the group of each entry"
            )
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))

    if item_types == {tuple}:
        return [_convert_value(member, f"{location}[{index}]") for index, member in enumerate(value)]
    if item_types == {str} and not all(map(NONFINITE_PATTERN.fullmatch, items)):
        return build_string_array(items, describe_location).reshape(shape)
    if item_types & {str, tuple}:
        index = find_first_index(
            lambda item: type(item) is tuple or (type(item) is str and not NONFINITE_PATTERN.fullmatch(item)), items
        )
        if index is not None:
            description = "an object" if type(items[index]) is tuple else f"the text {items[index]!r:.40}"
            raise InputError(
                f"{describe_location(index)} is {description}, among values of another type. "
                "All entries must have one type"
            )
    dtype: type = np.bool_ if item_types == {bool} else np.int64
    if item_types & {float, str}:
        dtype = np.float64
    return build_numeric_array(items, dtype, describe_location).reshape(shape)
