"""Select the quantities that a figure shows. The constants are empirical."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis
from srmc.errors import InputError
from srmc.estimators.mcse import compute_autocorrelation_time
from srmc.results.rows import resolve_names

DEFAULT_PLOT_COUNT, MAX_PLOT_COUNT = 6, 24  # Quantities in one figure.


@dataclass(frozen=True)
class Quantity:
    """One row of the summary."""

    diagnosis: Diagnosis
    index: int  # Among the series of the diagnosis: all outputs, and then the tracked quantities.
    column: int  # Among the stored outputs, or among the tracked quantities.

    @property
    def label(self) -> str:
        return self.diagnosis.inputs.get_label(self.index)

    @property
    def is_tracked(self) -> bool:
        return self.index >= self.diagnosis.inputs.schema.output_layout.size


def select_quantities(diagnosis: Diagnosis, names: str | Iterable[str] | None = None) -> list[Quantity]:
    """Return the named quantities in the summary's order. Of too many, take each name's worst entries round-robin."""
    schema, stored_layout = diagnosis.inputs.schema, diagnosis.inputs.trace.kept_outputs
    stored_indices = schema.output_layout.get_columns(stored_layout.shapes)
    tracked_indices = schema.output_layout.size + np.arange(schema.tracked_layout.size)
    indices = np.r_[stored_indices, tracked_indices]
    layout = diagnosis.inputs.trace.reported_layout
    if names is None:
        groups, max_count = [layout.get_columns([name]) for name in layout.shapes], DEFAULT_PLOT_COUNT
    else:
        groups, max_count = resolve_names(layout, names, "names"), MAX_PLOT_COUNT
    rows = np.unique(np.concatenate(groups))
    if not len(rows):
        raise InputError("There is nothing to plot: the selected arrays are empty.")
    if len(rows) > max_count:
        priorities = _compute_priorities(diagnosis)[indices]
        ranked = [group[np.argsort(-priorities[group], kind="stable")].tolist() for group in groups if len(group)]
        ranked.sort(key=lambda group: -priorities[group[0]])
        interleaved = dict.fromkeys(row for row in chain(*zip_longest(*ranked)) if row is not None)
        rows = np.sort(list(interleaved)[:max_count])
    columns = np.where(rows < stored_layout.size, rows, rows - stored_layout.size)
    return [Quantity(diagnosis, int(index), int(column)) for index, column in zip(indices[rows], columns, strict=True)]


def _compute_priorities(diagnosis: Diagnosis) -> np.ndarray:
    """Rank the series: non-finite first, then heavy-tailed, then by autocorrelation time, and constant last."""
    inputs = diagnosis.inputs
    with np.errstate(all="ignore"):
        priorities = np.nan_to_num(compute_autocorrelation_time(inputs.series))
    priorities[list(inputs.tail_indices)] += inputs.trace.total_step_count
    return np.where(np.isfinite(inputs.series).all((1, 2)), priorities, np.inf)
