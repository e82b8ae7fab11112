"""A log density that Python evaluates for many points at once, outside any compiled program."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from srmc.types import PyTree

if TYPE_CHECKING:
    from srmc.targets.model import Model
    from srmc.targets.model_tracer import ModelTracer

Values = Mapping[str, np.ndarray]  # The parameters by name, each with a leading axis of points.


class BatchDensity(ABC):
    """It is also a traceable function. `bind` gives the copy that one target uses, which has the other methods."""

    has_pool: bool = False
    has_blobs: bool = False  # Derived quantities that come from the same call as the log density.

    @abstractmethod
    def __call__(self, x: PyTree, *data: PyTree) -> PyTree: ...

    @abstractmethod
    def bind(self, tracer: "ModelTracer") -> "Model":
        """Return the tracer's model with a density that knows its data and its parameters."""

    def evaluate(self, values: Values) -> np.ndarray:
        raise NotImplementedError

    def draw_prior(self, rng: np.random.Generator, count: int) -> Values | None:
        """Return None if the prior is unknown."""
        return None

    def release_workers(self) -> None:  # noqa: B027
        """Stop any processes until the next call of `evaluate`."""
