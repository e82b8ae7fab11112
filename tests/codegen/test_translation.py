"""Each translated program agrees with XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from srmc.codegen import program
from srmc.codegen.program import build_object_code, compile_built_in, compile_with_llvm
from srmc.runtime import compilation

pytestmark = pytest.mark.usefixtures("use_float64")

FLOATS = np.array([0.0, -0.0, 0.3, -0.999999, 1, -2.5, 7, 1e30, -1e30, np.inf, -np.inf, np.nan])
INTEGERS = np.array([0, 1, -1, 5, -7, 31, 32, 100, 2**31 - 1, -(2**31)], np.int32)
COMPARISONS = lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min
DTYPES = bool, np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64


def assert_agrees_with_xla(function, *arguments, tolerance=1e-12):
    expected = jax.device_get(jax.jit(function)(*arguments))
    actual = compile_with_llvm(function, *arguments)(*arguments)
    for index, (left, right) in enumerate(zip(*map(jax.tree.leaves, (actual, expected)), strict=True)):
        if left.dtype.kind == "f":
            np.testing.assert_allclose(left, right, tolerance, tolerance, err_msg=f"result {index}", strict=True)
        else:
            np.testing.assert_array_equal(left, right, f"result {index}", strict=True)


def test_float_operations_on_special_values():
    unary = lax.abs, lax.ceil, lax.floor, lax.exp, lax.log, lax.log1p, lax.neg, lax.rsqrt, lax.sqrt, lax.is_finite
    unary += lax.erf_inv, lax.sin, lax.cos, lax.tan, lax.tanh, lax.expm1, lax.logistic, lax.sign, lax.cbrt, lax.erf
    unary += (
        lax.round,
        jnp.round,
        lax.lgamma,
        lambda x: lax.digamma(abs(x)),
        lax.erfc,
        lambda x: lax.clamp(-1.0, x, 2.0),
    )
    binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.pow, lax.atan2, jnp.logaddexp, *COMPARISONS
    assert_agrees_with_xla(
        lambda x, y: [f(x) for f in unary] + [f(x, y) for f in binary], *np.meshgrid(FLOATS, FLOATS), tolerance=1e-10
    )


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_operations_where_llvm_is_undefined(dtype):
    binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, *COMPARISONS
    binary += lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    values = INTEGERS.astype(dtype)
    assert_agrees_with_xla(
        lambda x, y: [~x, -x, abs(x), jnp.sign(x), *(f(x, y) for f in binary)], *np.meshgrid(values, values)
    )


def test_conversions():
    arrays = FLOATS, FLOATS.astype(np.float32), INTEGERS, INTEGERS.astype(np.uint32), FLOATS > 0
    assert_agrees_with_xla(lambda *arrays: [x.astype(dtype) for x in arrays for dtype in DTYPES], *arrays)


@given(st.integers(1, 4), st.integers(1, 70), st.integers(-80, 80))
def test_indexing_and_reductions(row_count, column_count, start):
    def compute(x, start):
        row, column = x[0], x[:, -1]
        return [
            *(x.sum(axis) for axis in (0, 1, None)),
            (x > -1).all(1),
            *(lax.cumsum(x, axis, reverse) for axis in (0, 1) for reverse in (False, True)),
            lax.cummax(x, 1),
            lax.pad(x.T[::-1], 0.5, [(1, 2, 0), (0, 1, 2)]),
            jnp.einsum("ij,ik,kl->ilj", x, x[:, :3], x.T[:3]),
            x.max(0),
            (2 * x).reshape(column_count, row_count),
            jnp.concatenate([x, x + jnp.arange(column_count)], 1)[:, 1::3],
            column @ x,
            jnp.inner(row, x),
            x[:, -1:] @ x[:1],
            x @ jnp.outer(row, row),
            row @ jnp.sin(row),
            column[:, None] * row + np.linspace(0, 1, column_count),
            lax.dynamic_slice_in_dim(x, start, (column_count + 1) // 2, 1),
            lax.dynamic_update_slice_in_dim(x, -x[:, :2], start, 1),
            x,
        ]

    with jax.enable_x64(True):
        x = np.random.default_rng(column_count).normal(size=(row_count, column_count))
        assert_agrees_with_xla(compute, x, np.int32(start))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_gathers_and_scatters_with_repeated_and_invalid_indices(rng, mode):
    def compute(x, rows, columns):
        def index(x):
            selections = [
                x.at[key].get(mode=mode) for key in (rows, (rows, columns), np.s_[:, columns], np.s_[1:, 2, rows])
            ]
            windows = jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, 2, 1))(rows.ravel())
            return [*selections, windows, jnp.take_along_axis(x[:2, :, 0], columns, 1, mode=mode)]

        results, pull_back = jax.vjp(index, x)
        updates = x.at[rows].max(0.3, mode=mode), x.at[rows[0], 1].mul(2, mode=mode), x.at[np.array([3, 0])].set(x[:2])
        return results, pull_back([jnp.nan_to_num(each) for each in results]), updates

    assert_agrees_with_xla(compute, rng.normal(size=(4, 5, 3)), *rng.integers(-7, 8, (2, 2, 6)))


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_exp_and_log_are_accurate_over_all_floats(rng, name):
    magnitudes = np.r_[10 ** rng.uniform(-323, 308, 10**4), rng.uniform(0, 750, 10**4), rng.uniform(0, 2, 10**4)]
    x = np.r_[magnitudes, -magnitudes, FLOATS, np.finfo(float).max]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    np.testing.assert_allclose(compile_with_llvm(getattr(lax, name), x)(x), expected, 3 * np.finfo(float).eps, 1e-323)


@pytest.mark.parametrize("size", [1, 3, 50])
def test_a_loop_reads_the_values_of_the_previous_iteration(rng, size):
    def run_body(index, carry):
        first, second, third, table, shared = carry
        inner = lax.fori_loop(0, index, lambda i, x: lax.dynamic_update_index_in_dim(x, x.sum() / 9, i, 0), third)
        updated = lax.dynamic_update_index_in_dim(shared, first[0], index, 0)
        table = lax.dynamic_update_index_in_dim(table, first + shared, index, 0)
        return second, first, jnp.concatenate([inner[1:], third[:1]]), table, updated

    def run_loop(x, count):
        return lax.fori_loop(0, count, run_body, (x[0], x[1], x[2], x, x[0])), x

    assert_agrees_with_xla(run_loop, rng.normal(size=(4, size)), np.int64(4))


def test_branches_and_their_derivatives(rng):
    def compute(x, index):
        branches = [jnp.sin, lambda y: y * x, lambda y: y.at[0].set(y.sum())]
        return jax.value_and_grad(lambda y: lax.switch(index, branches, jnp.exp(y)) @ y)(x)

    assert_agrees_with_xla(lambda x: lax.map(lambda index: compute(x, index), jnp.arange(-1, 5)), rng.normal(size=4))


def test_random_numbers_are_those_of_jax():
    def draw(seed):
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="philox4x32"), 3)
        return jax.random.bits(key, (19,)), jax.random.normal(key, (1000,))

    assert_agrees_with_xla(draw, np.array([1, 2**32 - 1], np.uint32))


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        jnp.argmax,
        jnp.fft.fft,
        lambda x: jnp.linalg.cholesky(jnp.diag(x)),
        lambda x: lax.reduce_window(x, 0.0, lax.add, [3], [1], "SAME"),
        lambda x: lax.pad(x, 0.0, [(-1, 1, 0)]),
        lambda x: lax.bitcast_convert_type(x, np.int32),
        lambda x: x.astype(jnp.bfloat16),
    ],
)
def test_an_unknown_operation_is_refused(function):
    with pytest.raises(NotImplementedError):
        compile_with_llvm(function, FLOATS)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_object_code_is_read_from_disk_unless_it_is_damaged(tmp_path, monkeypatch, is_damaged):
    monkeypatch.setenv("SRMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilation, "_programs", type(compilation._programs)())
    calls, x = [], np.arange(3.0)
    monkeypatch.setattr(program, "build_object_code", lambda *each: calls.append(1) or build_object_code(*each))
    compile_built_in(lax.neg, x, x)
    (path,) = tmp_path.glob("programs/*")
    path.write_bytes(path.read_bytes()[: -1 if is_damaged else None])
    compilation._programs.clear()
    assert compile_built_in(lax.neg, x, x)(x).tolist() == [0, -1, -2]
    assert len(calls) == 1 + is_damaged
