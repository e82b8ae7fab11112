"""Identify a jaxpr by its operations, constants and derivative rules.

A `Fingerprint` compares by value within one process, and is a key of the compilation cache.
"""

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive
from jax.typing import ArrayLike

from srmc.errors import InputError
from srmc.tracing.jaxprs import Atom, get_open_jaxpr

MAX_DERIVATIVE_ORDER = 3  # The SoftAbs metric differentiates the Hessian of the log density.
_RULE_PARAMETERS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
# The name and the primal jaxpr determine the rules of JAX's special functions, and of srmc's calls out of XLA.
_BUILTIN_MODULE = re.compile(r"jax\._src\.(nn|numpy|scipy|lax)\.\w+|srmc\.(runtime|native)\.\w+")

# The index of a variable, or the hash and abstract value of a literal.
AtomKey: TypeAlias = int | tuple[bytes, AbstractValue]


class Operation(NamedTuple):
    primitive: Primitive
    inputs: tuple[AtomKey, ...]
    outputs: tuple[AbstractValue, ...]
    parameters: tuple[tuple[str, Hashable], ...]


class Fingerprint(NamedTuple):
    """Variables are indexed in order of definition: constants, inputs, then the outputs of each operation."""

    constants: tuple[bytes, ...]
    inputs: tuple[AbstractValue, ...]  # Those of the constants come first.
    operations: tuple[Operation, ...]
    outputs: tuple[AtomKey, ...]


class UnidentifiedRuleError(Exception):
    """A derivative rule has no single jaxpr."""


class CapturedTracerError(UnidentifiedRuleError):
    """A derivative rule closes over a value of a trace that has ended, so JAX cannot apply it."""


class _Opaque:
    """Code that has no jaxpr. It compares by identity, and holds a reference so that the id is not reused."""

    def __init__(self, code: object) -> None:
        self.code = code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self.code is other.code

    def __hash__(self) -> int:
        return id(self.code)


def compute_fingerprint(function: Jaxpr | ClosedJaxpr, order: int | None = MAX_DERIVATIVE_ORDER) -> Fingerprint:
    """Two jaxprs with equal fingerprints have the same values, and the same derivatives up to `order`.

    With `order=None`, no rule is traced: those that are not JAX's own compare by object identity.

    Raises:
        UnidentifiedRuleError: if `order` is positive and a rule cannot be traced.
    """
    jaxpr = get_open_jaxpr(function)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
    indices = {variable: index for index, variable in enumerate(variables)}

    def get_keys(atoms: Sequence[Atom]) -> tuple[AtomKey, ...]:
        return tuple(
            [(hash_array(atom.val), atom.aval) if isinstance(atom, Literal) else indices[atom] for atom in atoms]
        )

    def build_operation(equation: JaxprEqn) -> Operation:
        input_keys = get_keys(equation.invars)
        parameters = _freeze_parameters(equation, order)
        return Operation(equation.primitive, input_keys, _get_avals(equation.outvars), parameters)

    operations = tuple(map(build_operation, jaxpr.eqns))
    constants = tuple(map(hash_array, getattr(function, "consts", ())))
    return Fingerprint(constants, _get_avals(inputs), operations, get_keys(jaxpr.outvars))


def hash_array(array: ArrayLike) -> bytes:
    if isinstance(array, jax.core.Tracer):
        raise CapturedTracerError
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


def _get_avals(atoms: Sequence[Atom]) -> tuple[AbstractValue, ...]:
    return tuple([atom.aval for atom in atoms])


def _freeze_parameters(equation: JaxprEqn, order: int | None) -> tuple[tuple[str, Hashable], ...]:
    name = equation.primitive.name
    if name.startswith("call_hi_primitive"):
        return (("operation", _identify_high_level_operation(equation, order)),)
    rule_names = _RULE_PARAMETERS.get(name, ())
    frozen = [(key, _freeze_value(value, order)) for key, value in equation.params.items() if key not in rule_names]
    if rule_names and order != 0:
        frozen.append(("rule", _identify_rule(equation, order)))
    return tuple(frozen)


