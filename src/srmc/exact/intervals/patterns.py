"""Structures in a jaxpr that need a different bound than their individual equations would give."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from srmc.exact.intervals.atoms import Atom, get_shape
from srmc.exact.intervals.elementwise import COMPARISONS

Producers: TypeAlias = dict[Var, JaxprEqn]  # The equation that defines each variable.

# The primitives that only call a jaxpr, with the parameter that holds it.
CALL_PRIMITIVES = {
    **dict.fromkeys(["jit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}
# The primitives whose result can be constant on a set of positive measure.
PIECEWISE_PRIMITIVES = {
    *CALL_PRIMITIVES,
    *COMPARISONS,
    *("max", "min", "reduce_max", "reduce_min", "clamp", "sign", "floor", "ceil", "round", "cond", "scan"),
}


def find_piecewise_divisor(equation: JaxprEqn, producers: Producers) -> int | None:
    """Return the index of the operand that `equation` divides by, if it depends on a piecewise primitive."""
    index = _get_divisor_index(equation)
    return index if index is not None and _is_piecewise(equation.invars[index], producers) else None


def _get_divisor_index(equation: JaxprEqn) -> int | None:
    name = equation.primitive.name
    if name == "pow":
        exponent = equation.invars[1]
        return None if isinstance(exponent, Literal) and np.all(exponent.val >= 0) else 0
    if name == "integer_pow" and equation.params["y"] < 0:
        return 0
    return 1 if name == "div" else None


def _is_piecewise(atom: Atom, producers: Producers) -> bool:
    pending, visited = [atom], set()
    while pending:
        atom = pending.pop()
        producer = None if isinstance(atom, Literal) else producers.get(atom)
        if producer is not None and id(producer) not in visited:
            if producer.primitive.name in PIECEWISE_PRIMITIVES:
                return True
            visited.add(id(producer))
            pending += producer.invars
    return False


def match_logsumexp(equation: JaxprEqn, producers: Producers) -> tuple[Atom, Sequence[int]] | None:
    """Return the terms and the axes if `equation` completes log(Σ exp(terms − shift)) + shift, where shift cancels."""

    def get_producer(primitive_name: str, atom: Atom | None) -> JaxprEqn | None:
        producer = None if atom is None or isinstance(atom, Literal) else producers.get(atom)
        return producer if producer and producer.primitive.name == primitive_name else None

    def get_operand(primitive_name: str, atom: Atom | None) -> Atom | None:
        producer = get_producer(primitive_name, atom)
        return producer.invars[0] if producer else None

    def skip_primitive(primitive_name: str, atom: Atom | None) -> Atom | None:
        return get_operand(primitive_name, atom) or atom

    if equation.primitive.name != "add":
        return None
    for logarithm, shift in (equation.invars, equation.invars[::-1]):
        total = skip_primitive("abs", get_operand("log", logarithm))
        summation = get_producer("reduce_sum", skip_primitive("broadcast_in_dim", total))
        if not summation:
            continue
        subtraction = get_producer("sub", get_operand("exp", summation.invars[0]))
        if not subtraction:
            continue
        terms, inner_shift = subtraction.invars
        axes = summation.params["axes"]
        kept_axes = tuple(axis for axis in range(len(get_shape(terms))) if axis not in axes)
        broadcasts = filter(None, (get_producer("broadcast_in_dim", atom) for atom in (total, inner_shift)))
        if (
            (inner_shift is shift or get_operand("broadcast_in_dim", inner_shift) is shift)
            and get_shape(terms) == get_shape(summation.invars[0])
            and _get_size(equation.outvars[0]) == _get_size(summation.outvars[0])
            and (_get_size(inner_shift) == 1 or all(get_shape(inner_shift)[axis] == 1 for axis in axes))
            and all(_broadcasts_onto(broadcast, kept_axes) for broadcast in broadcasts)
        ):
            return terms, axes
    return None


def _broadcasts_onto(broadcast: JaxprEqn, axes: tuple[int, ...]) -> bool:
    return _get_size(broadcast.invars[0]) == 1 or tuple(broadcast.params["broadcast_dimensions"]) == axes


def _get_size(atom: Atom) -> int:
    return math.prod(get_shape(atom))
