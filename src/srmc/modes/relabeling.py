"""Cyclic relabeling of discrete values, which maps between the modes of a symmetric model."""

from typing import TypeVar

import jax
import numpy as np

from srmc.targets import Target

OneHot = TypeVar("OneHot", np.ndarray, jax.Array)


def relabel_one_hot(one_hot: OneHot, shift: int | jax.Array = 1) -> OneHot:
    """Add `shift` to each variable of (..., row, variable), modulo its levels. For spins, an odd shift flips all."""
    xp, row_count = one_hot.__array_namespace__(), one_hot.shape[-2]
    return xp.where(shift % 2, 1 - one_hot, one_hot) if row_count == 1 else xp.roll(one_hot, shift % row_count, -2)


def relabel_positions(target: Target, flat_positions: np.ndarray) -> np.ndarray:
    """Shift every enumerable variable by one level."""
    images, layout = flat_positions.copy(), target.parameters.flat_layout
    for name in target.parameters.enumerable:
        images[:, layout.slices[name]] = relabel_one_hot(layout.split(flat_positions)[name]).reshape(len(images), -1)
    return images
