"""The `ModelTracer` and the `Parameters` of a `NativeProgram`."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.native import call_log_density, call_native
from srmc.runtime.native_calls import NativeCall
from srmc.targets.backend import DensityBackend
from srmc.targets.data import Data
from srmc.targets.layout import Layout, flatten_with_paths
from srmc.targets.model import Model
from srmc.targets.model_tracer import ModelTracer, UserFunction
from srmc.targets.native_program import NativeProgram
from srmc.targets.parameters import ConstrainFunction, Parameters, constrain_parameter, to_numeric_array
from srmc.targets.schema import VariableSchema
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.transforms.traced import trace_with_leaves
from srmc.types import Array


@dataclass(frozen=True)
class NativeParameters(Parameters):
    program: NativeProgram

    def constrain(
        self,
        flat_position: jax.Array,
        jacobian_names: Container[str] | None = None,
        constrain_function: ConstrainFunction = constrain_parameter,
    ) -> tuple[dict[str, jax.Array], jax.Array | float]:
        if jacobian_names:
            raise InputError("A Stan model has no Jacobian for a `reference`. Omit it, to temper from the default.")
        outputs, leaves = _Outputs.from_program(self.program)
        values = self.program.output_layout.split(outputs(leaves, flat_position))
        return {name: values[name] for name in self.layout.shapes}, 0.0

    def unconstrain(self, values: dict[str, np.ndarray]) -> np.ndarray:
        if values.keys() != self.layout.shapes.keys():
            raise InputError(f"The initial values must be a dict of {', '.join(self.layout.shapes)}.")
        for name, shape in self.layout.shapes.items():
            if values[name].shape != shape:
                raise InputError(f"The initial value of {name} must have shape {shape}, got {values[name].shape}.")
        return self.program.unconstrain(values)

    def sample_flat_position(
        self, default_position: jax.Array, fixed_values: dict[str, jax.Array], key: jax.Array
    ) -> jax.Array:
        return default_position


@dataclass(frozen=True)
class _LogDensity:
    attributes: NativeCall

    def __call__(self, address: jax.Array, position: jax.Array) -> jax.Array:
        return call_log_density(address, position, self.attributes)


@dataclass(frozen=True)
class _Outputs:
    """`NativeProgram.evaluate_outputs` for one traced position, with a counter of 0."""

    size: int
    attributes: NativeCall

    @classmethod
    def from_program(cls, program: NativeProgram) -> tuple[Self, tuple[Array, Array]]:
        """Return the function and its first argument."""
        return cls(program.outputs.output_size, program.attributes), (program.outputs.address, program.output_order)

    def __call__(self, leaves: tuple[Array, Array], position: jax.Array) -> jax.Array:
        address, order = leaves
        return call_native(address, jnp.pad(position, (0, 1)), self.size, self.attributes)[order]


@dataclass(frozen=True)
class NativeTracer(ModelTracer):
    parameters: NativeParameters

    @classmethod
    def from_model(cls, model: Model, dtype: np.dtype) -> Self:
        program = model.log_density
        assert isinstance(program, NativeProgram)
        names = list(program.supports)
        layout, tree_structure = program.output_layout.select(names), dict(zip(names, names, strict=True))
        parameters = NativeParameters(
            tree_structure, layout, program.unconstrained_layout, Layout({}), {}, program.supports, program
        )
        init = {name: to_numeric_array(name, leaf) for name, leaf in flatten_with_paths(model.init)[0].items()}
        position = parameters.unconstrain(init)
        return cls(model, dtype, Data.from_tree(None, dtype), [], parameters, {n: init[n] for n in names}, position)

    def trace_log_density(self) -> tuple[TracedFunction, DensityBackend]:
        program = self.parameters.program
        function, address = _LogDensity(program.attributes), program.log_density.address
        traced = trace_with_leaves(function, address, self.initial_position.astype(self.dtype), is_pure=True)
        return traced, DensityBackend.from_function(traced)

    def trace_outputs(
        self, derived: UserFunction | None, track: UserFunction | None, kept: Iterable[str] | None
    ) -> tuple[TracedFunction, VariableSchema]:
        program = self.parameters.program
        function, leaves = _Outputs.from_program(program)
        traced = trace_with_leaves(function, leaves, self.initial_position.astype(self.dtype), is_pure=True)
        if not (derived or track):
            values = program.output_layout.split(np.zeros(program.output_layout.size))
            return traced, self.collect_outputs(None, None, True, [], values)[1]
        extend_row, schema = self.trace_row_extension(derived, track)
        return trace_function(lambda _, position: extend_row(traced(position)), [], self.position_template), schema

    def _compute_variables(self, data_arrays: list[jax.Array], flat_position: jax.Array) -> dict[str, jax.Array]:
        outputs, leaves = _Outputs.from_program(self.parameters.program)
        return self.parameters.program.output_layout.split(outputs(leaves, flat_position))

    def trace_row_extension(
        self, derived: UserFunction | None, track: UserFunction | None
    ) -> tuple[TracedFunction, VariableSchema]:
        """Trace the map from the program's outputs to those followed by the derived and tracked quantities."""
        layout = self.parameters.program.output_layout
        template = jax.ShapeDtypeStruct((layout.size,), self.dtype)
        return self.trace_outputs_from(lambda _, row: layout.split(row), template, derived, track, True)
