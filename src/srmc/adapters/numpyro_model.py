"""Convert a NumPyro model to a `Model`, by running it under NumPyro's effect handlers in constrained space."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from srmc.adapters.draws import map_draws
from srmc.adapters.numpyro_sites import (
    Site,
    Sites,
    compute_jacobian_correction,
    compute_site_log_density,
    get_batch_shape,
    get_dims,
    get_masked_layers,
    has_data,
    has_dims,
    has_weighted_jacobian,
    is_factor,
    is_latent,
    is_weighted,
)
from srmc.adapters.numpyro_supports import compute_initial_value, convert_constraint
from srmc.errors import InputError
from srmc.runtime.dtypes import use_dtype
from srmc.targets.layout import map_leaves
from srmc.targets.model import Model, ModelOrigin
from srmc.targets.reference import Prior
from srmc.targets.supports import Support
from srmc.tracing.traced_function import evaluate_function
from srmc.tracing.user_functions import call_user_function
from srmc.types import Array, PyTree, Scalar

Values = dict[str, Array]  # By site name.
JACOBIAN_WEIGHT_NAME = "_{}_jacobian_weight"


class SiteReached(BaseException):
    """Aborts the model. Its argument is the site at which `StopAtSite` stopped."""


class StopAtSite(Messenger):
    """An effect handler that raises `SiteReached` at the sample site `name`, or at the first site if that is None."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name

    def process_message(self, msg: Site) -> None:
        if self.name is None or (msg["type"] == "sample" and msg["name"] == self.name):
            raise SiteReached(msg)


@dataclass(frozen=True)
class BoundModel:
    """A model with its arguments. They stay concrete, as under NumPyro's `MCMC`, so the model may use NumPy on them."""

    model: Callable[..., Any]
    arguments: tuple[tuple[PyTree, ...], dict[str, PyTree]]
    weighted_names: frozenset[str] = frozenset()  # Of the constrained latent sites that are scaled or masked.

    def trace_sites(self, get_value: Callable[[Site], Array | None], key: jax.Array | None = None) -> Sites:
        """Run the model. `get_value` returns the value of a latent site, or None to sample it."""
        args, kwargs = map_leaves(_cast_to_default_dtype, self.arguments)
        substituted = handlers.substitute(
            self.model, substitute_fn=lambda site: get_value(site) if is_latent(site) else None
        )
        seeded = handlers.seed(substituted, 0 if key is None else key)
        try:
            return call_user_function("The model", lambda: handlers.trace(seeded).get_trace(*args, **kwargs))
        except TypeError as error:
            if "float32" in str(error) and "float64" in str(error):
                advice = "Pass any float32 array that it closes over as an argument instead."
                raise InputError(f"The model mixes float32 and float64. {advice}\n{error}") from error
            raise

    def trace_sites_at(self, x: Values, key: jax.Array | None = None) -> Sites:
        """With a `key`, the latent sites that `x` lacks are sampled."""

        def get_value(site: Site) -> jax.Array | None:
            if key is not None and site["name"] not in x:
                return None
            if site["name"] in self.weighted_names:
                # NumPyro adds its log Jacobian as a factor here, so the enclosing handlers scale and mask it.
                numpyro.factor(JACOBIAN_WEIGHT_NAME.format(site["name"]), jnp.ones(site["fn"].batch_shape))
            return jnp.asarray(x[site["name"]], int if site["fn"].support.is_discrete else float)

        return self.trace_sites(get_value, key)

    def compute_log_density(self, x: Values, is_included: Callable[[Site], bool] = lambda site: True) -> Scalar:
        sites = self.trace_sites_at(x)
        factors = {name: sites.pop(JACOBIAN_WEIGHT_NAME.format(name)) for name in self.weighted_names}
        included = [site for site in sites.values() if site["type"] == "sample" and is_included(site)]
        total = sum(compute_site_log_density(site, sites) for site in included)
        correction = sum(compute_jacobian_correction(sites[name], factors[name], sites) for name in sorted(factors))
        return total + correction

    def compute_derived(self, x: Values) -> Values:
        sites = self.trace_sites_at(x)
        return {name: site["value"] for name, site in sites.items() if site["type"] == "deterministic"}

    def sample_prior(self, key: jax.Array) -> Values:
        return _get_latent_values(self.trace_sites(lambda site: None, key))

    def compute_log_likelihood(self, x: Values) -> Values:
        sites = self.trace_sites_at(x)
        return {name: site["fn"].log_prob(site["value"]) for name, site in sites.items() if has_data(site)}

    def sample_predictive(self, x: Values, key: jax.Array) -> Values:
        latent_key, observed_key = jax.random.split(key)
        sites = self.trace_sites_at(x, latent_key)
        observed = {name: site for name, site in sites.items() if has_data(site)}
        return {name: value for name, value in _get_latent_values(sites).items() if name not in x} | {
            name: site["fn"].expand(get_batch_shape(site)).sample(jax.random.fold_in(observed_key, index))
            for index, (name, site) in enumerate(observed.items())
        }

    def build_dependent_support(self, name: str, init: Values, parent_values: Values) -> Support:
        """Return the support of the site `name`, given the values of the sites that precede it."""
        try:
            with StopAtSite(name):
                self.trace_sites_at(init | parent_values)
        except SiteReached as reached:
            return convert_constraint(reached.args[0]["fn"].support)
        raise InputError(f"The site {name} does not occur in every execution of the model.")


