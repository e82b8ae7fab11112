"""The whole state of a run, apart from the user's model."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from srmc.adaptation.stage import WarmupStage
from srmc.engine.state import ChainState, SamplerState
from srmc.kernels.base import get_kernel_name
from srmc.recording.findings import Findings
from srmc.recording.result import KernelSummary, RepellenceSummary, RunResult, StopReason
from srmc.recording.trace import Trace
from srmc.sampling.config import SamplerConfig


@dataclass(frozen=True)
class RunState:
    config: SamplerConfig
    stages: tuple[WarmupStage, ...]  # Of warm-up, that have not finished.
    sampler: SamplerState
    trace: Trace
    findings: Findings
    has_gradient: bool
    target_draw_count: int  # Per chain. The draws are next reviewed when there are this many.
    is_repelled: bool = False  # By a rule that was calibrated after warm-up.
    rollback_state: ChainState | None = None  # The end of warm-up, if repelled draws can be replaced.
    is_finished: bool = False
    stop_reason: StopReason | None = None

    def extend(self, draw_count: int) -> Self:
        """A run that continues this one, and shares no buffer with it."""
        return replace(
            self,
            config=replace(self.config, precision=None),
            trace=self.trace.copy(),
            findings=replace(self.findings, checkpoint_error=None, log_evidence=None),
            target_draw_count=self.trace.step_count + draw_count,
            is_finished=False,
            stop_reason=None,
        )

    def get_result(self) -> RunResult:
        return RunResult(
            trace=self.trace,
            findings=self.findings,
            preconditioner=self.sampler.preconditioner,
            transform=self.sampler.transform,
            kernel=self._summarize_kernel(),
            repellence=self._summarize_repellence(),
            has_gradient=self.has_gradient,
            gradient_count=self.sampler.gradient_count,
            precision=self.config.precision,
            is_finished=self.is_finished,
            stop_reason=self.stop_reason,
        )

    def _summarize_kernel(self) -> KernelSummary:
        kernel, states = self.sampler.kernel, self.sampler.states
        return KernelSummary(
            name=self.sampler.transition.kernel_name or get_kernel_name(kernel),
            is_default=self.config.kernel is None,
            is_adjusted=bool(kernel.is_adjusted),
            uses_preconditioner=bool(kernel.uses_preconditioner),
            uses_local_metric=bool(kernel.uses_local_metric),
            target_accept=self.sampler.target_accept,
            step_size=float(np.asarray(states.step_size)[0]),
            tuning=jax.tree.map(lambda leaf: leaf[0], states.tuning),
        )

    def _summarize_repellence(self) -> RepellenceSummary:
        config, blocks = self.config.repellence, {block.name: block.rule is not None for block in self.sampler.blocks}
        summary = RepellenceSummary(config is not None, self.is_repelled, blocks)
        histories = [batch.history for batch in self.sampler.chains.discrete]
        return config.complete_summary(summary, histories) if config else summary
