"""Classify the sites of a NumPyro trace, and compute their terms of the log density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.util import sum_rightmost

from srmc.types import Array, Scalar

Site = dict[str, Any]  # A message of NumPyro's effect handlers.
Sites = dict[str, Site]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def has_data(site: Site) -> bool:
    """Return whether `site` has observations. Factors and reparameterizations are marked as observed, but have none."""
    if site["type"] != "sample" or not site["is_observed"]:
        return False
    return not isinstance(unwrap_distribution(site)[-1], dist.Unit | dist.Delta)


def is_factor(site: Site) -> bool:
    return site["type"] == "sample" and isinstance(unwrap_distribution(site)[-1], dist.Unit)


def unwrap_distribution(site: Site) -> list[dist.Distribution]:
    """Return the wrappers that plates and masks added, outermost first, followed by the user's distribution."""
    layers = [site["fn"]]
    while isinstance(layers[-1], dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        layers.append(layers[-1].base_dist)
    return layers


def get_masked_layers(site: Site) -> list[dist.MaskedDistribution]:
    return [layer for layer in unwrap_distribution(site) if isinstance(layer, dist.MaskedDistribution)]


def get_base_constraint(constraint: constraints.Constraint) -> constraints.Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_weighted(site: Site, sites: Sites) -> bool:
    """Return whether the user scaled or masked `site`."""
    return site["scale"] is not None or (bool(get_masked_layers(site)) and not _is_imputation_site(site, sites))


def has_weighted_jacobian(site: Site, sites: Sites) -> bool:
    constraint = get_base_constraint(site["fn"].support)
    has_jacobian = not constraint.is_discrete and not isinstance(constraint, type(constraints.real))
    return has_jacobian and is_weighted(site, sites)


def compute_jacobian_correction(site: Site, factor: Site, sites: Sites) -> jax.Array:
    """Return NumPyro's scaled and masked log Jacobian of `site`, minus the unweighted one that the sampler adds."""
    transform = dist.biject_to(site["fn"].support)
    value = site["value"]
    log_jacobian = transform.log_abs_det_jacobian(transform.inv(value), value)
    log_jacobian = sum_rightmost(log_jacobian, jnp.ndim(log_jacobian) - jnp.ndim(value) + site["fn"].event_dim)
    if _is_imputation_site(site, sites):
        weight = _get_scale(site, sites)
    else:
        weight = factor["fn"].log_prob(factor["value"]) * (1 if factor["scale"] is None else factor["scale"])
    return jnp.sum((weight - 1) * log_jacobian)


def compute_site_log_density(site: Site, sites: Sites) -> jax.Array:
    value = site["value"]
    # NumPyro gives unused `obs_mask` entries a flat, improper density. Their unmasked density integrates to 1 instead.
    distribution = get_masked_layers(site)[0].base_dist if _is_imputation_site(site, sites) else site["fn"]
    terms = distribution.log_prob(value)
    terms = terms if site["scale"] is None else _get_scale(site, sites) * terms
    constraint = get_base_constraint(site["fn"].support)
    if is_latent(site) and constraint.is_discrete and jnp.ndim(getattr(constraint, "upper_bound", 0)):
        # The sampler uses one range for all entries, so the range of each entry is enforced here.
        return jnp.where(constraint.check(value).all(), jnp.sum(terms), -jnp.inf)
    return jnp.sum(terms)


def get_batch_shape(site: Site) -> tuple[int, ...]:
    shape = jnp.shape(site["value"])
    return jnp.broadcast_shapes(site["fn"].batch_shape, shape[: len(shape) - site["fn"].event_dim])


def has_dims(site: Site) -> bool:
    return site["type"] in ("sample", "deterministic") and bool(site.get("cond_indep_stack"))


def get_dims(site: Site) -> list[str | None]:
    """Return the name of the plate of each axis, or None for an axis without one.

    A plate's `dim` counts from the last batch axis. A deterministic site has no event rank, so the lowest rank that
    matches the plate sizes is used.
    """
    shape = jnp.shape(site["value"])
    event_ranks = [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape))
    for event_rank in event_ranks:
        plates = {len(shape) - event_rank + plate.dim: plate for plate in site["cond_indep_stack"]}
        if all(axis >= 0 and shape[axis] == plate.size for axis, plate in plates.items()):
            return [plates[axis].name if axis in plates else None for axis in range(len(shape))]
    return [None] * len(shape)


def _is_imputation_site(site: Site, sites: Sites) -> bool:
    """Return whether `obs_mask` created `site`. Its entries are unused wherever there is an observation."""
    name = site["name"].removesuffix("_unobserved")
    return name != site["name"] and f"{name}_observed" in sites and len(get_masked_layers(site)) == 1


def _get_scale(site: Site, sites: Sites) -> Scalar:
    """Return the log density's weight: 1 for unused `obs_mask` entries, as scaling can make them improper."""
    if site["scale"] is None:
        return 1
    if not _is_imputation_site(site, sites):
        return site["scale"]
    return jnp.where(_get_mask(get_masked_layers(site)[0]), site["scale"], 1)


def _get_mask(distribution: dist.MaskedDistribution) -> Array | bool:
    # The mask has no public accessor, but it is the pytree child other than `base_dist`, unless it is a Python False.
    base = distribution.base_dist
    children = jax.tree.leaves(distribution, is_leaf=lambda node: node is base)
    return next((child for child in children if child is not base), False)
