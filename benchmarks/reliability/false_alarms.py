"""The false positive rate of default runs on well-specified models, and the fraction of their time in diagnostics."""

import time
from itertools import chain
from pathlib import Path
from statistics import median

import srmc
from benchmarks import suite
from benchmarks.harness import build_argument_parser, format_counts, print_table
from benchmarks.reliability.common import Model
from benchmarks.reliability.healthy_models import WELL_SPECIFIED_MODELS
from srmc.sampling import driver

DIAGNOSTIC_FUNCTIONS = [(srmc.Fit, "__init__"), (driver, "begin_sampling"), (driver, "review_draws")]


class FunctionTimer:
    """Accumulates the time spent in `functions`, a list of (owner, name) that it patches permanently."""

    def __init__(self, functions) -> None:
        self.seconds = 0.0
        for owner, name in functions:
            setattr(owner, name, self._wrap_with_timer(getattr(owner, name)))

    def _wrap_with_timer(self, function):
        def call_and_time(*arguments, **options):
            start_time = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds += time.perf_counter() - start_time
            return result

        return call_and_time


def build_suite_model(name: str, data_directory: Path) -> Model:
    module = suite.model(name)
    return Model(
        module.log_density, module.init, options={"data": module.load(data_directory), "support": module.support}
    )


def diagnose_run(model: Model, seed: int, timer: FunctionTimer) -> tuple[list[str], float, float]:
    """Return one run's problem kinds, its seconds, and the fraction of them spent in diagnostics."""
    timer.seconds = 0.0
    start_time = time.perf_counter()
    try:
        kinds = [problem.kind for problem in model.sample(seed=seed).problems]
    except srmc.InputError:
        kinds = ["**InputError**"]
    seconds = time.perf_counter() - start_time
    return kinds, seconds, timer.seconds / seconds


def build_rows(models: dict[str, Model], seed_counts: dict[str, int]):
    timer = FunctionTimer(DIAGNOSTIC_FUNCTIONS)
    has_problems = []
    for name, model in models.items():
        runs = [diagnose_run(model, seed, timer) for seed in range(seed_counts[name])]
        kinds, seconds, time_fractions = zip(*runs, strict=True)
        has_problems += map(bool, kinds)
        # Medians exclude the runs that compile: the first, and the first that falls back to NUTS.
        timing = f"{median(seconds):.3f}", f"{median(time_fractions):.1%}"
        yield name, f"{sum(map(bool, kinds))} of {len(kinds)}", format_counts(chain(*kinds)), *timing
    total = f"{sum(has_problems)} of {len(has_problems)}: {sum(has_problems) / len(has_problems):.1%}"
    yield "**All**", total, "", "", ""


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, help="the directory of the suite's data; without it the suite is skipped")
    parser.add_argument("--volatility", type=int, default=0, metavar="N", help="seed count for the slowest model")
    options = parser.parse_args()
    seed_counts = dict.fromkeys([*WELL_SPECIFIED_MODELS, *suite.SMALL], 5 if options.quick else 40)
    seed_counts |= {"chain": 3 if options.quick else 20, "volatility": options.volatility}
    posteriors = {
        name: build_suite_model(name, options.data) for name in suite.ALL if options.data and seed_counts.get(name)
    }
    header = ["Model", "Runs with a problem", "Kinds", "Median seconds", "Median fraction in diagnostics"]
    print_table("False positives", header, build_rows(WELL_SPECIFIED_MODELS | posteriors, seed_counts))


if __name__ == "__main__":
    main()
