"""The tables that compare the samplers, as lines of Markdown."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT
from benchmarks.convergence import MAX_DIVERGENT_FRACTION, MAX_R_HAT, MIN_ESS, has_converged
from benchmarks.harness import format_number, format_table_lines
from benchmarks.posteriordb.comparison import BEST_PEER, FAILED_SRMC_ESS, Comparison
from benchmarks.posteriordb.references import STATISTICS
from benchmarks.posteriordb.samplers import PEERS, SRMC
from benchmarks.posteriordb.selection import DEVELOPMENT_SET
from benchmarks.posteriordb.study import MAX_RUN_SECONDS
from benchmarks.worker import FINISHED

TOTAL_DRAW_COUNT = CHAIN_COUNT * DRAW_COUNT
GROUPS: dict[str, Callable[[Comparison], bool]] = {
    "All": lambda each: True,
    "Hard": lambda each: each.is_hard(),
    "Easy": lambda each: not each.is_hard(),
    "Development": lambda each: each.name in DEVELOPMENT_SET,
    "Development, hard": lambda each: each.name in DEVELOPMENT_SET and each.is_hard(),
    "Rest": lambda each: each.name not in DEVELOPMENT_SET,
    "Rest, hard": lambda each: each.name not in DEVELOPMENT_SET and each.is_hard(),
}

METHOD = f"""
- Each sampler takes {CHAIN_COUNT} chains of {DRAW_COUNT:,} draws on stanli's gradient. The time runs from the Stan file
  and the data to the draws of all outputs. A cold run adds a new process, imports and compilation with empty caches.
- The ESS is the least bulk or tail ESS of any parameter, by ArviZ. A run has converged if that is at least {MIN_ESS},
  R-hat rounds to {MAX_R_HAT} or less, and at most {MAX_DIVERGENT_FRACTION:.1%} of its draws diverged. walnutpie reports
  no divergences. A sampler has converged on a posterior if most of its seeds have.
- A posterior is hard if stanli or nutpie's diagonal metric has not converged in the compiled runs.
- A run that exceeds the timeout has not converged. If it ends within {MAX_RUN_SECONDS} s it enters the ratios as
  measured, and stands for the remaining seeds unless it compiled.
- A run that is killed then is charged that time, and one that crashes the timeout. Its ESS is {FAILED_SRMC_ESS} for
  srmc. For a peer it is the highest that any peer reached on that posterior, and at least {MIN_ESS}, or in the
  pessimistic ratio at least {TOTAL_DRAW_COUNT:,}.
