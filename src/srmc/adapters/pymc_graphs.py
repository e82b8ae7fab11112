"""PyTensor graphs with their data as constants, and as JAX functions of a dict of named arrays."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes
from pytensor.compile import SharedVariable
from pytensor.compile.mode import JAX
from pytensor.graph import FunctionGraph, ancestors, clone_replace
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from srmc.adapters.pymc_callbacks import CallbackFunction
from srmc.adapters.pymc_dispatch import use_jax_dispatch
from srmc.errors import InputError
from srmc.types import Array


def make_input(dtype: str, shape: tuple[int, ...]) -> TensorVariable:
    """Return a symbolic input. It has no name, since PyTensor parses a name as a dtype and as a Python identifier."""
    return pt.TensorType(dtype, shape)()


def drop_dims(variable: TensorVariable) -> TensorVariable:
    """Return a `pymc.dims` variable as a plain tensor, and any other variable unchanged."""
    return variable.values if hasattr(variable.type, "dims") else variable  # type: ignore[attr-defined]


def copy_dims(tensor: TensorVariable, source: TensorVariable) -> TensorVariable:
    """Return `tensor` with the dims of `source`, if that is a `pymc.dims` variable."""
    if not hasattr(source.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor  # Importing it registers rewrites, and may warn.

    return as_xtensor(tensor, dims=source.type.dims)


Snapshot = dict[SharedVariable, Any]  # A constant for each variable.


def take_snapshot(outputs: list[TensorVariable], earlier: Snapshot | None = None) -> Snapshot:
    """Copy the current data and dimension lengths, except those that `earlier` has."""
    earlier = earlier or {}
    return {
        each: earlier[each] if each in earlier else each.type.make_constant(each.get_value())
        for each in ancestors(outputs)
        if isinstance(each, SharedVariable) and not isinstance(each.type, RandomType)
    }


def find_changed_data(snapshot: Snapshot) -> str | None:
    for variable, constant in snapshot.items():
        value = variable.get_value(borrow=True)
        if isinstance(value, np.ndarray) and not np.array_equal(value, constant.data, equal_nan=True):
            return variable.name or "of a shared variable"
    return None


def freeze_graphs(outputs: list[TensorVariable], snapshot: Snapshot | None = None) -> list[TensorVariable]:
    """Return copies of graphs with new generators, and constants for data: by default its current values."""
    outputs = [*map(drop_dims, outputs)]
    generators = {each: pytensor.shared(np.random.default_rng(0)) for each in find_rng_nodes(outputs)}
    replacements: dict[Any, Any] = take_snapshot(outputs, snapshot)
    return cast(list[TensorVariable], clone_replace(outputs, [*(replacements | generators).items()]))


def find_used_inputs(outputs: list[TensorVariable], inputs: dict[str, TensorVariable]) -> list[str]:
    """Return the names of the `inputs` on which `outputs` depend."""
    dependencies = set(ancestors(outputs))
    return [name for name, variable in inputs.items() if variable in dependencies]


class JaxFunction:
    """A traceable function. The graphs are rewritten when it is first called.

    If JAX cannot evaluate or differentiate them, PyTensor does so in a callback. That requires
    `example_inputs`, a valid argument.
    """

    def __init__(
        self,
        inputs: dict[str, TensorVariable],
        outputs: dict[str, TensorVariable],
        checks_parameters: bool = True,
        example_inputs: dict[str, np.ndarray] | None = None,
        needs_gradient: bool = False,
        snapshot: Snapshot | None = None,
    ) -> None:
        self.names = list(outputs)
        self.graphs = list(outputs.values())
        self.snapshot = take_snapshot(self.graphs) if snapshot is None else snapshot
        self.inputs = {name: inputs[name] for name in find_used_inputs(self.graphs, inputs)}
        self.checks_parameters = checks_parameters
        self.example_inputs = example_inputs
        self.needs_gradient = needs_gradient
        self._functions_by_dtype: dict[np.dtype, Callable[..., Sequence[jax.Array]]] = {}

    @cached_property
    def outputs(self) -> list[TensorVariable]:
        """Frozen on first use: a model that only predicts may have new predictors and old observations."""
        return freeze_graphs(self.graphs, self.snapshot)

    def _rewrite_graph(self) -> FunctionGraph:
        # Inner graphs are rewritten in place, and they belong to the user's model.
        inputs = [*self.inputs.values(), *find_rng_nodes(self.outputs)]
        graph = FunctionGraph(inputs, self.outputs, clone=True, clone_inner_graphs=True)
        # As in PyMC's own sampler, a parameter out of range gives a density of zero.
        check_rewrite = (
            "local_check_parameter_to_ninf_switch" if self.checks_parameters else "local_remove_check_parameter"
        )
        with pytensor.config.change_flags(cxx=""):  # Constant folding needs no C compiler.
            JAX.including(check_rewrite).optimizer.rewrite(graph)
        if find_rng_nodes(graph.outputs):
            raise InputError(
                f"The graph of {self.names[0]} draws random numbers. Sampling does not support `pm.Minibatch`, "
                "`pm.Simulator`, or a `.dist()` that is not part of a named variable."
            )
        return FunctionGraph(graph.inputs[: len(self.inputs)], graph.outputs, clone=True)

    def __call__(self, x: Mapping[str, Array]) -> dict[str, jax.Array]:
        arrays = [
            jnp.asarray(x[name], jax.dtypes.canonicalize_dtype(variable.dtype))
            for name, variable in self.inputs.items()
        ]
        dtype = jnp.result_type(float)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # PyTensor's float64 in a float32 run.
            warnings.filterwarnings("ignore", "`clone_inner_graphs` is deprecated")  # Only PyTensor 2 needs it.
            try:
                if dtype not in self._functions_by_dtype:
                    self._functions_by_dtype[dtype] = self._translate_to_jax(arrays)
                results = self._functions_by_dtype[dtype](*arrays)
            except NotImplementedError as error:
                if self.example_inputs is None:
                    raise InputError(
                        f"PyTensor cannot translate this model's transforms to JAX: {error}. "
                        "Pass a compiled log density to `srmc.from_callable` instead."
                    ) from error
                example = [self.example_inputs[name] for name in self.inputs]
                self._functions_by_dtype[dtype] = CallbackFunction(
                    [*self.inputs.values()], self.outputs, example, self.needs_gradient
                )
                results = self._functions_by_dtype[dtype](*arrays)
        return dict(zip(self.names, results, strict=True))

    def _translate_to_jax(self, arrays: list[jax.Array]) -> Callable[..., Sequence[jax.Array]]:
        with use_jax_dispatch() as jax_funcify, jax.ensure_compile_time_eval():  # Masks and shapes must be concrete.
            function = jax_funcify(self._rewrite_graph())
        if self.needs_gradient:
            try:
                with suppress(TypeError):  # A `custom_vjp` has only a reverse-mode derivative.
                    jax.eval_shape(lambda *arrays: jax.linearize(function, *arrays)[0], *arrays)
            except ValueError as error:  # For example, for the shape parameters of `betainc`.
                raise NotImplementedError(error) from error
        return function
