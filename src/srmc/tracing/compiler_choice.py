"""The graphs that are left to XLA although `srmc.codegen` could translate them. The constants are empirical."""

import math
from enum import IntEnum
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from srmc.tracing.fusibility import CALLS, MAX_COPIED_SIZE
from srmc.tracing.jaxprs import get_open_jaxpr, get_shape, iterate_equations, iterate_nested_jaxprs, propagate_values
from srmc.tracing.operation_count import count_operations

MIN_COSTLY_OPERATION_COUNT = 1_000_000  # From here XLA's fusion and threads gain more than a shared loop.
MIN_LARGE_PRODUCT_SIZE, MIN_LARGE_TANH_SIZE = 10_000, 500  # In multiplications of two matrices, and in elements.
RESHAPING_PRIMITIVES = {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose", "convert_element_type"}


class _Form(IntEnum):
    OTHER = 0
    POSITION = 1
    SCALE = 2  # The exponential of coordinates of the position, which overflows only where no chain goes.
    POWER = 3  # Any other exponential or power, such as a density.


def is_costly(jaxpr: Jaxpr) -> bool:
    return count_operations(jaxpr) > MIN_COSTLY_OPERATION_COUNT


def should_use_xla(jaxpr: Jaxpr) -> bool:
    """The last input of `jaxpr` is the position."""
    if is_costly(jaxpr) or any(map(_is_faster_in_xla, iterate_equations(jaxpr))):
        return True
    rewritten: list[JaxprEqn] = []
    _find_rewrites(jaxpr, [*[_Form.OTHER] * (len(jaxpr.invars) - 1), _Form.POSITION], rewritten)
    return bool(rewritten)


def _is_faster_in_xla(equation: JaxprEqn) -> bool:
    name, sizes = (
        equation.primitive.name,
        [math.prod(get_shape(atom)) for atom in (*equation.invars, *equation.outvars)],
    )
    if name == "dot_general":
        length = math.prod(get_shape(equation.invars[0])[axis] for axis in equation.params["dimension_numbers"][0][0])
        return sizes[2] * length >= max(MIN_LARGE_PRODUCT_SIZE, max(sizes[:2]) + 1)
    if name in ("while", "scan"):  # An array that each iteration both reads and updates would be copied.
        inner = (each for body in iterate_nested_jaxprs(equation) for each in iterate_equations(get_open_jaxpr(body)))
        updates = (each for each in inner if each.primitive.name.startswith(("scatter", "dynamic_update_slice")))
        return any(math.prod(get_shape(update.invars[0])) > MAX_COPIED_SIZE for update in updates)
    return name == "tanh" and sizes[0] >= MIN_LARGE_TANH_SIZE


def _find_rewrites(function: Any, inputs: list[_Form], rewritten: list[JaxprEqn]) -> list[_Form]:
    """Collect what XLA's algebra saves from underflow, such as `log(norm.pdf(x))` or a ratio of two densities."""

    def apply_equation(equation: JaxprEqn, forms: list[_Form]) -> list[_Form]:
        name, form = equation.primitive.name, _Form.OTHER
        for nested in iterate_nested_jaxprs(equation):
            if name in CALLS:
                # XLA does not save the derivative of `xlogy`, and `machine_code` rewrites its value.
                return _find_rewrites(nested, forms, [] if name == "custom_jvp_call" else rewritten)
            _find_rewrites(nested, [form] * len(get_open_jaxpr(nested).invars), rewritten)
        if name in ("log", "mul", "div") and min(forms) == _Form.POWER:
            rewritten.append(equation)
        if name in ("exp", "pow"):
            form = _Form.SCALE if forms == [_Form.POSITION] else _Form.POWER
        elif name in RESHAPING_PRIMITIVES or name in ("split", "unstack"):
            form = forms[0]
        elif name in ("mul", "div", "integer_pow", "square", "sqrt") and min(forms) >= _Form.SCALE:
            form = max(forms)
        return [form] * len(equation.outvars)

    jaxpr = get_open_jaxpr(function)
    return propagate_values(jaxpr, [_Form.OTHER] * len(jaxpr.constvars) + inputs, apply_equation, lambda _: _Form.OTHER)
