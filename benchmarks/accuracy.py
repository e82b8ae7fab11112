"""Variance reduction and bias of repellence: the default run against the same run with `repellence=None`.

Prints four tables: gains, significant losses with coverage, agreement with posteriordb, and the published method.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats

import srmc
from benchmarks import closed_forms, measure, suite
from benchmarks.measure import STATISTICS

MAX_MSE_RATIO = 1.25  # A ratio that is significantly above this counts as a loss.
MIN_RELATIVE_MCSE = 1e-7  # In posterior sds. A smaller MCSE is rounding error, and is excluded from coverage.
EXTREME_RUN_SIZES = {  # Options of `srmc.sample`, and the seed count.
    "100 draws": ({"draws": 100}, 150),
    "100,000 draws": ({"draws": 100_000}, 8),
    "1 chain": ({"chains": 1}, 100),
    "64 chains": ({"chains": 64}, 16),
}


class Case(NamedTuple):
    name: str
    sample: Callable[..., srmc.Fit]
    truth: dict
    seed_count: int


def record_run(sample, seed: int) -> dict:
    start_time = time.perf_counter()
    fit = sample(seed=seed)
    seconds = time.perf_counter() - start_time
    table = fit.summary()
    draws = fit.draws.values() if isinstance(fit.draws, dict) else [fit.draws]
    values = np.concatenate([array.reshape(*array.shape[:2], -1) for array in draws], -1)
    return {
        **{f"plain {name}": value for name, value in measure.compute_sample_estimates(values).items()},
        **{f"summary {name}": table[name].to_numpy() for name in STATISTICS},
        **{f"error {name}": table[f"{name}_error"].to_numpy() for name in STATISTICS},
        "log_density": fit.stats["log_density"].mean(),
        "log_density_sd": fit.stats["log_density"].std(),
        "gradients": fit.gradients,
        "seconds": seconds,
    }


class PairedRuns:
    """One case, run with (`on`) and without (`off`) repellence. Each is a dict of arrays over seeds."""

    def __init__(self, case: Case, cache: measure.Cache):
        self.case = case
        samplers = {"on": case.sample, "off": partial(case.sample, repellence=None)}
        # Alternate between the arms, so that drift in the machine's speed cancels in the time ratio.
        runs = [
            {
                arm: cache.get(case.name, f"accuracy-{arm}", seed, partial(record_run, sample))
                for arm, sample in samplers.items()
            }
            for seed in range(case.seed_count)
        ]
        self.on, self.off = (
            {key: np.array([run[arm][key] for run in runs]) for key in runs[0][arm]} for arm in samplers
        )

    def compute_mse(self, arm: dict, kind: str, statistic: str) -> np.ndarray:
        truth = self.case.truth
        return np.mean((arm[f"{kind} {statistic}"] - truth[statistic]) ** 2, 0) / truth["sd"] ** 2

    def compute_gain(self, kind: str, statistic: str) -> np.ndarray:
        """Return each parameter's MSE ratio: sample estimates without repellence over `kind` with it."""
        return self.compute_mse(self.off, "plain", statistic) / self.compute_mse(self.on, kind, statistic)

    def count_losses(self, comparison_count: int) -> int:
        """Count the MSE ratios whose Bonferroni-corrected 95% lower bound exceeds `MAX_MSE_RATIO`."""
        critical_ratio = stats.f.isf(0.05 / comparison_count, self.case.seed_count, self.case.seed_count)
        gains = [self.compute_gain(kind, statistic) for kind in ("plain", "summary") for statistic in STATISTICS]
        return int(np.sum(1 / np.array(gains) > MAX_MSE_RATIO * critical_ratio))

    def format_log_density_bias(self) -> str:
        on, off = self.on["log_density"], self.off["log_density"]
        expected_mean, expected_sd = self.case.truth.get("log_density", (off.mean(), self.off["log_density_sd"].mean()))
        variance = on.var(ddof=1) + ("log_density" not in self.case.truth) * off.var(ddof=1)
        return f"{(on.mean() - expected_mean) / expected_sd:+.3f} ± {np.sqrt(variance / len(on)) / expected_sd:.3f}"

    def format_coverage(self, statistics) -> str:
        truth = self.case.truth
        errors = np.hstack([np.abs(self.on[f"summary {name}"] - truth[name]) / truth["sd"] for name in statistics])
        mcses = np.hstack([self.on[f"error {name}"] / truth["sd"] for name in statistics])
        is_counted = mcses > MIN_RELATIVE_MCSE
        is_within_mcse = errors <= 2 * mcses
        if not is_counted.any():
            return "exact" if is_within_mcse.all() else "exact, but not covered"
        covered_counts = (is_counted & is_within_mcse).sum(1)
        counts = is_counted.sum(1)
        rate = covered_counts.sum() / counts.sum()
        standard_error = np.std(covered_counts - rate * counts, ddof=1) / counts.mean() / np.sqrt(len(mcses))
        return f"{100 * rate:.1f} ± {100 * standard_error:.1f}"


def print_numeric_table(header: str, rows) -> None:
    print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")


def build_gain_rows(pairs: list[PairedRuns]) -> list:
    rows = [
        [
            pair.case.name,
            *(float(np.median(pair.compute_gain("plain", name))) for name in ("mean", "sd", "q95")),
            *(float(np.median(pair.compute_gain("summary", name))) for name in ("mean", "sd")),
            *(float(np.median(pair.on[cost]) / np.median(pair.off[cost])) for cost in ("gradients", "seconds")),
        ]
        for pair in pairs
    ]
    small_model_rows = [row[1:] for row in rows if row[0] in suite.SMALL]
    if small_model_rows:
        columns = zip(*small_model_rows, strict=True)
        rows.append(["small models", *map(measure.compute_geometric_mean, columns)])
    return rows


