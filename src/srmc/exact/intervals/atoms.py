"""Typed access to the variables and literals of a jaxpr."""

from typing import TypeAlias, cast

import jax
import numpy as np
from jax.extend.core import Literal, Var

Atom: TypeAlias = Var | Literal


def get_shape(atom: Atom) -> tuple[int, ...]:
    return cast("jax.core.ShapedArray", atom.aval).shape


def get_dtype(atom: Atom) -> np.dtype:
    return cast("jax.core.ShapedArray", atom.aval).dtype
