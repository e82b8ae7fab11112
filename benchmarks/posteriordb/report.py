"""Writes the Markdown report and the plot of all records."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import format_table_lines
from benchmarks.posteriordb import comparison_report, survey_report
from benchmarks.posteriordb.comparison import Comparison
from benchmarks.posteriordb.plot import plot_ratios
from benchmarks.posteriordb.records import COMPARISON, PROFILE, REFERENCE, Records
from benchmarks.posteriordb.samplers import PEERS, SRMC
from benchmarks.posteriordb.selection import get_exclusion_reason

PACKAGES = "srmc", "jax", "stanli", "nutpie", "walnutpie", "arviz"
REPORT_NAME, PLOT_NAME = "posteriordb.md", "posteriordb.png"


def write_report(records: Records, names: list[str], timeout: float, output_directory: Path) -> Path:
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    lines = [
        "# posteriordb\n",
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}.",
    ]
    profiles = {name: profile for name in names if (profile := records.get(PROFILE, name))}
    references = {name: reference for name in names if (reference := records.get(REFERENCE, name))}
    for label in records.get_samplers():
        if label not in PEERS and (comparisons := _load_comparisons(records, names, label)):
            lines += _format_comparisons(label, comparisons, profiles, references)
            if label == SRMC:
                plot_ratios(comparisons, output_directory / PLOT_NAME)
                lines += [
                    f"\n![Minimum ESS per second by posterior]({PLOT_NAME})",
                    "\n### Method",
                    comparison_report.METHOD,
                ]
    lines += [
        "\n## Survey",
        *survey_report.format_outcomes(records, names),
        *survey_report.format_agreement(records, names),
    ]
    lines += _format_exclusions(records, profiles, timeout)
    output_directory.mkdir(parents=True, exist_ok=True)
    (path := output_directory / REPORT_NAME).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _load_comparisons(records: Records, names: list[str], label: str) -> list[Comparison]:
    """Return the posteriors that have every peer's record, with the record of `label` in the role of srmc."""
    comparisons = []
    for name in names:
        by_sampler = {peer: records.get(COMPARISON, name, peer) for peer in PEERS}
        by_sampler[SRMC] = records.get(COMPARISON, name, label)
        if all(by_sampler.values()):
            comparisons.append(Comparison(name, by_sampler))
    return comparisons


def _format_comparisons(label: str, comparisons: list[Comparison], profiles: dict, references: dict) -> Iterator[str]:
    records = [record for each in comparisons for record in each.records.values()]
    timeouts, seed_counts = (
        " or ".join(f"{value:g}" for value in sorted({record[key] for record in records}))
        for key in ("timeout", "seed_count")
    )
    yield f"\n## Comparison of {label} with its peers\n"
    yield f"Posteriors: {len(comparisons)}. Compiled seeds: {seed_counts}. Timeout of a run: {timeouts} s."
    yield from comparison_report.format_summary(comparisons, "Compiled")
    yield comparison_report.format_recompilations(comparisons)
    yield from comparison_report.format_summary([replace(each, is_cold=True) for each in comparisons], "Cold")
    yield from comparison_report.format_posteriors(comparisons, profiles)
    yield from comparison_report.format_accuracy(comparisons, references)


def _format_exclusions(records: Records, profiles: dict[str, dict], timeout: float) -> Iterator[str]:
    compared = {each.name for each in _load_comparisons(records, [*profiles], SRMC)}
    names_by_reason = defaultdict(list)
    for name, profile in profiles.items():
        if name not in compared:
            names_by_reason[get_exclusion_reason(name, profile, timeout) or "Not run yet by every sampler"].append(name)
    rows = [[reason, len(names), ", ".join(names)] for reason, names in sorted(names_by_reason.items())]
    return format_table_lines("Left out of the comparison", ["Reason", "Count", "Posteriors"], rows)
