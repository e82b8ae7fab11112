"""Validation of single arguments. `name` is the argument's name in the error message."""

import math
import os
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real

from srmc.errors import InputError


def require_integer(name: str, value: object, minimum: int = 1) -> None:
    """Raise `InputError` unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_in_range(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Raise `InputError` unless `value` is a number strictly between `low` and `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        expected_range = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be a finite number {expected_range}, got {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def require_path(path: object) -> None:
    """Raise `InputError` unless `path` is a string or is path-like."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path must be a string or a Path, got {path!r}.")


def require_package(package: str, requirement: str | None = None) -> None:
    """Raise `InputError` unless `package` is installed. `requirement` is its name for pip."""
    if find_spec(package) is None:
        raise InputError(
            f"This requires {package}, which is not installed. Run `pip install {requirement or package}`."
        )
