"""A compiled program is reused if and only if the computation is the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srmc import InputError
from srmc.targets import Model, Target
from srmc.tracing.traced_function import trace_function

SLOPE = 1.0


def evaluate_value_and_score(log_density, **model_arguments):
    value, score = Target.from_model(Model(log_density, 0.0, **model_arguments)).evaluate(np.array([[1.0]]))
    return value[0], score[0, 0]


def test_a_changed_global_takes_effect(monkeypatch):
    def log_density(x):
        return SLOPE * x

    assert evaluate_value_and_score(log_density) == (1, 1)
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert evaluate_value_and_score(log_density) == (2, 2)


def test_an_array_changed_in_place_takes_effect():
    slopes = np.ones(3)

    def log_density(x):
        return jnp.sum(x * slopes)

    assert evaluate_value_and_score(log_density) == (3, 3)
    slopes[1] = 5
    assert evaluate_value_and_score(log_density) == (7, 7)


@pytest.mark.parametrize(
    "make_log_density",
    [
        lambda slope: lambda x: slope * x,
        lambda slope: lambda x: jnp.sum(jnp.array([slope, 0.0]) * x),
        lambda slope: jax.jit(lambda x: jnp.sum(np.array([slope, 0.0]) * x)),
        lambda slope: lambda x: jax.lax.fori_loop(0, int(slope), lambda i, total: total + x, 0 * x),
        lambda slope: lambda x: jax.lax.cond(x > 0, lambda: slope * x, lambda: x),
    ],
    ids=["literal", "array", "jit", "loop", "branch"],
)
def test_a_changed_closure_takes_effect(make_log_density):
    assert [evaluate_value_and_score(make_log_density(slope)) for slope in (2.0, 3.0)] == [(2, 2), (3, 3)]


def test_a_changed_derivative_rule_takes_effect():
    def make_identity(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return lambda x: identity(x)

    assert [evaluate_value_and_score(make_identity(slope)) for slope in (2.0, 3.0)] == [(1, 2), (1, 3)]


def test_changed_static_data_takes_effect():
    assert [evaluate_value_and_score(lambda x, n: x**n, data=n) for n in (2, 3)] == [(1, 2), (1, 3)]


def test_a_new_function_of_the_same_computation_has_the_same_graph():
    def trace_graph(y):
        return Target.from_model(
            Model(lambda x: jnp.sum(jax.nn.softplus(x * y) + jax.nn.relu(x)), 0.0)
        ).log_density.graph

    assert trace_graph(np.ones(3)) == trace_graph(np.arange(3.0))
    assert trace_graph(np.ones(3)) != trace_graph(np.ones(4))


@pytest.mark.parametrize("convert", [jnp.array, lambda array: array.astype("float32")], ids=["JAX", "NumPy"])
def test_a_float32_matrix_multiplies_float64_parameters(convert):
    matrix = convert(np.array([[1.0, 2.0], [3.0, 4.0]]))
    assert evaluate_value_and_score(lambda x: jnp.sum(matrix @ (x * jnp.ones(2)))) == (10, 10)


def test_float32_temporaries_clear_the_caches_of_jax_at_most_once(monkeypatch):
    def log_density(x):
        return jnp.array([1, 2], "float32") @ (x * jnp.ones(2))

    clear_calls, jitted = [], jax.jit(log_density)
    clear_caches = jax.clear_caches
    monkeypatch.setattr(jax, "clear_caches", lambda: clear_calls.append(clear_caches()))
    assert evaluate_value_and_score(log_density) == (3, 3)
    assert not clear_calls
    assert evaluate_value_and_score(jitted) == evaluate_value_and_score(jitted) == (3, 3)
    assert len(clear_calls) <= 1


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_an_array_that_jax_has_used_in_float32_keeps_its_precision(convert):
    slopes = np.full(2, 1 + 2.0**-40)
    log_density = jax.jit(lambda x: jnp.sum(x * convert(slopes)))
    log_density(jnp.float32(1))
    assert evaluate_value_and_score(log_density) == (2 + 2.0**-39,) * 2


def test_a_float32_copy_that_cannot_be_released_raises_input_error():
    slopes = np.full(2, 1 + 2.0**-40)
    jaxpr = jax.make_jaxpr(lambda x: x * slopes)(1.0)
    assert jaxpr.consts[0].dtype == "float32"
    with pytest.raises(InputError, match="another precision"):
        evaluate_value_and_score(lambda x: jnp.sum(x * slopes))


def test_a_float64_scalar_that_cannot_be_released_raises_input_error_in_float32():
    center = np.array(2.0)
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda x: x - center)(1.0)
    with pytest.raises(InputError, match="another precision"):
        trace_function(lambda _, x: x - center, [], np.zeros(2, np.float32))
    assert jaxpr.out_avals[0].dtype == "float64"
