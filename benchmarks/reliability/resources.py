"""Memory and time at large sizes. Each figure comes from a new process with no compilation cache."""

import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import build_argument_parser, print_table, run_in_subprocess
from benchmarks.reliability.common import Model
from benchmarks.reliability.hard_models import NOISE, location_log_density, normal_log_density
from benchmarks.reliability.healthy_models import build_logistic_regression
from benchmarks.suite import chain

STUDY_NAMES = ("shapes", "track", "warmup", "refusals", "scaling")
MAX_ADDRESS_SPACE_BYTES = 6 * 10**9
OVERSIZED_REQUESTS = {
    "10⁹ draws": (10, {"draws": 10**9}),
    "d = 1,000,000": (10**6, {}),
    "100,000 chains at d = 100": (100, {"chains": 10**5}),
    "10⁹ chains": (10, {"chains": 10**9}),
    "10¹² draws with `track`": (10, {"draws": 10**12, "track": normal_log_density}),
    "10¹² steps of warm-up": (10, {"warmup": 10**12}),
}


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_tracking_memory(step_count: int) -> float:
    Model(normal_log_density, np.zeros(10)).sample(
        track=lambda x: x, chains=4, draws=step_count // 4, seed=0
    ).estimate()
    return get_peak_megabytes()


def measure_warmup_memory(step_count: int) -> float:
    Model(normal_log_density, np.zeros(100_000)).sample(chains=2, warmup=step_count, draws=10, seed=0)
    return get_peak_megabytes()


def measure_recompilation_memory(fit_count: int) -> dict[int, float]:
    peaks = {}
    for count in range(1, fit_count + 1):
        Model(location_log_density, {"mu": 0.0}).sample(data={"y": NOISE[: 10 + count]}, draws=100, seed=0)
        if count == 1 or count % (fit_count // 4) == 0:
            peaks[count] = get_peak_megabytes()
    return peaks


def run_oversized_requests() -> list[list[str]]:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    rows = []
    for name, (dimension, options) in OVERSIZED_REQUESTS.items():
        start_time = time.perf_counter()
        outcome = "**NO ERROR**"
        try:
            Model(normal_log_density, np.zeros(dimension)).sample(**options)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        rows.append([name, f"{time.perf_counter() - start_time:.2f}", outcome])
    return rows


def measure_cost(
    draws: int, chains: int = 4, row_count: int = 1000, dimension: int | None = None
) -> tuple[float, float, float, int]:
    """Return the seconds, the peak megabytes, their increase over a run of 20 draws, and the gradient count."""
    model = build_logistic_regression(row_count)
    if dimension:
        model = Model(chain.log_density, {"x": np.zeros(dimension)}, options={"data": chain.load(None)})
    model.sample(chains=chains, warmup=None if dimension is None else 150, draws=20, seed=0).summary()
    initial_peak = get_peak_megabytes()
    start_time = time.perf_counter()
    fit = model.sample(chains=chains, draws=draws, seed=1)
    fit.summary()
    return time.perf_counter() - start_time, get_peak_megabytes(), get_peak_megabytes() - initial_peak, fit.gradients


def build_growth_rows(peaks: dict[int, float]) -> list[list[str]]:
    first_peak = next(iter(peaks.values()))
    return [[f"{size:,}", f"{peak:.0f}", f"{peak / first_peak - 1:+.1%}"] for size, peak in peaks.items()]


def build_scaling_rows(draws: int):
    regression_cost = run_in_subprocess(measure_cost, draws)
    for name, base_cost, scaled_arguments in [
        (f"draws, from {draws:,}", regression_cost, (10 * draws,)),
        ("chains, from 4", regression_cost, (draws, 40)),
        ("data rows, from 1,000", regression_cost, (draws, 4, 10_000)),
        ("d, from 1,000", run_in_subprocess(measure_cost, draws, 4, 1000, 1000), (draws, 4, 1000, 10_000)),
    ]:
        scaled_cost = run_in_subprocess(measure_cost, *scaled_arguments)
        cells = []
        for base, scaled, format_spec in zip(base_cost, scaled_cost, (",.2f", ",.0f", ",.0f", ","), strict=True):
            ratio = f" (×{scaled / base:.1f})" if base else ""
            cells.append(f"{base:{format_spec}} → {scaled:{format_spec}}{ratio}")
        yield name, *cells


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDY_NAMES, default=STUDY_NAMES)
    options = parser.parse_args()
    os.environ["SRMC_CACHE_DIR"] = ""  # Compilation uses memory, so every process must compile.
    quick, memory_columns = options.quick, ["Peak MB", "Growth"]
    studies = {
        "shapes": (
            ["Memory over fits that each have a new shape", ["Fits", *memory_columns]],
            lambda: run_in_subprocess(measure_recompilation_memory, 8 if quick else 100),
        ),
        "track": (
            ["Memory with `track`, d = 10", ["Total steps", *memory_columns]],
            lambda: {n: run_in_subprocess(measure_tracking_memory, n) for n in (10**5, 10**6 if quick else 10**7)},
        ),
        "warmup": (
            ["Memory at d = 100,000, 2 chains", ["Warm-up steps", *memory_columns]],
            lambda: {n: run_in_subprocess(measure_warmup_memory, n) for n in ((30, 60) if quick else (150, 600))},
        ),
    }
    # The memory studies run concurrently. The timed studies run afterwards, one at a time.
    with ThreadPoolExecutor(1 if quick else 2) as pool:
        futures = [(heading, pool.submit(peaks)) for name, (heading, peaks) in studies.items() if name in options.only]
    for heading, peaks in futures:
        print_table(*heading, build_growth_rows(peaks.result()))
    if "refusals" in options.only:
        title = f"Oversized requests, with {MAX_ADDRESS_SPACE_BYTES / 1e9:g} GB of address space"
        print_table(title, ["Request", "Seconds", "Outcome"], run_in_subprocess(run_oversized_requests))
    if "scaling" in options.only:
        header = ["Ten times the", "Seconds", "Peak MB", "MB above a run of 20 draws", "Gradients"]
        print_table("Sampling and summary, excluding compilation", header, build_scaling_rows(100 if quick else 1000))


if __name__ == "__main__":
    main()
