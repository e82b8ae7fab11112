"""The worst parameter's efficiency, and the cold start, of srmc against nutpie and NumPyro on the suite's JAX models.

Each result is cached as it ends, so the same command resumes. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import measure, suite
from benchmarks.baselines import BASELINES
from benchmarks.convergence import measure_convergence
from benchmarks.harness import format_number, print_table
from benchmarks.speed.samplers import prepare_baseline, prepare_srmc
from benchmarks.worker import FINISHED, build_cache_environment, run_seeds

SRMC, SRMC_COMMAND = "srmc", "srmc-command"
SEED_COUNTS = {"small": 20, "large": 8}
QUICK_SEED_COUNT = 2


def run_sampler(sampler: str, name: str, data: dict, seed_count: int, timeout: float) -> dict:
    """Return the cold time and arrays with a row for each seed, or only the status of a failure."""
    prepare = partial(prepare_srmc, name, data) if sampler == SRMC else partial(prepare_baseline, sampler, name, data)
    runs = []
    for run in run_seeds(prepare, (), range(seed_count), timeout):
        if run["status"] != FINISHED:
            print(name, sampler, *run.values(), file=sys.stderr)
            return run
        values = measure.flatten_draws(name, run.pop("draws"))
        # srmc's reported estimates replace the sample estimates.
        runs.append(
            {"summary_seconds": 0} | measure.compute_sample_estimates(values) | measure_convergence(values) | run
        )
    keys = *measure.STATISTICS, "ess", "seconds", "summary_seconds"
    arrays = {key: np.array([run[key] for run in runs[1:]]) for key in keys}
    return {"status": FINISHED, "cold_seconds": runs[0]["wall_seconds"]} | arrays


def time_srmc_command(name: str, data: dict) -> dict:
    """Time `srmc sample` up to its printed summary, with an empty compilation cache and then with the populated one."""
    record = {}
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory) / "data.json"
        data_path.write_text(json.dumps({key: value.tolist() for key, value in data.items()}))
        command = [sys.executable, "-m", "srmc", "sample", suite.model(name).__file__, "--data", data_path]
        for key in ("cold_seconds", "cached_seconds"):
            start_time = time.perf_counter()
            process = subprocess.run(
                command, cwd=directory, env=build_cache_environment(directory), capture_output=True, text=True
            )
            record[key] = time.perf_counter() - start_time
            # A run with problems may have a nonzero exit status, but it still prints a summary.
            if process.returncode and not process.stdout:
                raise RuntimeError(f"srmc sample failed on {name}:\n{process.stderr}")
    return record


def compute_rates(record: dict, truth: dict) -> list[float]:
    """Return the minimum ESS per second, and the efficiency of the worst parameter's mean and sd."""
    errors = {key: ((record[key] - truth[key]) / truth["sd"]) ** 2 for key in measure.STATISTICS}
    efficiency = measure.compute_efficiency(errors, record["seconds"] + record["summary_seconds"])
    ess_rate = measure.compute_geometric_mean(record["ess"] / record["seconds"])
    return [ess_rate, efficiency["mean", "worst"], efficiency["sd", "worst"]]


def build_row(name: str, options: argparse.Namespace) -> list[str]:
    cache, data = measure.Cache(options.results), suite.model(name).load(options.data)
    seed_count = QUICK_SEED_COUNT if options.quick else SEED_COUNTS[suite.get_size_class(name)]
    if options.redo:
        cache.delete(name, f"speed-{SRMC}*")
    records = {}
    for sampler in (SRMC, *BASELINES):
        compute_record = partial(run_sampler, sampler, name, data, timeout=options.timeout)
        # One record holds all seeds, so its key is their count.
        records[sampler] = cache.get(name, f"speed-{sampler}", seed_count, compute_record)
    command = cache.get(name, f"speed-{SRMC_COMMAND}", 0, lambda _: time_srmc_command(name, data))

    truth = measure.get_truth(name, options.data, options.results)
    rates = {
        sampler: compute_rates(record, truth) for sampler, record in records.items() if record["status"] == FINISHED
    }
    peer_rates = [rates[baseline] for baseline in BASELINES if baseline in rates]
    ratios = ["–"] * 3
    if SRMC in rates and peer_rates:
        ratios = map(format_number, rates[SRMC] / np.max(peer_rates, axis=0))
    times = [
        f"{record['seconds'].mean():.2g}, {record['cold_seconds']:.1f}" if sampler in rates else record["status"]
        for sampler, record in records.items()
    ]
    return [name, *ratios, *times, f"{command['cold_seconds']:.1f}, {command['cached_seconds']:.1f}"]


def main() -> None:
    parser = measure.build_suite_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help=f"{QUICK_SEED_COUNT} seeds, too few for conclusions")
    parser.add_argument("--redo", action="store_true", help="rerun srmc, but no baseline")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for a run (default: %(default)s)")
    options = parser.parse_args()
    header = ["Model", "Minimum ESS/s", "Worst mean", "Worst sd", SRMC, *BASELINES, "`srmc sample`: cold, cached"]
    title = f"srmc ÷ the best peer that finished, and seconds (compiled, cold), on {os.cpu_count()} cores"
    print_table(title, header, (build_row(name, options) for name in options.models))


if __name__ == "__main__":
    main()
