"""A user's log density, traced once and evaluated in batches."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from jax.typing import ArrayLike

from srmc.errors import InputError, SamplingWarning
from srmc.exact.batching import evaluate_rows
from srmc.runtime.dtypes import use_dtype
from srmc.targets.model import Model
from srmc.targets.target import Target
from srmc.tracing.broadcast_check import find_outer_broadcast
from srmc.tracing.index_check import check_indices
from srmc.tracing.traced_function import TracedFunction
from srmc.types import PyTree

LogDensity = Callable[..., ArrayLike]  # `log_density(x)` or `log_density(x, data)`.


@dataclass(frozen=True)
class BatchedDensity:
    target: Target

    @classmethod
    def from_function(cls, log_density: LogDensity, example_point: np.ndarray, data: PyTree) -> Self:
        target = Target.from_model(Model(log_density, example_point, data))
        with use_dtype("float64"):
            check_indices("the log density", target.log_density, example_point)
        if size := find_outer_broadcast(target.log_density.graph):
            message = (
                f"The log density combines arrays of shapes ({size}, 1) and ({size},), which broadcast to "
                f"({size}, {size}). Flatten the first with `.ravel()`."
            )
            warnings.warn(message, SamplingWarning, stacklevel=2)
        return cls(target)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at `points` (point, d), or raise `InputError` if it is NaN or +inf at any."""
        log_densities = evaluate_rows(TracedFunction.__call__, self.target.log_density, points)
        is_valid = log_densities < np.inf
        if not is_valid.all():
            index = np.argmin(is_valid)
            raise InputError(
                f"The log density is {log_densities[index]} at x = {points[index].tolist()}. It must be finite, or "
                "-inf outside the support. Narrow the domain, or use `jnp.where`."
                f"{self.target.data.describe_nan_data()}"
            )
        return log_densities
