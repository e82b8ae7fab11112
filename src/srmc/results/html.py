"""A fit as HTML, for a notebook and for the report. All text is escaped here."""

import re
from collections.abc import Iterable
from html import escape

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.diagnostics.problems import format_headline
from srmc.results import summary
from srmc.results.rows import shorten_arrays

SUCCESS_COLOR, WARNING_COLOR = "#2e9e5b", "#d62728"


def render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def render_message(text: str) -> str:
    """Render the parts of `text` in backticks as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def render_diagnostics(diagnosis: Diagnosis) -> str:
    """Render the problems and notes. The style is inline, because notebooks may drop style sheets."""
    items = [f"<li>{render_element('b', kind)}: {render_message(message)}</li>" for kind, message in diagnosis.problems]
    items += [f"<li>Note: {render_message(note)}</li>" for note in diagnosis.notes]
    item_list = f"<ul>{''.join(items)}</ul>" if items else ""
    color = WARNING_COLOR if diagnosis.problems else SUCCESS_COLOR
    return (
        f'<div class="diagnostics" style="border-left: 5px solid {color}; background: {color}18; padding: .6em 1em">'
        f"{render_element('strong', format_headline(diagnosis.problems))}{item_list}</div>"
    )


def render_row(cells: Iterable[str], extra_html: str = "") -> str:
    """Render a table row. `extra_html` is appended without escaping."""
    label, *values = cells
    data_cells = "".join(render_element("td", value) for value in values)
    return f"<tr>{render_element('th', label)}{data_cells}{extra_html}</tr>"


def render_for_notebook(diagnosis: Diagnosis, table: summary.Table, max_rows: int) -> str:
    rows, omitted = shorten_arrays(table.names, max_rows)
    headings, *lines = summary.format_cells(table.select_rows(rows))
    footer = render_element("p", f"{omitted}, in fit.summary()") if omitted else ""
    # These classes stop MathJax 2 and 3 from typesetting names that contain dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{render_diagnostics(diagnosis)}'
        f"<table><thead><tr>{''.join(render_element('th', heading) for heading in headings)}</tr></thead>"
        f"<tbody>{''.join(map(render_row, lines))}</tbody></table>{footer}"
        f"{render_element('p', summary.format_run_size(diagnosis))}</div>"
    )
