"""The interface of an adaptation across chains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from srmc.engine.state import SamplerState, get_draw_positions
from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.recording.records import RecordBatch
from srmc.targets import Target
from srmc.transforms import Preconditioner, Transform
from srmc.types import PyTree

MAX_MEASURED_SERIES_COUNT = 64  # For autocorrelation times. It bounds their cost.
SLOWEST_SERIES_COUNT = 4  # Those with the highest correlation at a lag of 1.
CORRELATION_MARGIN = 1.0  # In standard errors, above the largest that chance would give. Empirical.


def compute_max_autocorrelation_time(records: RecordBatch) -> float:
    """In steps, of the log density or any coordinate. It is within chains: more work would not change their modes."""
    series = _center_series(records, 1)
    slowest = series[np.argsort(_compute_correlations(series))[-SLOWEST_SERIES_COUNT:]]
    return float(np.nan_to_num(_estimate_times(slowest, records.stride, len(series))).max())


def _center_series(records: RecordBatch, coordinate_stride: int) -> np.ndarray:
    series = np.concatenate([records["log_density"][None], records["position"][::coordinate_stride]], dtype=float)
    series -= series.mean(2, keepdims=True)
    return series


@np.errstate(all="ignore")
def _compute_correlations(series: np.ndarray) -> np.ndarray:
    """At a lag of 1."""
    return np.nan_to_num(np.sum(series[..., 1:] * series[..., :-1], (1, 2)) / np.sum(series**2, (1, 2)))


def _estimate_times(series: np.ndarray, stride: int, candidate_count: int = 1) -> np.ndarray:
    """In steps, for series that were selected from `candidate_count`.

    Thinned draws cannot resolve a time below their stride, so there a correlation that chance explains counts as none.
    """
    times = compute_autocorrelation_time(series) * stride
    if stride == 1:
        return times
    noise = (np.sqrt(2 * np.log(candidate_count)) + CORRELATION_MARGIN) / np.sqrt(series[0].size)
    return np.where(_compute_correlations(series) < noise, np.minimum(times, 1), times)


@dataclass(frozen=True)
class Window:
    """The draws of all chains in one window of warm-up.

    Attributes:
        target: In the coordinates of the transform that the draws were made under.
        records: As the loop emitted them, whitened by `source_preconditioner`.
        preconditioner: The current one, which an earlier adaptation may have refitted to this window.
        is_drifting: The log density was still rising or falling.
        has_converged: All earlier adaptations have converged in this window.
    """

    target: Target
    records: RecordBatch
    source_preconditioner: Preconditioner
    preconditioner: Preconditioner
    is_drifting: bool
    has_converged: bool = True

    @property
    def is_stationary(self) -> bool:
        return self.has_converged and not self.is_drifting

    @property
    def second_half(self) -> RecordBatch:
        return self.records.select_draws(slice(len(self.records) // 2, None))

    @cached_property
    def positions(self) -> np.ndarray:
        """(chain, draw, d), in the coordinates that the kernel will see next."""
        return self.preconditioner.whiten(self.source_preconditioner.unwhiten(self.records.get_vectors("position")))

    @cached_property
    def scores(self) -> np.ndarray:
        """At `positions`, in the same coordinates."""
        scores = self.source_preconditioner.unwhiten_score(self.records.get_vectors("score"))
        return self.preconditioner.whiten_score(scores)

    @cached_property
    def unconstrained_positions(self) -> np.ndarray:
        """(chain, draw, d), before any transform or preconditioner."""
        positions = self.get_unconstrained_draws(np.arange(self.records.draw_count))
        return positions[:, : self.preconditioner.dimension].reshape(*self.records.array.shape[1:], -1)

    @cached_property
    def autocorrelation_times(self) -> np.ndarray:
        """In steps: that of the log density, then those of some coordinates."""
        records, coordinate_stride = self.records, -(-self.preconditioner.dimension // MAX_MEASURED_SERIES_COUNT)
        times = _estimate_times(_center_series(records, coordinate_stride), records.stride)
        return np.nan_to_num(times, nan=len(records) * records.stride)

    def update(self, preconditioner: Preconditioner, has_converged: bool) -> "Window":
        """The window as the next adaptation sees it. If nothing has changed, it keeps what it has computed."""
        if preconditioner is self.preconditioner and has_converged == self.has_converged:
            return self
        return replace(self, preconditioner=preconditioner, has_converged=has_converged)

    def get_unconstrained_draws(self, indices: np.ndarray) -> np.ndarray:
        """The flat unconstrained positions of some draws, indexed through all chains."""
        positions = get_draw_positions(self.target, self.source_preconditioner, self.records, indices)
        return self.target.to_unconstrained(positions)


class WindowResult(NamedTuple):
    """What `Adaptation.update` returns.

    Attributes:
        state: For the next update.
        sampler: Such as `sampler.with_shared_states(tuning=...)`.
        has_converged: Warm-up continues, within its budget, until this is true of every adaptation.
        transform: New values for the transform. Warm-up checks them, moves the chains and refits the preconditioner.
    """

    state: PyTree
    sampler: SamplerState
    has_converged: bool = True
    transform: Transform | None = None


class Adaptation(ABC):
    """Tunes a sampler from the draws of all chains, in NumPy, between the windows of warm-up.

    Its methods are pure. Its state is a pytree of arrays and numbers with a fixed structure, which checkpoints store.
    """

    def init(self, sampler: SamplerState) -> tuple[PyTree, SamplerState]:
        """Return the initial state, and the sampler for the first window."""
        return None, sampler

    @abstractmethod
    def update(self, state: PyTree, sampler: SamplerState, window: Window) -> WindowResult: ...

    def finalize(self, state: PyTree, sampler: SamplerState) -> SamplerState:
        """Called once, after the last window. A pilot run then fixes the step size."""
        return sampler
