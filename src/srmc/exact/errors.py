"""The exceptions of exact sampling. A run raises one of these instead of returning an inexact draw."""

import numpy as np

from srmc.errors import InputError


class BrokenBound(InputError):
    """The log density exceeds its upper bound at `point`."""

    def __init__(self, message: str, point: np.ndarray | None = None) -> None:
        super().__init__(message)
        self.point = point


class OutOfBudget(RuntimeError):
    """The run exhausted its evaluations, trials or memory. `missing` is the number of draws that remained."""

    def __init__(self, message: str, missing: int = 0) -> None:
        super().__init__(message)
        self.missing = missing
