"""A JAX function as a `NativeFunction`, so that the sampler's loop need not be compiled for each model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from srmc.codegen.program import Program, compile_with_llvm
from srmc.native import NativeFunction
from srmc.runtime.compilation import get_or_compile
from srmc.runtime.dtypes import use_dtype
from srmc.tracing.compiler_choice import RESHAPING_PRIMITIVES, should_use_xla
from srmc.tracing.fusibility import CALLS
from srmc.tracing.jaxprs import bind_equation, get_dtype, get_shape, iterate_nested_jaxprs, propagate_values
from srmc.tracing.traced_function import TracedFunction

RowFunction = Callable[[TracedFunction, jax.Array], jax.Array]


class _Programs(NamedTuple):
    prepare: Program | None  # From the function's leaves to what depends on them alone.
    evaluate: Program  # From those leaves, those results and a position to a row.
    output_size: int

    def bind(self, traced: TracedFunction) -> NativeFunction:
        inputs = [*map(np.ascontiguousarray, jax.tree.leaves(traced))]
        inputs += self.prepare(*inputs) if self.prepare else []
        return NativeFunction(self.evaluate.build_closure(inputs), self.output_size, (self, inputs))


def bind_function(function: RowFunction, traced: TracedFunction) -> NativeFunction | None:
    """Return `function(traced, ·)` in machine code, or None if it is better left to XLA."""
    if function not in traced.bindings:
        programs = get_or_compile((bind_function, function), traced, partial(_compile, function, traced))
        traced.bindings[function] = programs and programs.bind(traced)
    return traced.bindings[function]


def _compile(function: RowFunction, traced: TracedFunction) -> _Programs | None:
    graph, leaves = traced.graph, jax.tree.leaves(traced)
    position = _get_type(graph.jaxpr.invars[-1])
    if position.dtype != np.float64 or graph.host_callbacks or graph.native_calls or graph.jaxpr.effects:
        return None
    if should_use_xla(graph.jaxpr):
        return None
    with use_dtype(np.float64), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        closed = jax.make_jaxpr(function)(traced, position)
        closed = jax.make_jaxpr(partial(_evaluate_inlined, {}, closed))(*leaves, position)
        jaxpr, constants = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        early, prepared, late = _split_equations(jaxpr)
        inputs = [*jaxpr.invars[:-1], *prepared, jaxpr.invars[-1]]

        def compile_equations(equations: list[JaxprEqn], inputs: list[Var], outputs: Sequence[Any]) -> Program:
            def evaluate(*arguments: jax.Array) -> list[jax.Array]:
                part = Jaxpr([*constants], inputs, outputs, equations, debug_info=jaxpr.debug_info.with_unknown_names())
                return jax.core.eval_jaxpr(part, [*constants.values()], *arguments)

            return compile_with_llvm(evaluate, *map(_get_type, inputs))

        with suppress(Exception):  # XLA compiles whatever this cannot, and reports any error of the model.
            if jaxpr.effects or not all(isinstance(get_dtype(variable), np.dtype) for variable in inputs):
                return None  # Such as a PRNG key.
            evaluate = compile_equations(late, inputs, jaxpr.outvars)
            prepare = compile_equations(early, [*jaxpr.invars[:-1]], prepared) if prepared else None
            return _Programs(prepare, evaluate, *get_shape(jaxpr.outvars[0]))
    return None


def _evaluate_inlined(
    logs: dict[int, tuple[jax.Array, jax.Array]], closed: Any, *arguments: jax.Array
) -> list[jax.Array]:
    """It also replaces log(exp(x)) by x, as XLA does. `logs` has each exponential and its log, by the former's id."""

    def apply_equation(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        name, known = equation.primitive.name, logs.get(id(operands[0])) if len(operands) == 1 else None
        if name in CALLS:
            return _evaluate_inlined(logs, next(iterate_nested_jaxprs(equation)), *operands)
        if name == "log" and known:
            return [known[1]]
        results = bind_equation(equation, *operands)
        if name == "exp" and get_dtype(equation.invars[0]).kind == "f":
            logs[id(results[0])] = results[0], operands[0]
        elif known and name in RESHAPING_PRIMITIVES and results[0].dtype == known[1].dtype:
            logs[id(results[0])] = results[0], bind_equation(equation, known[1])[0]
        return results

    return propagate_values(closed.jaxpr, [*closed.consts, *arguments], apply_equation, lambda literal: literal.val)


def _split_equations(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[Var], list[JaxprEqn]]:
    """Return the equations that run once for a data set, the results that are needed of them, and the others."""
    of_data, varying = set(jaxpr.invars[:-1]), {jaxpr.invars[-1]}
    for equation in jaxpr.eqns:
        for variables in of_data, varying:
            if not variables.isdisjoint(_list_variables(equation.invars)):
                variables.update(equation.outvars)
    required, prepared, late = set(_list_variables(jaxpr.outvars)), [], []
    for equation in reversed(jaxpr.eqns):
        if results := [variable for variable in equation.outvars if variable in required]:
            # Storing a broadcast would cost more than repeating it.
            if results[0] in varying or results[0] not in of_data or equation.primitive.name == "broadcast_in_dim":
                late.append(equation)
                required.update(_list_variables(equation.invars))
            else:
                prepared += results
    return [equation for equation in jaxpr.eqns if varying.isdisjoint(equation.outvars)], prepared, late[::-1]


def _list_variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _get_type(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(get_shape(variable), get_dtype(variable), weak_type=variable.aval.weak_type)
