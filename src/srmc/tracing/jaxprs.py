"""Traversals of a jaxpr, and accessors for its equations and atoms."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

Atom: TypeAlias = Var | Literal
Value = TypeVar("Value")


def propagate_values(
    jaxpr: Jaxpr,
    inputs: Sequence[Value],
    apply_equation: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    read_literal: Callable[[Literal], Value],
) -> list[Value]:
    """Evaluate `jaxpr` in a domain of the caller's, such as arrays or polynomial degrees, and return its outputs.

    Args:
        inputs: a value for each constant variable, then one for each input variable.
        apply_equation: maps an equation and its operands to its outputs. It handles any nested jaxpr.
        read_literal: gives the value of a literal.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atoms(atoms: Sequence[Atom]) -> list[Value]:
        return [read_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        outputs = apply_equation(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars)


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield each equation, followed by those nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in iterate_nested_jaxprs(equation):
            yield from iterate_equations(get_open_jaxpr(nested))


def iterate_nested_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr | ClosedJaxpr]:
    """Yield the jaxprs among the parameters of `equation`, such as the branches of a `cond`."""
    for parameter in equation.params.values():
        for item in parameter if isinstance(parameter, tuple) else (parameter,):
            if hasattr(item, "eqns"):
                yield item


def get_open_jaxpr(jaxpr: Any) -> Jaxpr:
    """Return a `ClosedJaxpr` without its constants, or a `Jaxpr` unchanged."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def bind_equation(equation: JaxprEqn, *operands: ArrayLike) -> list[Any]:
    """Apply the primitive of `equation` to `operands`, and return its outputs."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def count_scan_operands(equation: JaxprEqn) -> tuple[int, int]:
    """Return the numbers of constants and of carried values. Only they have the same shape in the body as outside."""
    body = equation.params["jaxpr"].jaxpr
    carry_count = _count_equal_shapes(equation.outvars, body.outvars)
    return _count_equal_shapes(equation.invars, body.invars) - carry_count, carry_count


def _count_equal_shapes(outer_atoms: Sequence[Atom], inner_atoms: Sequence[Atom]) -> int:
    return sum(get_shape(outer) == get_shape(inner) for outer, inner in zip(outer_atoms, inner_atoms, strict=True))


def get_shape(atom: Atom) -> tuple[int, ...]:
    """Return () for a token, which has no shape."""
    return getattr(atom.aval, "shape", ())


def get_dtype(atom: Atom) -> np.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]