- A posterior has no ratio if no run finished. The best peer has the highest ESS per second there, converged or not."""

ACCURACY_METHOD = """
The figures are 1 / (mean squared error in posterior sds × seconds) for the worst quantity, over the compiled seeds,
against posteriordb's reference draws. The time of srmc's reported estimates includes `summary()`. The reference's own
error puts a floor under every measured error, so an exact estimate scores no higher than about the ceiling, and a large
gain is understated. With so few seeds, single rows are noisy."""


def format_summary(comparisons: list[Comparison], title: str) -> Iterator[str]:
    groups = {name: members for name, test in GROUPS.items() if (members := [*filter(test, comparisons)])}
    columns = [SRMC, *PEERS, BEST_PEER]
    rows = [
        [name, len(members), *(sum(each.has_converged(sampler) for each in members) for sampler in columns)]
        for name, members in groups.items()
    ]
    yield from format_table_lines(f"{title}: posteriors converged", ["Group", "Of", *columns[:-1], "any peer"], rows)

    rows = []
    for name, members in groups.items():
        if members := [each for each in members if each.has_ratio(SRMC)]:
            pessimistic = [replace(each, min_imputed_peer_ess=TOTAL_DRAW_COUNT) for each in members]
            ratios = [geometric_mean(each.compute_ratio(SRMC, peer) for each in members) for peer in columns[1:]]
            ratios.append(geometric_mean(each.compute_ratio(SRMC) for each in pessimistic))
            rate = geometric_mean(each.compute_ess_rate(SRMC) for each in members)
            loss_count = sum(each.compute_ratio(SRMC) < 1 for each in members)
            rows.append([name, *map(format_number, [rate, *ratios]), f"{loss_count} of {len(members)}"])
    header = ["Group", SRMC, *(f"÷ {peer}" for peer in columns[1:]), "pessimistic", "Lost to the best peer"]
    yield from format_table_lines(f"{title}: minimum ESS per second, geometric mean", header, rows)


def format_recompilations(comparisons: list[Comparison]) -> str:
    runs = [run for each in comparisons for run in each.get_runs(SRMC) if run["status"] == FINISHED]
    repeated_count, compiled_count = (
        sum(run.get(key, False) for run in runs) for key in ("is_repeated", "has_compiled")
    )
    return (
        f"\nOf srmc's {len(runs)} compiled runs, {repeated_count} compiled and had their seed repeated. "
        f"{compiled_count} compiled in the repetition too, and include that time."
    )


def format_posteriors(comparisons: list[Comparison], profiles: dict[str, dict]) -> Iterator[str]:
    def format_cell(comparison: Comparison, sampler: str) -> str:
        runs = comparison.get_runs(sampler)
        if not comparison.has_finished(sampler):
            return runs[-1]["status"]
        ess, seconds = (format_number(geometric_mean(run[key] for run in runs)) for key in ("ess", "seconds"))
        return f"{ess} / {seconds}{'' if comparison.has_converged(sampler) else ' †'}"

    def format_row(comparison: Comparison) -> list:
        timings = comparison, replace(comparison, is_cold=True)
        return [
            comparison.name,
            profiles[comparison.name]["dimension"],
            ", ".join(name.lower() for name in ("Hard", "Easy", "Development") if GROUPS[name](comparison)),
            *(format_cell(comparison, sampler) for sampler in (SRMC, *PEERS)),
            *(format_number(each.compute_ratio(SRMC)) if each.has_ratio(SRMC) else "–" for each in timings),
        ]

    header = ["Posterior", "d", "Groups", SRMC, *PEERS, "srmc ÷ best peer", "cold"]
    yield from format_table_lines(
        "Each posterior: minimum ESS / seconds, compiled", header, map(format_row, comparisons)
    )
    yield "\n† Not converged."


def format_accuracy(comparisons: list[Comparison], references: dict[str, dict]) -> Iterator[str]:
    def compute_figures(comparison: Comparison, statistic: str) -> list[float]:
        reference = references[comparison.name]
        peer, reported, raw = (
            comparison.compute_accuracy_rate(sampler, source, statistic, reference)
            for sampler, source in ((BEST_PEER, "raw"), (SRMC, "reported"), (SRMC, "raw"))
        )
        return [peer, reported / peer, raw / peer, comparison.compute_accuracy_ceiling(statistic, reference) / peer]

    # A finished run has no "raw" estimates if the reference's names or shapes differ from the program's.
    figures = {
        each.name: [figure for statistic in STATISTICS for figure in compute_figures(each, statistic)]
        for each in comparisons
        if has_converged(references.get(each.name, {}))
        and any("raw" in run for sampler in (SRMC, *PEERS) for run in each.get_runs(sampler))
    }
    if figures:
        figures["Geometric mean"] = np.exp(np.log([*figures.values()]).mean(axis=0))
        columns = BEST_PEER, "reported ÷ peer", "raw draws ÷ peer", "ceiling ÷ peer"
        header = ["Posterior", *(f"{statistic}: {column}" for statistic in STATISTICS for column in columns)]
        rows = [[name, *map(format_number, row)] for name, row in figures.items()]
        yield from format_table_lines("The estimator's gain, for the worst quantity", header, rows)
        yield ACCURACY_METHOD
