"""Validation of the parameters of an energy model."""

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError


def validate_parameter(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as a float array. It must be finite and broadcastable to `shape`, and keeps its own shape."""
    try:
        array = np.array(value, float)
        np.broadcast_to(array, shape)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a scalar or an array of shape {shape}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite.")
    return array
