"""The summary table, as columns and as text."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.diagnostics.run_estimates import EstimateTable
from srmc.estimators import tails
from srmc.estimators.convergence import compute_convergence_statistics
from srmc.estimators.hdi import compute_hdi
from srmc.estimators.marginals import QUANTILES, Quantiles
from srmc.estimators.mcse import Estimate
from srmc.estimators.unseen_mass import apply_error_floors
from srmc.results.rows import resolve_names, shorten_arrays
from srmc.validation import require_in_range

HDI_COLUMNS = "hdi_low", "hdi_high"
# A value is printed to its MCSE, but no finer than the first fraction of its sd, or to the second if that is unknown.
MIN_RESOLUTION, DEFAULT_RESOLUTION = 1e-5, 1e-2
MIN_DECIMALS, MAX_DECIMALS, MAX_FIXED_POINT_VALUE = -4, 7, 1e12  # Outside these, a value is in scientific notation.
MAX_SIGNIFICANT_DECIMALS = 15  # Of float64.


class Table(NamedTuple):
    labels: list[str]
    names: list[str]  # The variable of each row.
    columns: dict[str, np.ndarray]
    quantiles: Quantiles

    def select_rows(self, rows: list[int]) -> Self:
        labels, names = ([column[row] for row in rows] for column in (self.labels, self.names))
        columns = {name: column[rows] for name, column in self.columns.items()}
        return self._replace(labels=labels, names=names, columns=columns)


def adjust_mcse_for_tails(table: EstimateTable, diagnosis: Diagnosis, indices: np.ndarray) -> EstimateTable:
    """Raise the MCSE for heavy tails, or make it NaN if it is unknown. `indices` has each row's quantity."""
    inputs = diagnosis.inputs
    tail_indices = np.array([inputs.tail_indices.get(index, np.inf) for index in indices.tolist()])
    has_variance, tail_variance = tail_indices >= tails.MIN_TAIL_INDEX_FOR_MEAN_MCSE, np.zeros(len(indices))
    for row in np.flatnonzero(has_variance & np.isfinite(tail_indices)):
        tail_variance[row] = tails.extrapolate_tail_variance(inputs.series[indices[row]], tail_indices[row])
    with np.errstate(all="ignore"):
        sd = table["sd"].value
        table = apply_error_floors(table, {"sd": np.sqrt(sd**2 + tail_variance) - sd})
    is_unknown = {name: diagnosis.has_unknown_mcse | (name in ("mean", "sd")) & ~has_variance for name in table}
    return {name: Estimate(value, np.where(is_unknown[name], np.nan, error)) for name, (value, error) in table.items()}


def estimate_stored(diagnosis: Diagnosis, quantiles: Quantiles) -> EstimateTable:
    estimates = diagnosis.inputs.estimates
    return adjust_mcse_for_tails(estimates.estimate_stored(quantiles), diagnosis, estimates.kept_indices)


def estimate_tracked(diagnosis: Diagnosis, quantiles: Quantiles) -> EstimateTable:
    estimates = diagnosis.inputs.estimates
    return adjust_mcse_for_tails(estimates.estimate_tracked(quantiles), diagnosis, estimates.tracked_indices)


def summarize(diagnosis: Diagnosis, quantiles: Quantiles = QUANTILES) -> Table:
    trace, layout = diagnosis.inputs.trace, diagnosis.inputs.trace.reported_layout
    tables = [estimate_stored(diagnosis, quantiles)] if trace.draw_buffer else []
    tables += [estimate_tracked(diagnosis, quantiles)] if trace.tracked_sums else []
    parts = [_build_columns(*pair, quantiles) for pair in zip(tables, _list_series(diagnosis), strict=True)]
    names = [name for name, shape in layout.shapes.items() for _ in range(math.prod(shape))]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Table(layout.get_labels(), names, columns, quantiles)


def parse_quantiles(levels: Iterable[float] | float) -> Quantiles:
    values = list(levels) if isinstance(levels, Iterable) else [levels]
    for level in values:
        require_in_range("Each of quantiles", level, 0, 1)
    return {f"q{100 * level:.10g}": float(level) for level in values}


def add_hdi(table: Table, diagnosis: Diagnosis, probability: float) -> Table:
    require_in_range("hdi_prob", probability, 0, 1)
    ends = np.hstack([compute_hdi(series, probability) for series in _list_series(diagnosis)])
    columns = [*table.columns.items()]
    index = [*table.columns].index("effective_draws")
    return table._replace(columns=dict([*columns[:index], *zip(HDI_COLUMNS, ends, strict=True), *columns[index:]]))


