"""Detect an (n, 1) column that is broadcast against an (n,) vector in the graph of a log density."""

from functools import partial

from jax.extend.core import Jaxpr, JaxprEqn

from srmc.tracing.jaxprs import get_open_jaxpr, get_shape, iterate_nested_jaxprs, propagate_values
from srmc.tracing.traced_function import HashableJaxpr

_ARITHMETIC_PRIMITIVES = {"add", "sub", "mul", "div", "pow"}
_RESHAPING_PRIMITIVES = {"broadcast_in_dim", "reshape", "jit"}
_MATRIX_NDIM = 2


def find_outer_broadcast(graph: HashableJaxpr) -> int | None:
    """Return the first n for which an (n, 1) column and an (n,) vector are broadcast to (n, n), or None.

    A column that the function created itself, as in `x[:, None] - x`, is assumed to be intentional.
    """
    sizes: list[int] = []
    _search_jaxpr(sizes, graph.jaxpr, [])
    return sizes[0] if sizes else None


def _search_jaxpr(sizes: list[int], jaxpr: Jaxpr, is_reshaped: list[bool]) -> None:
    """Append the size of each outer broadcast to `sizes`. `is_reshaped` is aligned with the last inputs of `jaxpr`."""
    padded = [False] * len(jaxpr.invars) + is_reshaped
    inputs = [False] * len(jaxpr.constvars) + padded[len(is_reshaped) :]
    propagate_values(jaxpr, inputs, partial(_search_equation, sizes), lambda _: False)


def _search_equation(sizes: list[int], equation: JaxprEqn, is_reshaped: list[bool]) -> list[bool]:
    """Return for each output whether it derives from an array to which the function added an axis of size 1."""
    operands = list(zip(map(get_shape, equation.invars), is_reshaped, strict=True))
    if equation.primitive.name in _ARITHMETIC_PRIMITIVES:
        (row_shape, is_row_reshaped), (column_shape, is_column_reshaped) = sorted(operands)
        size = max(column_shape, default=0)
        is_outer = size > 1 and column_shape == (size, 1) and row_shape == (1, size)
        if is_outer and is_row_reshaped and not is_column_reshaped:
            sizes.append(size)
    for nested in iterate_nested_jaxprs(equation):
        _search_jaxpr(sizes, get_open_jaxpr(nested), is_reshaped)
    output_shapes = map(get_shape, equation.outvars)
    return [(shape, True) in operands or _adds_axis(equation, shape) for shape in output_shapes]


def _adds_axis(equation: JaxprEqn, output_shape: tuple[int, ...]) -> bool:
    return (
        equation.primitive.name in _RESHAPING_PRIMITIVES
        and len(output_shape) == _MATRIX_NDIM
        and 1 in output_shape
        and output_shape not in map(get_shape, equation.invars)
    )
