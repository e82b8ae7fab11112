"""The abstract value that the interpreter propagates through a jaxpr."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from srmc.exact.intervals.arithmetic import Interval, replace_nan_endpoints
from srmc.types import Array


class UnsupportedOperationError(Exception):
    """An operation has no interval rule. The argument is its name."""


class Enclosure(NamedTuple):
    """Bounds on an array while the function's argument ranges over a hyperrectangle."""

    value: Interval
    slope: Interval | None  # Contains every difference quotient along one axis of the argument. None for a constant.
    may_be_nan: Array | bool  # For any element of the array, at any value of the argument.

    @classmethod
    def from_constant(cls, constant: ArrayLike) -> "Enclosure":
        array = jnp.asarray(constant)
        return cls(Interval.from_point(array), None, jnp.isnan(array).any())

    @classmethod
    def from_result(
        cls, value: Interval, slope: Interval, operands: Sequence["Enclosure"], may_be_nan: Array | bool = False
    ) -> "Enclosure":
        """Broadcast `slope` to the shape of `value`, replace NaN endpoints, and propagate the operands' NaN flags."""
        shape = jnp.shape(value.low)
        slope = replace_nan_endpoints(slope).map(lambda endpoint: jnp.broadcast_to(jnp.asarray(endpoint, float), shape))
        if jnp.issubdtype(value.low.dtype, jnp.floating):
            may_be_nan = may_be_nan | jnp.any(jnp.isnan(value.low) | jnp.isnan(value.high))
            value = replace_nan_endpoints(value)
        return cls(value, slope, reduce(jnp.logical_or, [operand.may_be_nan for operand in operands], may_be_nan))

    def get_slope(self) -> Interval:
        """Return `slope`, or zeros for a constant."""
        return self.slope or Interval.from_point(jnp.zeros(jnp.shape(self.value.low)))
