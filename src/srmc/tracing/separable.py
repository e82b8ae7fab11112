"""Split a function into one term for each of some variables, if its jaxpr shows that it is such a sum.

Each element of a local array depends on at most one variable. Adding those of several gives a sum, which only linear
operations may follow. A condition that makes the result -inf, as a library's check of a parameter does, is a penalty
of -inf for each variable that fails it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from srmc.tracing.fusibility import CALLS
from srmc.tracing.jaxprs import (
    bind_equation,
    get_dtype,
    get_open_jaxpr,
    get_shape,
    iterate_nested_jaxprs,
    propagate_values,
)
from srmc.tracing.owners import (
    MAX_OWNER_COUNT,
    NO_OWNER,
    RESHAPING_PRIMITIVES,
    SEVERAL_OWNERS,
    merge_owners,
    propagate_owners,
)
from srmc.tracing.traced_function import TracedFunction
from srmc.types import Array

MAX_SUM_SIZE = 64  # Empirical. A sum takes this many numbers for each variable.
_LINEAR_PRIMITIVES = {
    "add",
    "add_any",
    "sub",
    "neg",
    "reduce_sum",
    "convert_element_type",
    "copy",
    *RESHAPING_PRIMITIVES,
}


class NotSeparableError(Exception):
    pass


class _Constant(NamedTuple):
    array: Array
    evaluate: Callable[[], Any] | None = None  # It gives the concrete value, if that depends only on data.


class _LocalArray(NamedTuple):
    array: jax.Array
    owners: np.ndarray


class _SumOfTerms(NamedTuple):
    terms: jax.Array  # (variable, *shape): the contribution of each.


class _Condition(NamedTuple):
    penalties: jax.Array  # All 0 if every element of the boolean array is true.


class _Penalized(NamedTuple):
    value: "_Value"
    penalties: jax.Array  # Unless they are all 0, some element is not finite.


_Value = _Constant | _LocalArray | _SumOfTerms | _Condition | _Penalized | None  # None stands for any other dependence.


def compute_terms(function: TracedFunction, owners: np.ndarray, argument: jax.Array) -> jax.Array:
    """Trace each variable's term. Where `function` is finite, the rest of it depends on no variable.

    Args:
        owners: the variable of each element of `argument`, from 0, or `NO_OWNER`.

    Raises:
        NotSeparableError: if the jaxpr does not show that `function` is a sum of such terms.
    """
    interpreter = _Interpreter(int(owners.max()) + 1, argument.dtype)
    inputs: list[_Value] = [*map(_wrap_concrete, [*function.captured, *function.data]), _LocalArray(argument, owners)]
    (result,), penalties = _split_penalties(interpreter.evaluate_jaxpr(function.graph.jaxpr, inputs))
    if result is None or interpreter.variable_count > MAX_OWNER_COUNT:
        raise NotSeparableError
    return sum(penalties, interpreter.to_terms(result, ()))


@dataclass(frozen=True)
class _Interpreter:
    variable_count: int
    dtype: np.dtype

    def evaluate_jaxpr(self, function: Any, inputs: list[_Value]) -> list[_Value]:
        constants = map(_wrap_concrete, getattr(function, "consts", ()))
        jaxpr = get_open_jaxpr(function)
        return propagate_values(
            jaxpr, [*constants, *inputs], self._apply_equation, lambda literal: _wrap_concrete(literal.val)
        )

    def to_terms(self, value: _Value, shape: tuple[int, ...], summed_axes: Sequence[int] = ()) -> jax.Array:
        """Return (variable, *shape). A local `value` is first summed over `summed_axes`."""
        if isinstance(value, _SumOfTerms):
            return value.terms
        terms = jnp.zeros((self.variable_count, math.prod(shape)), self.dtype)
        if isinstance(value, _LocalArray):
            columns = np.expand_dims(np.arange(terms.shape[1]).reshape(shape), tuple(summed_axes))
            rows = np.where(value.owners == NO_OWNER, self.variable_count, value.owners)
            terms = terms.at[rows, columns].add(value.array.astype(self.dtype), mode="drop")
        return terms.reshape(self.variable_count, *shape)

    def _to_penalties(self, condition: _Value) -> jax.Array:
        if isinstance(condition, _LocalArray):
            failures = _LocalArray(jnp.where(condition.array, 0, -jnp.inf), condition.owners)
            return self.to_terms(failures, (), range(condition.owners.ndim))
        return condition.penalties if isinstance(condition, _Condition) else self.to_terms(condition, ())

    def _apply_equation(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[_Value]:
        name, unknown_results = equation.primitive.name, [None] * len(equation.outvars)
        if equation.effects or not equation.outvars:  # A write to a mutable array would change a constant.
            raise NotSeparableError
        if all(isinstance(operand, _Constant) for operand in operands):
            return _apply_to_constants(equation, operands)
        if name in CALLS:
            return self.evaluate_jaxpr(next(iterate_nested_jaxprs(equation)), operands)
        values, penalties = _split_penalties(operands)
        has_key = any(
            jnp.issubdtype(get_dtype(atom), jax.dtypes.extended) for atom in equation.invars + equation.outvars
        )
        if has_key or any(value is None for value in values):
            return unknown_results
        has_condition = any(isinstance(value, _Condition) for value in values)
        if name == "select_n" and (has_condition or penalties) and _is_guard(equation, operands):
            return [_Penalized(values[2], sum(penalties, self._to_penalties(values[0])))]
        if penalties:
            if name not in {*_LINEAR_PRIMITIVES, "mul"} or get_dtype(equation.outvars[0]).kind != "f":
                return unknown_results
            return [_Penalized(self._apply_equation(equation, values)[0], sum(penalties[1:], penalties[0]))]
        if results := _apply_to_locals(equation, values):
            return results
        if all(get_dtype(atom).kind == "b" for atom in equation.invars) and name in {
            "and",
            "reduce_and",
            *RESHAPING_PRIMITIVES,
        }:
            return [_Condition(jnp.stack([*map(self._to_penalties, values)]).sum(0))]
        dtype = get_dtype(equation.outvars[0])
        is_number = dtype.kind == "f" or dtype in (np.int32, np.int64)  # The sum of narrower integers may overflow.
        return (
            [self._apply_linear(equation, values)]
            if is_number and len(unknown_results) == 1 and not has_condition
            else unknown_results
        )

    def _apply_linear(self, equation: JaxprEqn, operands: list[Any]) -> _SumOfTerms | None:
        name, shapes = equation.primitive.name, [get_shape(atom) for atom in equation.invars]
        shape, is_float = get_shape(equation.outvars[0]), get_dtype(equation.outvars[0]).kind == "f"
        if name == "reduce_sum" and isinstance(operands[0], _LocalArray) and math.prod(shape) <= MAX_SUM_SIZE:
            return _SumOfTerms(self.to_terms(operands[0], shape, equation.params["axes"]))
        if (
            name == "dot_general"
            and [*map(len, shapes)] == [1, 1]
            and not shape
            and _SumOfTerms not in map(type, operands)
        ):
            owners = merge_owners(*map(_get_owners, operands))
            products = _LocalArray(jnp.multiply(*(operand.array for operand in operands)), owners)
            return None if (owners == SEVERAL_OWNERS).any() else _SumOfTerms(self.to_terms(products, (), [0]))
        if max(map(math.prod, [shape, *shapes])) > MAX_SUM_SIZE:
            return None
        if name == "convert_element_type":  # Terms are floats, whatever their sum is.
            return operands[0] if is_float else None
        constant_indices = [index for index, operand in enumerate(operands) if isinstance(operand, _Constant)]
        if name in _LINEAR_PRIMITIVES or (name == "select_n" and 0 in constant_indices):
            constant_indices = [0] * (name == "select_n")
        elif not (
            is_float
            and constant_indices
            and (name in ("mul", "dot_general") or (name, constant_indices) == ("div", [1]))
        ):
            return None
        arguments = [
            operand.array if index in constant_indices else self.to_terms(operand, shapes[index])
            for index, operand in enumerate(operands)
        ]
        axes = [None if index in constant_indices else 0 for index in range(len(operands))]
        if name != "select_n":
            arguments = [jnp.asarray(argument, self.dtype) for argument in arguments]
        return _SumOfTerms(jax.vmap(partial(bind_equation, equation), axes)(*arguments)[0].astype(self.dtype))


def _wrap_concrete(array: Any) -> _Constant:
    return _Constant(array, lambda: array)


def _get_owners(value: _Constant | _LocalArray) -> np.ndarray:
    return value.owners if isinstance(value, _LocalArray) else np.full(np.shape(value.array), NO_OWNER)


def _split_penalties(operands: Sequence[_Value]) -> tuple[list[Any], list[jax.Array]]:
    values = [operand.value if isinstance(operand, _Penalized) else operand for operand in operands]
    return values, [operand.penalties for operand in operands if isinstance(operand, _Penalized)]


def _is_guard(equation: JaxprEqn, operands: list[Any]) -> bool:
    """Whether a selection is `where(condition, x, -inf)`."""
    evaluate = operands[1].evaluate if isinstance(operands[1], _Constant) else None
    return get_dtype(equation.invars[0]).kind == "b" and bool(evaluate and np.all(np.asarray(evaluate()) == -np.inf))


def _apply_to_constants(equation: JaxprEqn, operands: list[_Constant]) -> list[_Value]:
    @cache
    def evaluate_results() -> list[Any]:
        with jax.ensure_compile_time_eval():
            return bind_equation(equation, *(operand.evaluate() for operand in operands if operand.evaluate))

    is_data = all(operand.evaluate for operand in operands)
    return [
        _Constant(array, partial(lambda index: evaluate_results()[index], index) if is_data else None)
        for index, array in enumerate(bind_equation(equation, *(operand.array for operand in operands)))
    ]


def _apply_to_locals(equation: JaxprEqn, operands: list[Any]) -> list[_Value]:
    """Return the results of `equation`, or an empty list if an element of one depends on several variables."""
    if not all(isinstance(operand, _Constant | _LocalArray) for operand in operands):
        return []
    evaluators = [getattr(operand, "evaluate", None) for operand in operands]
    if (owners := propagate_owners(equation, [*map(_get_owners, operands)], evaluators)) is None:
        return []
    arrays = bind_equation(equation, *(operand.array for operand in operands))
    return [
        _LocalArray(array, each) if (each != NO_OWNER).any() else _Constant(array)
        for array, each in zip(arrays, owners, strict=True)
    ]
