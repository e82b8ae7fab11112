"""Select the rows of a summary: by name, and to fit a screen."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from srmc.diagnostics.problems import format_names
from srmc.errors import InputError
from srmc.targets.layout import Layout, has_path_prefix

MAX_LISTED_NAME_COUNT = 20  # In an error message.
MIN_SHOWN_ENTRY_COUNT = 3  # Of an array in a shortened summary.


def convert_to_list(argument: str | Iterable[str]) -> list[str]:
    """Wrap a string or a non-iterable value in a list, so that the caller can validate each item."""
    return list(argument) if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]


def resolve_names(layout: Layout, names: str | Iterable[str], argument_name: str) -> list[np.ndarray]:
    """Return the rows of each variable or entry that `names` selects. A coordinate label precedes an index."""
    rows_by_label = {
        label.replace(", ", ","): row
        for each in (Layout(layout.shapes), layout)
        for row, label in enumerate(each.get_labels())
    }
    groups = []
    # An empty list is reported as an unknown name.
    for requested in convert_to_list(names) or [repr(names)]:
        if matches := [name for name in layout.shapes if has_path_prefix(name, requested)]:
            groups += [layout.get_columns([name]) for name in matches]
        elif (label := str(requested).replace(", ", ",")) in rows_by_label:
            groups.append(np.array([rows_by_label[label]]))
        else:
            listed = ", ".join(list(layout.shapes)[:MAX_LISTED_NAME_COUNT])
            listed += ", ..." if len(layout.shapes) > MAX_LISTED_NAME_COUNT else ""
            example = layout.get_label(layout.size - 1)
            raise InputError(
                f"{argument_name} must be among {listed}, or entries such as {example!r}, got {requested!r}."
            )
    return groups


def shorten_arrays(row_names: Sequence[str], max_rows: int | None) -> tuple[list[int], str]:
    """Return the rows to show, and a line about the others. Each variable keeps its first few rows.

    Args:
        row_names: the variable of each row.
    """
    if max_rows is None or len(row_names) <= max_rows:
        return list(range(len(row_names))), ""
    sizes, limit = Counter(row_names), MIN_SHOWN_ENTRY_COUNT
    while sum(min(size, limit + 1) for size in sizes.values()) <= max_rows:
        limit += 1
    rows, counts = [], Counter[str]()
    for row, name in enumerate(row_names):
        counts[name] += 1
        if counts[name] <= limit:
            rows.append(row)
    shortened = [name for name, size in sizes.items() if size > limit]
    return rows, f"... and {len(row_names) - len(rows):,} more, of {format_names(shortened)}" if shortened else ""
