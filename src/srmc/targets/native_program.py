"""A model in machine code that has its own constraints, as a Stan program does."""

from abc import ABC, abstractmethod

import numpy as np

from srmc.native import NativeFunction
from srmc.runtime.native_calls import NativeCall
from srmc.targets.layout import Layout
from srmc.targets.supports import SupportSpec


class NativeProgram(ABC):
    """The `log_density` of such a `Model`. It is evaluated without XLA wherever no compiled loop needs it."""

    log_density: NativeFunction  # From a position to the log density, Jacobian included, and its gradient.
    outputs: NativeFunction  # From a position and a counter, which seeds any random numbers, to all outputs.
    output_order: np.ndarray  # For each column of `output_layout`, its index in that result.
    output_layout: Layout  # The parameters come first.
    unconstrained_layout: Layout
    supports: dict[str, SupportSpec]  # They describe the parameters, but do not constrain them.
    attributes: NativeCall
    data_digest: str
    may_drop_constants: bool  # Whether the density's integral may differ from the evidence.

    @abstractmethod
    def __call__(self, values: dict[str, np.ndarray]) -> float:
        """Return the log density at constrained values, Jacobian included."""

    @abstractmethod
    def unconstrain(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Return the position of constrained values, or raise `InputError`."""

    @abstractmethod
    def get_error_message(self, position: np.ndarray) -> str | None:
        """Return the program's own message if its log density or its outputs fail at `position`."""

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        """Return a row for each position: the log density and its gradient."""
        return self.log_density.map_rows_in_parallel(positions)

    def evaluate_outputs(self, positions: np.ndarray, counters: np.ndarray | int = 0) -> np.ndarray:
        inputs = np.column_stack([positions, np.broadcast_to(counters, len(positions))])
        return self.repair_outputs(inputs, self.outputs.map_rows_in_parallel(inputs, self.output_order))

    def repair_outputs(self, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fill in what can be recovered of the rows that have failed."""
        return rows
