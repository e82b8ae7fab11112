"""A user's function as a jaxpr and its constants.

The function is traced again for every run, so a changed global or closure always takes effect. Two graphs of the same
computation compare equal whatever the values of their constants, so new data or a new lambda compiles nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from srmc.native import NativeFunction
from srmc.runtime.callbacks import Callback, HostCallback, find_host_callback
from srmc.runtime.compilation import compile_cached
from srmc.runtime.devices import use_highest_matmul_precision
from srmc.runtime.native_calls import FFI_TARGET, NativeCall, replace_address
from srmc.tracing.digest import Digest, compute_digest
from srmc.tracing.fingerprint import (
    MAX_DERIVATIVE_ORDER,
    CapturedTracerError,
    UnidentifiedRuleError,
    compute_fingerprint,
)
from srmc.tracing.jaxprs import iterate_equations
from srmc.tracing.stale_constants import trace_without_stale_copies
from srmc.types import PyTree

Metadata = TypeVar("Metadata")


class HashableJaxpr:
    """A jaxpr that is equal to every other jaxpr of the same computation."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        # Constants become inputs, so that a cached program does not keep the user's arrays alive.
        self.jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        self.rule_captures_tracer = False
        # One such rule prevents identification, and tracing the others first can take a second, as for Diffrax.
        has_symbolic_zeros = any(equation.params.get("symbolic_zeros") for equation in self.equations)
        try:
            self.fingerprint = compute_fingerprint(self.jaxpr, None if has_symbolic_zeros else MAX_DERIVATIVE_ORDER)
        except UnidentifiedRuleError as error:
            self.fingerprint = compute_fingerprint(self.jaxpr, order=None)
            self.rule_captures_tracer = isinstance(error, CapturedTracerError)
        self._hash = hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HashableJaxpr):
            return False
        if self.fingerprint is not other.fingerprint and self.fingerprint != other.fingerprint:
            return False
        # Each call of a cached program repeats the comparison, which then succeeds by identity.
        self.fingerprint = other.fingerprint
        return True

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def equations(self) -> list[Any]:
        """Every `JaxprEqn`, nested ones included."""
        return list(iterate_equations(self.jaxpr))

    @cached_property
    def host_callbacks(self) -> list[HostCallback]:
        """The functions outside JAX that the jaxpr calls."""
        callbacks = (equation.params.get("callback") for equation in self.equations)
        return [callback.host_callback for callback in callbacks if isinstance(callback, Callback)]

    @cached_property
    def native_calls(self) -> list[NativeCall]:
        """The calls of machine code through `srmc.native`."""
        calls = (equation.params for equation in self.equations if equation.params.get("target_name") == FFI_TARGET)
        return [NativeCall(**dict(call["attributes"])) for call in calls]

    def uses_primitive(self, *primitive_names: str) -> bool:
        return any(equation.primitive.name in primitive_names for equation in self.equations)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """A function of one array, or of a tuple of arrays, that can be an argument of a compiled program."""

    captured: list[jax.Array]  # The constants that the function closes over.
    data: list[jax.Array]
    graph: HashableJaxpr = field(metadata={"static": True})

    def __call__(self, argument: PyTree) -> jax.Array:
        return self.evaluate_leaves(argument)[0]

    def evaluate_leaves(self, argument: PyTree) -> list[jax.Array]:
        """Return every array of the result."""
        return jax.core.eval_jaxpr(self.graph.jaxpr, [], *self.captured, *self.data, *jax.tree.leaves(argument))

    @cached_property
    def bindings(self) -> dict[Callable[..., jax.Array], NativeFunction | None]:
        """The results of `machine_code.bind_function`."""
        return {}

    def compute_digest(self) -> Digest:
        """Hash the graph and `captured`, but not `data`."""
        if not (self.graph.native_calls or self.graph.host_callbacks):
            return compute_digest(self.graph.fingerprint, self.captured)
        # Addresses and handles differ between processes.
        constants = [np.zeros(0) if find_host_callback(each) else replace_address(each) for each in self.captured]
        return compute_digest(self.graph.fingerprint, constants)._replace(is_complete=False)


def trace_function(
    function: Callable[[list[jax.Array], PyTree], PyTree], data: list[jax.Array], argument: PyTree
) -> TracedFunction:
    """Trace `function(data, argument)`. Only the shapes and dtypes of `argument` are used."""

    def call_with_concrete_data(_: list[jax.Array], argument: PyTree) -> PyTree:
        with jax.ensure_compile_time_eval():
            return function(data, argument)

    traced = _trace_once(function, data, argument)
    if traced.graph.rule_captures_tracer:
        # A derivative rule is traced after its function, so the data that it closes over must be constants.
        return _trace_once(call_with_concrete_data, data, argument)
    return traced


def trace_with_metadata(
    function: Callable[[list[jax.Array], PyTree], tuple[PyTree, Metadata]], data: list[jax.Array], argument: PyTree
) -> tuple[TracedFunction, Metadata]:
    """Like `trace_function`, for a function that returns its result and static metadata, such as a tree structure."""
    metadata_per_trace = []

    def compute_result(data: list[jax.Array], argument: PyTree) -> PyTree:
        result, metadata = function(data, argument)
        metadata_per_trace.append(metadata)
        return result

    traced = trace_function(compute_result, data, argument)
    return traced, metadata_per_trace[-1]


def evaluate_function(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """Return `function(argument)` as NumPy arrays. It compiles one cached program, and not one per operation."""
    traced, tree_structure = trace_with_metadata(lambda _, tree: jax.tree.flatten(function(tree)), [], argument)
    program = compile_cached(TracedFunction.evaluate_leaves, (), traced, argument)
    return jax.tree.unflatten(tree_structure, map(np.array, program(traced, argument)))


def _trace_once(
    function: Callable[[list[jax.Array], PyTree], PyTree], data: list[jax.Array], argument: PyTree
) -> TracedFunction:
    def make_jaxpr() -> ClosedJaxpr:
        # A new lambda misses the trace cache of JAX.
        return jax.make_jaxpr(lambda *inputs: function(*inputs))(data, argument)

    with use_highest_matmul_precision():
        closed_jaxpr = trace_without_stale_copies(make_jaxpr)
        # NumPy constants are copied, since the user may modify them in place.
        constants = [value if isinstance(value, jax.Array) else np.array(value) for value in closed_jaxpr.consts]
        return TracedFunction(jax.device_put(constants), data, HashableJaxpr(closed_jaxpr.jaxpr))
