"""Passes a run's draws to the estimators, with the control variates that are valid for it."""

from functools import cached_property

import numpy as np

from srmc.estimators import circular
from srmc.estimators.autoregressive import precondition_scores
from srmc.estimators.control_variates import BatchSums, ControlVariateInputs
from srmc.estimators.marginals import (
    QUANTILES,
    Quantiles,
    estimate_binary_marginals,
    estimate_marginals,
    estimate_tracked_moments,
)
from srmc.estimators.mcse import Estimate, split_rows
from srmc.estimators.stein_features import find_stein_violation
from srmc.estimators.unseen_mass import apply_error_floors, compute_unseen_mass, is_unseen_event
from srmc.recording.records import RecordBatch
from srmc.recording.result import RunResult
from srmc.targets.bounds import get_count_names, get_periods
from srmc.targets.layout import Layout
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION, LowRankMap

ALL = slice(None)
MIN_DISCRETE_SD = 0.1  # As the unit of `Precision`. Without a floor, an almost certain variable would never reach one.
ROUNDING_ULPS = 64  # A quantity whose range or sd is below this is constant but for rounding. Empirical.

Selection = np.ndarray | slice
EstimateTable = dict[str, Estimate]  # By the name of the statistic.


class RunEstimates:
    """A quantity's index counts all outputs, then the tracked quantities."""

    def __init__(self, result: RunResult) -> None:
        self.result, self.trace, self.schema = result, result.trace, result.trace.schema
        self.examined = result.trace.get_examined_records()

    @cached_property
    def stein_violation_coordinate(self) -> int | None:
        """A coordinate at which the draws fail Stein's identity, although the density has no known defect."""
        result, repellence = self.result, self.result.repellence
        # The default rule enforces the identity, so it checks for a violation in its own way.
        is_enforced = repellence.is_repelled and not repellence.published_alpha
        if not (self.schema.dimension and result.has_gradient) or result.findings.stein_violation or is_enforced:
            return None
        return find_stein_violation(self.examined["position"], self.examined["score"])

    @cached_property
    def has_control_variates(self) -> bool:
        result, events = self.result, self.trace.events
        if self.trace.is_subsample_partial and self.trace.stored_diagnostics:
            return self.trace.stored_diagnostics.has_control_variates
        has_defect = (
            result.findings.stein_violation or events.nonfinite_density_count or events.nonfinite_gradient_count
        )
        # Control variates remove the bias of a kernel or a tilt, but not that of chains that have not converged.
        is_biased = result.repellence.is_repelled or not result.kernel.is_adjusted
        return result.has_gradient and not has_defect and (is_biased or self.stein_violation_coordinate is None)

    @cached_property
    def control_variate_inputs(self) -> ControlVariateInputs | None:
        """For the stored draws."""
        records, linear_map = self.trace.get_stored_records(), self.result.preconditioner.linear_map
        if records is not None and (statistics := self.trace.get_independence_statistics()) is not None:
            empty = records["position"][:0].astype(float)
            return ControlVariateInputs(empty, empty, False, statistics["innovation"])
        inputs = None if records is None else self._build_control_variate_inputs(records)
        if not inputs or len(inputs.score) <= MAX_DENSE_DIMENSION:
            return inputs
        if not (isinstance(linear_map, LowRankMap) and self.trace.keeps_all_outputs):
            return inputs
        directions, scales = linear_map.directions[: linear_map.rank], linear_map.scales[: linear_map.rank]
        position, score = precondition_scores(inputs.position, inputs.score, directions, scales)
        return inputs._replace(position=position, score=score)

    @cached_property
    def kept_indices(self) -> np.ndarray:
        return self.schema.output_layout.get_columns(self.trace.kept_names)

    @cached_property
    def tracked_indices(self) -> np.ndarray:
        return self.schema.output_layout.size + np.arange(self.schema.tracked_layout.size)

    @cached_property
    def reported_indices(self) -> np.ndarray:
        """Of the rows of the summary."""
        return np.concatenate([self.kept_indices, self.tracked_indices])

    @cached_property
    def angle_bounds(self) -> np.ndarray:
        """(2, quantity): the bounds of each angle, and NaN for others. A last entry is for the log density."""
        layout = self.schema.output_layout
        bounds = np.full((2, layout.size + self.schema.tracked_layout.size + 1), np.nan)
        for name, period in get_periods(self.schema.supports, layout).items():
            bounds[:, layout.slices[name]] = period
        return bounds

    @cached_property
    def unadjusted_moments(self) -> EstimateTable:
        """The mean and sd of each reported quantity, with MCSEs that ignore any missed region."""
        tables = [self._estimate_stored({})] if self.trace.draw_buffer else []
        tables += [self._estimate_tracked({})] if self.trace.tracked_sums else []
        return {name: Estimate(*np.hstack([table[name] for table in tables])) for name in ("mean", "sd")}

    def unwrap_angles(self, series: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """The series of the quantities at `indices`, with each angle cut opposite its mean."""
        low, high = self.angle_bounds[:, indices]
        if (is_angle := np.isfinite(low)).any():
            series = series.copy()
            series[is_angle] = circular.unwrap_angles(series[is_angle], low[is_angle], high[is_angle])
        return series

    def estimate_stored(
        self, quantiles: Quantiles, selection: Selection = ALL, length: int | None = None
    ) -> EstimateTable:
        """For some of the kept outputs, from the first `length` stored draws of each chain."""
        table = self._estimate_stored(quantiles, selection, length)
        return self._allow_for_missed_regions(table, self.kept_indices[selection])

    def estimate_tracked(
        self, quantiles: Quantiles, selection: Selection = ALL, length: int | None = None
    ) -> EstimateTable:
        """Moments come from the first `length` batch sums, and quantiles from the subsample."""
        table = self._estimate_tracked(quantiles, selection, length)
        return self._allow_for_missed_regions(table, self.tracked_indices[selection])

    def compute_max_relative_mcse(self, statistics: tuple[str, ...]) -> float:
        """In posterior sds. It is infinite if it is unknown, and NaN if no number of draws would determine it."""
        trace, quantiles = self.trace, {name: QUANTILES[name] for name in statistics if name in QUANTILES}
        table = self._estimate_tracked(quantiles) if trace.tracked_sums else self._estimate_stored(quantiles)
        mean, sd = table["mean"].value, table["sd"].value.copy()
        if not np.isfinite(sd).all():
            return np.nan
        if not trace.tracked_sums:
            discrete = trace.kept_outputs.get_columns(trace.kept_discrete.shapes)
            sd[discrete] = np.maximum(sd[discrete], MIN_DISCRETE_SD)
        elif is_unseen_event(mean, sd).any():
            return np.inf
        is_varying = sd > ROUNDING_ULPS * np.finfo(trace.dtype).eps * np.abs(mean)
        errors = np.array([table[name].error for name in statistics])[:, is_varying] / sd[is_varying]
        return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))

    def _allow_for_missed_regions(self, table: EstimateTable, indices: np.ndarray) -> EstimateTable:
        for region in self.result.findings.missed_regions:
            table = apply_error_floors(table, region.compute_shifts(table["sd"].value, indices))
        return table

    @np.errstate(all="ignore")
    def _sum_level_shifts(self, series: np.ndarray, indices: np.ndarray) -> np.ndarray | float:
        if not (regions := self.result.findings.missed_regions):
            return 0.0
        sd = np.concatenate([block.std((1, 2), dtype=float) for block in split_rows(series)])
        return sum(region.compute_level_shifts(sd, indices) for region in regions)

    def _estimate_stored(
        self, quantiles: Quantiles, selection: Selection = ALL, length: int | None = None
    ) -> EstimateTable:
        trace, records = self.trace, self.trace.get_stored_records()
        assert records is not None
        records = records.select_draws(slice(length))
        inputs = self.control_variate_inputs and self.control_variate_inputs.select_first_draws(length)
        series, columns = records["outputs"][selection], np.arange(trace.kept_outputs.size)[selection]
        innovation_rows, (low, high) = (
            self._match_innovations()[columns],
            self.angle_bounds[:, self.kept_indices[columns]],
        )
        is_binary, is_angle = innovation_rows >= 0, np.isfinite(low)
        parts: list[tuple[Selection, EstimateTable]] = []
        if is_binary.any():
            # A thinned draw has only the innovation of its last step, which is still a control variate.
            conditional_means = series[is_binary] - records["innovation"][innovation_rows[is_binary]]
            parts.append((is_binary, estimate_binary_marginals(conditional_means, inputs, quantiles)))
        if is_angle.any():
            part = circular.estimate_circular_marginals(
                series[is_angle], inputs, low[is_angle], high[is_angle], quantiles
            )
            parts.append((is_angle, part))
        if (is_other := ~(is_binary | is_angle)).any():
            others = ALL if is_other.all() else is_other  # A slice avoids a copy of all draws.
            coordinates = match_coordinates(trace.kept_outputs, trace.kept_continuous)[columns[others]]
            probes = self.result.findings.tail_probes
            probes = None if probes is None else probes[columns[others]]
            shifts = self._sum_level_shifts(series[others], self.kept_indices[columns[others]])
            parts.append((others, estimate_marginals(series[others], inputs, coordinates, quantiles, probes, shifts)))
        names = "mean", "sd", *quantiles
        table = {name: Estimate(*np.zeros((2, len(series)))) for name in names}
        for rows, part in parts:
            for name, estimate in part.items():
                table[name].value[rows], table[name].error[rows] = estimate
        # A constant integer may have another value that is too rare to have been drawn, or that no move reaches.
        dtypes = self.schema.dtypes
        integers = trace.kept_outputs.get_columns(n for n in trace.kept_names if "float" not in dtypes.get(n, "float"))
        mass = (np.isin(columns, integers) & (table["sd"].value == 0)) * compute_unseen_mass(records.draw_count)
        return apply_error_floors(table, {"mean": mass, "sd": np.sqrt(mass)})

    def _match_innovations(self) -> np.ndarray:
        """For each kept output, the row of its innovation if it is a binary variable, and otherwise -1."""
        outputs, discrete = self.trace.kept_outputs, self.trace.kept_discrete
        rows, counts = np.full(outputs.size, -1), get_count_names(self.schema.supports)
        names = [name for name, shape in discrete.shapes.items() if shape[0] == 1 and name not in counts]
        rows[outputs.get_columns(names)] = discrete.get_columns(names)
        return rows

    def _estimate_tracked(
        self, quantiles: Quantiles, selection: Selection = ALL, length: int | None = None
    ) -> EstimateTable:
        trace, probes = self.trace, self.result.findings.tail_probes
        assert trace.subsample_buffer and trace.tracked_center is not None
        series_sums, *other_sums = (part[..., :length] for part in trace.compute_tracked_sums())
        sums = BatchSums(series_sums[selection], *other_sums)
        records = self.examined.select_draws(slice(sums.sizes.sum() // trace.subsample_buffer.stride))
        series, inputs = records["tracked"][selection], self._build_control_variate_inputs(records)
        probes = None if probes is None else probes[trace.kept_outputs.size :][selection]
        moments = estimate_tracked_moments(series, inputs, trace.tracked_center[selection], sums, probes)
        shifts = self._sum_level_shifts(series, self.tracked_indices[selection])
        return (
            estimate_marginals(series, inputs, quantiles=quantiles, min_level_error=shifts) if quantiles else {}
        ) | moments

    def _build_control_variate_inputs(self, records: RecordBatch) -> ControlVariateInputs | None:
        result, dimension = self.result, len(records["position"]) * self.has_control_variates
        mode_count = result.findings.ladder.mode_count if result.findings.ladder else 0
        innovations = records["innovation"][:mode_count] if mode_count > 1 else None
        if result.repellence.discrete_blocks:
            innovations = records["innovation"]
        if not dimension and innovations is None:
            return None
        position, score = (records[name][:dimension].astype(float, copy=False) for name in ("position", "score"))
        return ControlVariateInputs(position, score, result.repellence.is_repelled, innovations)


def match_coordinates(outputs: Layout, unconstrained: Layout) -> np.ndarray:
    """For each output, the index of the coordinate that it is a function of, or -1 if there is no single one."""
    indices = np.full(outputs.size, -1)
    for name in (name for name, shape in unconstrained.shapes.items() if outputs.shapes[name] == shape):
        indices[outputs.slices[name]] = range(unconstrained.slices[name].start, unconstrained.slices[name].stop)
    return indices
