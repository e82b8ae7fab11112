"""One self-contained HTML page about a fit. The constants are choices of layout."""

import base64
import hashlib
import io
import os
import warnings
from html import escape
from importlib import resources

import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.errors import InputError
from srmc.results import html, plots, repellence_summary, report_checks, summary
from srmc.results.html import render_element
from srmc.results.plot_data import compute_plot_range
from srmc.results.plot_selection import select_quantities
from srmc.results.predictions import Predictions
from srmc.runtime.atomic_write import PathLike, require_writable, write_atomically
from srmc.validation import require_path

ROWS_PER_PAGE = 25
BIN_COUNT, MAX_HISTOGRAM_DRAW_COUNT = 16, 1000  # Of the histogram in each row.
HISTOGRAM_HEIGHT = 20  # In SVG units.
BIN_EDGE_MARGIN = 1e-6  # In bins. It puts the maximum in the last bin.


def require_report_path(path: PathLike) -> None:
    require_path(path)
    require_writable(path)
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise InputError(f"The report's path must end in .html, got {path}.")


def write_report(path: PathLike, diagnosis: Diagnosis, table: summary.Table, predictions: Predictions) -> None:
    package_files = resources.files("srmc.results")
    style = package_files.joinpath("report.css").read_text()
    script = package_files.joinpath("report.js").read_text()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    text = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>srmc report</title>
<style>{style}</style>
<main>
{html.render_diagnostics(diagnosis)}
<p class="run-size">{escape(summary.format_run_size(diagnosis))}</p>
<h2>Estimates</h2>
{_render_estimates(diagnosis, table)}
<h2>Plots</h2>
{_render_plots(diagnosis, len(table.labels))}
{_render_model_checks(predictions)}
<h2>Repellence</h2>
{_render_repellence(diagnosis)}
</main>
<script>{script}</script>
</html>
"""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def _render_estimates(diagnosis: Diagnosis, table: summary.Table) -> str:
    """Rows beyond the first page are in a template, which a browser parses but does not lay out."""
    (_, *headings), *lines = summary.format_cells(table)
    stored = diagnosis.inputs.trace.get_stored_records()
    series = [*(() if stored is None else stored["outputs"]), *diagnosis.inputs.records["tracked"]]
    rows = [html.render_row(line, _render_histogram(draws)) for line, draws in zip(lines, series, strict=True)]
    buttons = "".join(f"<th>{render_element('button', name)}</th>" for name in ("name", *headings))
    return f"""<p>MCSE is the Monte Carlo standard error of the mean, and ? marks an unknown value. ESS and R-hat
describe how the chains mix: the MCSE is usually lower than the ESS implies. Click a heading to sort.</p>
<nav{" hidden" * (len(rows) <= ROWS_PER_PAGE)}>
<input type="search" placeholder="Filter by name" aria-label="Filter by name">
<button id="previous">Previous</button> <button id="next">Next</button>
<output>The first {ROWS_PER_PAGE} of {len(rows):,}; the rest need JavaScript</output>
</nav>
<div class="table-container"><table><thead><tr>{buttons}<th>draws</th></tr></thead>
<tbody>{"".join(rows[:ROWS_PER_PAGE])}</tbody></table></div>
<template>{"".join(rows[ROWS_PER_PAGE:])}</template>"""


def _render_histogram(draws: np.ndarray) -> str:
    indices = np.linspace(0, draws.size - 1, min(draws.size, MAX_HISTOGRAM_DRAW_COUNT)).astype(int)
    values = draws.flat[indices].astype(float)
    values = values[np.isfinite(values)]
    if not len(values):
        return "<td></td>"
    with np.errstate(all="ignore"):
        low, high = compute_plot_range(values)
        fractions = (values[(low <= values) & (values <= high)] - low) / (high - low)
        bins = np.nan_to_num(fractions * (BIN_COUNT - BIN_EDGE_MARGIN)).astype(int)
    counts = np.bincount(bins, minlength=BIN_COUNT)
    tops = (HISTOGRAM_HEIGHT - np.ceil(HISTOGRAM_HEIGHT * counts / counts.max())).astype(int)
    outline = "".join(f"V{top}h1" for top in tops.tolist())
    return (
        f'<td><svg viewBox="0 0 {BIN_COUNT} {HISTOGRAM_HEIGHT}" preserveAspectRatio="none">'
        f'<path d="M0 {HISTOGRAM_HEIGHT}{outline}V{HISTOGRAM_HEIGHT}"/></svg></td>'
    )


def _render_plots(diagnosis: Diagnosis, quantity_count: int) -> str:
    quantities = select_quantities(diagnosis)
    parts = []
    if len(quantities) < quantity_count:
        text = f"Of {quantity_count:,} quantities, these mix worst within each name. `fit.plot(names)` shows others."
        parts.append(f"<p>{html.render_message(text)}</p>")
    labels = ", ".join(quantity.label for quantity in quantities)
    figure = plots.draw_panels(plots.Figure(), quantities, plots.COLUMN_TITLES)
    parts.append(_render_image(figure, f"Draws and estimates of {labels}"))
    if plots.select_pair_quantities(quantities):
        parts.append(_render_image(plots.draw_panels(plots.Figure(), quantities, ["pairs"]), f"Pairs of {labels}"))
    return "\n".join(parts)


def _render_model_checks(predictions: Predictions) -> str:
    parts = [
        _render_image(figure, f"The distribution of {name}, observed and in replicates from the posterior predictive")
        for name, figure in report_checks.draw_predictive_checks(predictions)
    ]
    parts += [f"<p>{html.render_message(text)}</p>" for text in report_checks.describe_loo(predictions)]
    return "\n".join(["<h2>Model checks</h2>", *parts]) if parts else ""


def _render_repellence(diagnosis: Diagnosis) -> str:
    parts = [f"<p>{html.render_message(repellence_summary.describe_repellence(diagnosis.inputs.result))}</p>"]
    if score_errors := repellence_summary.compute_score_errors(diagnosis.inputs):
        steps, errors = score_errors
        chain_count = diagnosis.inputs.trace.chain_count
        independent_error = (chain_count * steps[-1]) ** -0.5
        text = (
            "The score has expectation zero, so the error of its sample mean is known. Its final value is "
            f"{errors[-1]:.2g} sd, against {independent_error:.2g} for as many independent draws. Other means improve "
            "to the extent that they correlate with the score. Repellence reduces this error whether or not the "
            "chains have converged, so the diagnostics do not rely on it."
        )
        figure = plots.draw_score_errors(plots.Figure(), steps, errors, chain_count)
        parts += [render_element("p", text), _render_image(figure, "The mean score against the number of draws")]
    return "\n".join(parts)


def _render_image(figure: plots.Figure, description: str) -> str:
    """Embed the figure as SVG. The browser renders its text, so a name may use any script that has a font there."""
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", dpi=110, metadata=dict.fromkeys(["Creator", "Date"]))
    source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'