def build_loss_rows(pairs: list[PairedRuns]):
    comparison_count = sum(2 * len(STATISTICS) * len(pair.case.truth["sd"]) for pair in pairs)
    for pair in pairs:
        median_gains = [float(np.median(pair.compute_gain("plain", name))) for name in STATISTICS]
        has_exact_truth = "log_density" in pair.case.truth or pair.case.name == "chain"
        groups = (["mean"], ["sd"], ["q5", "q95"], STATISTICS)
        coverages = [pair.format_coverage(names) if has_exact_truth else "" for names in groups]
        yield [
            pair.case.name,
            pair.case.seed_count,
            *median_gains,
            pair.count_losses(comparison_count),
            pair.format_log_density_bias(),
            *coverages,
        ]


def build_agreement_rows(pairs: list[PairedRuns], data_directory):
    """Compare the first seed's summary with posteriordb's draws, in combined standard errors."""
    for pair in pairs:
        if pair.case.name in suite.ALL and (reference := suite.load_reference(pair.case.name, data_directory)):
            values = measure.flatten_draws(pair.case.name, reference)
            reference_estimates = measure.compute_sample_estimates(values)
            expected_mse = measure.estimate_mse(values)
            z_scores = []
            for name in "mean", "sd":
                difference = pair.on[f"summary {name}"][0] - reference_estimates[name]
                mcse = np.nan_to_num(pair.on[f"error {name}"][0])
                reference_mcse = np.sqrt(expected_mse[name]) * reference_estimates["sd"]
                z_scores.append(difference / np.hypot(mcse, reference_mcse))
            yield [
                pair.case.name,
                np.size(z_scores),
                float(np.sqrt(np.mean(np.square(z_scores)))),
                float(np.abs(z_scores).max()),
            ]


def build_published_rows(seed_count: int):
    """Reproduce the paper's figure 2: MALA on 20 normals with correlation 0.9, from exact draws, with 30% burn-in."""
    covariance = 0.9 + 0.1 * np.eye(20)
    precision = np.linalg.inv(covariance)
    initial_positions = np.random.default_rng(0).multivariate_normal(np.zeros(20), covariance, seed_count)
    errors = {}
    for alpha in (0, 0.5, 1, 2, 5):
        fit = srmc.sample(
            lambda x: -0.5 * x @ precision @ x,
            starts=initial_positions,
            kernel=srmc.MALA(step_size=0.2**0.5),
            repellence=srmc.Repellence.published(alpha, force="shifted"),
            warmup=0,
            draws=10_000,
            seed=0,
            progress=False,
        )
        errors[alpha] = np.mean(fit.draws[:, 3000:].mean(1) ** 2)
        yield [alpha, float(errors[0] / errors[alpha]), ", ".join(problem.kind for problem in fit.problems)]


def generate_cases(options):
    seed_fraction = 0.25 if options.quick else 1

    def scale_seed_count(seed_count: int) -> int:
        return max(3, int(seed_fraction * seed_count))

    for name in options.models:
        sample = partial(measure.sample, name, suite.model(name).load(options.data))
        truth = measure.get_truth(name, options.data, options.results)
        yield Case(name, sample, truth, scale_seed_count({"volatility": 3, "chain": 8}.get(name, 40)))
    for name in options.targets:
        target = closed_forms.TARGETS[name]
        yield Case(name, target.sample, target.truth, scale_seed_count(6 if target.dimension > 100 else 150))
        if name not in ("student", "gumbel", "skew-normal"):
            continue
        for label, (settings, seed_count) in EXTREME_RUN_SIZES.items():
            if not (options.quick and seed_count < 20):
                sample = partial(target.sample, **settings)
                yield Case(f"{name}, {label}", sample, target.truth, scale_seed_count(seed_count))


def main() -> None:
    parser = measure.build_suite_parser(__doc__)
    parser.add_argument("--targets", nargs="*", choices=closed_forms.TARGETS, default=closed_forms.TARGETS)
    parser.add_argument("--quick", action="store_true", help="a quarter of the seeds, and no long runs")
    parser.add_argument("--redo", action="store_true", help="delete the cached runs first")
    options = parser.parse_args()
    warnings.simplefilter("ignore", srmc.SamplingWarning)
    cache = measure.Cache(options.results)
    pairs = []
    for case in generate_cases(options):
        if options.redo:
            cache.delete(case.name, "accuracy-*")
        pairs.append(PairedRuns(case, cache))

    header = "Model | Means | Sds | 95% quantiles | Means, summary | Sds, summary | Gradients | Time"
    print_numeric_table(header, build_gain_rows([pair for pair in pairs if pair.case.name in suite.ALL]))
    header = "Target | Seeds | Gain: mean | sd | 5% | 95% | Losses | Log density bias"
    header += " | Coverage: mean | sd | quantiles | all"
    print_numeric_table(header, build_loss_rows(pairs))
    print_numeric_table(
        "Model | Comparisons | RMS z-score | Maximum z-score", build_agreement_rows(pairs, options.data)
    )
    print_numeric_table("α | Gain for the mean | Problems", build_published_rows(30 if options.quick else 200))


if __name__ == "__main__":
    main()
