"""Whether the evidence's error covers its true error, with and without a gradient, and what it adds to a run's time."""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import srmc
from benchmarks.gradient_free.closed_forms import FAMILIES
from benchmarks.tempering.models import LOGISTIC_LOG_EVIDENCE, build_logistic_regression


def measure_run(family: str, seed: int, has_gradient: bool) -> dict:
    target = FAMILIES[family](np.random.default_rng([seed, list(FAMILIES).index(family)]))
    log_density = (
        partial(target.log_density, jnp) if has_gradient else srmc.from_callable(partial(target.log_density, np))
    )
    fit = srmc.sample(log_density, target.init, support=target.support, seed=seed)
    try:
        value, error = fit.log_evidence
    except srmc.InputError:
        value = error = np.nan
    table, exact_sd = fit.summary(), target.draws.std(0)
    row = {"dimension": len(target.init), "calls": fit.gradients, "problems": [each.kind for each in fit.problems]}
    row |= {"error": value - target.log_evidence, "z": (value - target.log_evidence) / error}
    for name, exact in ("mean", target.draws.mean(0)), ("sd", exact_sd):
        scale = np.hypot(table[f"{name}_error"], exact_sd / len(target.draws) ** 0.5)
        row[f"{name}_z"] = ((table[name] - exact) / scale).to_numpy()
    return row | {"ess": table["effective_draws"].min()}


def print_coverage(families: list[str], seeds: range, has_gradient: bool, is_verbose: bool) -> None:
    print("| Family | Withheld | Evidence: RMS error | Covered | Largest z | Means covered | Sds | Calls per ESS |")
    for family in families:
        rows = [measure_run(family, seed, has_gradient) for seed in seeds]
        for seed, row in zip(seeds, rows, strict=True):
            worst = np.abs(np.r_[row["mean_z"], row["sd_z"], row["z"]]).max()
            if is_verbose or not worst < 4:
                size = "d = {dimension}, {calls} calls, ESS {ess:.0f}, evidence's error {error:.3f}".format(**row)
                print(f"  {family} {seed}: {size}, largest z {worst:.1f}", *row["problems"])
        given = [row for row in rows if np.isfinite(row["z"])] or rows
        z = {name: np.abs(np.hstack([row[name] for row in given])) for name in ("z", "mean_z", "sd_z")}
        cells = [f"{sum(np.isnan(row['z']) for row in rows)} of {len(rows)}"]
        cells += [
            f"{np.mean([row['error'] ** 2 for row in given]) ** 0.5:.3f}",
            f"{np.mean(z['z'] < 2):.0%}",
            f"{z['z'].max():.1f}",
        ]
        cells += [f"{np.mean(z[name][np.isfinite(z[name])] < 2):.0%}" for name in ("mean_z", "sd_z")]
        print(
            f"| {family} | {' | '.join(cells)} | {np.median([row['calls'] / row['ess'] for row in rows]):.1f} |",
            flush=True,
        )


def print_logistic_regressions(data_directory: Path) -> None:
    print("| Data | Reference | Estimate | Added time, first run | Later runs |")
    for name, expected in LOGISTIC_LOG_EVIDENCE.items():
        model, fractions = build_logistic_regression(name, data_directory).model, []
        for seed in range(6):
            start_time = time.perf_counter()
            fit = srmc.sample(model, seed=seed)
            end_time = time.perf_counter()
            value, error = fit.log_evidence
            fractions.append((time.perf_counter() - end_time) / (end_time - start_time))
        print(
            f"| {name} | {expected} | {value:.3f} ± {error:.3f} | {fractions[0]:.0%} | {np.median(fractions[1:]):.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="run the logistic regressions of this directory instead")
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--seeds", nargs=2, type=int, default=[1000, 1030], metavar=("START", "STOP"))
    parser.add_argument("--gradient", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.data:
        print_logistic_regressions(arguments.data)
    else:
        print_coverage(arguments.families, range(*arguments.seeds), arguments.gradient, arguments.verbose)


if __name__ == "__main__":
    main()
