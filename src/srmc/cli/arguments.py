"""The arguments of the `srmc` command."""

import argparse
from contextlib import suppress
from pathlib import Path

import srmc

KERNELS = {
    "nuts": srmc.NUTS,
    "hmc": srmc.HMC,
    "mala": srmc.MALA,
    "random-walk": srmc.RandomWalk,
    "slice": srmc.Slice,
    "manifold-mala": srmc.ManifoldMALA,
    "riemann-hmc": srmc.RiemannHMC,
    "gibbs": srmc.Gibbs,
    "gwg": srmc.GWG,
    "discrete-mala": srmc.DiscreteMALA,
}
DEFAULT_ROW_COUNT = 200  # Rows of the summary that are printed without --all.
EPILOG = "Exit status: 0 no problems found, 3 problems found, 2 invalid input, 1 write error, 130 interrupted."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="srmc", description=srmc.__doc__, epilog=EPILOG)
    parser.add_argument("--version", action="version", version=f"srmc {srmc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    sample = commands.add_parser("sample", help="sample a model and print the summary", epilog=EPILOG)
    model = sample.add_mutually_exclusive_group(required=True)
    model.add_argument(
        "model",
        nargs="?",
        type=Path,
        help="a Stan program, or a Python file with log_density and init or a NumPyro, PyMC or Bambi model",
    )
    model.add_argument(
        "--formula", action="append", help='such as "y ~ x + (1|group)", for Bambi; repeat it for "sigma ~ x"'
    )
    sample.add_argument("--family", help="of --formula, as Bambi names it; default: gaussian")
    sample.add_argument("--link", help="of --formula; default: that of the family")
    sample.add_argument("--data", type=Path, help="a .json, .csv, .tsv or .npz file")
    sample.add_argument(
        "--drop-missing", action="store_true", help="drop the rows of a CSV file that lack a value that the model uses"
    )
    sample.add_argument("--report", type=Path, metavar="PAGE.html", help="write the report, with a predictive check")
    sample.add_argument("--out", type=Path, help="save the whole run (.nc) or its draws (.csv)")
    sample.add_argument("--chains", type=int, help="default: 4, or one for each core up to 16")
    sample.add_argument("--draws", type=int, default=1000, help="per chain; default: 1000")
    sample.add_argument("--warmup", type=int, help="default: until adaptation has converged")
    sample.add_argument("--seed", type=int)
    sample.add_argument("--thin", type=int, default=1, help="store every THIN-th draw")
    sample.add_argument("--keep", nargs="+", metavar="NAME", help="store only these variables")
    sample.add_argument("--kernel", choices=KERNELS, help="default: hmc, nuts for difficult geometry, and gibbs")
    sample.add_argument("--target-accept", type=float, help="the acceptance rate that --kernel is tuned to")
    sample.add_argument("--step-size", type=float, help="fix the step size of --kernel")
    sample.add_argument("--no-repellence", action="store_true")
    sample.add_argument("--no-reparameterize", action="store_true", help="learn no nonlinear transform in warm-up")
    sample.add_argument(
        "--tempering", action="store_true", help="parallel tempering, from the model's reference if any"
    )
    sample.add_argument("--precision", type=float, help="continue until each mean's MCSE is at most this many sds")
    sample.add_argument("--max-seconds", type=float, help="the time limit for --precision")
    sample.add_argument("--checkpoint", type=Path, help="save to this file periodically; the same command resumes")
    sample.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")

    summary = commands.add_parser("summary", help="print the summary of a saved run", epilog=EPILOG)

    report = commands.add_parser("report", help="write a saved run as one HTML page", epilog=EPILOG)
    report.add_argument("--out", type=Path, metavar="PAGE.html", help="default: the file's name, ending in .html")
    for command in (summary, report):
        command.add_argument("file", type=Path, help="a .nc file from `sample --out` or fit.save")
    for command in (sample, summary):
        command.add_argument("--all", action="store_true", help=f"print whole arrays beyond {DEFAULT_ROW_COUNT} rows")
        command.add_argument("--var-names", nargs="+", metavar="NAME", help="summarize only these variables")
        command.add_argument("--hdi-prob", type=_parse_probability, metavar="P", help="add a highest density interval")
        command.add_argument(
            "--quantiles", nargs="+", type=_parse_probability, metavar="P", help="default: 0.05 0.5 0.95"
        )
        command.add_argument("--table", type=Path, metavar="TABLE.csv", help="save the summary")
    return parser


def _parse_probability(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, such as 0.95, got {text!r}")