def convert_numpyro_model(model: Callable[..., Any], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Model:
    if not callable(model):
        raise InputError(f"from_numpyro takes a model function and then its arguments, got {model!r}.")
    bound_model = BoundModel(model, map_leaves(_copy_argument, (args, kwargs)))
    sites: Sites = {}  # Their values are tracers of a finished trace, so only their shapes are usable.

    def trace_initial_values(_: tuple[()]) -> tuple[Values, tuple[dict[str, Constraint], Values]]:
        sites.update(bound_model.trace_sites(compute_initial_value))
        return _get_latent_values(sites), _get_constraints_and_data(sites)

    with use_dtype(float):
        init, (constraints, observed) = evaluate_function(trace_initial_values, ())
        init = {name: init[name] for name in sites if name in init}  # JAX sorts the keys; restore the model's order.
        _validate_sites(sites, init, observed)
        constraint_parents, observed_parents = _find_dependencies(
            lambda x: _get_constraints_and_data(bound_model.trace_sites_at(x)), init
        )
        support: dict[str, Support | Callable[[Values], Support]] = {}
        for name in init:
            parents = constraint_parents[name]
            if not parents:
                support[name] = convert_constraint(constraints[name])
            elif sites[name]["fn"].support.is_discrete or not parents <= support.keys():
                raise InputError(
                    f"The support of {name} depends on {', '.join(sorted(parents))}. Only a continuous site may have a "
                    "dependent support, and only on preceding sites. Sample a standardized value, and transform it."
                )
            else:
                support[name] = partial(bound_model.build_dependent_support, name, init)
        reference = _build_prior(bound_model, sites)
    weighted_names = frozenset(name for name in init if has_weighted_jacobian(sites[name], sites))
    weighted_model = replace(bound_model, weighted_names=weighted_names)
    has_deterministics = any(site["type"] == "deterministic" for site in sites.values())

    return Model(
        lambda x: weighted_model.compute_log_density(x),
        init,
        support=support,
        reference=reference,
        derived=bound_model.compute_derived if has_deterministics else None,
        dims={name: get_dims(site) for name, site in sites.items() if has_dims(site)},
        observed={name: value for name, value in observed.items() if not observed_parents[name]},
        log_likelihood=partial(map_draws, bound_model.compute_log_likelihood) if observed else None,
        predict=partial(map_draws, bound_model.sample_predictive),
        origin=ModelOrigin(
            log_prior=partial(bound_model.compute_log_density, is_included=is_latent),
            factor_names=tuple(name for name, site in sites.items() if is_factor(site)),
        ),
    )


def _get_latent_values(sites: Sites) -> Values:
    return {name: site["value"] for name, site in sites.items() if is_latent(site)}


def _get_constraints_and_data(sites: Sites) -> tuple[dict[str, Constraint], Values]:
    constraints = {name: site["fn"].support for name, site in sites.items() if is_latent(site)}
    return constraints, {name: jnp.asarray(site["value"]) for name, site in sites.items() if has_data(site)}


def _copy_argument(leaf: PyTree) -> PyTree:
    """Copy an array or table, so that neither later mutation nor JAX's cached copy in another dtype affects it."""
    pandas = sys.modules.get("pandas")
    is_table = pandas is not None and isinstance(leaf, pandas.DataFrame | pandas.Series)
    return leaf.copy() if isinstance(leaf, np.ndarray) or is_table else leaf


def _cast_to_default_dtype(leaf: object) -> object:
    if not isinstance(leaf, np.ndarray | jax.Array) or not jax.dtypes.issubdtype(leaf.dtype, np.floating):
        return leaf
    array = np.asanyarray(leaf).astype(jax.dtypes.canonicalize_dtype(float))
    with jax.ensure_compile_time_eval():
        return jax.device_put(array) if isinstance(leaf, jax.Array) else array


def _validate_sites(sites: Sites, init: Values, observed: Values) -> None:
    if not init:
        raise InputError("The model has no latent `numpyro.sample` site, so there is nothing to sample.")
    for name, site in sites.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise InputError(f"The plate {name} subsamples, but sampling needs all the data. Remove subsample_size.")
        if name in observed and not get_masked_layers(site) and np.isnan(observed[name]).any():
            raise InputError(
                f"The observations of {name} contain NaN. Remove that entry, or replace it and mark it with `obs_mask`."
            )


def _find_dependencies(
    function: Callable[[Values], tuple[Mapping[str, PyTree], ...]], x: Values
) -> list[dict[str, set[str]]]:
    """Return, for each entry of each dict that `function` returns, the keys of `x` on which it depends."""
    closed_jaxpr, output_trees = jax.make_jaxpr(function, return_shape=True)(x)
    output_count = len(closed_jaxpr.jaxpr.outvars)
    input_names = sorted(x)  # JAX flattens a dict in the order of its sorted keys.
    dependencies: list[dict[str, set[str]]] = [{} for _ in output_trees]
    stop = 0
    for parents, output_tree in zip(dependencies, output_trees, strict=True):
        for name in sorted(output_tree):
            start, stop = stop, stop + len(jax.tree.leaves(output_tree[name]))
            parents[name] = set()
            if start < stop:
                used_outputs = [start <= index < stop for index in range(output_count)]
                _, used_inputs = dce_jaxpr(closed_jaxpr.jaxpr, used_outputs)
                parents[name].update(compress(input_names, used_inputs))
    return dependencies


def _build_prior(bound_model: BoundModel, sites: Sites) -> Prior | None:
    """Return the prior, or None if it is improper or its draws do not follow its density."""
    if not any(is_weighted(site, sites) for site in sites.values() if is_latent(site)):
        with suppress(NotImplementedError):
            jax.eval_shape(lambda: bound_model.sample_prior(jax.random.key(0)))
            return Prior(partial(bound_model.compute_log_density, is_included=is_latent), bound_model.sample_prior)
    return None
