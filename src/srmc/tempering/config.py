"""The values of `sample(tempering=...)`."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from srmc.errors import InputError
from srmc.types import PyTree
from srmc.validation import require_integer

MAX_TEMPERATURE_COUNT, MAX_TEMPERING_STEPS = 1024, 100_000  # They bound the memory and the time of one draw.


class StepCountRule(NamedTuple):
    """The variance of an annealing weight's log is about the barrier's square over the number of steps."""

    steps_per_squared_barrier: float
    minimum: int
    maximum: int

    def __call__(self, barrier: float) -> int:
        return int(min(max(self.steps_per_squared_barrier * barrier**2, self.minimum), self.maximum))


@dataclass(frozen=True)
class TemperingConfig:
    reference: PyTree = None
    _: KW_ONLY
    rungs: int | None = None
    jumps: bool = True

    def __post_init__(self) -> None:
        _require_optional_count("rungs", self.rungs, 2, MAX_TEMPERATURE_COUNT)
        if not isinstance(self.jumps, bool):
            raise InputError(f"jumps must be True or False, got {self.jumps!r}.")


@dataclass(frozen=True)
class ParallelTempering(TemperingConfig):
    """Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022), tuned in warm-up.

    Args:
        reference: a normalized distribution that is easy to draw from, such as the prior: an object with `log_prob(x)`
            and `sample(key)` in the constrained space, or a dict of them by name. By default, a wide logistic.
        rungs: the number of temperatures, the reference and the target included. By default about twice the barrier.
        jumps: also move the target's replica directly between the modes found in warm-up, or relabel all discrete
            variables at once.
        scans: rounds of swaps and moves per draw. By default more where the chains mix slowly, up to 16.
        keep_rungs: store the draws of every replica, in `fit.ladder`.
    """

    _: KW_ONLY
    scans: int | None = None
    keep_rungs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_optional_count("scans", self.scans, 1, MAX_TEMPERING_STEPS)


@dataclass(frozen=True)
class TemperedTransitions(TemperingConfig):
    """Before each draw, propose to anneal the chain to the reference and back (Neal 1996).

    The temperatures are tuned by parallel tempering, whose first three arguments it shares.

    Args:
        steps: temperatures in each direction. By default enough for about half of the proposals to be accepted.
    """

    _: KW_ONLY
    steps: int | None = None

    _step_count_rule: ClassVar[StepCountRule] = StepCountRule(3, 4, 1024)  # Empirical.

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_optional_count("steps", self.steps, 1, MAX_TEMPERING_STEPS)


class AnnealingConfig(TemperedTransitions):
    """What `anneal` tunes its temperatures with. Importance weights need more steps than a proposal does."""

    _step_count_rule = StepCountRule(16, 64, 4096)  # Empirical.


def choose_step_count(config: TemperedTransitions, barrier: float) -> int:
    return config.steps or config._step_count_rule(barrier)


def _require_optional_count(name: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is not None:
        require_integer(name, value, minimum)
        if value > maximum:
            raise InputError(f"{name} must be at most {maximum:,}, got {value:,}.")
