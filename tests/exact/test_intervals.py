import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import jit
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy import special, stats

import srmc
from srmc.exact.bound_check import exceeds_bound
from srmc.exact.intervals import arithmetic, compute_upper_bound, elementwise
from srmc.exact.intervals.arithmetic import Interval
from srmc.exact.intervals.interpreter import enclose_function
from srmc.runtime.compilation import get_compiler_options
from srmc.tracing.traced_function import trace_function

pytestmark = pytest.mark.usefixtures("use_float64")

CELL_COUNT = 2000
MATRIX = np.array([[2.0, -0.9], [-0.9, 1.0]])
POINTS = np.array([[1.0, -2.0], [0.0, 0.5], [-1.5, 1.0]])

UNARY_NAMES = """neg square abs exp exp2 expm1 log log1p sqrt rsqrt cbrt logistic sin cos tan asin acos atan sinh cosh
tanh asinh acosh atanh erf erfc lgamma floor ceil sign log_ndtr ndtr log2"""
BINARY_NAMES = "add sub mul div pow max min lt le gt ge eq ne logaddexp"
FUNCTIONS = vars(lax) | {"log_ndtr": special.log_ndtr, "logaddexp": jnp.logaddexp}
FUNCTIONS |= {"ndtr": special.ndtr, "log2": jnp.log2}


def draw_cells(rng, count, dimension):
    """Return cells of many widths and scales. Some have integer endpoints, where poles and nonsmooth points are."""
    low = rng.standard_normal((count, dimension)) * 10.0 ** rng.integers(-2, 3, (count, 1))
    high = low + rng.random((count, dimension)) * 10.0 ** rng.integers(-6, 2, (count, 1))
    is_integer = rng.random((count, dimension)) < 0.1
    return np.where(is_integer, np.floor(low), low), np.where(is_integer, np.ceil(high), high)


def draw_points(rng, low, high):
    """Return a point in each cell. A third of the coordinates are at an endpoint."""
    return np.clip(low + rng.uniform(-0.25, 1.25, low.shape) * (high - low), low, high)


def assert_contains(interval, values, tolerance=0.0):
    """NaN values and NaN endpoints are ignored."""
    with np.errstate(invalid="ignore"):
        assert not np.any(
            (values + tolerance < np.asarray(interval.low)) | (values - tolerance > np.asarray(interval.high))
        )


@jax.disable_jit()  # The rules then share their compiled primitives.
def assert_rule_is_valid(rng, name, function, arity, fixed_exponent=None, **parameters):
    low, high = (endpoints.T for endpoints in draw_cells(rng, CELL_COUNT, arity))
    if name in elementwise.DOMAINS:
        low, high = (np.clip(endpoints, *elementwise.DOMAINS[name]) for endpoints in (low, high))
    if fixed_exponent is not None:
        low[1] = high[1] = fixed_exponent
    operands = [Interval(jnp.asarray(a), jnp.asarray(b)) for a, b in zip(low, high, strict=True)]
    value, *slopes = elementwise.RULES[name](*operands, **parameters)
    for _ in range(5):
        point = draw_points(rng, low, high)
        values = np.asarray(function(*point), float)
        assert_contains(value, values)
        for operand_index, slope in enumerate(slopes):
            moved_point = point.copy()
            moved_point[operand_index] = draw_points(rng, low, high)[operand_index]
            moved_values, step = (
                np.asarray(function(*moved_point), float),
                moved_point[operand_index] - point[operand_index],
            )
            with np.errstate(all="ignore"):
                rounding_error = (1e-13 * (1 + np.abs(values) + np.abs(moved_values))) / np.abs(step)
                assert_contains(
                    slope, (moved_values - values) / step, rounding_error * (1e3 if name == "log_ndtr" else 1)
                )
    with np.errstate(invalid="ignore"):
        is_tight = np.asarray(value.high, float) - np.asarray(value.low, float) < 1e-3 * (1 + np.abs(values))
    assert is_tight[((high - low).max(0) < 1e-6) & (low[0] > 0) & np.isfinite(values)].mean() > 0.7


@pytest.mark.parametrize("name", UNARY_NAMES.split() + BINARY_NAMES.split())
def test_rule_encloses_every_value_and_difference_quotient(name, rng):
    assert_rule_is_valid(rng, name, FUNCTIONS[name], 1 + (name in BINARY_NAMES.split()))


