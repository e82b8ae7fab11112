"""What the compiled loop emits for each step."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from srmc.targets.layout import Layout
from srmc.targets.schema import VariableSchema

# "log_density" includes "log_determinant", which is that of the transform, or zero.
SCALAR_COLUMNS = (
    "log_density",
    "acceptance",
    "divergent",
    "energy",
    "gradients",
    "step_size",
    "status",
    "log_determinant",
)


class TransitionStatus(IntEnum):
    """The values of the column "status". Files store them."""

    OK = 0
    NONFINITE_DENSITY = 1
    NONFINITE_GRADIENT = 2
    INVALID_DISCRETE_STATE = 3


def build_record_layout(dimension: int, innovation_count: int, output_count: int, tracked_count: int) -> Layout:
    """The position and the score are whitened. Outputs and tracked quantities are in the constrained space.

    An innovation is a discrete move minus its conditional mean, which makes it a control variate.
    """
    sizes = {"position": dimension, "score": dimension, "innovation": innovation_count}
    sizes |= {"outputs": output_count, "tracked": tracked_count}
    return Layout({name: (size,) for name, size in sizes.items()} | dict.fromkeys(SCALAR_COLUMNS, ()))


def build_full_layout(schema: VariableSchema) -> Layout:
    """The layout of a record before `keep` selects from it."""
    innovation_count = schema.discrete_layout.size + schema.mode_jump_count
    return build_record_layout(
        schema.dimension, innovation_count, schema.output_layout.size, schema.tracked_layout.size
    )


class StatisticsLayout(NamedTuple):
    """The columns that a transition emits besides the record, such as the swap rates of tempering."""

    summed: Layout  # These come first. A trace keeps their batch sums.
    others: Layout
    is_stored: bool = False  # Whether a trace also keeps all columns of each stored draw.

    @property
    def columns(self) -> Layout:
        return Layout(self.summed.shapes | self.others.shapes)


def build_independence_layout(dimension: int) -> StatisticsLayout:
    """An estimate of the proposal's integral, the log ratios that bridge sampling needs, and control variates."""
    others = Layout({"draw_log_ratio": (), "proposal_log_ratio": (), "innovation": (dimension,)})
    return StatisticsLayout(Layout({"integral": ()}), others, is_stored=True)


@dataclass(frozen=True)
class RecordBatch:
    """The records of consecutive steps of all chains."""

    array: np.ndarray  # (column, chain, draw)
    layout: Layout
    stride: int = 1  # Steps per draw.
    statistics: np.ndarray | None = None  # Of the transition, shaped like `array`.

    def __len__(self) -> int:
        return self.array.shape[2]

    def __getitem__(self, name: str) -> np.ndarray:
        """A column, shaped (chain, draw), with a leading axis if it is a vector."""
        columns = self.array[self.layout.slices[name]]
        return columns if self.layout.shapes[name] else columns[0]

    @property
    def draw_count(self) -> int:
        """Over all chains."""
        return self.array.shape[1] * self.array.shape[2]

    def select_draws(self, draws: slice) -> Self:
        return replace(self, array=self.array[..., draws], statistics=None)

    def select_chains(self, mask: np.ndarray) -> Self:
        return replace(self, array=self.array[:, mask], statistics=None)

    def get_vectors(self, name: str) -> np.ndarray:
        """A vector column as (chain, draw, entry), in float64."""
        return np.moveaxis(self[name], 0, -1).astype(float, order="C")

    def has_status(self, status: TransitionStatus) -> np.ndarray:
        return self["status"] == status.value

    def get_divergence_mask(self) -> np.ndarray:
        """Divergent steps, except those that met a non-finite log density."""
        return (self["divergent"] > 0) & ~self.has_status(TransitionStatus.NONFINITE_DENSITY)
