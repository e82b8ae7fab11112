"""The command line of an experiment.

An experiment is a module with `run_experiment(options)`, which samples, and `report_results(results)`, which prints the
tables and returns a figure. Its optional `DATA_FILE` is a path relative to `--data`.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np

import srmc
from experiments import figures


def parse_options(experiment, arguments):
    name = experiment.__spec__.name.rpartition(".")[2]
    parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=experiment.__doc__)
    parser.add_argument("--quick", action="store_true", help="run a smoke test on synthetic data")
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="the data directory, for experiments on images")
    parser.add_argument("--figure", type=Path, default=Path(f"{name}.png"), help=f"output path (default: {name}.png)")
    options = parser.parse_args(arguments)

    data_file = getattr(experiment, "DATA_FILE", None)
    requires_data = data_file and not options.quick
    if requires_data and not (options.data and (options.data / data_file).is_file()):
        parser.error(f"--data must be a directory that contains {data_file}, unless --quick is set")
    if not options.figure.parent.is_dir():
        parser.error(f"the directory of --figure does not exist: {options.figure.parent}")
    return options


def run_command(experiment, arguments=None):
    """Run the module `experiment` with the command-line `arguments`, and return its results."""
    options = parse_options(experiment, arguments)
    # Many runs are expected to fail the diagnostics, and some to overflow.
    with warnings.catch_warnings(action="ignore", category=srmc.SamplingWarning), np.errstate(all="ignore"):
        results = experiment.run_experiment(options)
        figure = experiment.report_results(results)
        figures.save_figure(figure, options.figure)
    print(f"Wrote {options.figure}", file=sys.stderr)
    return results