@pytest.mark.parametrize("exponent", [-2, -1, 0, 1, 2, 3])
def test_power_rules_are_valid_across_zero(exponent, rng):
    assert_rule_is_valid(rng, "integer_pow", lambda x: lax.integer_pow(x, exponent), 1, y=exponent)
    assert_rule_is_valid(rng, "pow", lax.pow, 2, fixed_exponent=exponent)
    assert_rule_is_valid(rng, "pow", lax.pow, 2, fixed_exponent=exponent + 0.5)


@given(st.lists(st.floats(1e-50, 1e50) | st.floats(-1e50, -1e-50), min_size=2, max_size=2))
def test_rounding_is_outward(operands):
    # This shape reuses the operations that the tests above compiled.
    x, y = (Interval.from_point(jnp.asarray(np.full(CELL_COUNT, operand))) for operand in operands)
    with jax.disable_jit():
        results = arithmetic.add(x, y), arithmetic.multiply(x, y), elementwise.RULES["div"](x, y)[0]
    for result, operation in zip(results, (operator.add, operator.mul, operator.truediv), strict=True):
        low, high = (Fraction(np.asarray(endpoint)[0]) for endpoint in result)
        assert low <= operation(*map(Fraction, operands)) <= high


def test_sum_encloses_its_cancellation_error():
    terms = np.array([1e17, 1.0, -1e17])
    result = jit(lambda terms: arithmetic.sum_over_axes(Interval.from_point(terms), [0]))(terms)
    assert result.low <= 1 <= result.high < 1e3


def trace_bivariate(function):
    return trace_function(lambda _, x: function(x), [], jax.ShapeDtypeStruct((2,), float))


def run_unoptimized(function, *arguments):
    """Compilation dominates the duration of these tests."""
    options = get_compiler_options() | {"xla_backend_optimization_level": 0}
    return np.asarray(jax.jit(function).lower(*arguments).compile(options)(*arguments))


def apply_loops(x):
    def step(carry, y):
        level, total = carry
        return (x[0] * level + y, total - (y - level - x[1]) ** 2), level

    (_, total), levels = lax.scan(step, (0.0, 0.0), POINTS[:, 0])
    return total + levels.sum() + lax.fori_loop(0, 2, lambda i, product: product * x[i], 1.0)


def apply_rearrangements(x):
    grid = jnp.stack([x, -x[::-1]]).T.at[0, 1].add(x[0]).at[1, 0].set(2.0)
    return jnp.cumsum(jnp.pad(grid.ravel(), 1, constant_values=1.0))[np.array([1, 5, 3])].min() + jnp.prod(x)


def apply_conditionals(x):
    piecewise = jnp.where((x > 0).all(), jnp.log(x[0]), -1.0) + jnp.where(jnp.sqrt(x[1]) < 1, 0.0, 3.0)
    return piecewise + lax.cond(x[0] > x[1], lambda: x[0], lambda: 1 - x[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: special.logsumexp(stats.multivariate_normal.logpdf(x - POINTS, np.zeros(2), MATRIX)),
        lambda x: jax.nn.log_sigmoid(POINTS @ x).sum() - x @ jnp.linalg.solve(MATRIX, x),
        apply_loops,
        apply_rearrangements,
        apply_conditionals,
    ],
)
def test_upper_bound_is_valid_and_tight_on_small_cells(function, rng):
    low, high = draw_cells(rng, CELL_COUNT, 2)
    points = np.stack([draw_points(rng, low, high) for _ in range(10)], 1)

    def compute_bound_and_values(low, high, points):
        return jnp.append(jax.vmap(function)(points), compute_upper_bound(trace_bivariate(function), low, high)[0])

    *all_values, upper_bounds = run_unoptimized(jax.vmap(compute_bound_and_values), low, high, points).T
    assert not exceeds_bound(np.array(all_values), upper_bounds).any()
    values = all_values[-1]
    is_small = ((high - low).max(1) < 1e-6) & np.isfinite(values)
    assert np.median(upper_bounds[is_small] - values[is_small]) < 1e-4


EXTREME_VALUES = np.array([-np.inf, -1e308, -800, -3, -1, -0.5, -1e-300, 0, 1e-300, 0.5, 1, 2, 800, 1e308, np.inf])


