"""What a fit offers ArviZ besides its draws: pointwise log likelihoods, predictions, and the summary."""

from typing import TYPE_CHECKING, Any

import numpy as np

from srmc.adapters.arviz_data import build_inference_data
from srmc.recording.trace import Trace
from srmc.results.predictions import Predictions
from srmc.results.summary import Table
from srmc.storage import netcdf
from srmc.storage.runs import build_arviz_groups

if TYPE_CHECKING:
    import xarray


def build_extras(
    predictions: Predictions,
    table: Table,
    log_likelihood: bool | None = None,
    posterior_predictive: bool = False,
    seed: int | None = None,
) -> netcdf.ArvizExtras:
    trace = predictions.trace
    if log_likelihood is None:
        log_likelihood = predictions.has_default_log_likelihood
    if posterior_predictive:
        predictions.warn_if_stale(None)
    return netcdf.ArvizExtras(
        *trace.schema.annotations,
        log_likelihood=predictions.compute_log_likelihood() if log_likelihood else {},
        posterior_predictive=predictions.draw(seed) if posterior_predictive else {},
        estimates=trace.reported_layout.split(np.array([*table.columns.values()])),
        statistics=[*table.columns],
    )


def build_datatree(trace: Trace, extras: netcdf.ArvizExtras) -> "xarray.DataTree":
    return netcdf.to_datatree(build_arviz_groups(trace), extras).copy(deep=True)


def build_arviz_data(trace: Trace, extras: netcdf.ArvizExtras) -> Any:
    tree = build_datatree(trace, extras)
    return build_inference_data({name: group.to_dataset() for name, group in tree.children.items()})
