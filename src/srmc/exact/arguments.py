"""Validation of the arguments that the exact samplers share."""

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.runtime.memory import SPLIT_CALL_ADVICE, require_memory
from srmc.validation import require_integer

BYTES_PER_ELEMENT = np.dtype(float).itemsize


def validate_draw_count(draw_count: int, elements_per_draw: int) -> None:
    require_integer("draws", draw_count)
    byte_count = BYTES_PER_ELEMENT * elements_per_draw * int(draw_count)
    require_memory(byte_count, f"{draw_count:,} draws", SPLIT_CALL_ADVICE)


def create_rng(seed: int | None) -> np.random.Generator:
    if seed is not None:
        require_integer("seed", seed, minimum=0)
    return np.random.default_rng(seed)


def validate_vector(name: str, value: ArrayLike) -> np.ndarray:
    """Return a scalar or a one-dimensional array as a float vector without NaN."""
    try:
        vector = np.atleast_1d(np.asarray(value))
    except (ValueError, TypeError):
        vector = np.array([None])
    if vector.dtype.kind not in "iuf" or vector.ndim != 1 or not vector.size:
        raise InputError(f"{name} must be a real number or a non-empty one-dimensional array, got {value!r}.")
    vector = vector.astype(float)
    if np.isnan(vector).any():
        raise InputError(f"{name} has a NaN at index {np.argmax(np.isnan(vector))}.")
    return vector
