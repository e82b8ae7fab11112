"""The report's section on the model: a posterior predictive check, and ArviZ's LOO. The constants are of layout."""

import warnings
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

from srmc.adapters.arviz_data import is_legacy_arviz
from srmc.results import plots
from srmc.results.arviz import build_arviz_data
from srmc.results.predictions import Predictions
from srmc.storage.netcdf import ArvizExtras

REPLICATE_COUNT, MAX_CHECKED_VARIABLE_COUNT = 50, 4


def draw_predictive_checks(predictions: Predictions) -> Iterator[tuple[str, plots.Figure]]:
    """Yield the name of each observed variable with its figure."""
    trace = predictions.trace
    if not (predictions.has_observations and predictions.model and predictions.model.predict):
        return
    stride = max(1, trace.chain_count * (trace.step_count // trace.thin) // REPLICATE_COUNT)
    try:
        replicates, observed = predictions.draw(0, draw_stride=stride), trace.schema.annotations.observed
    except (NotImplementedError, ValueError):  # A custom distribution may have no sampler.
        return
    for name in [name for name in observed if name in replicates and observed[name].size][:MAX_CHECKED_VARIABLE_COUNT]:
        rows = replicates[name].reshape(-1, np.prod(replicates[name].shape[2:], dtype=int))
        yield name, plots.draw_predictive_check(plots.Figure(), name, observed[name].ravel(), rows)


def describe_loo(predictions: Predictions) -> Iterator[str]:
    """Yield a paragraph for each observed variable."""
    if not predictions.has_default_log_likelihood:
        return
    if find_spec("arviz") is None:
        yield "Leave-one-out cross-validation (LOO) needs ArviZ: `pip install arviz`."
        return
    import arviz

    log_likelihood = predictions.compute_log_likelihood()
    data = build_arviz_data(predictions.trace, ArvizExtras(log_likelihood=log_likelihood))
    for name in list(data["log_likelihood"].data_vars)[:MAX_CHECKED_VARIABLE_COUNT]:
        try:
            with warnings.catch_warnings(action="ignore"):  # The paragraph reports what ArviZ warns of.
                loo = arviz.loo(data, var_name=name, pointwise=True)
        except (TypeError, ValueError) as error:  # As for a few draws, or a log likelihood that is constant.
            yield f"ArviZ has no LOO for {name}: {error}"
            continue
        elpd, parameter_count = (loo.elpd_loo, loo.p_loo) if is_legacy_arviz() else (loo.elpd, loo.p)
        unreliable_count = int(np.sum(~(np.asarray(loo.pareto_k) <= loo.good_k)))
        yield (
            f"Leave-one-out cross-validation (LOO) of {name}, by `arviz.loo`: the expected log predictive density is "
            f"{elpd:.1f} ± {loo.se:.1f}, with {parameter_count:.1f} effective parameters. {unreliable_count:,} of "
            f"{np.size(loo.pareto_k):,} observations have a Pareto k above {loo.good_k:.2f}"
            + (", so this estimate is unreliable." if unreliable_count else ".")
        )
