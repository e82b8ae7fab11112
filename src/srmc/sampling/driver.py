"""Advances a run from any state to its end. A checkpoint may be written between any two advances."""

import math
import time
from dataclasses import replace
from typing import NamedTuple, Protocol

import jax
import numpy as np

from srmc.adaptation.stage import WarmupStage, WindowRunner
from srmc.diagnostics.run_estimates import RunEstimates
from srmc.engine.executor import Executor
from srmc.engine.state import SamplerState
from srmc.errors import InputError
from srmc.recording.result import StopReason
from srmc.runtime import distributed
from srmc.runtime.interrupts import defer_interrupt
from srmc.runtime.memory import get_memory_limit
from srmc.runtime.progress import ProgressCallback
from srmc.runtime.threads import limit_blas_threads
from srmc.sampling.progress import ProgressReporter
from srmc.sampling.review import begin_sampling, review_draws
from srmc.sampling.state import RunState
from srmc.sampling.stopping import plan_draw_counts
from srmc.targets.target import ROUNDING_EXPONENT

REVIEW_INTERVAL = 256  # A new non-finite value is reviewed at a multiple of this many draws, whatever the chunk sizes.


class Goal(NamedTuple):
    """Of the progress bar."""

    label: str
    draw_count: int


class CheckpointCallback(Protocol):
    def __call__(self, run: RunState, is_required: bool) -> RunState:
        """May save `run`. Returns it with any error recorded."""


def skip_checkpoint(run: RunState, is_required: bool) -> RunState:
    return run


@limit_blas_threads()
def run_to_completion(
    run: RunState, executor: Executor, on_progress: ProgressCallback, checkpoint: CheckpointCallback = skip_checkpoint
) -> RunState:
    precision = run.config.precision
    deadline = time.monotonic() + (precision.max_seconds if precision and precision.max_seconds else math.inf)
    run = run_warmup(replace(run, stop_reason=None), executor, on_progress, checkpoint)
    reporter, goal = ProgressReporter(on_progress, run), Goal("Sampling", run.target_draw_count)
    with defer_interrupt() as interrupted:
        while not run.is_finished and not run.stop_reason:
            if _is_review_due(run):
                run, goal = _plan_next_review(_review(run, executor), goal)
                continue
            run = _draw_chunk(run, executor)
            reporter.report(run, *goal)
            if stop_reason := _get_stop_reason(run, interrupted.is_set(), time.monotonic() > deadline):
                # An uninterrupted run has no review here, so no checkpoint may hold its effects.
                run, checkpoint = checkpoint(replace(run, stop_reason=stop_reason), True), skip_checkpoint
                run = _review(run, executor)
            else:
                run = checkpoint(run, False)
        return checkpoint(run, True)


def run_warmup(
    run: RunState, executor: Executor, on_progress: ProgressCallback, checkpoint: CheckpointCallback = skip_checkpoint
) -> RunState:
    if jax.process_count() > 1:
        _require_agreement(run, executor)
    reporter = ProgressReporter(on_progress, run)

    def report(sampler: SamplerState) -> None:
        reporter.report(replace(run, sampler=sampler), run.stages[0].label, run.config.warmup_step_count)

    def offer_checkpoint(stage: WarmupStage, sampler: SamplerState) -> None:
        report(sampler)
        checkpoint(replace(run, stages=(stage, *run.stages[1:]), sampler=sampler), False)

    runner = WindowRunner(executor, report, offer_checkpoint)
    while run.stages:
        stage, *later_stages = run.stages
        next_stage, sampler, findings, pilot = stage.advance(run.sampler, run.findings, runner)
        run = replace(run, stages=tuple(filter(None, (next_stage, *later_stages))), sampler=sampler, findings=findings)
        if not run.stages:
            run = begin_sampling(run, executor.get_target(sampler), pilot)
        run = checkpoint(replace(run, sampler=executor.collect_evaluations(run.sampler)), False)
    return run


def _draw_chunk(run: RunState, executor: Executor) -> RunState:
    draw_count = run.trace.step_count
    limit = min(run.target_draw_count - draw_count, REVIEW_INTERVAL - draw_count % REVIEW_INTERVAL)
    sampler, records = next(executor.run(run.sampler, limit))
    return replace(run, sampler=sampler, trace=run.trace.reserve(run.target_draw_count).append(records))


def _is_review_due(run: RunState) -> bool:
    trace = run.trace
    has_nonfinite_values = trace.events.nonfinite_density_count or trace.events.nonfinite_gradient_count
    is_new = has_nonfinite_values and trace.schema.dimension and not run.findings.stein_violation
    return trace.step_count >= run.target_draw_count or bool(is_new and trace.step_count % REVIEW_INTERVAL == 0)


def _review(run: RunState, executor: Executor) -> RunState:
    run = review_draws(run, executor.get_target(run.sampler))
    return replace(run, sampler=executor.collect_evaluations(run.sampler))


def _get_stop_reason(run: RunState, is_interrupted: bool, is_late: bool) -> StopReason | None:
    """The processes of a distributed job agree on it. A run stops only once it has a draw to return."""
    if not run.config.thin <= run.trace.step_count < run.target_draw_count:
        return None
    is_interrupted, is_late = distributed.any_process(is_interrupted, is_late)
    return StopReason.INTERRUPTION if is_interrupted else StopReason.MAX_SECONDS if is_late else None


def _plan_next_review(run: RunState, goal: Goal) -> tuple[RunState, Goal]:
    """At the target draw count, finish the run or raise that count."""
    precision, draw_count = run.config.precision, run.trace.step_count
    if draw_count < run.target_draw_count:
        return run, goal
    mcse = RunEstimates(run.get_result()).compute_max_relative_mcse(tuple(precision.of)) if precision else 0.0
    # NaN means that a quantity is not finite, which more draws would not change.
    if precision is None or not mcse > precision.error:
        return replace(run, is_finished=True), goal
    next_count, expected_count = plan_draw_counts(precision, draw_count, mcse)
    if next_count <= draw_count:
        return replace(run, is_finished=True, stop_reason=StopReason.MAX_DRAWS), goal
    if distributed.any_process(run.trace.compute_byte_count(next_count) > get_memory_limit())[0]:
        return replace(run, is_finished=True, stop_reason=StopReason.MEMORY), goal
    return replace(run, target_draw_count=next_count), Goal(f"MCSE {mcse:.2g} of {precision.error:g}", expected_count)


def _require_agreement(run: RunState, executor: Executor) -> None:
    """Each process adapts and checks all chains by itself, so all must start from the same state."""
    sampler, target = run.sampler, executor.get_target(run.sampler)
    sizes = sampler.step_count, run.target_draw_count, sampler.chain_count, len(target.initial_position)
    (values,) = distributed.all_gather([np.r_[sizes, target.evaluate(sampler.get_flat_positions()[:1])[0]]])
    if not np.allclose(values, values[0], np.finfo(target.dtype).eps ** ROUNDING_EXPONENT, 0):
        raise InputError(
            "The processes differ in their model, data, settings or checkpoint. Each must make the same call with all "
            "the data, and a checkpoint must be in a directory that all of them can read."
        )