def draw_extreme_cells(rng, dimension):
    """Return the lower endpoints, a point and the upper endpoints, each shaped (cell, dimension)."""
    return np.sort(rng.choice(EXTREME_VALUES, (3, CELL_COUNT, dimension)), 0)


@pytest.mark.parametrize("name", UNARY_NAMES.split() + BINARY_NAMES.split())
@jax.disable_jit()
def test_every_nan_result_is_predicted(name, rng):
    low, point, high = (endpoints.T for endpoints in draw_extreme_cells(rng, 1 + (name in BINARY_NAMES.split())))
    is_nan = np.isnan(FUNCTIONS[name](*point))
    is_predicted = jax.vmap(lambda low, high: elementwise.may_return_nan(name, *map(Interval, low, high)), 1)(low, high)
    assert not np.any(is_nan & ~np.asarray(is_predicted))


EDGE_CASES = [
    lambda x: x.at[0].apply(jnp.cos).sum(),
    lambda x: x.at[np.array([0, 0])].apply(jnp.cos)[0],
    lambda x: jnp.where(jnp.isnan(0 * jnp.exp(x[0])), 5.0, 0.0),
    lambda x: jnp.where(jnp.sum(x) < np.inf, 0.0, 5.0),
    lambda x: jnp.cumsum(x)[1],
    lambda x: jnp.prod(x),
    lambda x: x @ np.array([0.0, 2.0]),
    lambda x: jnp.take(x, np.array([5]))[0],
    lambda x: jnp.tanh(1 / jnp.minimum(x[0], 0.0)),
    lambda x: jnp.tanh((-2 * jnp.minimum(x[0], 0.0)) ** -1),
    lambda x: ((x[0] > 0) * 200).astype("int8") * 1.0,
    lambda x: (x[0] > 0) * 2**62 * 2 * 1.0,
    lambda x: lax.clamp(0.0, x[0], x[1]),
    lambda x: jnp.polyval(jnp.array([1.0, -2.0, 3.0]), x[0]),
    lambda x: stats.norm.cdf(x[0]),
]


def test_enclosure_contains_every_value_and_nan_on_extreme_cells(rng):
    low, point, high = draw_extreme_cells(rng, 2)

    def compute_violations(low, point, high):
        violations = []
        for function in EDGE_CASES:
            (minimum, maximum), _, may_be_nan = enclose_function(
                trace_bivariate(function), Interval(low, high), jnp.zeros(2)
            )
            value = function(point)
            violations.append((value < minimum) | (value > maximum) | (jnp.isnan(value) & ~may_be_nan))
        return jnp.stack(violations)

    assert np.flatnonzero(run_unoptimized(jax.vmap(compute_violations), low, point, high).any(0)).tolist() == []


def test_excess_at_a_mode_is_quadratic_in_the_width():
    """The natural interval extension of 4x - x² - 4 has an excess that is linear in the width."""
    function, width = trace_bivariate(lambda x: jnp.sum(4 * x - x**2 - 4)), 1e-3
    low, high = np.full(2, 2 - width / 2), np.full(2, 2 + width / 2)
    assert 0 <= jit(compute_upper_bound)(function, low, high)[0] < 2 * width**2
    assert jit(enclose_function)(function, Interval(low, high), jnp.zeros(2)).value.high > width


def test_logsumexp_shift_does_not_loosen_the_bound():
    cell = Interval(jnp.array([-500.0, -900.0]), jnp.array([700.0, 700.0]))
    assert jit(enclose_function)(trace_bivariate(special.logsumexp), cell, jnp.zeros(2)).value.high == pytest.approx(
        700 + np.log(2)
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: jnp.sort(x)[0], "sort"),
        (lambda x: special.i0e(x[0]), "bessel_i0e"),
        (lambda x: jnp.arange(2.0)[(x[0] > 0.5).astype(int)], "dynamic_slice at an index"),
        (lambda x: lax.while_loop(lambda y: y < 1, lambda y: y + 0.1, x[0]), "while"),
    ],
)
def test_unsupported_operation_is_named_in_the_error(function, name):
    with pytest.raises(srmc.InputError, match=f"cannot bound the operation `{name}"):
        srmc.exact.astar(function, [0, 0], [1, 1])
