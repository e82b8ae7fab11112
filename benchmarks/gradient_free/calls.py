"""Likelihood calls for an ESS of 1,000 and the evidence, with each sampler's true errors, against `peers`' results."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas

import srmc
from benchmarks.gradient_free.peers import TARGET_ESS, CountedLikelihood
from benchmarks.gradient_free.problems import PROBLEMS

REFERENCE_DRAW_COUNT = 10_000  # Per chain.
SETTINGS = {
    "srmc": {"draws": 256, "until": srmc.Precision(TARGET_ESS**-0.5)},
    "srmc, tempering": {"draws": 256, "until": srmc.Precision(TARGET_ESS**-0.5), "tempering": srmc.ParallelTempering()},
    "srmc, Slice": {"draws": 256, "until": srmc.Precision(TARGET_ESS**-0.5, max_draws=4000), "kernel": srmc.Slice()},
    "reference": {"draws": REFERENCE_DRAW_COUNT, "tempering": srmc.ParallelTempering()},
}


def run_srmc(name: str, sampler: str, seed: int) -> dict:
    problem = PROBLEMS[name]()
    likelihood = CountedLikelihood(problem)
    fit = srmc.sample(srmc.from_callable(likelihood, prior=problem.priors), seed=seed, **SETTINGS[sampler])
    try:
        log_evidence = fit.log_evidence.value
    except srmc.InputError:
        log_evidence = np.nan
    table = fit.summary()
    row = {"problem": name, "sampler": sampler, "seed": seed, "calls": likelihood.call_count}
    row |= {"log_evidence": log_evidence, "mean": table["mean"].tolist(), "sd": table["sd"].tolist()}
    return row | {"problems": [problem.kind for problem in fit.problems]}


def print_table(rows: pandas.DataFrame) -> None:
    """The true ESS is a variance over a mean squared error. The worst of many is too low by chance, with few seeds."""
    print("| Problem | Sampler | Seeds | Calls | True ESS of the means: all | worst | Evidence: RMS error | Flagged |")
    for name, group in rows.groupby("problem", sort=False):
        references = group[group["sampler"] == "reference"]
        mean, sd = (np.mean(references[column].tolist(), 0) for column in ("mean", "sd"))
        for sampler, runs in group[group["sampler"] != "reference"].groupby("sampler"):
            squared_errors = np.mean(((np.array(runs["mean"].tolist()) - mean) / sd) ** 2, 0)
            evidence_error = np.sqrt(((runs["log_evidence"] - references["log_evidence"].mean()) ** 2).mean())
            cells = [name, sampler, len(runs), f"{runs['calls'].mean():,.0f}", f"{1 / squared_errors.mean():,.0f}"]
            cells += [f"{1 / squared_errors.max():,.0f}", f"{evidence_error:.3f}"]
            print("|", " | ".join(map(str, [*cells, sum(each != [] for each in runs["problems"].dropna())])), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files of JSON lines; new runs are added to the first")
    parser.add_argument("--samplers", nargs="*", default=[], choices=SETTINGS)
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=PROBLEMS)
    parser.add_argument("--seeds", nargs=2, type=int, default=[100, 110], metavar=("START", "STOP"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.problems:
        for sampler in arguments.samplers:
            for seed in range(*arguments.seeds):
                row = run_srmc(name, sampler, seed)
                with arguments.results[0].open("a") as file:
                    print(json.dumps(row), file=file)
    lines = [line for path in arguments.results for line in path.read_text().splitlines()]
    rows = pandas.DataFrame(map(json.loads, lines))
    print_table(rows[rows["problem"].isin(rows["problem"][rows["sampler"] == "reference"])])


if __name__ == "__main__":
    main()
