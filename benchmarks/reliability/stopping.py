"""The coverage of value ± 2 MCSEs when `until=` stops the run on those same MCSEs.

A run starts with few draws and requests a tenth of their MCSE, so it is extended several times.
The ± of a coverage is its standard error, from the variance between runs.
"""

import numpy as np

import srmc
from benchmarks.harness import build_argument_parser, print_table
from benchmarks.reliability.common import Model
from benchmarks.reliability.healthy_models import CLOSED_FORM_MODELS, DIMENSION

INITIAL_DRAW_COUNT = 200
MCSE_REDUCTION_FACTOR = 10
PILOT_SEEDS = range(1000, 1005)
COLUMNS = {"Means, which stop the run": [0], "Sds": [1], "Quantiles": [2, 3, 4]}  # Indices of statistics.


def choose_mcse_tolerance(model: Model) -> float:
    tables = (model.sample(draws=INITIAL_DRAW_COUNT, seed=seed).summary() for seed in PILOT_SEEDS)
    relative_mcse = np.median([(table["mean_error"] / table["sd"]).max() for table in tables])
    return float(f"{relative_mcse / MCSE_REDUCTION_FACTOR:.1g}")


def format_coverages(covered: np.ndarray) -> list[str]:
    """Format the coverage of each column, from a boolean array (run, quantity, statistic)."""
    by_run = [100 * covered[..., indices].mean((1, 2)) for indices in COLUMNS.values()]
    return [
        f"{percentages.mean():.1f}% ± {percentages.std(ddof=1) / len(percentages) ** 0.5:.1f}" for percentages in by_run
    ]


def build_rows(seed_count: int):
    all_covered = []
    for name, model in CLOSED_FORM_MODELS.items():
        until = srmc.Precision(choose_mcse_tolerance(model))
        covered = []
        draw_counts = []
        problem_count = 0
        for seed in range(seed_count):
            fit = model.sample(draws=INITIAL_DRAW_COUNT, until=until, seed=seed)
            is_covered = [abs(error) <= 2 * mcse < np.inf for error, mcse in model.get_errors_and_mcses(fit.summary())]
            covered.append(np.reshape(is_covered, (DIMENSION, -1)))
            draw_counts.append(fit.draws.shape[1])
            problem_count += bool(fit.problems)
        all_covered += covered
        yield (
            name,
            until.error,
            f"{np.median(draw_counts):,.0f}",
            f"{problem_count} of {seed_count}",
            *format_coverages(np.array(covered)),
        )
    yield "**All**", "", "", "", *format_coverages(np.array(all_covered))


def main() -> None:
    options = build_argument_parser(__doc__).parse_args()
    header = [
        "Target",
        "MCSE tolerance",
        f"Median draws per chain, from {INITIAL_DRAW_COUNT}",
        "Runs with a problem",
        *COLUMNS,
    ]
    print_table("Coverage under a stopping rule", header, build_rows(3 if options.quick else 30))


if __name__ == "__main__":
    main()
