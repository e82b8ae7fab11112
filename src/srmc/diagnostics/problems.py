"""What a diagnostic summary is made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

MAX_LISTED_NAMES = 5


class _KindAndMessage(NamedTuple):
    kind: str
    message: str


class Problem(_KindAndMessage):
    """Something that may make the results wrong. It unpacks as `(kind, message)`; docs/problems.md lists the kinds.

    Attributes:
        quantities: the labels of the summary's rows that it affects. Empty means all of them.
    """

    quantities: tuple[str, ...]

    def __new__(cls, kind: str, message: str, quantities: Iterable[str] = ()) -> Self:
        problem = super().__new__(cls, kind, message)
        problem.quantities = tuple(quantities)
        return problem


def format_names(names: Sequence[str]) -> str:
    hidden_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {hidden_count:,} more" if hidden_count > 0 else "")


def format_headline(problems: Sequence[Problem]) -> str:
    if not problems:
        return "Diagnostics: no problems found."
    count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
    if all(problem.quantities for problem in problems):
        names = format_names([*dict.fromkeys(name for problem in problems for name in problem.quantities)])
        return f"Diagnostics: {count} found, which only {'affects' if len(problems) == 1 else 'affect'} {names}:"
    return f"Diagnostics: {count} found. Do not rely on these numbers until you have read this:"


def format_diagnostics(problems: Sequence[Problem], notes: Sequence[str] = ()) -> str:
    lines = [*(f"Note: {note}" for note in notes), format_headline(problems)]
    return "\n".join([*lines, *(f"- {problem.kind}: {problem.message}" for problem in problems)])


def split_notes(outcomes: Iterable[Problem | str]) -> tuple[list[Problem], list[str]]:
    """A check yields a `Problem`, or a note as a string."""
    outcomes = list(outcomes)
    return [each for each in outcomes if isinstance(each, Problem)], [
        each for each in outcomes if isinstance(each, str)
    ]
