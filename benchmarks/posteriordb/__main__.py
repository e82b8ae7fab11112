"""Minimum ESS per second of srmc and its peers on posteriordb, and a survey of srmc on the posteriors left out.

Writes a Markdown report and a plot. Each result is stored as it ends, so the same command resumes, and the report
covers all stored results. Keep the machine otherwise idle.
"""

import argparse
import time
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.harness import build_argument_parser
from benchmarks.measure import RESULTS_DIRECTORY
from benchmarks.posteriordb.database import find_posteriors
from benchmarks.posteriordb.records import Records
from benchmarks.posteriordb.report import write_report
from benchmarks.posteriordb.samplers import PEERS, SRMC, prepare_srmc
from benchmarks.posteriordb.selection import DEVELOPMENT_SET
from benchmarks.posteriordb.study import Study

SEED_COUNT = 3
QUICK_POSTERIORS = "eight_schools-*", "Rate_1_*"


def build_parser() -> argparse.ArgumentParser:
    parser = build_argument_parser(__doc__)
    add = parser.add_argument
    add("checkout", type=Path, metavar="PATH", help="a checkout of github.com/stan-dev/posteriordb")
    add("--results", type=Path, help="the output directory (default: benchmarks/results/posteriordb[-quick])")
    add("--posteriors", nargs="+", metavar="PATTERN", help="run only these, such as 'radon_mn-*' or 'development'")
    add(
        "--samplers", nargs="+", metavar="LABEL", help=f"run only these, of {SRMC}, {', '.join(PEERS)} and the variants"
    )
    add(
        "--variant",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "ARGUMENTS"),
        help="also compare srmc with keyword arguments, as in --variant plain 'repellence=None'",
    )
    add("--redo", action="store_true", help="replace the stored results of the selected samplers and posteriors")
    add("--report-only", action="store_true", help="run nothing")
    add("--timeout", type=float, default=12, help="seconds for a run of the comparison (default: %(default)s)")
    add("--survey-timeout", type=float, default=30, help="seconds for a run of the survey (default: %(default)s)")
    add("--max-minutes", type=float, default=50, help="start no job after this time (default: %(default)s)")
    return parser


def run_study(study: Study, max_minutes: float) -> None:
    start_time = time.perf_counter()
    with closing(study.run_jobs()) as jobs:
        for line in jobs:
            minutes = (time.perf_counter() - start_time) / 60
            print(f"{minutes:4.1f} min  {line}", flush=True)
            if minutes > max_minutes:
                print(f"Stopped at --max-minutes={max_minutes:g}. Run the command again, without --redo, to resume.")
                return


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    if not (posteriors := find_posteriors(options.checkout)):
        parser.error(f"{options.checkout} has no posterior_database/posteriors/*.json")

    samplers = {SRMC: prepare_srmc, **PEERS}
    for label, arguments in options.variant:
        if label in samplers:
            parser.error(f"--variant: the label {label!r} is already in use")
        samplers[label] = partial(prepare_srmc, arguments)
    if unknown_labels := set(options.samplers or ()) - set(samplers):
        parser.error(f"--samplers: {sorted(unknown_labels)} are not among {[*samplers]}")
    samplers = {label: samplers[label] for label in options.samplers or samplers}

    patterns = options.posteriors or (QUICK_POSTERIORS if options.quick else ["*"])
    if "development" in patterns:
        patterns = [*patterns, *DEVELOPMENT_SET]
    selected = [each for each in posteriors if any(fnmatchcase(each.name, pattern) for pattern in patterns)]
    if not selected:
        parser.error(f"--posteriors: no name matches {patterns}")

    output_directory = options.results or RESULTS_DIRECTORY / ("posteriordb-quick" if options.quick else "posteriordb")
    records = Records(output_directory / "records.jsonl")
    if not options.report_only:
        seed_count = 1 if options.quick else SEED_COUNT
        study = Study(selected, samplers, records, seed_count, options.timeout, options.survey_timeout, options.redo)
        run_study(study, options.max_minutes)
    print(f"Wrote {write_report(records, [each.name for each in posteriors], options.timeout, output_directory)}")


if __name__ == "__main__":
    main()
