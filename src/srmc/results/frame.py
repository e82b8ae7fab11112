"""The summary as a DataFrame. This module is imported on first use, since pandas is slow to load."""

import html

import pandas

from srmc.results.rows import shorten_arrays


class Summary(pandas.DataFrame):
    """A DataFrame whose display ends with the diagnostic summary. Operations on it return a base `DataFrame`.

    A long one shortens its arrays, where pandas would hide all the rows in the middle.
    """

    _metadata = ["_names_by_label"]  # noqa: RUF012 (the protocol of pandas)
    _names_by_label: dict[str, str]

    def __repr__(self) -> str:
        frame, footer = self._shorten()
        with pandas.option_context("display.max_rows", None):
            return f"{frame!r}\n{footer}"

    def _repr_html_(self) -> str | None:
        frame, footer = self._shorten()
        with pandas.option_context("display.max_rows", None):
            table = frame._repr_html_()
        return table and f"{table}<pre style='white-space: pre-wrap'>{html.escape(footer)}</pre>"

    def _shorten(self) -> tuple[pandas.DataFrame, str]:
        names = [self._names_by_label.get(label, str(label)) for label in self.index]
        rows, footer = shorten_arrays(names, pandas.get_option("display.max_rows") or None)
        return self.iloc[rows], (footer and f"{footer}\n") + f"\n{self.attrs['verdict']}"


def build_summary(columns: dict, labels: list[str], names: list[str], verdict: str) -> Summary:
    frame = Summary(columns, labels)
    frame._names_by_label, frame.attrs["verdict"] = dict(zip(labels, names, strict=True)), verdict
    return frame
