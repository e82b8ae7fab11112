"""Columns of a data file that are not plain arrays."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from srmc.errors import InputError


class InvalidColumn(np.lib.mixins.NDArrayOperatorsMixin):
    """A placeholder for a column of a data file that could not be parsed. Any use of it raises `InputError`."""

    def __init__(self, message: str) -> None:
        self.message = message

    def raise_error(self, *_: object, **__: object) -> NoReturn:
        raise InputError(self.message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self.raise_error()

    # The operators go through `__array_ufunc__`. A JAX function raises a TypeError that names this class.
    __array__ = __array_ufunc__ = __len__ = __iter__ = __getitem__ = raise_error
    __hash__ = object.__hash__


class IncompleteColumn(InvalidColumn):
    """A column with missing cells. In `values` each of those repeats another cell."""

    def __init__(self, message: str, values: np.ndarray, is_missing: np.ndarray, lines: np.ndarray) -> None:
        super().__init__(message)
        self.values, self.is_missing, self.lines = values, is_missing, lines


class TextColumn(np.ndarray):
    """Text as integer codes, which index the sorted `labels`. A comparison with text uses the labels."""

    labels: np.ndarray

    @classmethod
    def from_text(cls, text: np.ndarray) -> Self:
        labels, codes = np.unique(text, return_inverse=True)
        column = codes.view(cls)
        column.labels = labels
        return column

    def __array_finalize__(self, source: object) -> None:
        self.labels = getattr(source, "labels", np.zeros(0, str))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_unwrap_columns(inputs), **options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return super().__array_function__(function, (np.ndarray,), _unwrap_columns(args), kwargs)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(item, np.ndarray) else _Code(item, str(self.labels[item]))

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))


class _Code(int):
    """One entry of a `TextColumn`, which also equals its label."""

    label: str

    def __new__(cls, code: int, label: str) -> Self:
        instance = super().__new__(cls, code)
        instance.label = label
        return instance

    def __eq__(self, other: object) -> bool:
        return self.label == other if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def _unwrap_columns(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each `TextColumn` with its text if another argument is text, or has other labels, and else its codes."""
    columns = [each for each in arguments if isinstance(each, TextColumn)]
    uses_text = any(map(_is_text, arguments)) or any(
        not np.array_equal(each.labels, columns[0].labels) for each in columns
    )
    return tuple(
        (each.labels[np.asarray(each)] if uses_text else np.asarray(each)) if isinstance(each, TextColumn) else each
        for each in arguments
    )


def _is_text(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_text, value))
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind in "UO")
