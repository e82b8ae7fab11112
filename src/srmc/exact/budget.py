"""The evaluation budget of one run. The constants are empirical."""

from dataclasses import dataclass
from typing import Self

from srmc.exact.errors import OutOfBudget
from srmc.validation import require_integer

DEFAULT_BASE_EVALUATIONS, DEFAULT_EVALUATIONS_PER_DRAW = 10_000_000, 100  # The terms of the default `max_evaluations`.


@dataclass
class EvaluationBudget:
    """Counts the evaluations of the density and of the bound, and raises `OutOfBudget` at `max_evaluations`."""

    max_evaluations: int
    remaining_draw_count: int
    suggested_fix: str
    density_evaluation_count: int = 0
    bound_evaluation_count: int = 0

    @classmethod
    def from_arguments(cls, max_evaluations: int | None, draw_count: int, suggested_fix: str) -> Self:
        if max_evaluations is None:
            max_evaluations = DEFAULT_BASE_EVALUATIONS + DEFAULT_EVALUATIONS_PER_DRAW * int(draw_count)
        require_integer("max_evaluations", max_evaluations)
        return cls(int(max_evaluations), int(draw_count), suggested_fix)

    @property
    def evaluation_count(self) -> int:
        return self.density_evaluation_count + self.bound_evaluation_count

    @property
    def remaining_evaluation_count(self) -> int:
        return self.max_evaluations - self.evaluation_count

    def add_evaluations(self, density_count: int = 0, bound_count: int = 0) -> None:
        if density_count + bound_count > self.remaining_evaluation_count:
            raise self.build_limit_error("max_evaluations", self.max_evaluations)
        self.density_evaluation_count += density_count
        self.bound_evaluation_count += bound_count

    def build_limit_error(self, argument_name: str, value: int) -> OutOfBudget:
        return self._build_error(f"{argument_name}={value:,} was reached", f"Increase `{argument_name}`. ")

    def build_memory_error(self, allocation: str) -> OutOfBudget:
        return self._build_error(f"The memory limit was reached at {allocation}")

    def _build_error(self, cause: str, advice: str = "") -> OutOfBudget:
        message = f"{cause} with {self.remaining_draw_count:,} draws remaining. {advice}{self.suggested_fix}"
        return OutOfBudget(message, self.remaining_draw_count)
