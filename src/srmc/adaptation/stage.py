"""The interface of a stage of warm-up, and the window that every stage is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from srmc.engine.executor import Executor
from srmc.engine.loop import RateSchedule
from srmc.engine.state import SamplerState
from srmc.recording.buffers import ThinnedBuffer
from srmc.recording.findings import Findings
from srmc.recording.records import RecordBatch
from srmc.targets.layout import Layout

MIN_WINDOW_LENGTH = 16  # Steps. With four chains, that determines a dense preconditioner of a normal up to d = 30.
WINDOW_MAX_ELEMENTS = 2**22  # Bounds the memory of a window and the cost of a fit.


@dataclass(frozen=True)
class WindowRunner:
    executor: Executor
    on_progress: Callable[[SamplerState], None]
    # Offers a checkpoint within a long call of `advance`.
    on_state: Callable[["WarmupStage", SamplerState], None]

    def run(
        self,
        sampler: SamplerState,
        step_count: int,
        compute_rates: RateSchedule,
        max_elements: int,
        select_columns: Callable[[RecordBatch], np.ndarray],
    ) -> tuple[SamplerState, ThinnedBuffer]:
        """Take steps, and keep evenly spaced records: at most `max_elements` numbers, or `MIN_WINDOW_LENGTH` steps."""
        buffer = None
        for sampler, records in self.executor.run(sampler, step_count, compute_rates, requires_outputs=False):  # noqa: B020
            chunk = select_columns(records)
            if buffer is None:
                max_length = max(MIN_WINDOW_LENGTH, max_elements // chunk[..., 0].size)
                buffer = ThinnedBuffer(chunk[..., :0], max_length=max_length).reserve(step_count)
            buffer = buffer.append(chunk)
            self.on_progress(sampler)
        assert buffer
        return sampler, buffer

    def record(
        self, sampler: SamplerState, step_count: int, compute_rates: RateSchedule
    ) -> tuple[SamplerState, RecordBatch]:
        """`run`, keeping whole records. Those of a native program have no outputs."""
        layouts: list[Layout] = []

        def select_columns(chunk: RecordBatch) -> np.ndarray:
            layouts[:] = [chunk.layout]
            return chunk.array

        sampler, buffer = self.run(sampler, step_count, compute_rates, WINDOW_MAX_ELEMENTS, select_columns)
        return sampler, RecordBatch(buffer.filled, layouts[0], buffer.stride)


class StageResult(NamedTuple):
    stage: "WarmupStage | None"  # None once it has finished.
    sampler: SamplerState
    findings: Findings
    pilot: RecordBatch | None = None  # Untilted draws with the final tuning, if the finished stage has any.


class WarmupStage(Protocol):
    """An immutable value that a checkpoint can store between any two calls of `advance`."""

    @property
    def label(self) -> str: ...

    def advance(self, sampler: SamplerState, findings: Findings, runner: WindowRunner) -> StageResult:
        """Run one window."""

    def restore_states(self, sampler: SamplerState) -> "WarmupStage":
        """After loading, put any state of the user's code back into the user's classes."""


@dataclass(frozen=True)
class RobbinsMonroRates:
    """The rate of step-size adaptation within a window. The floor lets it follow a changing preconditioner."""

    initial: float
    half_life: float  # In steps.
    floor: float

    def __call__(self, step_indices: np.ndarray) -> np.ndarray:
        return self.initial / (1 + step_indices / self.half_life) + self.floor
