"""Marginalization of the missing entries of a partly observed PyMC variable."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pytensor.tensor import TensorVariable

# The entries of each vector have a fixed total, and merging entries gives a distribution of the same family.
_FIXED_TOTAL_FAMILIES = (pm.Multinomial, pm.DirichletMultinomial, pm.Dirichlet)


def is_partly_observed(variable: TensorVariable) -> bool:
    return isinstance(variable.owner.op, PartialObservedRV)


def has_fixed_total(variable: TensorVariable) -> bool:
    """Return whether `variable` is part of a vector whose missing entries cannot be updated one at a time."""
    return is_partly_observed(variable) and _find_family(variable.owner.inputs[0]) is not None


def marginalize_missing(
    distribution: TensorVariable, mask: np.ndarray, observed: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Return the log density of each vector's `observed` entries, and a conditional draw of the entries in `mask`."""
    family = _find_family(distribution)
    assert family is not None
    *totals, weights = distribution.owner.op.dist_params(distribution.owner)
    batch_shape, mask = mask.shape[:-1], mask.reshape(-1, mask.shape[-1])
    totals = [pt.broadcast_to(total, batch_shape).ravel().astype("int64") for total in totals]  # Empty for Dirichlet.
    weights = pt.broadcast_to(weights, (*batch_shape, mask.shape[1])).reshape(mask.shape)
    values = pt.zeros(mask.shape, distribution.dtype)[np.nonzero(~mask)].set(observed)
    remainders = (totals[0] if totals else 1) - values.sum(-1)

    log_density, imputed_values = pt.zeros(len(mask)), values
    missing_counts = mask.sum(-1)
    for missing_count in np.unique(missing_counts):
        rows = np.flatnonzero(missing_counts == missing_count)
        observed_index, missing_index = (
            (rows[:, None], np.nonzero(selected)[1].reshape(len(rows), -1)) for selected in (~mask[rows], mask[rows])
        )
        merged_values, merged_weights = values[observed_index], weights[observed_index]
        if missing_count:
            missing_weights = weights[missing_index]
            merged_values = pt.concatenate([merged_values, remainders[rows, None]], -1)
            merged_weights = pt.concatenate([merged_weights, missing_weights.sum(-1, keepdims=True)], -1)
            imputed_values = imputed_values[missing_index].set(
                _split_remainders(family, remainders[rows], missing_weights)
            )
        merged = family.dist(*(total[rows] for total in totals), merged_weights)
        log_density = log_density[rows].set(pm.logp(merged, merged_values))
    return log_density, imputed_values[np.nonzero(mask)]


def _find_family(distribution: TensorVariable) -> type[pm.Distribution] | None:
    return next((family for family in _FIXED_TOTAL_FAMILIES if isinstance(distribution.owner.op, family)), None)


def _split_remainders(
    family: type[pm.Distribution], remainders: TensorVariable, weights: TensorVariable
) -> TensorVariable:
    if family is pm.Dirichlet:
        return remainders[:, None] * family.dist(weights)
    if family is pm.Multinomial:
        weights = pt.maximum(weights, np.finfo(weights.dtype).tiny)  # All weights may be 0 if the remainder is 0.
        weights = weights / weights.sum(-1, keepdims=True)
    return family.dist(remainders, weights)
