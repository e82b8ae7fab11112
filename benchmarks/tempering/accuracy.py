"""Mode weights and evidence against exact values, and how often an untempered run reports a missed mode."""

import time
import warnings
from pathlib import Path

import numpy as np

import srmc
from benchmarks.harness import build_argument_parser, format_counts, print_table
from benchmarks.tempering import models

METHODS = {
    "parallel": {"tempering": srmc.ParallelTempering()},
    "transitions": {"tempering": srmc.TemperedTransitions()},
    "parallel, no jumps": {"tempering": srmc.ParallelTempering(jumps=False)},
    "parallel, no repellence": {"tempering": srmc.ParallelTempering(), "repellence": None},
}
# Each target's builder, and its seed count by method.
PLANS = {
    "two": (models.build_bimodal_mixture, {"parallel": 100, "transitions": 20, "parallel, no jumps": 20}),
    "twenty": (models.build_20d_mixture, {"parallel": 20, "transitions": 3, "parallel, no jumps": 2}),
    "labels": (models.build_label_switching, {"parallel": 10, "parallel, no jumps": 3}),
    "ising": (models.build_ordered_ising, {"parallel": 1}),
    "gammas": (models.build_gamma_product, {"parallel": 60, "parallel, no jumps": 60}),
    "students": (models.build_student_t_product, {"parallel": 60}),
    "rbm": (models.build_small_rbm, {"parallel": 60, "parallel, no repellence": 60}),
}


def build_row(name: str, target: models.ReferenceTarget, method: str, seed_count: int, draws: int = 1000) -> list[str]:
    weights, evidence, seconds, kinds = [], [], [], []
    for seed in range(seed_count):
        start_time = time.perf_counter()
        fit = srmc.sample(target.model, draws=draws, seed=seed, progress=False, **METHODS[method])
        weights.append(fit.estimate(target.compute_indicators) if target.compute_indicators else (np.nan, np.nan))
        seconds.append(time.perf_counter() - start_time)
        evidence.append(fit.log_evidence)
        kinds += [problem.kind for problem in fit.problems]

    def format_accuracy(estimates: list, truth, truth_error: float = 0.0) -> list[str]:
        value, mcse = np.swapaxes(estimates, 0, 1)
        if np.isnan(absolute_error := np.abs(value - truth)).all():
            return ["", "", ""]
        coverage = np.mean(absolute_error < 2 * np.hypot(mcse, truth_error))
        return [f"{np.sqrt(np.mean(absolute_error**2)):.2g}", f"{absolute_error.max():.2g}", f"{100 * coverage:.0f}"]

    # The reference values have their own standard error, and are rounded to two decimals.
    evidence_error = 0.004 if name in models.LOGISTIC_LOG_EVIDENCE else 0.0
    cells = format_accuracy(weights, target.weights)
    cells += format_accuracy(evidence, target.log_evidence, evidence_error)
    return [name, method, str(seed_count), *cells, f"{np.median(seconds):.2f}", repr(fit.ladder), format_counts(kinds)]


def build_missed_mode_rows(seed_count: int):
    target = models.build_bimodal_mixture()
    for initial_position in ([2.0, 0], [-2.0, 0]):
        fits = [srmc.sample(target.model, initial_position, seed=seed, progress=False) for seed in range(seed_count)]
        report_count = sum(any(problem.kind == "missed_mode" for problem in fit.problems) for fit in fits)
        yield (
            initial_position,
            f"{report_count} of {seed_count}",
            f"{sum(bool(fit.problems) for fit in fits)} of {seed_count}",
        )


def main() -> None:
    study_names = [*PLANS, "logistic", "potts", "missed"]
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--data", type=Path, help="a directory with logistic/*.csv, the data of Girolami and Calderhead"
    )
    parser.add_argument("--only", nargs="+", choices=study_names, default=study_names)
    options = parser.parse_args()
    warnings.simplefilter("ignore", srmc.SamplingWarning)

    def build_rows():
        for name in (name for name in options.only if name in PLANS):
            build_target, methods = PLANS[name]
            yield from (
                build_row(name, build_target(), method, 1 if options.quick else seed_count)
                for method, seed_count in methods.items()
            )
        for name in models.LOGISTIC_LOG_EVIDENCE if options.data and "logistic" in options.only else ():
            yield build_row(name, models.build_logistic_regression(name, options.data), "parallel", 1, draws=200)
        if "potts" in options.only:
            yield build_row("potts", models.build_critical_potts(), "parallel", 1, draws=200)

    accuracy_columns = [
        f"{quantity}: {measure}"
        for quantity in ("Weights", "Evidence")
        for measure in ("RMSE", "maximum error", "coverage %")
    ]
    print_table(
        "Tempering with defaults",
        ["Target", "Method", "Seeds", *accuracy_columns, "Seconds", "Tempering summary", "Problems"],
        build_rows(),
    )
    if "missed" in options.only:
        print_table(
            "Untempered",
            ["Initial position", "Missed mode reported", "Any problem"],
            build_missed_mode_rows(2 if options.quick else 100),
        )


if __name__ == "__main__":
    main()
