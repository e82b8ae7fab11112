"""A run as the checks see it, with what several of them need computed once."""

from functools import cached_property

import numpy as np

from srmc.diagnostics.run_estimates import RunEstimates, match_coordinates
from srmc.estimators import tails
from srmc.estimators.bridge import estimate_bridge
from srmc.estimators.mcse import MIN_DRAW_COUNT, Estimate, estimate_sample_mean
from srmc.recording.result import RunResult
from srmc.recording.trace import StoredDiagnostics
from srmc.targets.bounds import get_bounded_names, get_count_names
from srmc.tempering.summary import TemperingSummary
from srmc.transforms.triangular import TriangularMap

TAIL_CHECK_BATCH_SIZE = 64  # Quantities, by decreasing kurtosis. The first batch without a heavy tail ends the check.
FROZEN_CHECK_COORDINATE_COUNT = 8  # A move of the continuous block changes all coordinates, so a few are enough.
LABEL_COST_RATIO = 20  # Measured: one label takes this many times as long alone as in bulk.


class DiagnosticInputs:
    """Attributes:
    records: The examined records.
    series: Their outputs, then their tracked quantities, each (chain, draw). A quantity's index refers to these.
    """

    def __init__(self, result: RunResult) -> None:
        self.result, self.trace, self.schema, self.findings = result, result.trace, result.trace.schema, result.findings
        self.estimates = RunEstimates(result)
        self.records = self.estimates.examined
        slices = self.records.layout.slices
        self.series = self.records.array[slices["outputs"].start : slices["tracked"].stop]
        self.tempering = TemperingSummary(result) if result.findings.ladder else None

    def get_label(self, index: int) -> str:
        outputs, tracked = self.schema.output_layout, self.schema.tracked_layout
        return outputs.get_label(index) if index < outputs.size else tracked.get_label(index - outputs.size)

    def get_labels(self, indices: np.ndarray) -> list[str]:
        if len(indices) < len(self.series) / LABEL_COST_RATIO:
            return [*map(self.get_label, indices.tolist())]
        labels = self.schema.output_layout.get_labels() + self.schema.tracked_layout.get_labels()
        return [labels[index] for index in indices]

    @property
    def stored_diagnostics(self) -> StoredDiagnostics | None:
        """Those of the file that the run was loaded from, while the checks cannot see most of the run."""
        trace, buffer = self.trace, self.trace.subsample_buffer
        is_needed = trace.is_subsample_partial or (buffer and 2 * buffer.step_count < trace.step_count)
        return trace.stored_diagnostics if is_needed else None

    @cached_property
    @np.errstate(all="ignore")
    def proposal_evidence(self) -> Estimate | None:
        """The log evidence of an independence sampler, which has evaluated its own proposals."""
        if (statistics := self.trace.get_independence_statistics()) is None:
            return None
        log_ratios = statistics["proposal_log_ratio"]
        if len(proposals := log_ratios[~np.isnan(log_ratios)]) < MIN_DRAW_COUNT:  # A local move has none.
            return Estimate(np.nan, np.nan)
        value, error = estimate_bridge(statistics["draw_log_ratio"], proposals, are_coupled=True)
        (integral,), (integral_error,) = estimate_sample_mean(statistics["integral"][None, :1])
        return Estimate(value + np.log(integral), np.hypot(error, integral_error / integral))

    @cached_property
    def frozen_chains(self) -> list[int]:
        """Those that made no move in the second half of the run."""
        records = self.records
        if len(records) < MIN_DRAW_COUNT:
            return []
        series = records["position"][:FROZEN_CHECK_COORDINATE_COUNT]
        series = series if len(series) else np.r_[self.series, [records["log_density"]]]
        return np.flatnonzero((np.ptp(series[..., len(records) // 2 :], 2) == 0).all(0)).tolist()

    @cached_property
    def coordinate_indices(self) -> np.ndarray:
        """For each quantity, the coordinate that determines it, or -1. A user's transform may mix the coordinates."""
        indices = match_coordinates(self.schema.output_layout, self.schema.unconstrained_layout)
        if not isinstance(self.result.transform, TriangularMap | None):
            is_transformed = self.findings.is_transformed
            indices[True if is_transformed is None else is_transformed[indices]] = -1
        return np.r_[indices, np.full(self.schema.tracked_layout.size, -1)]

    @cached_property
    def tail_indices(self) -> dict[int, float]:
        """Of the quantities whose tails are heavy enough to matter."""
        stored = self.stored_diagnostics.tail_indices if self.stored_diagnostics else {}
        return stored if self.trace.is_subsample_partial else stored | self._estimate_tail_indices()

    @cached_property
    def _unwhitened(self) -> list[np.ndarray]:
        """The positions and the scores, as (coordinate, chain, draw)."""
        return [np.moveaxis(array, 2, 0) for array in self.result.unwhiten(self.records)]

    def _estimate_tail_indices(self) -> dict[int, float]:
        coordinates = self.coordinate_indices if self.result.has_gradient else np.full(len(self.series), -1)
        if not len(suspects := self._rank_tail_suspects(coordinates)):
            return {}
        position, score = (array.reshape(len(array), self.records.draw_count) for array in self._unwhitened)
        probes = self.findings.tail_probes
        probes_by_index = (
            {} if probes is None else dict(zip(self.estimates.reported_indices.tolist(), probes, strict=True))
        )
        indices: dict[int, float] = {}
        for start in range(0, len(suspects), TAIL_CHECK_BATCH_SIZE):
            previous_count = len(indices)
            for index in suspects[start : start + TAIL_CHECK_BATCH_SIZE].tolist():
                series, coordinate = self.series[index], coordinates[index]
                scored = (position[coordinate], score[coordinate]) if coordinate >= 0 else ()
                tail_index = tails.estimate_tail_index(series, *scored)
                if tail_index < tails.MAX_HEAVY_INDEX and not tails.is_bounded(series, probes_by_index.get(index)):
                    indices[index] = float(tail_index)
            if len(indices) == previous_count:
                break
        return indices

    def _rank_tail_suspects(self, coordinates: np.ndarray) -> np.ndarray:
        """The unbounded quantities with a high kurtosis or the score of a power law, the most suspect first."""
        is_bounded = np.zeros(len(self.series), bool)
        supports, outputs = self.schema.supports, self.schema.output_layout.shapes
        enumerable = self.schema.discrete_layout.shapes.keys() - get_count_names(supports)
        names = [name for name in (*enumerable, *get_bounded_names(supports)) if name in outputs]
        is_bounded[self.schema.output_layout.get_columns(names)] = True
        if is_bounded.all():
            return np.zeros(0, int)
        kurtosis = np.nan_to_num(tails.compute_kurtosis(self.series)) * ~is_bounded
        if (is_candidate := (coordinates >= 0) & (kurtosis > tails.MIN_POWER_LAW_KURTOSIS)).any():
            # A learned map has made the tails of the whitened coordinates light.
            is_learned = isinstance(self.result.transform, TriangularMap)
            arrays = self._unwhitened if is_learned else (self.records["position"], self.records["score"])
            position, score = (array[coordinates[is_candidate]] for array in arrays)
            kurtosis[is_candidate] += tails.KURTOSIS_SCREENING_THRESHOLD * tails.has_power_law_tail(position, score)
        return np.argsort(-kurtosis)[: np.sum(kurtosis > tails.KURTOSIS_SCREENING_THRESHOLD)]
