"""Convert a PyMC model to a `Model` with a log density in constrained space. The PyMC model is never modified."""

import math
from collections.abc import Callable, Container
from functools import cache, partial
from typing import cast

import jax
import numpy as np
import pymc as pm
import pytensor
from pymc.backends.arviz import find_observations
from pymc.initial_point import make_initial_point_fn
from pymc.logprob import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import constant_fold
from pytensor.graph import Constant, ancestors
from pytensor.tensor import TensorVariable

from srmc.adapters.draws import Draws, flatten_draws, map_draws
from srmc.adapters.pymc_graphs import (
    JaxFunction,
    copy_dims,
    drop_dims,
    find_changed_data,
    freeze_graphs,
    make_input,
    take_snapshot,
)
from srmc.adapters.pymc_missing import has_fixed_total, is_partly_observed, marginalize_missing
from srmc.adapters.pymc_sampling import ForwardSampler
from srmc.adapters.pymc_supports import (
    build_continuous_support,
    build_discrete_support,
    has_default_transform,
    move_inside_supports,
)
from srmc.errors import InputError
from srmc.runtime.callbacks import HostCallback
from srmc.targets.model import Model, ModelOrigin
from srmc.targets.reference import Prior

Substitutions = dict[TensorVariable, TensorVariable]  # From random variables to their values.
NamedGraphs = dict[str, TensorVariable]

BAMBI_ROW_DIM = "__obs__"
CENTERING_TOLERANCE = 1e-6  # Of a column's mean, in its sds. Far above the rounding error of centering.


def convert_pymc_model(model: pm.Model | None) -> Model:
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pm.Model):
        raise InputError(f"from_pymc takes a `pm.Model`, or a call inside its `with` block, got {model!r}.")
    if _has_centered_bambi_design(model):
        raise InputError(
            "This is the PyMC model inside a Bambi model. Bambi has centered its predictors, so its intercept is not "
            "the formula's. Pass the Bambi model itself to `srmc.from_bambi`."
        )
    return convert_variables(model)


def _has_centered_bambi_design(model: pm.Model) -> bool:
    if BAMBI_ROW_DIM not in model.coords:
        return False
    constants = [np.asarray(each.data) for each in ancestors(model.observed_RVs) if isinstance(each, Constant)]
    matrices = [each for each in constants if each.ndim == 2 and len(each) == len(model.coords[BAMBI_ROW_DIM] or ())]
    return any(np.all(np.abs(each.mean(0)) <= CENTERING_TOLERANCE * each.std(0)) for each in matrices)


@pytensor.config.change_flags(cxx="")  # These graphs run too few times to amortize C compilation.
def convert_variables(model: pm.Model, omitted_deterministics: Container[str] = ()) -> Model:
    if not model.free_RVs:
        raise InputError("The model has no unobserved variable, so there is nothing to sample.")
    snapshot = take_snapshot([*model.basic_RVs, *model.deterministics, *model.potentials])
    snapshot |= take_snapshot([model.rvs_to_values[rv] for rv in model.observed_RVs])
    initial_values = make_initial_point_fn(model=model, return_transformed=False)(0)
    inputs = {rv.name: make_input(rv.dtype, np.shape(initial_values[rv.name])) for rv in model.free_RVs}
    data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    values = {rv: copy_dims(inputs[rv.name], rv) for rv in model.free_RVs} | data

    support, marginalized = {}, []
    for rv in model.free_RVs:
        parameters = _substitute_values(rv.owner.inputs, values)
        variable = rv.owner.clone_with_new_inputs(parameters).outputs[rv.index]
        if rv.dtype.startswith("float") and not has_fixed_total(rv):
            support[rv.name] = build_continuous_support(rv.name, variable, model.rvs_to_transforms[rv], inputs)
        elif (discrete := build_discrete_support(rv.name, variable, inputs)) and (
            not discrete.is_count or _is_used(model, rv)
        ):
            support[rv.name] = discrete
        else:
            _require_marginalizable(model, rv)
            marginalized.append(rv)
    latent = [rv for rv in model.free_RVs if rv.name in support]
    inputs = {name: inputs[name] for name in support}
    if not inputs:
        raise InputError("The model has only unbounded discrete variables that nothing depends on. Use `pm.draw`.")

    explicit_names = {rv.name for rv in latent if model.rvs_to_initial_values[rv] is not None}
    init = move_inside_supports(initial_values, support, explicit_names)
    values = {rv: value for rv, value in values.items() if rv not in marginalized}
    placeholders = {rv: initial_values[rv.name] for rv in marginalized if is_partly_observed(rv)}
    terms, imputed = _build_terms(values, placeholders)
    prior = cast(TensorVariable, sum(terms[name].sum() for name in inputs))
    potentials = _substitute_values(model.potentials, values)
    joint = cast(TensorVariable, sum(drop_dims(term).sum() for term in [*terms.values(), *potentials]))
    build_function = partial(
        JaxFunction, inputs, checks_parameters=model.check_bounds, example_inputs=init, snapshot=snapshot
    )
    log_density = build_function({"the log density": joint}, needs_gradient=True)
    log_prior = build_function({"the prior": prior}, needs_gradient=True)

    # A deterministic that depends on a marginalized variable is available only as a prediction.
    dependents = [variable for variable in model.deterministics if set(ancestors([variable])) & set(marginalized)]
    predicted = [*marginalized, *dependents]
    stored_deterministics = [
        variable
        for variable in model.deterministics
        if variable not in predicted and variable.name not in omitted_deterministics
    ]
    derived = build_function(_build_named_graphs(stored_deterministics, values))
    prior_sampler = ForwardSampler({}, _build_named_graphs(latent, data), snapshot)

    @cache
    def build_predictive_sampler(given_names: frozenset[str]) -> ForwardSampler:
        given = {rv: values[rv] for rv in latent if rv.name in given_names}
        graphs = _build_named_graphs([*data, *predicted, *(rv for rv in latent if rv not in given)], given)
        graphs |= imputed if len(given) == len(latent) else {}
        return ForwardSampler({name: inputs[name] for name in inputs if name in given_names}, graphs, snapshot)

    reference = Prior(lambda x: log_prior(x)["the prior"], partial(_sample_prior, prior_sampler, init))
    return Model(
        lambda x: log_density(x)["the log density"],
        init,
        support=support,
        reference=reference if _can_sample_prior(model, latent, prior_sampler) else None,
        derived=derived if stored_deterministics else None,
        dims=dict(model.named_vars_to_dims),
        coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
        observed={name: np.array(value) for name, value in find_observations(model).items()},
        log_likelihood=partial(map_draws, build_function({rv.name: terms[rv.name] for rv in data})) if data else None,
        predict=partial(_sample_predictive, build_predictive_sampler),
        origin=ModelOrigin(
            reference.log_prob, tuple(str(each.name) for each in model.potentials), partial(find_changed_data, snapshot)
        ),
    )


