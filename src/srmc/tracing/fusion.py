"""Rewrite a function so that XLA runs it as a few kernels on a CPU, instead of one for each small operation.

XLA hands a loop's body of more than eight kernels to a thread pool, which costs far more than a sampler's arithmetic.
So each stretch of small operations becomes one kernel. Anything else, such as a native call, is a barrier between them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from srmc.tracing.fusibility import CALLS, MAX_COPIED_SIZE, is_fusible, updates_in_place
from srmc.tracing.jaxprs import (
    bind_equation,
    count_scan_operands,
    get_dtype,
    get_shape,
    iterate_nested_jaxprs,
    propagate_values,
)
from srmc.types import PyTree

_xla_metadata = import_module(
    f"jax.experimental.{'scheduling_groups' if jax.__version_info__ < (0, 11) else 'xla_metadata'}"
)

MAX_PACKED_SIZE = 2048  # Elements of an array. Empirical, as is the next.
MIN_FUSED_OPERATION_COUNT = 3


@dataclass(eq=False)
class _Variable:
    aval: jax.ShapeDtypeStruct


class _Operation(NamedTuple):
    apply: Callable[..., Sequence[Any]]
    operands: list[Any]  # Variables and constants.
    results: list[_Variable]
    is_fusible: bool
    has_effects: bool = False


@dataclass
class _Block:
    """Operations in order, with any call that holds a barrier inlined."""

    operations: list[_Operation] = field(default_factory=list)

    def add_jaxpr(self, closed: Any, operands: Sequence[Any]) -> list[Any]:
        return propagate_values(closed.jaxpr, [*closed.consts, *operands], self._add_equation, lambda atom: atom.val)

    def add_function(self, function: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
        return self.add_jaxpr(jax.make_jaxpr(function)(*map(_get_type, operands)), operands)

    def run(self, values: dict[_Variable, Any], results: Sequence[Any]) -> list[Any]:
        """Trace the operations, given the `values` of the variables that they do not define."""
        stages, required = _schedule(self.operations, results), set(_list_variables(results))
        stage_results = []
        for stage in reversed(stages):
            stage_results.append([result for each in stage for result in each.results if result in required])
            required.update(operand for each in stage for operand in _list_variables(each.operands))
        for stage, outputs in zip(stages, reversed(stage_results), strict=True):
            is_fused = stage[0].is_fusible and len(stage) >= MIN_FUSED_OPERATION_COUNT
            arrays = (_apply_in_one_kernel if is_fused else _apply_operations)(stage, values, outputs)
            values = values | dict(zip(outputs, arrays, strict=True))
        return _read(values, results)

    def extract_invariants(self, carry: list[_Variable]) -> list[_Operation]:
        """Return what can run before the loop of which this is the body. XLA cannot move that out of a kernel."""
        operations, self.operations, invariants = self.operations, [], []
        varying, constant = set(carry), set[_Variable]()
        for operation in operations:
            variables = _list_variables(operation.operands)
            if not (operation.is_fusible and varying.isdisjoint(variables)):
                varying.update(operation.results)
                self.operations.append(operation)
                continue
            invariants.append(operation)
            if constant.issuperset(variables):  # It also stays, for XLA to fold.
                constant.update(operation.results)
                self.operations.append(operation)
        return invariants

    def _add_equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name, can_fuse = equation.primitive.name, is_fusible(equation) and not updates_in_place(equation)
        if not can_fuse and name in CALLS:
            return self.add_jaxpr(next(iterate_nested_jaxprs(equation)), operands)
        if not can_fuse and _is_plain_loop(equation):
            return (self._add_while if name == "while" else self._add_scan)(equation, operands)
        results, apply = (
            [_Variable(_get_type(variable)) for variable in equation.outvars],
            partial(bind_equation, equation),
        )
        self.operations.append(_Operation(apply, operands, results, can_fuse, bool(equation.effects)))
        return results

    def _add_while(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        parameters, first = equation.params, equation.params["cond_nconsts"]
        last = first + parameters["body_nconsts"]

        def add_condition(block: _Block, carry: list[Any]) -> list[Any]:
            return [*block.add_jaxpr(parameters["cond_jaxpr"], operands[:first] + carry), *carry]

        def add_body(block: _Block, carry: list[Any]) -> list[Any]:
            return add_condition(block, block.add_jaxpr(parameters["body_jaxpr"], operands[first:last] + carry))

        return self._add_loop(add_body, add_condition(self, operands[last:]))

    def _add_scan(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        (constant_count, carry_count), length = count_scan_operands(equation), equation.params["length"]
        first_sliced, step = constant_count + carry_count, -1 if equation.params["reverse"] else 1

        def add_body(block: _Block, carry: list[Any]) -> list[Any]:
            index, arrays = carry[0], carry[1 + carry_count :]
            rows = block.add_function(_get_rows, index, *operands[first_sliced:])
            inputs = [*operands[:constant_count], *carry[1 : 1 + carry_count], *rows]
            outputs = block.add_jaxpr(equation.params["jaxpr"], inputs)
            counters = block.add_function(lambda i: [(i + step >= 0) & (i + step < length), i + step], index)
            stacked = block.add_function(_set_rows, index, *arrays, *outputs[carry_count:])
            return [*counters, *outputs[:carry_count], *stacked]

        outputs = equation.outvars[carry_count:]
        arrays = self.add_function(lambda: [jnp.zeros(get_shape(each), get_dtype(each)) for each in outputs])
        start = np.bool(True), np.int32(0 if step > 0 else length - 1)
        return self._add_loop(add_body, [*start, *operands[constant_count:first_sliced], *arrays])[1:]

    def _add_loop(self, add_body: Callable[["_Block", list[Any]], list[Any]], initial: list[Any]) -> list[Any]:
        """`initial` and the results of `add_body` begin with whether to continue. Its argument lacks that."""
        body, unpacked = _Block(), [_Variable(_get_type(value)) for value in initial[1:]]
        condition, *outputs = add_body(body, unpacked)
        # Packing would copy an array that a barrier updates in place.
        written = {result for each in body.operations if not each.is_fusible for result in each.results}
        limits = [MAX_COPIED_SIZE if written & {*_list_variables([each])} else MAX_PACKED_SIZE for each in outputs]
        packing = _Packing([each.aval for each in unpacked], limits)
        initial = [initial[0], *self.add_function(packing.pack, *initial[1:])]
        packed, unpackings = packing.unpack_into(unpacked)
        carry, body.operations = [_Variable(_get_type(condition)), *packed], unpackings + body.operations
        outputs = [condition, *body.add_function(packing.pack, *outputs)]
        self.operations += body.extract_invariants(carry)
        defined = {*carry, *(result for each in body.operations for result in each.results)}
        used = [*(operand for each in body.operations for operand in each.operands), *outputs]
        captured = [variable for variable in dict.fromkeys(_list_variables(used)) if variable not in defined]

        def run_loop(*arguments: Any) -> list[Any]:
            def run_body(current: list[Any]) -> list[Any]:
                return body.run(constants | dict(zip(carry, current, strict=True)), outputs)

            constants = dict(zip(captured, arguments, strict=False))
            return jax.lax.while_loop(lambda current: current[0], run_body, list(arguments[len(captured) :]))

        packed, unpackings = packing.unpack_into(results := [_Variable(each.aval) for each in unpacked])
        has_effects = any(each.has_effects for each in body.operations)
        loop = _Operation(run_loop, [*captured, *initial], [_Variable(carry[0].aval), *packed], False, has_effects)
        self.operations += [loop, *unpackings]
        return results


class _Packing:
    """Joins the small arrays of each dtype, since XLA copies each array that a loop carries in a kernel of its own."""

    def __init__(self, types: list[jax.ShapeDtypeStruct], max_sizes: list[int]) -> None:
        groups: dict[object, list[int]] = {}
        for index, each in enumerate(types):
            groups.setdefault(each.dtype if each.size <= max_sizes[index] else index, []).append(index)
        self._groups = list(groups.values())

    def pack(self, *arrays: jax.Array) -> list[jax.Array]:
        groups = ([arrays[index] for index in group] for group in self._groups)
        return [jnp.concatenate([*map(jnp.ravel, group)]) if len(group) > 1 else group[0] for group in groups]

    def unpack_into(self, arrays: list[_Variable]) -> tuple[list[_Variable], list[_Operation]]:
        """Return a variable for each group, and the operations that define `arrays` from those."""
        packed, operations = [], []
        for members in ([arrays[index] for index in group] for group in self._groups):
            types = [member.aval for member in members]
            joined = _Variable(jax.ShapeDtypeStruct((sum(each.size for each in types),), types[0].dtype))
            packed.append(joined if len(members) > 1 else members[0])
            operations += [_Operation(partial(_split, types), [joined], members, True)] * (len(members) > 1)
        return packed, operations


def call_fused(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Trace `function(*arguments)`. The result supports no further transformation than compiling it."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    variables, block = [_Variable(_get_type(variable)) for variable in closed.jaxpr.invars], _Block()
    results = block.add_jaxpr(closed, variables)
    values = block.run(dict(zip(variables, jax.tree.leaves(arguments), strict=True)), results)
    return jax.tree.unflatten(jax.tree.structure(shapes), values)


def _is_plain_loop(equation: JaxprEqn) -> bool:
    """A vectorized `while` has a condition for each element, and an empty `scan` has no row to slice."""
    if equation.primitive.name == "while":
        return not equation.params["cond_jaxpr"].out_avals[0].shape
    return equation.primitive.name == "scan" and equation.params["length"] > 0


def _schedule(operations: list[_Operation], results: Sequence[Any]) -> list[list[_Operation]]:
    """Drop the unused operations, and put each other one in the earliest stage. The odd stages hold the barriers."""
    required, used = set(_list_variables(results)), []
    for operation in reversed(operations):
        if operation.has_effects or not required.isdisjoint(operation.results):
            required.update(_list_variables(operation.operands))
            used.append(operation)
    stages: dict[_Variable | None, int] = {}  # None stands for the last effect.
    staged = []
    for operation in reversed(used):
        effect = [None] * operation.has_effects
        stage = max((stages.get(each, 0) for each in _list_variables(operation.operands) + effect), default=0)
        stage += (stage + operation.is_fusible + 1) % 2
        stages |= dict.fromkeys(operation.results + effect, stage)
        staged.append((stage, operation))
    groups = groupby(sorted(staged, key=lambda pair: pair[0]), lambda pair: pair[0])
    return [[operation for _, operation in group] for _, group in groups]


def _apply_operations(
    operations: list[_Operation], values: dict[_Variable, Any], results: list[_Variable]
) -> list[Any]:
    values = dict(values)
    for apply, operands, outputs, *_ in operations:
        values.update(zip(outputs, apply(*_read(values, operands)), strict=True))
    return _read(values, results)


def _apply_in_one_kernel(
    operations: list[_Operation], values: dict[_Variable, Any], results: list[_Variable]
) -> list[Any]:
    used = dict.fromkeys(operand for each in operations for operand in _list_variables(each.operands))
    inputs = [variable for variable in used if variable in values]

    def apply(*arrays: jax.Array) -> tuple[list[Any], list[jax.Array]]:
        samples = [jax.lax.slice(each, [0] * each.ndim, [1] * each.ndim) if each.size > 1 else each for each in arrays]
        return _apply_operations(operations, dict(zip(inputs, arrays, strict=True)), results), samples

    # Older versions of XLA abort if they simplify an argument away. Returning an element of each prevents that, and the
    # barrier keeps JAX from pruning those results.
    call = _xla_metadata.xla_metadata_call(apply, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier(call(*_read(values, inputs)))[0]


def _split(types: list[jax.ShapeDtypeStruct], array: jax.Array) -> list[jax.Array]:
    parts = jax.lax.split(array, [each.size for each in types])
    return [part.reshape(each.shape) for part, each in zip(parts, types, strict=True)]


def _get_rows(index: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False) for array in arrays]


def _set_rows(index: jax.Array, *arrays_and_rows: jax.Array) -> list[jax.Array]:
    pairs = zip(arrays_and_rows, arrays_and_rows[len(arrays_and_rows) // 2 :], strict=False)
    return [jax.lax.dynamic_update_index_in_dim(*pair, index, 0, allow_negative_indices=False) for pair in pairs]


def _get_type(operand: Any) -> jax.ShapeDtypeStruct:
    aval: Any = operand.aval if isinstance(operand, _Variable | Var) else jax.typeof(operand)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _list_variables(operands: Sequence[Any]) -> list[_Variable]:
    return [operand for operand in operands if isinstance(operand, _Variable)]


def _read(values: dict[_Variable, Any], operands: Sequence[Any]) -> list[Any]:
    return [values[operand] if isinstance(operand, _Variable) else operand for operand in operands]
