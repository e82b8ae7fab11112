import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from srmc.runtime.compilation import get_compiler_options
from srmc.tracing import fusibility, fusion
from srmc.tracing.jaxprs import iterate_equations

pytestmark = pytest.mark.usefixtures("use_float64")


def assert_unchanged(function, *arguments):
    """Return the fused jaxpr."""
    traced = jax.jit(lambda *arguments: fusion.call_fused(function, *arguments)).trace(*arguments)
    actual, expected = traced.lower().compile(get_compiler_options())(*arguments), jax.jit(function)(*arguments)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5, strict=True), actual, expected)
    return traced.jaxpr.jaxpr


def list_kernels(jaxpr):
    return [each.primitive.name for each in jaxpr.eqns if each.primitive.name != "optimization_barrier"]


def apply_barrier(x):
    return jnp.sort(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_fusible_primitive_compiles_into_one_kernel(dtype, rng):
    def apply_all(x, matrix):
        lax, key, bits = jax.lax, jax.random.key(0, impl="philox4x32"), (100 * x).astype(np.uint32)
        names = "abs ceil cos exp expm1 floor isfinite log log1p negative round sign sin sqrt square tan tanh"
        names += " argmax argmin cumsum max min prod sum flip"
        functions = [getattr(jnp, name) for name in names.split()] + [lax.rsqrt, lax.logistic, lax.stop_gradient]
        functions += [special.digamma, special.erf, special.erfc, special.erfinv, special.gammaln]
        results = [function(x) for function in functions] + [x**x, x**3, x % 0.3, jnp.arctan2(x, 1 - x)]
        results += [matrix @ x, x @ matrix, x @ x, matrix.T[bits % 3], jnp.pad(x, 1), jnp.stack(jnp.split(x, 2))]
        results += [(x > 0.5).any() & (x <= 0.9).all(), (bits << 2) ^ (bits >> 1) | ~bits, lax.clamp(x[0], x, x[1])]
        results += [jax.random.normal(jax.random.fold_in(jax.random.split(key)[0], bits[0]), (3,), dtype)]
        results += [lax.cond(x[0] > x[1], jnp.sin, jnp.cos, x), lax.scan(lambda a, b: (a * b, a + b), x, matrix)]
        return results

    jaxpr = assert_unchanged(apply_all, *(rng.uniform(0.1, 0.9, shape).astype(dtype) for shape in [40, (40, 40)]))
    assert list_kernels(jaxpr) == ["xla_metadata_call"]


@pytest.mark.parametrize("size", [3, fusion.MAX_PACKED_SIZE + 1, fusibility.MAX_FUSED_SIZE + 1])
@pytest.mark.parametrize("count", [0, 3])
def test_nested_loops_around_a_barrier_are_unchanged(size, count, rng):
    def run_loops(x, rows, limit):
        def run_inner(carry):
            index, value, flag = carry
            return index + 1, apply_barrier(jnp.sin(value * jnp.exp(x) + index)), ~flag

        def run_outer(carry, row):
            _, value, flag = jax.lax.while_loop(lambda each: each[0] < limit, run_inner, (0, carry[0] + row, True))
            return (value, carry[0]), (value[0], flag, value, 1.0)

        return [jax.lax.scan(run_outer, (x, 0 * x), rows, reverse=flag) for flag in (False, True)]

    assert_unchanged(run_loops, rng.normal(size=size), rng.normal(size=(count, size)), count)


def test_a_vectorized_loop_around_a_barrier_is_unchanged():
    assert_unchanged(
        jax.vmap(partial(jax.lax.while_loop, lambda x: x[0] < 9, lambda x: apply_barrier(2 * x + 1))), np.eye(2)
    )


def test_a_loop_has_few_kernels_and_none_for_its_invariants():
    def run_loop(x, y):
        def take_step(_, carry):
            first, second = carry
            return apply_barrier(first * second + special.gammaln(y + jnp.ones(3))) * 2 + 1, jnp.sin(first) - second

        return jax.lax.fori_loop(0, 3, take_step, (x, y))

    (loop,) = (each for each in assert_unchanged(run_loop, *np.ones((2, 3))).eqns if each.primitive.name == "while")
    body = loop.params["body_jaxpr"].jaxpr
    assert list_kernels(body) == ["xla_metadata_call", "sort", "xla_metadata_call"]
    assert "lgamma" not in {each.primitive.name for each in iterate_equations(body)}


def test_a_kernel_may_have_an_argument_that_xla_finds_unused():
    assert_unchanged(lambda x, y: jnp.sin(jnp.concatenate([x, y])[:3] * 2), np.ones(3), np.ones(2))


def test_a_scan_copies_none_of_its_stacked_arrays_in_an_iteration():
    def compute_gradient(x, y):
        return jax.grad(lambda x: jax.lax.scan(lambda h, row: (jnp.arctan(h * x + row), h), x, y)[1].sum())(x)

    lowered = jax.jit(partial(fusion.call_fused, compute_gradient)).lower(1.0, np.ones(777))
    copies = re.findall(r"= f64\[(\d+)\]\S* (?:copy|concatenate)\(", lowered.compile(get_compiler_options()).as_text())
    assert sum(int(size) >= 777 for size in copies) <= 2  # Each of the two loops may initialize an array so.


def test_effects_are_kept_in_order():
    calls = []

    def take_step(index, x):
        jax.debug.callback(lambda value: calls.append(float(value)), jnp.floor(apply_barrier(x)[0] + 0.5), ordered=True)
        jax.debug.callback(lambda: calls.append("next"), ordered=True)
        return x + index + 1

    jax.jit(lambda x: fusion.call_fused(lambda x: 0 * jax.lax.fori_loop(0, 2, take_step, x).size, x))(np.ones(2))
    jax.effects_barrier()
    assert calls == [1.0, "next", 2.0, "next"]
