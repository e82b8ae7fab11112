"""What a run keeps of its records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from srmc.errors import InputError
from srmc.estimators.control_variates import MAX_INNOVATION_COUNT, BatchSums
from srmc.estimators.marginals import compute_centered_powers
from srmc.estimators.mcse import choose_batch_count
from srmc.estimators.stein_features import compute_first_features
from srmc.recording.buffers import RunningSums, ThinnedBuffer
from srmc.recording.records import (
    SCALAR_COLUMNS,
    RecordBatch,
    StatisticsLayout,
    TransitionStatus,
    build_full_layout,
    build_independence_layout,
    build_record_layout,
)
from srmc.runtime.memory import require_memory
from srmc.targets.layout import Layout
from srmc.targets.schema import VariableSchema

MAX_STEPS_PER_CHAIN = 2**31  # A chain's random stream has 2**32 steps, warm-up included.
# The size of the subsample that the checks examine, which bounds their time and memory.
SUBSAMPLE_MAX_ELEMENTS = 2**21
MIN_SUBSAMPLE_LENGTH, MAX_SUBSAMPLE_LENGTH = 32, 2048  # Draws per chain.
MIN_OMITTED_BYTES = 2**22  # A smaller subsample is saved whole, so that the checks of an extended run see all of it.


class EventCounts(NamedTuple):
    """Numbers of steps, over all chains."""

    divergence_count: int = 0
    nonfinite_density_count: int = 0
    nonfinite_gradient_count: int = 0
    invalid_discrete_state_count: int = 0

    def add(self, records: RecordBatch) -> Self:
        masks = records.get_divergence_mask(), *map(records.has_status, list(TransitionStatus)[1:])
        return type(self)(*(count + int(mask.sum()) for count, mask in zip(self, masks, strict=True)))


class StoredDiagnostics(NamedTuple):
    """What the checks concluded from the columns that a file omits."""

    problems: list[tuple[str, str, tuple[str, ...]]]  # The arguments of each `Problem`.
    notes: list[str]
    tail_indices: dict[int, float]
    has_control_variates: bool


@dataclass(frozen=True)
class Trace:
    """The draws that the user requested. If those are not the whole records, a subsample is kept for the checks."""

    schema: VariableSchema
    kept_names: list[str]
    chain_count: int
    thin: int
    dtype: str
    draw_buffer: ThinnedBuffer | None = None  # In `kept_layout`.
    subsample_buffer: ThinnedBuffer | None = None  # Whole records.
    tracked_sums: RunningSums | None = None  # Of the tracked quantities and their control variates.
    tracked_center: np.ndarray | None = None  # Subtracted before summing, against cancellation.
    statistics_layout: StatisticsLayout | None = None  # This and the next two are of the transition.
    statistics_sums: RunningSums | None = None
    statistics_buffer: ThinnedBuffer | None = None
    step_count: int = 0  # Per chain.
    events: EventCounts = EventCounts()  # noqa: RUF009 (it is immutable)
    is_subsample_partial: bool = False  # A file held only the kept columns of the subsample, and the others are zero.
    stored_diagnostics: StoredDiagnostics | None = None  # From such a file.

    @classmethod
    def create(cls, schema: VariableSchema, kept_names: list[str], chain_count: int, thin: int, dtype: str) -> Self:
        trace, tracked_count = cls(schema, kept_names, chain_count, thin, dtype), schema.tracked_layout.size
        if kept_names:
            array = np.empty((trace.kept_layout.size, chain_count, 0), dtype)
            trace = replace(trace, draw_buffer=ThinnedBuffer(array, thin))
        if tracked_count or thin > 1 or not trace.keeps_all_outputs:
            trace = replace(trace, subsample_buffer=trace._create_subsample_buffer())
        if tracked_count:
            column_count = 2 * (tracked_count + schema.dimension) + _count_summed_innovations(schema)
            sums = RunningSums.create(column_count, chain_count, choose_batch_count(chain_count))
            trace = replace(trace, tracked_sums=sums)
        return trace

    def with_statistics(self, layout: StatisticsLayout) -> Self:
        """Also record the statistics of the transition."""
        sums = RunningSums.create(layout.summed.size, self.chain_count, choose_batch_count(self.chain_count))
        array = np.empty((layout.columns.size, self.chain_count, 0))
        buffer = ThinnedBuffer(array, self.thin) if layout.is_stored else None
        return replace(self, statistics_layout=layout, statistics_sums=sums, statistics_buffer=buffer)

    @property
    def total_step_count(self) -> int:
        return self.step_count * self.chain_count

    @property
    def keeps_all_outputs(self) -> bool:
        return len(self.kept_names) == len(self.schema.output_layout.shapes)

    @property
    def kept_outputs(self) -> Layout:
        return self.schema.output_layout.select(self.kept_names)

    @property
    def reported_layout(self) -> Layout:
        """Of the rows of the summary."""
        return self.kept_outputs.concatenate(self.schema.tracked_layout)

    @property
    def kept_continuous(self) -> Layout:
        return self._select_kept(self.schema.unconstrained_layout)

    @property
    def kept_discrete(self) -> Layout:
        return self._select_kept(self.schema.discrete_layout)

    @property
    def kept_layout(self) -> Layout:
        innovation_count = self.kept_discrete.size + self.schema.mode_jump_count
        return build_record_layout(self.kept_continuous.size, innovation_count, self.kept_outputs.size, 0)

    @property
    def kept_columns(self) -> np.ndarray:
        """The indices of the columns of `kept_layout` within a whole record."""
        schema, layout = self.schema, build_full_layout(self.schema)
        continuous = schema.unconstrained_layout.get_columns(self.kept_continuous.shapes)
        vectors = {
            "position": continuous,
            "score": continuous,
            "innovation": np.r_[
                schema.discrete_layout.get_columns(self.kept_discrete.shapes), : schema.mode_jump_count
            ],
            "outputs": schema.output_layout.get_columns(self.kept_names),
        }
        indices = [layout.slices[name].start + columns for name, columns in vectors.items()]
        return np.concatenate([*indices, layout.get_columns(SCALAR_COLUMNS)])

    @property
    def buffers(self) -> list[ThinnedBuffer]:
        summed = (sums.buffer for sums in (self.tracked_sums, self.statistics_sums) if sums)
        return [*filter(None, (self.draw_buffer, self.subsample_buffer, self.statistics_buffer)), *summed]

    @property
    def has_examined_records(self) -> bool:
        buffer = self.subsample_buffer or self.draw_buffer
        return bool(buffer and buffer.filled.size) and not self.is_subsample_partial

    @property
    def should_omit_subsample(self) -> bool:
        """Whether the columns that were not kept would dominate a file. The estimates of `track` need them."""
        if not (self.draw_buffer and self.subsample_buffer) or self.tracked_sums:
            return False
        omitted_count = len(self.subsample_buffer.array) - len(self.draw_buffer.array)
        omitted_bytes = omitted_count * self.subsample_buffer.filled[0].nbytes
        return omitted_bytes > max(MIN_OMITTED_BYTES, self.draw_buffer.filled.nbytes)

    def compute_byte_count(self, step_count: int) -> int:
        return self.chain_count * sum(
            len(buffer.array) * buffer.compute_length(step_count) * buffer.array.itemsize for buffer in self.buffers
        )

    def require_capacity(self, step_count: int) -> None:
        # The chains' own state and the shortest window of warm-up need memory too.
        working_bytes = 8 * MIN_SUBSAMPLE_LENGTH * self.chain_count * build_full_layout(self.schema).size
        description = f"{self.chain_count:,} chains × {step_count:,} draws of {self.schema.output_layout.size:,} values"
        require_memory(self.compute_byte_count(step_count) + working_bytes, description)
        if step_count > MAX_STEPS_PER_CHAIN:
            raise InputError(f"draws must be at most {MAX_STEPS_PER_CHAIN:,}, got {step_count:,}. Use more chains.")

    def map_buffers(self, function: Callable[[ThinnedBuffer], ThinnedBuffer]) -> Self:
        def map_sums(sums: RunningSums | None) -> RunningSums | None:
            return sums and sums._replace(buffer=function(sums.buffer))

        return replace(
            self,
            draw_buffer=self.draw_buffer and function(self.draw_buffer),
            subsample_buffer=self.subsample_buffer and function(self.subsample_buffer),
            statistics_buffer=self.statistics_buffer and function(self.statistics_buffer),
            tracked_sums=map_sums(self.tracked_sums),
            statistics_sums=map_sums(self.statistics_sums),
        )

    def reserve(self, step_count: int) -> Self:
        return self.map_buffers(lambda buffer: buffer.reserve(step_count))

    def copy(self) -> Self:
        """A trace that can grow without writing to this one's arrays."""
        trace = self.map_buffers(ThinnedBuffer.copy)
        if self.is_subsample_partial:  # The checks need whole records, so the subsample starts again.
            return replace(trace, subsample_buffer=self._create_subsample_buffer(), is_subsample_partial=False)
        return trace

    def clear(self) -> Self:
        trace = self.create(self.schema, self.kept_names, self.chain_count, self.thin, self.dtype)
        return trace.with_statistics(self.statistics_layout) if self.statistics_layout else trace

    def append(self, records: RecordBatch) -> Self:
        """`reserve` must have allocated for these records."""
        columns = self.kept_columns if self.subsample_buffer else slice(None)
        trace = replace(
            self._append_tracked(self.tracked_sums, records) if self.tracked_sums else self,
            draw_buffer=self.draw_buffer and self.draw_buffer.append(records.array, columns),
            subsample_buffer=self.subsample_buffer and self.subsample_buffer.append(records.array),
            step_count=self.step_count + len(records),
            events=self.events.add(records),
        )
        if not self.statistics_sums or records.statistics is None:
            return trace
        sums = self.statistics_sums.append(records.statistics[: len(self.statistics_sums.total)].astype(float))
        buffer = self.statistics_buffer and self.statistics_buffer.append(records.statistics)
        return replace(trace, statistics_sums=sums, statistics_buffer=buffer)

    def get_stored_records(self) -> RecordBatch | None:
        return RecordBatch(self.draw_buffer.filled, self.kept_layout) if self.draw_buffer else None

    def get_independence_statistics(self) -> RecordBatch | None:
        """Of the stored draws, if an independence sampler made them."""
        layout = build_independence_layout(self.schema.dimension)
        buffer = self.statistics_buffer if self.statistics_layout == layout else None
        return RecordBatch(buffer.filled, layout.columns) if buffer else None

    def get_examined_records(self) -> RecordBatch:
        """Whole records, thinned to a bounded size, for the checks."""
        if self.subsample_buffer:
            return RecordBatch(self.subsample_buffer.filled, build_full_layout(self.schema))
        records = self.get_stored_records()
        assert records is not None
        stride = -(-len(records) // self._choose_subsample_length())
        return RecordBatch(np.ascontiguousarray(records.array[..., stride - 1 :: stride]), records.layout)

    def get_draws(self) -> dict[str, np.ndarray]:
        """The stored outputs by name, each (chain, draw, ...)."""
        if (records := self.get_stored_records()) is None:
            return {}
        return self.schema.cast_outputs(self.kept_outputs.split(np.moveaxis(records["outputs"], 0, -1)))

    def get_stats(self) -> dict[str, np.ndarray]:
        """`fit.stats`."""
        if (records := self.get_stored_records()) is None:
            return {}
        return {
            "log_density": records["log_density"] - records["log_determinant"],
            "acceptance": records["acceptance"].copy(),
            "divergent": records["divergent"].astype(bool),
            "energy": records["energy"].copy(),
            "gradients": records["gradients"].astype(int),
            "step_size": records["step_size"].copy(),
        }

    def compute_tracked_sums(self) -> BatchSums:
        assert self.tracked_sums
        sums, sizes = self.tracked_sums.compute_batch_sums()
        count, dimension, batch_shape = self.schema.tracked_layout.size, self.schema.dimension, sums.shape[1:]
        series, features, innovations = np.split(sums, [2 * count, 2 * (count + dimension)])
        series, features = series.reshape(count, 2, *batch_shape), features.reshape(2, dimension, *batch_shape)
        return BatchSums(series, features, innovations, sizes)

    @np.errstate(all="ignore")
    def _append_tracked(self, sums: RunningSums, records: RecordBatch) -> Self:
        center = records["tracked"][:, 0, 0].astype(float) if self.tracked_center is None else self.tracked_center
        powers = compute_centered_powers(records["tracked"], center).reshape(-1, *records.array.shape[1:])
        features = compute_first_features(records["position"], records["score"])
        innovations = records["innovation"][: _count_summed_innovations(self.schema)]
        sums = sums.append(np.concatenate([powers, *features, innovations]))
        return replace(self, tracked_sums=sums, tracked_center=center)

    def _select_kept(self, layout: Layout) -> Layout:
        return layout.select(name for name in self.kept_names if name in layout.shapes)

    def _choose_subsample_length(self) -> int:
        length = SUBSAMPLE_MAX_ELEMENTS // (build_full_layout(self.schema).size * self.chain_count)
        return min(max(length, MIN_SUBSAMPLE_LENGTH), MAX_SUBSAMPLE_LENGTH)

    def _create_subsample_buffer(self) -> ThinnedBuffer:
        array = np.empty((build_full_layout(self.schema).size, self.chain_count, 0), self.dtype)
        return ThinnedBuffer(array, max_length=self._choose_subsample_length())


def _count_summed_innovations(schema: VariableSchema) -> int:
    size = schema.discrete_layout.size
    return schema.mode_jump_count + (size if size <= MAX_INNOVATION_COUNT else 0)
