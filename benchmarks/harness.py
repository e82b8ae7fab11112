"""Command-line options, subprocesses and Markdown tables for the benchmarks."""

import argparse
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.


def build_argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small for conclusions")
    return parser


def run_in_subprocess(function: Callable, *arguments):
    with ProcessPoolExecutor(1, SPAWN_CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def format_counts(outcomes: Iterable[str] | Mapping[str, int]) -> str:
    return "; ".join(f"{outcome} ({count})" for outcome, count in Counter(outcomes).most_common())


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def format_table_lines(title: str, header: list[str], rows: Iterable[Iterable]) -> Iterator[str]:
    yield f"\n### {title}\n"
    for cells in chain([header, ["---"] * len(header)], rows):
        yield "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def print_table(title: str, header: list[str], rows: Iterable[Iterable]) -> None:
    """Print a Markdown table, flushing each row as soon as it is computed."""
    for line in format_table_lines(title, header, rows):
        print(line, flush=True)