def select_variables(table: Table, diagnosis: Diagnosis, var_names: str | Iterable[str]) -> Table:
    rows = np.concatenate(resolve_names(diagnosis.inputs.trace.reported_layout, var_names, "var_names"))
    return table.select_rows([*dict.fromkeys(rows.tolist())])


def format_cells(table: Table) -> list[list[str]]:
    """The headings, and a line for each quantity. A value has as many digits as its MCSE justifies."""
    hdi_columns = [name for name in HDI_COLUMNS if name in table.columns]
    percentages = [f"{name.removeprefix('q')}%" for name in table.quantiles]
    lines = [["", "mean", "MCSE", "sd", *percentages, *hdi_columns, "ESS", "R-hat"]]
    for index, label in enumerate(table.labels):
        row = {name: float(column[index]) for name, column in table.columns.items()}
        statistics = "mean", "sd", *table.quantiles
        mean, *others = (_format_estimate(row[name], row[f"{name}_error"], row["sd"]) for name in statistics)
        others += [_format_estimate(row[name], math.nan, row["sd"]) for name in hdi_columns]
        mcse, ess = _format_number(row["mean_error"], ".2g"), _format_number(row["effective_draws"], ".0f")
        lines.append([make_printable(label), mean, mcse, *others, ess, _format_number(row["r_hat"], ".3f")])
    return lines


def format_table(table: Table, max_rows: int | None = None) -> str:
    rows, footer = shorten_arrays(table.names, max_rows)
    lines = format_cells(table.select_rows(rows))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines]
    return "\n".join([*text, make_printable(footer)] if footer else text)


def format_run_size(diagnosis: Diagnosis) -> str:
    """The size of the run, and what tempering found."""
    result, trace = diagnosis.inputs.result, diagnosis.inputs.trace
    unit = "gradients" if result.has_gradient else "evaluations"
    text = f"{trace.chain_count} chains × {trace.step_count} draws, {result.gradient_count:,} {unit}"
    if tempering := diagnosis.inputs.tempering:
        text += f"\n{tempering}"
        if not result.findings.may_drop_constants:
            text += "; log evidence {:.4f} ± {:.2g}".format(*tempering.log_evidence)
    return text


def make_printable(label: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in label)


def _list_series(diagnosis: Diagnosis) -> list[np.ndarray]:
    """Those of the stored outputs and of the tracked quantities, if the run has them."""
    inputs, series = diagnosis.inputs, []
    if (records := inputs.trace.get_stored_records()) is not None:
        series.append(inputs.estimates.unwrap_angles(records["outputs"], inputs.estimates.kept_indices))
    return [*series, inputs.records["tracked"]] if inputs.trace.tracked_sums else series


def _build_columns(table: EstimateTable, series: np.ndarray, quantiles: Quantiles) -> dict[str, np.ndarray]:
    columns = {}
    for name in ("mean", "sd", *quantiles):
        columns[name], columns[f"{name}_error"] = table[name]
    bulk_ess, tail_ess, r_hat = compute_convergence_statistics(series)
    return columns | {"effective_draws": bulk_ess, "tail_effective_draws": tail_ess, "r_hat": r_hat}


def _format_number(value: float, specification: str) -> str:
    return "?" if math.isnan(value) else format(value, specification)


def _format_estimate(value: float, mcse: float, sd: float) -> str:
    if mcse == 0 and value.is_integer() and abs(value) < MAX_FIXED_POINT_VALUE:  # A quantile of a discrete quantity.
        return f"{value:z.0f}"
    resolution = max(mcse, MIN_RESOLUTION * sd) if mcse >= 0 else DEFAULT_RESOLUTION * sd
    if not (math.isfinite(value) and 0 < resolution < math.inf):
        return _format_number(value, ".4g")
    decimals = -math.floor(math.log10(resolution))
    if MIN_DECIMALS <= decimals <= MAX_DECIMALS and abs(value) < MAX_FIXED_POINT_VALUE:
        return f"{value:z.{max(decimals, 0)}f}"
    significant_decimals = decimals + math.floor(math.log10(abs(value) or resolution))
    return f"{value:.{min(max(0, significant_decimals), MAX_SIGNIFICANT_DECIMALS)}e}"
