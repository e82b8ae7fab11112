"""The stopping rule of `sample(until=...)`."""

from dataclasses import KW_ONLY, dataclass

from srmc.errors import InputError
from srmc.estimators.marginals import QUANTILES
from srmc.validation import require_choice, require_in_range, require_integer

# Requesting more than the estimated draw count means fewer evaluations of the rule, and so less optional-stopping bias.
# `benchmarks.reliability.stopping` measures the coverage that these give.
DRAW_COUNT_MARGIN, MIN_GROWTH, MAX_GROWTH = 1.2, 1.5, 8


@dataclass(frozen=True)
class Precision:
    """Sample until each MCSE is at most `error` posterior sds. `draws` is then the minimum.

    Args:
        of: the statistics whose MCSE counts: any of "mean", "sd", "q5", "q50" and "q95".
        max_draws: the maximum per chain. Memory may set a lower one.
        max_seconds: a timeout. A run that it stops depends on the clock, and not on the seed alone.
    """

    error: float
    _: KW_ONLY
    of: tuple[str, ...] = ("mean",)
    max_draws: int = 1_000_000
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        require_in_range("The precision", self.error)
        require_integer("max_draws", self.max_draws)
        if self.max_seconds is not None:
            require_in_range("max_seconds", self.max_seconds)
        if not isinstance(self.of, tuple | list) or not self.of:
            raise InputError(f'of must list statistics, as in ("mean", "sd"), got {self.of!r}.')
        for name in self.of:
            require_choice("Each entry of `of`", name, ("mean", "sd", *QUANTILES))


def plan_draw_counts(precision: Precision, draw_count: int, mcse: float) -> tuple[int, int]:
    """Return the draw count at which to evaluate the rule next, and the count expected to satisfy it."""
    expected = int(min(DRAW_COUNT_MARGIN * draw_count * (mcse / precision.error) ** 2, precision.max_draws))
    limited = min(max(expected, MIN_GROWTH * draw_count), MAX_GROWTH * draw_count)
    next_count = int(min(limited + 1, precision.max_draws))
    return next_count, max(expected, next_count)
