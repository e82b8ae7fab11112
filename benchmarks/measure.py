"""The efficiency measure, 1 / (MSE in posterior sds × seconds), and the ground truth that it needs.

Estimates are dicts from each of `STATISTICS` to an array with one entry per parameter, in the order of `get_labels`.
As a command, this module precomputes the ground truth and checks it against posteriordb's draws.
"""

import argparse
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import srmc
from benchmarks import suite

STATISTICS = ("mean", "sd", "q5", "q95")
# Each reported measure, and the statistics whose squared errors it averages.
MEASURES = {"mean": ("mean",), "sd": ("sd",), "quantiles": ("q5", "q95")}
RESULTS_DIRECTORY = Path(__file__).parent / "results"

# The ground truth is pooled from independent runs, which bounds memory and lets an interrupted computation resume.
TRUTH_SEEDS = range(900_000, 900_005)
TRUTH_DRAW_COUNTS = {"small": 20_000, "large": 5_000}  # In total, 100 and 25 times a default run.


class Cache:
    """Records on disk, one per (model, sampler, seed). A record is a flat dict of arrays, numbers and strings."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def _get_path(self, model: str, sampler: str, seed: int) -> Path:
        return self.directory / model / sampler / f"{seed}.npz"

    def read(self, model: str, sampler: str, seed: int) -> dict | None:
        path = self._get_path(model, sampler, seed)
        if not path.exists():
            return None
        with np.load(path) as stored:
            return {key: value[()] for key, value in stored.items()}

    def write(self, model: str, sampler: str, seed: int, record: dict) -> None:
        path = self._get_path(model, sampler, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial.npz")  # Renamed afterwards, so the write is atomic.
        np.savez(temporary_path, **record)
        temporary_path.replace(path)

    def get(self, model: str, sampler: str, seed: int, compute: Callable[[int], dict]) -> dict:
        """Return the cached record, or cache and return `compute(seed)`."""
        if not self._get_path(model, sampler, seed).exists():
            self.write(model, sampler, seed, compute(seed))
        return self.read(model, sampler, seed)

    def delete(self, model: str, sampler_pattern: str) -> None:
        """Delete the records of every sampler that matches a glob pattern."""
        for directory in list((self.directory / model).glob(sampler_pattern)):
            shutil.rmtree(directory)


def get_labels(name: str) -> list[str]:
    """Return the labels of a model's scalar parameters, such as `mu` and `z[0]`, in the order of its `init`."""
    return [
        f"{key}[{','.join(map(str, index))}]" if index else key
        for key, value in suite.model(name).init.items()
        for index in np.ndindex(np.shape(value))
    ]


def flatten_draws(name: str, draws: dict) -> np.ndarray:
    """Join arrays (chain, draw, ...) by name into one array (chain, draw, parameter), ordered as `get_labels`."""
    arrays = [np.asarray(draws[key]) for key in suite.model(name).init]
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)


def compute_sample_estimates(values: np.ndarray, axis=(0, 1)) -> dict:
    """Return the sample mean, sd and quantiles of `values` over `axis`."""
    q5, q95 = np.quantile(values, [0.05, 0.95], axis=axis)
    return {"mean": values.mean(axis=axis), "sd": values.std(axis=axis, ddof=1), "q5": q5, "q95": q95}


def get_summary_estimates(table) -> dict:
    """Return the estimates in a `fit.summary()`."""
    return {statistic: table[statistic].to_numpy() for statistic in STATISTICS}


def sample(name: str, data: dict, **options):
    """Run srmc on a model of the suite."""
    model = suite.model(name)
    return srmc.sample(model.log_density, model.init, data=data, support=model.support, progress=False, **options)


def get_truth(name: str, data_directory, results_directory=RESULTS_DIRECTORY) -> dict:
    """Return the ground truth: a closed form, or else cached long runs with control variates and no repellence."""
    model = suite.model(name)
    if hasattr(model, "get_exact_truth"):
        return {key: np.broadcast_to(value, len(get_labels(name))) for key, value in model.get_exact_truth().items()}

    def compute_long_run(seed):
        draw_count = TRUTH_DRAW_COUNTS[suite.get_size_class(name)]
        fit = sample(name, model.load(data_directory), repellence=None, draws=draw_count, seed=seed)
        return get_summary_estimates(fit.summary())

    cache = Cache(results_directory)
    runs = stack_estimates([cache.get(name, "truth", seed, compute_long_run) for seed in TRUTH_SEEDS])
    pooled = {statistic: values.mean(axis=0) for statistic, values in runs.items()}
    return pooled | {"sd": np.sqrt((runs["sd"] ** 2).mean(axis=0) + runs["mean"].var(axis=0))}


def stack_estimates(runs: Sequence[dict]) -> dict:
    """Stack the estimates of several runs into arrays (run, parameter)."""
    return {statistic: np.stack([run[statistic] for run in runs]) for statistic in STATISTICS}


def compute_squared_errors(runs: Sequence[dict], truth: dict) -> dict:
    """Return each statistic's squared errors in posterior sds, as arrays (run, parameter)."""
    return {
        statistic: ((values - truth[statistic]) / truth["sd"]) ** 2
        for statistic, values in stack_estimates(runs).items()
    }


def estimate_mse(values: np.ndarray, batches_per_chain: int = 5) -> dict:
    """Estimate the MSE of `compute_sample_estimates(values)` in posterior sds, from the variance between batches.

    It needs no ground truth, and for a single run has a far lower variance than the realized squared error.
    """
    chain_count, draw_count, parameter_count = values.shape
    batch_count = chain_count * batches_per_chain
    batch_length = draw_count // batches_per_chain
    batches = values[:, : batches_per_chain * batch_length].reshape(batch_count, batch_length, parameter_count)
    estimates = compute_sample_estimates(batches, axis=1)
    variance = values.var(axis=(0, 1))
    return {statistic: batch.var(axis=0, ddof=1) / batch_count / variance for statistic, batch in estimates.items()}


def compute_efficiency(errors: dict, seconds) -> dict:
    """Return the efficiency by (measure, "median" or "worst" parameter), from squared errors and run times."""
    result = {}
    for measure, statistics in MEASURES.items():
        cost = np.mean([errors[statistic] for statistic in statistics], axis=(0, 1)) * np.mean(seconds)
        result[measure, "median"] = 1 / np.median(cost)
        result[measure, "worst"] = 1 / np.max(cost)
    return result


def compute_geometric_mean(values) -> float:
    return float(np.exp(np.mean(np.log(values))))


def build_suite_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the options of the benchmarks that use the suite."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the suite's data")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="the directory for results and caches")
    parser.add_argument("--models", nargs="*", choices=suite.ALL, default=suite.ALL)
    return parser


def main() -> None:
    options = build_suite_parser(__doc__).parse_args()
    for name in options.models:
        truth = get_truth(name, options.data, options.results)
        reference = suite.load_reference(name, options.data)
        if reference is None:
            print(f"{name}: done; no reference draws", flush=True)
            continue
        values = flatten_draws(name, reference)
        errors = compute_squared_errors([compute_sample_estimates(values)], truth)
        expected_mse = estimate_mse(values)
        max_z_score = max(np.sqrt(errors[statistic] / expected_mse[statistic]).max() for statistic in STATISTICS)
        print(f"{name}: done; at most {max_z_score:.1f} reference MCSEs from the reference draws", flush=True)


if __name__ == "__main__":
    main()
