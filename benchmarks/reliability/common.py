"""A test model with its ground truth."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import srmc
from srmc.types import PyTree


@dataclass(frozen=True)
class Model:
    """The arguments of `srmc.sample`, and the known ground truth as `truth[label][statistic]`."""

    log_density: Callable
    init: PyTree
    truth: dict[str, dict[str, float]] = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def sample(self, **options) -> srmc.Fit:
        """Sample with `SamplingWarning` suppressed. The caller reads `fit.problems`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", srmc.SamplingWarning)
            return srmc.sample(self.log_density, self.init, progress=False, **self.options | options)

    def get_errors_and_mcses(self, table) -> list[tuple[float, float]]:
        """Return the error and the MCSE of each statistic in the summary `table` that has a ground truth."""
        return [
            (table.loc[label, statistic] - value, table.loc[label, f"{statistic}_error"])
            for label, true_statistics in self.truth.items()
            for statistic, value in true_statistics.items()
        ]


def compute_true_statistics(
    distribution, statistics: Iterable[str] = ("mean", "sd", "q5", "q50", "q95")
) -> dict[str, float]:
    """Return the ground truth of a quantity with this SciPy distribution."""
    q5, q50, q95 = distribution.ppf([0.05, 0.5, 0.95])
    true_statistics = {"mean": distribution.mean(), "sd": distribution.std(), "q5": q5, "q50": q50, "q95": q95}
    return {statistic: true_statistics[statistic] for statistic in statistics}


def repeat_truth(size: int, true_statistics: dict[str, float]) -> dict[str, dict[str, float]]:
    """Return the ground truth of a vector `x` with identically distributed entries."""
    return {f"x[{i}]": true_statistics for i in range(size)}
