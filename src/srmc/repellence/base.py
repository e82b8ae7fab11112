"""The interfaces through which a run uses repellence without knowing the rule."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from srmc.kernels import Info, Kernel, Point
from srmc.recording.records import RecordBatch
from srmc.recording.result import RepellenceSummary
from srmc.targets import Target
from srmc.targets.conditionals import FullConditionals
from srmc.targets.schema import VariableSchema
from srmc.transforms import Preconditioner
from srmc.types import PyTree


class RepellenceRule(ABC):
    """A pytree that tilts a density by a history. A history has a leading chain axis, except in `tilt_density`."""

    extra_gradient_count: ClassVar[int] = 0  # Per evaluation of the tilted gradient.

    @property
    def is_active(self) -> bool:
        return True

    @abstractmethod
    def init_history(self, chain_count: int, *shape: int) -> PyTree: ...

    @abstractmethod
    def tilt_density(self, density: Any, history: PyTree) -> Any:
        """Takes and returns a `Density`, or a `DiscreteDensity`."""

    @abstractmethod
    def update_history(self, history: PyTree, points: Point) -> PyTree: ...

    def record_info(self, history: PyTree, info: Info) -> PyTree:
        """The history after `update_history`, for a rule that depends on how the kernel's step went."""
        return history

    def move_history(self, history: PyTree, displacement: PyTree) -> PyTree:
        """The history after the chains are displaced by something other than their kernel, such as a swap."""
        return history

    def disable(self) -> Self | None:
        """A rule without effect. If it has this one's structure, it runs in the same compiled program."""
        return None

    def estimate_score_bias(self, history: PyTree) -> np.ndarray | float:
        """What the tilt has removed from the mean of the score."""
        return 0.0

    def find_biased_coordinate(self, history: PyTree) -> int | None:
        """A coordinate whose features do not have mean zero under the target, so that the tilt biases it."""
        return None


class CalibrationInputs(NamedTuple):
    pilot: RecordBatch | None  # Untilted draws from the end of warm-up.
    schema: VariableSchema
    kernel: Kernel
    preconditioner: Preconditioner
    rule: RepellenceRule | None  # That of the continuous parameters during warm-up.
    chains_per_history: int
    stein_violation: str | None


class RepellenceConfig(ABC):
    """The type of `sample(repellence=...)`."""

    def require_support(self, target: Target, is_tempered: bool) -> None:  # noqa: B027 (the default accepts any target)
        """Raise `InputError` if this rule cannot sample `target`."""

    def create_warmup_rule(self, target: Target) -> RepellenceRule | None:
        """The rule of the continuous parameters during warm-up."""
        return None

    def create_discrete_rule(
        self, kernel: Kernel, row_count: int, variable_count: int, conditionals: FullConditionals | None
    ) -> RepellenceRule | None:
        """The rule of a discrete parameter from the first step on. `variable_count` is over all chains."""
        return None

    @abstractmethod
    def calibrate(self, inputs: CalibrationInputs) -> RepellenceRule | str | None:
        """Return the rule for sampling, the reason why there is none, or None to keep the rules of warm-up."""

    def complete_summary(self, summary: RepellenceSummary, discrete_histories: list[PyTree]) -> RepellenceSummary:
        return summary
