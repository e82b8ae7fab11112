"""Convert a Bambi model to a `Model` whose parameters are those that Bambi reports.

Bambi's PyMC model has an intercept for centered predictors, and standardized offsets for its group effects. Here those
are only the unconstrained coordinates: a parameter's support shifts or scales them, given the other parameters.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import bambi
import formulae
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pymc as pm
import xarray
from pytensor.graph import ancestors

from srmc.adapters.arviz_data import build_inference_data
from srmc.adapters.draws import Draws, map_draws
from srmc.adapters.pymc_model import BAMBI_ROW_DIM, convert_variables
from srmc.errors import InputError
from srmc.targets.model import Model
from srmc.targets.reference import Prior
from srmc.targets.supports import Support
from srmc.types import Array, Scalar

Values = dict[str, Any]  # Arrays by name, of one draw.
GROUP_DIM_SUFFIX = "__factor_dim"


@dataclass(frozen=True)
class AffineSupport(Support):
    """The values of `base`, scaled and then shifted."""

    base: Support
    shift: Scalar
    scale: Scalar

    @property
    def has_log_coordinates(self) -> bool:
        return self.base.has_log_coordinates

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        value, log_jacobian = self.base.constrain(unconstrained)
        return value * self.scale + self.shift, log_jacobian + jnp.log(self.scale).sum()

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        return self.base.unconstrain((value - self.shift) / self.scale)  # type: ignore[arg-type]


class _Parameter(NamedTuple):
    """A parameter is a transposed variable of the PyMC model, times any scale, minus a sum over other parameters."""

    variable_name: str
    shape: tuple[int, ...]  # Of that variable.
    axes: tuple[int, ...]
    scale_name: str | None
    predictor_means: dict[str, np.ndarray]  # By the name of their coefficients.

    def compute_shift(self, x: Values) -> Scalar:
        means = self.predictor_means.items()
        return -sum((x[name].reshape(len(mean), -1).T @ mean).reshape(self.shape) for name, mean in means)

    def compute_scale(self, x: Values) -> Scalar:
        return (x[self.scale_name] * np.ones(self.shape)).transpose(self.axes) if self.scale_name else 1.0


class _Parameters(dict[str, _Parameter]):
    """Scales and coefficients are the same in both models."""

    def from_variables(self, variables: Values) -> Values:
        return {
            name: variables[each.variable_name].transpose(each.axes) * each.compute_scale(variables)
            + each.compute_shift(variables)
            for name, each in self.items()
        }

    def to_variables(self, x: Values) -> Values:
        return {
            each.variable_name: ((x[name] - each.compute_shift(x)) / each.compute_scale(x)).transpose(
                [each.axes.index(axis) for axis in range(len(each.axes))]
            )
            for name, each in self.items()
        }

    def convert_density(self, log_density: Callable[[Values], Array], x: Values) -> Array:
        log_jacobian = sum(jnp.log(each.compute_scale(x)).sum() for each in self.values() if each.scale_name)
        return log_density(self.to_variables(x)) - log_jacobian

    def call_on_variables(self, function: Callable[..., Draws], draws: Draws, *arguments: int) -> Draws:
        return function(map_draws(self.to_variables, draws), *arguments)


def convert_bambi_model(model: bambi.Model) -> Model:
    if not isinstance(model, bambi.Model):
        raise InputError(f"from_bambi takes a `bambi.Model`, got {model!r:.200}.")
    if not model.built:
        model.build()
    pymc_model = model.backend.model
    dims, effects = pymc_model.named_vars_to_dims, _find_scaled_effects(pymc_model)
    row_names = [name for name in dims if BAMBI_ROW_DIM in dims[name]]
    inner = convert_variables(pymc_model, [*row_names, *(name for name, _ in effects.values())])
    response = np.asarray(_get_response_term(model).data, float)
    if pymc_model.observed_RVs[0].dtype.startswith("int") and np.any(response.reshape(len(response), -1)[:, 0] % 1):
        raise InputError(f"The family {model.family.name} needs an integer response. PyMC would truncate this one.")
    parameters, intercepts = _Parameters(), _find_predictor_means(model)
    for variable_name, value in inner.init.items():
        name, scale_name = effects.get(variable_name, (variable_name, None))
        axes = _order_axes(dims.get(name, [None] * value.ndim), list(pymc_model.coords))
        parameters[name] = _Parameter(variable_name, value.shape, axes, scale_name, intercepts.get(name, {}))

    def build_support(parameter: _Parameter) -> Support | Callable[[Values], Support]:
        base = inner.support[parameter.variable_name]
        if not (parameter.scale_name or parameter.predictor_means):
            return base
        return lambda x: AffineSupport(base, parameter.compute_shift(x), parameter.compute_scale(x))

    assert inner.log_likelihood and inner.predict and inner.origin.log_prior
    log_prior, derived = partial(parameters.convert_density, inner.origin.log_prior), inner.derived
    converted = replace(
        inner,
        log_density=lambda x: parameters.convert_density(inner.log_density, x),
        init=parameters.from_variables(inner.init),
        support={name: build_support(each) for name, each in parameters.items()},
        reference=inner.reference
        and Prior(log_prior, lambda key: parameters.from_variables(inner.reference.sample(key))),
        derived=derived and (lambda x: derived(parameters.to_variables(x))),
        dims=dims
        | {name: [dims[name][axis] for axis in each.axes] for name, each in parameters.items() if name in dims},
        log_likelihood=partial(parameters.call_on_variables, inner.log_likelihood),
        predict=partial(parameters.call_on_variables, inner.predict),
    )
    with_table = partial(_bind_table, model, converted)
    return replace(
        converted, origin=replace(inner.origin, log_prior=log_prior, table=model.data, with_table=with_table)
    )


def _get_response_term(model: bambi.Model) -> Any:
    return model.response_term if hasattr(model, "response_term") else model.response_component.term  # As in 0.17.


def _find_scaled_effects(model: pm.Model) -> dict[str, tuple[str, str]]:
    """By the name of an offset: the group effect that is its product with a scale, and that scale."""
    effects, variables = {}, model.free_RVs
    for effect in model.deterministics:
        parents = {each.name: each for each in ancestors([effect], variables) if each in variables}
        if (offset := parents.pop(f"{effect.name}_offset", None)) is not None and len(parents) == 1:
            (scale,) = parents.values()
            effects[str(offset.name)] = str(effect.name), str(scale.name)
    return effects


def _find_predictor_means(model: bambi.Model) -> dict[str, dict[str, np.ndarray]]:
    """By the name of each intercept whose predictors are centered: the column means of each term."""
    components = model.backend.distributional_components.values()
    return {
        component.intercept_term.alias or component.intercept_term.name: {
            term.alias or term.name: np.atleast_1d(np.mean(term.data, 0, float))
            for term in component.common_terms.values()
        }
        for component in (each.component for each in components if each.design_matrix_without_intercept is not None)
    }


def _order_axes(dims: list[str], all_dims: list[str]) -> tuple[int, ...]:
    """Bambi's predictions need the group on the last axis, and the other axes of an effect in the model's order."""
    axes = range(len(dims))
    if not any(str(dim).endswith(GROUP_DIM_SUFFIX) for dim in dims):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (dims[axis].endswith(GROUP_DIM_SUFFIX), all_dims.index(dims[axis]))))


def _bind_table(model: bambi.Model, converted: Model, table: pandas.DataFrame) -> Model:
    """Bambi itself evaluates new rows, since its terms hold the knots, scales and levels of the fitted data."""

    def compute_group(group: str, method: Callable[..., Any], draws: Draws, **options: Any) -> Draws:
        draws = draws | (map_draws(converted.derived, draws) if converted.derived else {})
        dims, coords = converted.dims or {}, converted.coords or {}
        posterior = xarray.Dataset(
            {name: (("chain", "draw", *dims.get(name, ())), array) for name, array in draws.items()}
        )
        labels = {dim: list(coords.get(str(dim), range(size))) for dim, size in posterior.sizes.items()}
        data = build_inference_data({"posterior": posterior.assign_coords(labels)})
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            method(data, data=table, **options)
        return {name: array.to_numpy() for name, array in data[group].data_vars.items()}

    def compute_log_likelihood(draws: Draws) -> Draws:
        ((name, observed),) = (converted.observed or {}).items()
        levels = (converted.coords or {}).get(f"{name}_dim")
        response = formulae.model_description(model.formula.main).response
        if response.term.name.startswith(("censored(", "truncated(", "weighted(")):
            raise InputError(f"Bambi has no log likelihood of new rows for the response {response.term.name}.")
        column = min(response.var_names)
        is_binary_text = model.family.name == "bernoulli" and not pandas.api.types.is_numeric_dtype(model.data[column])
        if not is_binary_text and (levels is None or observed.ndim > 1):
            return compute_group("log_likelihood", model.compute_log_likelihood, draws)
        # Bambi would encode these responses by the levels of the new rows.
        values = table[column].astype(str).to_numpy()
        if unknown := set(values) - set(model.data[column].astype(str)):
            raise InputError(f"The fitted data have no level {min(unknown)!r} of {column}.")
        component = model.backend.distributional_components[model.family.likelihood.parent].component
        probabilities = compute_group("posterior", model.predict, draws)[component.alias or component.name]
        if levels is None:
            is_success = values == str(_get_response_term(model).success)
            return {name: np.log(np.where(is_success, probabilities, 1 - probabilities))}
        codes = [*map([*map(str, levels)].index, values)]
        return {name: np.log(probabilities[:, :, np.arange(len(codes)), codes])}

    return replace(
        converted,
        predict=lambda draws, seed: compute_group(
            "posterior_predictive", model.predict, draws, kind="response", random_seed=seed
        ),
        log_likelihood=compute_log_likelihood,
        origin=replace(converted.origin, table=table),
    )
