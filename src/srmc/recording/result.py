"""Everything that estimates and diagnostics read. It holds no kernel, rule or chain state."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from srmc.recording.findings import Findings
from srmc.recording.records import RecordBatch
from srmc.recording.trace import Trace
from srmc.transforms import Preconditioner, Transform
from srmc.transforms.native_map import NativeMap
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree

if TYPE_CHECKING:
    from srmc.recording.placeholder import Placeholder
    from srmc.sampling.stopping import Precision


class StopReason(StrEnum):
    """Why a run ended early."""

    INTERRUPTION = "interruption"
    MAX_DRAWS = "max_draws"
    MAX_SECONDS = "max_seconds"
    MEMORY = "memory"


class KernelSummary(NamedTuple):
    """The kernel of the continuous parameters: its declared properties, and what `sample(tuning=...)` inherits."""

    name: str
    is_default: bool  # The user did not choose it.
    is_adjusted: bool
    uses_preconditioner: bool
    uses_local_metric: bool
    target_accept: float
    step_size: float
    tuning: PyTree  # `State.tuning` of the first chain.

    @property
    def is_fallback(self) -> bool:
        return self.is_default and self.name == "NUTS"


@dataclass(frozen=True)
class RepellenceSummary:
    is_requested: bool = False
    is_repelled: bool = False  # The continuous parameters, or any parameter under the published rule.
    discrete_blocks: dict[str, bool] = field(default_factory=dict)  # Whether each discrete parameter was repelled.
    published_alpha: float = 0.0  # Zero under the default rule.
    discrete_score: str | None = None  # This and the next are of the published rule on a discrete parameter.
    residual_tilt: float = 0.0  # The largest entry of α·θ at the end. It tends to zero unless the rule is biased.


@dataclass(frozen=True)
class RunResult:
    trace: Trace
    findings: Findings
    preconditioner: Preconditioner
    transform: "Transform | TriangularMap | Placeholder | None"
    kernel: KernelSummary
    repellence: RepellenceSummary
    has_gradient: bool
    gradient_count: int
    precision: "Precision | None"
    is_finished: bool
    stop_reason: StopReason | None

    def unwhiten(self, records: RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and scores (chain, draw, d) after any learned map, but before a user's transform."""
        w = self.preconditioner.unwhiten(records.get_vectors("position"))
        scores = self.preconditioner.unwhiten_score(records.get_vectors("score"))
        if not isinstance(self.transform, TriangularMap):
            return w, scores
        x, scores = NativeMap(self.transform).push_forward(*(array.reshape(-1, w.shape[2]) for array in (w, scores)))
        return x.reshape(w.shape), scores.reshape(w.shape)
