"""Out-of-bounds indices, and integer arithmetic that overflows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import srmc
from srmc.tracing import index_check, overflow_check
from srmc.tracing.traced_function import trace_function

pytestmark = pytest.mark.usefixtures("use_float64")

POSITION = np.array([0.2, 0.5, 3.0])
ONE_BASED_LABELS = np.array([1, 2, 3])
LARGE_INTEGERS = np.array([4_000_000_000, 1])


def check_function(function, integers):
    traced = trace_function(lambda data, x: jnp.sum(function(x, *data)), [jnp.asarray(integers)], POSITION)
    index_check.check_indices("the log density", traced, POSITION)
    return traced


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: jnp.nan_to_num(x.at[i].get(mode="fill")), 3.5),
        (lambda x, i: jnp.nansum(partial(jnp.take, mode="fill")(x, i)), 3.5),
        (lambda x, i: x.at[i[2]].get(mode="clip"), 3.0),
        (lambda x, i: jnp.zeros(3).at[i].add(x, mode="drop"), 0.7),
        (lambda x, i: jax.ops.segment_sum(x, i, 3, mode="drop"), 0.7),
        (lambda x, i: jax.ops.segment_sum(x, i - 2, 3), 3.5),
        (lambda x, i: jnp.histogram(x, 2, (0, 1), weights=x)[0], 0.7),
    ],
)
def test_an_out_of_bounds_index_is_accepted_if_its_handling_is_explicit(function, expected):
    assert jax.jit(check_function(function, ONE_BASED_LABELS).__call__)(POSITION) == pytest.approx(expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[i[2]],
        lambda x, i: jnp.take(x, i),
        lambda x, i: jnp.zeros(3).at[i].add(x),
        lambda x, i: jnp.zeros(3).at[i].add(x.at[i].get(mode="clip")),
        lambda x, i: jax.ops.segment_sum(x, i, 3),
        lambda x, i: jax.lax.map(lambda index: x[index], i),
    ],
)
def test_one_based_labels_raise_input_error(function):
    with pytest.raises(srmc.InputError, match="index 3 is out of bounds for an axis of size 3"):
        check_function(function, ONE_BASED_LABELS)


@pytest.mark.parametrize(
    ("function", "integers", "value_pattern"),
    [
        (lambda x, n: n * n, LARGE_INTEGERS, r"1\.6e\+19"),
        (lambda x, n: n @ n, LARGE_INTEGERS, r"1\.6e\+19"),
        (lambda x, n: 10**n, [2, 19], r"1e\+19"),
        (lambda x, n: n.sum(), [2**62, 2**62], r"9\.22e\+18"),
        (lambda x, n: n.astype("int32"), LARGE_INTEGERS, r"4e\+09"),
        (lambda x, n: jax.lax.scan(lambda total, k: (total * k, None), 1, n)[0], range(1, 22), r"5\.11e\+19"),
    ],
)
def test_integer_overflow_raises_input_error(function, integers, value_pattern):
    with pytest.raises(srmc.InputError, match=f"integer arithmetic overflows: {value_pattern}"):
        check_function(function, np.array(integers))


def test_squared_integer_data_raises_input_error_in_sample():
    with pytest.raises(srmc.InputError, match=r"1\.6e\+19 does not fit in 64 bits"):
        srmc.sample(lambda m, data: -((m - data["x"][0] ** 2 / 1e19) ** 2), 0.0, data={"x": LARGE_INTEGERS})


def test_integer_arithmetic_in_range_is_accepted():
    def function(x, n):
        return n * n + n ** n[::-1] + jax.random.randint(jax.random.key(0), (), 0, 1)

    assert jax.jit(check_function(function, [3_000_000_000, 1]).__call__)(POSITION) == 9 * 10**18 + 3 * 10**9 + 2


def test_a_function_that_cannot_overflow_compiles_no_check(monkeypatch):
    compiled_functions = []
    monkeypatch.setattr(overflow_check, "compile_cached", lambda function, *_: compiled_functions.append(function))
    check_function(lambda x, n: (n - 1) * x**2 + n.sum() + (n > 1) * n + x[n - 1], ONE_BASED_LABELS)
    assert compiled_functions == []
