"""What a tempered run shows: its round trips, its barrier, the evidence, and the draws of every replica."""

from functools import cached_property

import numpy as np

from srmc.errors import InputError
from srmc.estimators import thermodynamic
from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.evidence import estimate_log_product
from srmc.estimators.marginals import estimate_marginals
from srmc.estimators.mcse import Estimate
from srmc.recording.result import RunResult

MAX_EVIDENCE_Z_SCORE = 5.0  # Between two estimates. Under normal errors, chance exceeds it once in a million runs.
ROUNDING_ULPS = 16  # Of the log evidence. Empirical.


class TemperingSummary:
    """`fit.ladder`.

    Attributes:
        betas: the inverse temperatures, from the reference's 0 to the target's 1.
        swaps: the acceptance rate of each adjacent pair; for tempered transitions, that of the whole proposal.
        round_trips: from the reference to the target and back, over all chains; or the accepted transitions.
        barrier: the sum of the rejection rates that a fine ladder would have.
        modes: the number that the target's replica jumps between.
    """

    def __init__(self, result: RunResult) -> None:
        trace, ladder = result.trace, result.findings.ladder
        assert ladder and trace.statistics_layout and trace.statistics_sums
        self._result, self._log_evidence_offset, self._layout = (
            result,
            ladder.log_evidence_offset,
            trace.statistics_layout,
        )
        self._sums, self._batch_sizes = trace.statistics_sums.compute_batch_sums()
        self.betas: np.ndarray = ladder.betas.copy()
        self.swaps: np.ndarray = self._get_sums("swaps").sum((1, 2)) / trace.total_step_count
        self.round_trips = round(self._get_sums("round_trips").sum())
        self.barrier, self.modes = ladder.barrier, ladder.mode_count

    def __repr__(self) -> str:
        return f"{len(self.betas)} temperatures, barrier {self.barrier:.1f}, {self.round_trips} round trips"

    @cached_property
    def stepping_stone(self) -> Estimate:
        """The log evidence from the ratios of adjacent temperatures (Xie, Lewis, Fan, Kuo and Chen 2011)."""
        return self._add_offset(estimate_log_product(self._get_sums("weights"), self._batch_sizes))

    @cached_property
    def bridge(self) -> Estimate:
        """The log evidence by bridge sampling from the modes' mixture (Meng and Wong 1996); NaN without modes."""
        return self._add_offset(
            estimate_log_product(self._get_sums("bridge"), self._batch_sizes, np.array([1.0, -1.0]))
        )

    @property
    def log_evidence(self) -> Estimate:
        """The one with the lower MCSE. Each is too low if it misses mass, so where they disagree, the higher one."""
        if is_reference_too_narrow(self):
            return self.bridge
        if abs(compute_evidence_z_score(self)) > MAX_EVIDENCE_Z_SCORE:
            return max(self.stepping_stone, self.bridge)
        return self.bridge if self.bridge.error < self.stepping_stone.error else self.stepping_stone

    def thermodynamic(self) -> Estimate:
        """The log evidence by thermodynamic integration, with Stein control variates at each temperature."""
        statistics = self._get_stored_statistics("Thermodynamic integration")
        if not np.isfinite(statistics["log_ratio"]).all():
            raise InputError("Thermodynamic integration needs a reference with the target's support.")
        has_valid_scores = self._result.trace.schema.dimension and not self._result.findings.stein_violation
        tables = []
        for level in range(len(self.betas)):
            position, score = (np.moveaxis(statistics[name][:, :, level - 1], -1, 0) for name in ("position", "score"))
            controls = ControlVariateInputs(position, score) if level and has_valid_scores else None
            tables.append(estimate_marginals(statistics["log_ratio"][None, ..., level], controls, quantiles={}))
        mean, sd = (Estimate(*np.array([table[name] for table in tables])[..., 0].T) for name in ("mean", "sd"))
        return thermodynamic.log_evidence(self.betas, mean, Estimate(sd.value**2, 2 * sd.value * sd.error))

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """By name, each (chain, draw, temperature, ...). The reference's are NaN where they lie outside a support."""
        schema, outputs = self._result.trace.schema, self._get_stored_statistics("fit.ladder.draws")["outputs"]
        return schema.cast_outputs(schema.output_layout.split(outputs))

    def _get_sums(self, name: str) -> np.ndarray:
        return self._sums[self._layout.summed.slices[name]]

    def _add_offset(self, estimate: Estimate) -> Estimate:
        value = estimate.value + self._log_evidence_offset
        rounding = ROUNDING_ULPS * np.finfo(self._result.trace.dtype).eps * (1 + abs(value))
        return Estimate(float(value), float(np.hypot(estimate.error, rounding)))

    def _get_stored_statistics(self, feature: str) -> dict[str, np.ndarray]:
        if not (buffer := self._result.trace.statistics_buffer):
            raise InputError(f"{feature} needs `srmc.ParallelTempering(keep_rungs=True)`.")
        return self._layout.columns.split(np.moveaxis(buffer.filled, 0, -1).astype(float))


def is_reference_too_narrow(summary: TemperingSummary) -> bool:
    """Whether a draw of the target lay where the reference has no density."""
    return bool(summary._get_sums("uncovered").any())


def compute_evidence_z_score(summary: TemperingSummary) -> float:
    """By how many combined MCSEs the stepping-stone estimate exceeds the bridge estimate."""
    first, second = summary.stepping_stone, summary.bridge
    return float((first.value - second.value) / np.hypot(first.error, second.error))