def _freeze_value(value: Any, order: int | None) -> Hashable:
    if hasattr(value, "eqns"):
        return compute_fingerprint(value, order)
    if isinstance(value, tuple | list):
        return tuple([_freeze_value(item, order) for item in value])
    return _Opaque(value) if hasattr(value, "call_wrapped") else value


def _identify_high_level_operation(equation: JaxprEqn, order: int | None) -> Hashable:
    """Newer versions of JAX hold some operations as Python objects, and trace their methods on demand."""
    operation: Any = equation.params.get("_prim")
    name, module = type(operation).__name__, type(operation).__module__
    is_call = equation.primitive.name == "call_hi_primitive"
    if is_call and _BUILTIN_MODULE.fullmatch(module):
        return name, _freeze_value([*operation.params.items()], order)
    if is_call and order is not None and module == "jax._src.lax.control_flow.solves":
        arguments = jax.tree.unflatten(operation.in_tree, _get_avals(equation.invars))
        primal = compute_fingerprint(jax.make_jaxpr(operation.expand)(*arguments), order)
        return name, primal, _identify_rule(equation, order) if order and name == "CustomRoot" else None
    return _Opaque(equation)


def _identify_rule(equation: JaxprEqn, order: int | None) -> Hashable:
    """JAX stores a custom derivative rule as a Python function, so it is traced here."""
    if name := _get_builtin_rule_name(equation):
        return name
    if order is None:
        return _Opaque(equation)
    if equation.params.get("symbolic_zeros"):  # The rule can branch on which tangents are zero.
        raise UnidentifiedRuleError
    try:
        derivative = _trace_derivative(equation)
    except jax.errors.UnexpectedTracerError as error:
        raise CapturedTracerError from error
    except InputError:  # A function outside JAX has no such derivative.
        return None
    except Exception as error:  # If a sampler needs this derivative, compiling it raises the error again.
        raise UnidentifiedRuleError from error
    return compute_fingerprint(derivative, order - 1)


def _get_builtin_rule_name(equation: JaxprEqn) -> str | None:
    """Return the name of a rule that JAX defines. None for any other, or if JAX wraps its rules in an unknown way."""
    try:
        thunk = _get_free_variable(equation.params["jvp_jaxpr_fun"].f, "fn")
        rules = [_get_free_variable(thunk, "jvp").f]
        if rules[0].__qualname__ == "custom_jvp.defjvps.<locals>.jvp":  # One rule per argument.
            rules = [*filter(None, _get_free_variable(rules[0], "jvps"))]
        # Unlike `__module__`, the globals are not copied by `functools.wraps`.
        if all(_BUILTIN_MODULE.fullmatch(rule.__globals__["__name__"]) for rule in rules):
            return ",".join(rule.__qualname__ for rule in rules)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    return None


def _get_free_variable(function: Callable[..., Any], name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents


def _trace_derivative(equation: JaxprEqn) -> ClosedJaxpr:
    """Return the jaxpr of one equation's derivative, in the mode that its rule defines."""
    primitive, avals = equation.primitive, _get_avals(equation.invars)
    constant_count = equation.params.get("num_consts", 0)
    primal_indices = [index for index in range(constant_count, len(avals)) if _is_inexact(avals[index])]

    def differentiate(*operands: jax.Array) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        def apply_equation(*primals: jax.Array) -> list[jax.Array]:
            arguments = dict(enumerate(operands)) | dict(zip(primal_indices, primals, strict=True))
            outputs = primitive.bind(*arguments.values(), **primitive.get_bind_params(equation.params))
            return [*filter(_is_inexact, outputs)]

        primals = [operands[index] for index in primal_indices]
        # Any tracers of the right types serve as tangents. The barrier makes them distinct variables.
        if primitive.name != "custom_vjp_call":
            return jax.jvp(apply_equation, primals, jax.lax.optimization_barrier(primals))
        outputs, pull_back = jax.vjp(apply_equation, *primals)
        return outputs, pull_back(jax.lax.optimization_barrier(outputs))

    return jax.make_jaxpr(differentiate)(*avals)


def _is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value has a floating-point or complex dtype."""
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))