def _is_used(model: pm.Model, variable: TensorVariable) -> bool:
    return variable in ancestors([*(other for other in model.basic_RVs if other is not variable), *model.potentials])


def _require_marginalizable(model: pm.Model, variable: TensorVariable) -> None:
    """Raise `InputError` unless `variable` can be marginalized by omitting its term, as a missing count can."""
    is_used = _is_used(model, variable)
    if has_fixed_total(variable):
        if is_used:
            raise InputError(
                f"The missing entries {variable.name} have a fixed total, so they cannot be sampled, and other "
                "variables depend on them, so they cannot be marginalized. Impute them, or remove that dependence."
            )
    elif is_used or (is_partly_observed(variable) and variable.owner.op.ndim_supp):
        raise InputError(
            f"{variable.name} is discrete, and its range is unknown. Give it bounds with `pm.Truncated`, "
            "or marginalize it."
        )


def _build_terms(values: Substitutions, missing: dict[TensorVariable, np.ndarray]) -> tuple[NamedGraphs, NamedGraphs]:
    """Return the log density of each variable in `values`, and draws of the `missing` entries that have a fixed total.

    `missing` has a placeholder for each marginalized part of a partly observed variable: PyMC needs both parts.
    """
    densities = conditional_logp(values | {rv: rv.type.make_constant(value) for rv, value in missing.items()})
    terms = {str(rv.name): drop_dims(densities[value]) for rv, value in values.items()}
    imputed = {}
    for rv in filter(has_fixed_total, missing):
        observed = rv.owner.outputs[0]
        distribution, mask = _substitute_values(rv.owner.inputs, values)
        mask = constant_fold(freeze_graphs([mask]))[0]
        terms[observed.name], imputed[str(rv.name)] = marginalize_missing(distribution, mask, values[observed])
    return terms, imputed


def _substitute_values(graphs: list[TensorVariable], values: Substitutions) -> list[TensorVariable]:
    return replace_rvs_by_values(graphs, rvs_to_values=values) if graphs else []


def _build_named_graphs(variables: list[TensorVariable], values: Substitutions) -> NamedGraphs:
    return dict(zip((str(variable.name) for variable in variables), _substitute_values(variables, values), strict=True))


def _can_sample_prior(model: pm.Model, latent: list[TensorVariable], sampler: ForwardSampler) -> bool:
    """Return whether PyMC can sample the prior, with draws that follow the prior terms of the log density."""
    # The draws ignore a transform such as `ordered`, and a partly observed vector has one term for all its parts.
    has_default_transforms = all(has_default_transform(rv, model.rvs_to_transforms[rv]) for rv in latent)
    variables = [*latent, *model.observed_RVs]
    if not has_default_transforms or len({rv.owner for rv in variables}) < len(variables):
        return False
    try:
        with np.errstate(all="ignore"):
            prior_values = pm.draw(sampler.outputs, mode="FAST_COMPILE", random_seed=0)
    except Exception:  # A custom sampler can raise anything, and the log density does not need it.
        return False
    return not any(np.isnan(value).any() for value in prior_values)


def _sample_prior(sampler: ForwardSampler, template: Draws, key: jax.Array) -> dict[str, jax.Array]:
    shapes = [jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(float)) for value in template.values()]
    callback = HostCallback(
        lambda key_data: [each[0] for each in sampler.draw_rows({}, 1, np.random.default_rng(key_data)).values()]
    )
    prior_values = callback.call(0, shapes, callback.handle, jax.random.key_data(key))
    return dict(zip(template, prior_values, strict=True))


def _sample_predictive(build_sampler: Callable[[frozenset[str]], ForwardSampler], draws: Draws, seed: int) -> Draws:
    rows, draw_shape = flatten_draws(draws)
    results = build_sampler(frozenset(draws)).draw_rows(rows, math.prod(draw_shape), np.random.default_rng(seed))
    return {name: array.reshape(draw_shape + array.shape[1:]) for name, array in results.items()}
