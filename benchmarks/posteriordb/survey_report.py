"""The tables of srmc's one run on every posterior, as lines of Markdown."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from benchmarks.convergence import has_converged
from benchmarks.harness import format_number, format_table_lines
from benchmarks.posteriordb import references
from benchmarks.posteriordb.records import COMPARISON, PROFILE, REFERENCE, SURVEY, Records
from benchmarks.posteriordb.samplers import PEERS, SRMC
from benchmarks.posteriordb.study import get_first_srmc_run
from benchmarks.worker import CRASHED, FINISHED, TIMEOUT

MAX_MESSAGE_LENGTH = 200


def get_survey_run(records: Records, name: str) -> dict:
    profile = records.get(PROFILE, name)
    if profile and profile["status"] == CRASHED:
        return profile | {"status": "cannot be constructed"}
    return get_first_srmc_run(records, name) or records.get(SURVEY, name, SRMC) or {"status": "not run yet"}


def format_outcomes(records: Records, names: list[str]) -> Iterator[str]:
    outcomes, exceptions = Counter(), []
    for name in names:
        run = get_survey_run(records, name)
        outcome = f"timeout at {run['timeout']:g} s" if run["status"] == TIMEOUT else run["status"]
        detail = " ".join(run.get("message", "").split())[:MAX_MESSAGE_LENGTH]
        if "ess" in run:
            outcome = "converged" if has_converged(run) else "finished, not converged"
            detail = f"ESS {run['ess']:.0f}, R-hat {run['r_hat']:.2f}, {run['divergent_fraction']:.1%} divergent"
            detail += f"; problems: {_format_problems(run)}"
        outcomes[outcome] += 1
        if outcome not in ("converged", "not run yet"):
            profile = records.get(PROFILE, name)
            cost = format_number(1e6 * profile["gradient_seconds"]) if profile["status"] == FINISHED else "–"
            exceptions.append([outcome, name, profile.get("dimension", "–"), cost, detail])
    yield from format_table_lines("srmc with defaults, once", ["Outcome", "Posteriors"], outcomes.most_common())
    header = ["Outcome", "Posterior", "d", "Gradient, µs", "Detail"]
    yield from format_table_lines("Exceptions", header, sorted(exceptions))


def format_agreement(records: Records, names: list[str]) -> Iterator[str]:
    available = {name: reference for name in names if (reference := records.get(REFERENCE, name))}
    if not available:
        return
    comparison_count = len(references.STATISTICS) * sum(len(each["labels"]) for each in available.values())
    threshold = references.compute_z_threshold(comparison_count)
    outcomes, exceptions = Counter({"wrong in silence": 0}), []
    for name, reference in available.items():
        run, details = get_survey_run(records, name), ["–"] * 3
        if run["status"] != FINISHED:
            outcome = run["status"]
        elif "reported" not in run:
            outcome = "the reference's names or shapes differ from the program's"
        elif not has_converged(reference):
            outcome = "the reference has not converged"
        else:
            outcome = references.classify_agreement(run, reference, threshold)
            details = [*_describe_largest_difference(records, name, run), _format_problems(run)]
        outcomes[outcome] += 1
        if outcome not in ("agrees", "not run yet"):
            exceptions.append([outcome, name, *details])
    yield from format_table_lines(
        "Agreement with the reference draws", ["Outcome", "Posteriors"], outcomes.most_common()
    )
    yield (
        f"\nA run agrees if each reported mean and sd is within {threshold:.2f} combined MCSEs of the reference. That "
        f"gives {comparison_count:,} comparisons a {references.FALSE_POSITIVE_RATE:.0%} chance of any false positive. "
        "A problem counts only if it applies to every quantity that disagrees."
    )
    header = ["Outcome", "Posterior", "Largest difference", "Peers' estimates", "Problems"]
    yield from format_table_lines("Exceptions to agreement", header, sorted(exceptions))


def _format_problems(run: dict) -> str:
    return ", ".join(dict.fromkeys(kind for kind, _ in run["problems"])) or "none"


def _describe_largest_difference(records: Records, name: str, run: dict) -> tuple[str, str]:
    """The peers' estimates of the same statistic show whether the reference or srmc is the outlier."""
    reference = records.get(REFERENCE, name)
    z_scores = references.compute_z_scores(run["reported"], reference)
    statistic_index, index = np.unravel_index(z_scores.argmax(), z_scores.shape)
    statistic = references.STATISTICS[statistic_index]
    peer_runs = [record["runs"][0] for peer in PEERS if (record := records.get(COMPARISON, name, peer))]
    return (
        f"{statistic} of {reference['labels'][index]}: {run['reported'][statistic][index]:.4g} against "
        f"{reference[statistic][index]:.4g}, {z_scores.max():.1f} MCSEs",
        ", ".join(f"{each['raw'][statistic][index]:.4g}" for each in peer_runs if "raw" in each) or "–",
    )
