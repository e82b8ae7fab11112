"""Evaluate a traced function equation by equation, and collect arrays from its intermediate values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from srmc.tracing.jaxprs import bind_equation, count_scan_operands, propagate_values
from srmc.tracing.traced_function import TracedFunction

# Maps an equation and its operands to an array to collect, or to None.
Collector = Callable[[JaxprEqn, list[jax.Array]], jax.Array | None]


class _Evaluation(NamedTuple):
    outputs: list[jax.Array]
    collected: list[jax.Array]


def collect_intermediates(function: TracedFunction, argument: jax.Array, collector: Collector) -> list[jax.Array]:
    """Return the array that `collector` gives for each equation, including those inside `jit`, `scan` and `cond`.

    Each enclosing `scan` adds a leading axis. The arrays of a `cond` branch that is not taken are zero.
    """
    inputs = [*function.captured, *function.data, argument]
    return _interpret_jaxpr(collector, function.graph.jaxpr, inputs).collected


def _interpret_jaxpr(collector: Collector, jaxpr: Jaxpr, inputs: list[jax.Array]) -> _Evaluation:
    collected: list[jax.Array] = []

    def apply_equation(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        interpret = _NESTED_INTERPRETERS.get(equation.primitive.name, _interpret_primitive)
        evaluation = interpret(collector, equation, operands)
        collected.extend(evaluation.collected)
        return evaluation.outputs

    outputs = propagate_values(jaxpr, inputs, apply_equation, lambda literal: literal.val)
    return _Evaluation(outputs, collected)


def _interpret_closed_jaxpr(collector: Collector, closed_jaxpr: ClosedJaxpr, operands: list[jax.Array]) -> _Evaluation:
    return _interpret_jaxpr(collector, closed_jaxpr.jaxpr, [*closed_jaxpr.consts, *operands])


def _interpret_primitive(collector: Collector, equation: JaxprEqn, operands: list[jax.Array]) -> _Evaluation:
    outputs = bind_equation(equation, *operands)
    array = collector(equation, operands)
    return _Evaluation(outputs, [] if array is None else [array])


def _interpret_jit(collector: Collector, equation: JaxprEqn, operands: list[jax.Array]) -> _Evaluation:
    return _interpret_closed_jaxpr(collector, equation.params["jaxpr"], operands)


def _interpret_scan(collector: Collector, equation: JaxprEqn, operands: list[jax.Array]) -> _Evaluation:
    body = equation.params["jaxpr"]
    constant_count, carry_count = count_scan_operands(equation)
    unsliced_count = constant_count + carry_count
    constants, carry = operands[:constant_count], operands[constant_count:unsliced_count]

    def run_body(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], _Evaluation]:
        outputs, collected = _interpret_closed_jaxpr(collector, body, [*constants, *carry, *slices])
        return outputs[:carry_count], _Evaluation(outputs[carry_count:], collected)

    length, reverse = equation.params["length"], equation.params["reverse"]
    carry, stacked = jax.lax.scan(run_body, carry, operands[unsliced_count:], length, reverse)
    return _Evaluation([*carry, *stacked.outputs], stacked.collected)


def _interpret_cond(collector: Collector, equation: JaxprEqn, operands: list[jax.Array]) -> _Evaluation:
    branches = [partial(_interpret_closed_jaxpr, collector, branch) for branch in equation.params["branches"]]
    shapes_per_branch = [jax.eval_shape(branch, operands[1:]).collected for branch in branches]

    def run_branch(taken_index: int, inputs: list[jax.Array]) -> _Evaluation:
        taken = branches[taken_index](inputs)
        collected: list[jax.Array] = []
        for index, shapes in enumerate(shapes_per_branch):
            collected += taken.collected if index == taken_index else map(jnp.zeros_like, shapes)
        return _Evaluation(taken.outputs, collected)

    return jax.lax.switch(operands[0], [partial(run_branch, index) for index in range(len(branches))], operands[1:])


_NESTED_INTERPRETERS = {"jit": _interpret_jit, "scan": _interpret_scan, "cond": _interpret_cond}
