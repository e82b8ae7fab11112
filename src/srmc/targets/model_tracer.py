"""Tracing of a `Model`'s functions as functions of the flat position, from which a `Target` is constructed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.backend import DensityBackend
from srmc.targets.data import Data
from srmc.targets.layout import Layout, build_layout, flatten_with_paths, has_path_prefix, unflatten_from_paths
from srmc.targets.model import Model
from srmc.targets.numpy_functions import NumpyFunction, runs_without_jax, try_tracing
from srmc.targets.outputs import concatenate_arrays, flatten_derived, flatten_result, to_scalar_log_density
from srmc.targets.parameters import ConstrainFunction, Parameters, constrain_parameter, to_numeric_array
from srmc.targets.schema import Annotations, VariableSchema
from srmc.targets.singular_extrapolation import DepthLimits, extrapolate_log_density
from srmc.targets.supports import MAX_CATEGORY_COUNT, Support
from srmc.tracing.traced_function import TracedFunction, evaluate_function, trace_function, trace_with_metadata
from srmc.tracing.user_functions import accepts_argument_count, call_user_function
from srmc.types import Array, PyTree

# Discrete parameters that are not kept are still recorded for the diagnostics, up to this size of their one-hot
# arrays. Empirical.
RECORDED_ONE_HOT_MAX_ELEMENTS = 4096

UserFunction = Callable[..., PyTree]
# Maps the data and one array to the parameters and the model's own derived quantities.
VariableFunction = Callable[[list[jax.Array], jax.Array], dict[str, jax.Array]]


@dataclass(frozen=True)
class ModelTracer:
    """A model with validated inputs. Create and use it inside `use_dtype(dtype)`."""

    model: Model
    dtype: np.dtype
    data: Data
    data_arrays: list[jax.Array]  # `data.traced`, on the device.
    parameters: Parameters
    init: dict[str, np.ndarray]
    initial_position: np.ndarray

    @classmethod
    def from_model(cls, model: Model, dtype: np.dtype) -> Self:
        data = Data.from_tree(model.data, dtype)
        leaves, tree_structure = flatten_with_paths(model.init)
        init = {name: to_numeric_array(name, leaf) for name, leaf in leaves.items()}
        _check_log_density_signature(model.log_density, data.is_present)
        parameters = Parameters.from_init(tree_structure, init, model.support)
        if parameters.counts and dtype != np.float64:
            names = ", ".join(parameters.counts)
            raise InputError(f'Integers of over {MAX_CATEGORY_COUNT:,} values need dtype="float64": {names}.')
        initial_position = parameters.unconstrain(init)
        data_arrays = jax.device_put(list(data.traced.values()))
        return cls(model, dtype, data, data_arrays, parameters, init, initial_position)

    @property
    def position_template(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.initial_position.shape, self.dtype)

    def trace_log_density(self) -> tuple[TracedFunction, DensityBackend]:
        """Trace the log density, Jacobian included, and detect its backend from the graph."""
        traced = trace_function(self._compute_log_density, self.data_arrays, self.position_template)
        backend = DensityBackend.from_function(traced)
        return self.trace_for_backend(backend) if backend.runs_on_host else traced, backend

    def trace_for_backend(self, backend: DensityBackend, limits: DepthLimits | None = None) -> TracedFunction:
        """Trace the log density as `backend` requires, and extrapolate it beyond any `limits`."""
        compute = self._compute_clipped_log_density if backend.runs_on_host else self._compute_log_density

        def compute_log_density(data_arrays: list[jax.Array], flat_position: jax.Array) -> jax.Array:
            if not backend.has_gradient:
                flat_position = jax.lax.stop_gradient(flat_position)
            if limits is None:
                return compute(data_arrays, flat_position)
            return extrapolate_log_density(partial(compute, data_arrays), self.parameters, limits, flat_position)

        return trace_function(compute_log_density, self.data_arrays, self.position_template)

    def trace_arguments(self, limits: DepthLimits | None) -> TracedFunction:
        """Trace one row for a `BatchDensity`: the log Jacobian, whether it is beyond `limits`, and the parameters."""

        def compute_row(_: list[jax.Array], flat_position: jax.Array) -> jax.Array:
            values, log_jacobian = self.parameters.constrain(flat_position, constrain_function=_constrain_and_clip)
            is_beyond = limits is not None and (jnp.stack([-flat_position, flat_position]) > limits.rounding).any()
            scalars = jnp.asarray(log_jacobian), jnp.asarray(is_beyond)
            return concatenate_arrays([*scalars, *(values[name] for name in self.init)], self.dtype)

        return trace_function(compute_row, [], self.position_template)

    def make_traceable(self, label: str, function: UserFunction) -> UserFunction:
        """Return `derived` or `track`, or a callback of it if JAX cannot trace it."""
        check_signature(label, function, self.data.is_present)

        def apply_function(data_arrays: list[jax.Array], flat_position: jax.Array) -> dict[str, jax.Array]:
            values = self._compute_variables(data_arrays, flat_position)
            return flatten_result(label, self._call_function(label, function, values, data_arrays))[0]

        if try_tracing(lambda: trace_function(apply_function, self.data_arrays, self.position_template)):
            return function
        position = self.initial_position.astype(self.dtype)
        example = self._build_draw(evaluate_function(partial(self._compute_variables, self.data_arrays), position))
        return NumpyFunction(label, self._bind_data(function), example, self.dtype)

    def verify_trace(
        self,
        label: str,
        function: UserFunction,
        schema: VariableSchema,
        compute_rows: Callable[[], np.ndarray],
    ) -> UserFunction:
        """Return `function`, or a callback of it if it runs in NumPy, with other results than in `compute_rows()`."""
        outputs, bound = schema.output_layout, self._bind_data(function)
        if isinstance(function, NumpyFunction) or not self.init.keys() <= outputs.shapes.keys():
            return function
        names = jax.eval_shape(self._compute_variables, self.data_arrays, self.position_template).keys()

        def build_draw(row: np.ndarray) -> PyTree:
            return self._build_draw(schema.cast_outputs({n: v for n, v in outputs.split(row).items() if n in names}))

        initial = {name: np.ones(outputs.shapes[name]) for name in names} | self.init
        if not runs_without_jax(bound, self._build_draw(schema.cast_outputs(initial))):
            return function
        rows = compute_rows()
        host = NumpyFunction(label, bound, build_draw(rows[0]), self.dtype)
        columns = outputs.get_columns(host.layout.shapes) if label == "derived" else slice(outputs.size, None)
        return function if host.matches_rows([*map(build_draw, rows)], rows[:, columns]) else host

    def _bind_data(self, function: UserFunction) -> UserFunction:
        data = [self.data.rebuild([*self.data.traced.values()])] * (self.data.is_present and expects_data(function))
        return lambda draw: function(draw, *data)

    def trace_outputs(
        self, derived: UserFunction | None, track: UserFunction | None, kept: Iterable[str] | None
    ) -> tuple[TracedFunction, VariableSchema]:
        """Trace the row of parameters, derived and tracked quantities, and return it with its schema."""
        records_parameters = self._should_record_parameters(kept)
        return self.trace_outputs_from(
            self._compute_variables, self.position_template, derived, track, records_parameters
        )

    def trace_outputs_from(
        self,
        compute_variables: VariableFunction,
        template: jax.ShapeDtypeStruct,
        derived: UserFunction | None,
        track: UserFunction | None,
        records_parameters: bool,
    ) -> tuple[TracedFunction, VariableSchema]:
        """`trace_outputs`, as a function of the argument of `compute_variables`."""

        def compute_outputs(data_arrays: list[jax.Array], argument: jax.Array) -> tuple[jax.Array, VariableSchema]:
            values = compute_variables(data_arrays, argument)
            arrays, schema = self.collect_outputs(derived, track, records_parameters, data_arrays, values)
            return concatenate_arrays(arrays, self.dtype), schema

        return trace_with_metadata(compute_outputs, self.data_arrays, template)

    def _should_record_parameters(self, kept: Iterable[str] | None) -> bool:
        if kept is None or any(has_path_prefix(name, prefix) for prefix in kept for name in self.init):
            return True
        has_continuous = self.parameters.unconstrained_layout.size > 0
        return has_continuous or self.parameters.discrete_layout.size <= RECORDED_ONE_HOT_MAX_ELEMENTS

    def _build_draw(self, values: Mapping[str, Array]) -> PyTree:
        """The pytree of `values`. A dict also gets the values that are not parameters."""
        tree = unflatten_from_paths(self.parameters.tree_structure, values)
        others = {name: value for name, value in values.items() if name not in self.init}
        return tree | others if isinstance(tree, dict) else tree

    def _call_function(
        self, label: str, function: UserFunction, values: dict[str, jax.Array], data_arrays: list[jax.Array]
    ) -> PyTree:
        tree = self._build_draw(values)
        if self.data.is_present and (function is self.model.log_density or expects_data(function)):
            return call_user_function(label, function, tree, self.data.rebuild(data_arrays))
        return call_user_function(label, function, tree)

    def _compute_log_density(
        self,
        data_arrays: list[jax.Array],
        flat_position: jax.Array,
        constrain_function: ConstrainFunction = constrain_parameter,
    ) -> jax.Array:
        values, log_jacobian = self.parameters.constrain(flat_position, constrain_function=constrain_function)
        result = self._call_function("The log density", self.model.log_density, values, data_arrays)
        return (to_scalar_log_density(result) + log_jacobian).astype(self.dtype)

    def _compute_clipped_log_density(
        self,
        data_arrays: list[jax.Array],
        flat_position: jax.Array,
        constrain_function: ConstrainFunction = constrain_parameter,
    ) -> jax.Array:
        return self._compute_log_density(
            data_arrays, flat_position, partial(_constrain_and_clip, constrain_function=constrain_function)
        )

    def _compute_variables(self, data_arrays: list[jax.Array], flat_position: jax.Array) -> dict[str, jax.Array]:
        values = self.parameters.compute_draw(flat_position)
        if not self.model.derived:
            return values
        result = self._call_function("derived", self.model.derived, values, data_arrays)
        return values | flatten_result("derived", result)[0]

    def collect_outputs(
        self,
        derived: UserFunction | None,
        track: UserFunction | None,
        records_parameters: bool,
        data_arrays: list[jax.Array],
        values: dict[str, jax.Array],
    ) -> tuple[list[jax.Array], VariableSchema]:
        derived_values = {name: value for name, value in values.items() if name not in self.init}
        if derived:
            derived_values |= flatten_derived(self._call_function("derived", derived, values, data_arrays), values)
        track_result = self._call_function("track", track, values, data_arrays) if track else None
        tracked_values, tracked_tree_structure = flatten_result("track", track_result)
        parameter_values = {name: values[name] for name in self.init} if records_parameters else {}
        outputs = parameter_values | derived_values
        schema = VariableSchema(
            unconstrained_layout=self.parameters.unconstrained_layout,
            discrete_layout=self.parameters.discrete_layout if records_parameters else Layout({}),
            output_layout=build_layout(outputs),
            tracked_layout=build_layout(tracked_values),
            tree_structure=self.parameters.tree_structure,
            tracked_tree_structure=tracked_tree_structure,
            derived_dtypes={name: str(value.dtype) for name, value in derived_values.items()},
            supports=self.parameters.supports,
            annotations=Annotations.from_model(self.model, build_layout(outputs).shapes),
        )
        return [*outputs.values(), *tracked_values.values()], schema


def _constrain_and_clip(
    name: str, support: Support, unconstrained: jax.Array, constrain_function: ConstrainFunction = constrain_parameter
) -> tuple[jax.Array, jax.Array | float]:
    """Keep the value off its bounds, where code outside JAX may raise an exception instead of returning NaN."""
    value, log_jacobian = constrain_function(name, support, unconstrained)
    return support.clip_to_interior(value), log_jacobian


def expects_data(function: UserFunction) -> bool:
    """Whether `function` requires a second argument, or has an optional one named `data`."""
    if not accepts_argument_count(function, 1):
        return True
    variable_names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return accepts_argument_count(function, 2) and variable_names[1:2] == ("data",)


def check_signature(label: str, function: UserFunction, has_data: bool) -> None:
    if not (accepts_argument_count(function, 1) or (has_data and accepts_argument_count(function, 2))):
        raise InputError(f"{label} must be a function `f(x)`, or `f(x, data)` if `data=` is passed.")


def _check_log_density_signature(log_density: object, has_data: bool) -> None:
    if not callable(log_density):
        raise InputError(f"The target must be a function that returns a log density, got {log_density!r}.")
    if has_data and not accepts_argument_count(log_density, 2):
        raise InputError("`data=` was passed, so the log density must accept it: `def log_density(x, data)`.")
    if not has_data and not accepts_argument_count(log_density, 1):
        raise InputError("The log density must be `log_density(x)`, or `log_density(x, data)` if `data=` is passed.")
