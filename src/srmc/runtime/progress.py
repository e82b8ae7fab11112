"""The progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class ProgressCallback(Protocol):
    def __call__(self, stage: str, completed: int, total: int | None) -> None: ...


@contextmanager
def show_progress(is_enabled: bool | None) -> Iterator[ProgressCallback]:
    """Yield a callback that updates the bar. With None, a transient bar is shown only in a terminal or notebook."""
    can_show = (sys.stderr is not None and sys.stderr.isatty()) or _is_in_notebook()
    if not (can_show if is_enabled is None else is_enabled):
        yield lambda stage, completed, total: None
        return
    from rich import console, progress

    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=is_enabled is None) as bar:
        task = bar.add_task("Compiling", total=None)
        yield lambda stage, completed, total: bar.update(task, description=stage, completed=completed, total=total)


def _is_in_notebook() -> bool:
    from importlib.util import find_spec

    # Rich renders in a notebook through ipywidgets, and warns without it.
    return "ipykernel" in sys.modules and find_spec("ipywidgets") is not None
