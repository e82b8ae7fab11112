"""What the progress bar says of a run."""

import time
from datetime import timedelta

from srmc.engine.independence import IndependenceTransition
from srmc.runtime.progress import ProgressCallback
from srmc.sampling.state import RunState


class ProgressReporter:
    """For a density with no gradient, it adds the calls made, and the time that the remaining ones will take."""

    def __init__(self, on_progress: ProgressCallback, run: RunState) -> None:
        self._on_progress = on_progress
        self._start_time, self._first_call_count = time.monotonic(), run.sampler.gradient_count

    def report(self, run: RunState, label: str, total: int | None) -> None:
        """`total` is the expected number of steps: of warm-up, or else of sampling."""
        completed = run.sampler.step_count if run.stages else run.trace.step_count
        if not run.has_gradient:
            draw_count = run.target_draw_count if run.stages or total is None else total - completed
            label += self._describe_calls(run, draw_count)
        self._on_progress(label, completed, total)

    def _describe_calls(self, run: RunState, remaining_draw_count: int) -> str:
        sampler = run.sampler
        new_call_count, text = sampler.gradient_count - self._first_call_count, f": {sampler.gradient_count:,} calls"
        if isinstance(sampler.transition, IndependenceTransition):
            calls_per_step: float = sampler.transition.move_count * sampler.chain_count
        else:
            calls_per_step = sampler.gradient_count / sampler.step_count if sampler.step_count else sampler.chain_count
        if not new_call_count:
            return text
        seconds = (time.monotonic() - self._start_time) / new_call_count * calls_per_step * remaining_draw_count
        return f"{text}, {'over' if run.stages else 'about'} {timedelta(seconds=round(seconds))} left"
