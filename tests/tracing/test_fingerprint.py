"""Graphs are equal, and have equal digests, exactly when their values and derivatives are."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srmc.targets import Model, Target
from srmc.tracing.traced_function import trace_function


def trace_scalar(function):
    with jax.enable_x64(True):
        return trace_function(lambda _, x: function(x), [], jax.ShapeDtypeStruct((), "float64"))


def make_jvp(slope, order=1):
    """The identity, with a rule under which only the derivative of this order depends on `slope`."""
    identity = jax.custom_jvp(lambda x: x)
    derivative = (lambda x: slope) if order == 1 else make_jvp(slope, order - 1)
    identity.defjvp(lambda x, dx: (x[0], derivative(x[0]) * dx[0]))
    return identity


def make_vjp(backward, forward=jnp.positive):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, forward(x)), lambda residual, cotangent: (backward(residual) * cotangent,))
    return identity


def make_array_rule(slope):
    slopes = np.array([slope, 0.0])
    return make_vjp(lambda x: jnp.sum(x * slopes))


def make_overridden_builtin(slope):
    function = jax.custom_jvp(jax.scipy.special.erf)
    function.defjvps(lambda dx, value, x: slope * dx)
    return function


def make_root(slope):
    return lambda x: jax.lax.custom_root(lambda y: y - x, x, lambda f, y: y, lambda g, y: slope * y / g(1.0))


def make_linear_solve(slope):
    return lambda x: jax.lax.custom_linear_solve(jnp.positive, x, lambda _, b: b, lambda _, b: slope * b)


FUNCTION_FACTORIES = {
    "jvp": make_jvp,
    "second derivative": partial(make_jvp, order=2),
    "third derivative": partial(make_jvp, order=3),
    "vjp backward": lambda slope: make_vjp(lambda x: slope),
    "vjp forward": lambda slope: make_vjp(jnp.positive, lambda x: slope * x),
    "jvp inside vjp": lambda slope: make_vjp(make_jvp(slope)),
    "array in a rule": make_array_rule,
    "overridden builtin": make_overridden_builtin,
    "root": make_root,
    "linear solve": make_linear_solve,
    "jit": lambda slope: jax.jit(make_jvp(slope)),
    "vmap": lambda slope: lambda x: jax.vmap(make_jvp(slope))(x * jnp.ones(2)).sum(),
    "scan": lambda slope: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: make_jvp(slope)(y), x),
    "threshold": lambda slope: lambda x: jnp.where(x > 100 * slope, 0, x),
}


@pytest.mark.parametrize("make_function", FUNCTION_FACTORIES.values(), ids=FUNCTION_FACTORIES)
def test_identity_includes_derivative_rules(make_function):
    first, equal, different = (trace_scalar(make_function(slope)) for slope in (2.0, 2.0, 3.0))
    assert first.graph == equal.graph != different.graph
    assert first.compute_digest() == equal.compute_digest() != different.compute_digest()
    assert first.compute_digest().is_complete


def test_a_rule_that_cannot_be_identified_is_never_reused():
    def make_symbolic_rule():
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], dx[0]), symbolic_zeros=True)
        return identity

    first, second = trace_scalar(make_symbolic_rule()), trace_scalar(make_symbolic_rule())
    assert first.graph != second.graph
    assert not first.compute_digest().is_complete


def test_the_rules_of_jax_special_functions_are_not_traced(monkeypatch):
    def apply_special_functions(x):
        return jax.nn.relu(jax.nn.softplus(x)) + jax.scipy.special.xlogy(x, x) + jax.scipy.stats.norm.logcdf(x)

    monkeypatch.delattr("srmc.tracing.fingerprint._trace_derivative")
    assert trace_scalar(apply_special_functions).graph == trace_scalar(apply_special_functions).graph


def test_the_digest_includes_captured_arrays():
    first, second = (trace_scalar(partial(jnp.multiply, np.full(2, value))) for value in (2.0, 3.0))
    assert first.graph == second.graph
    assert first.compute_digest() != second.compute_digest()


def test_the_digest_ignores_jit_and_the_order_of_terms():
    def sum_terms(terms, x):
        return sum(term(x) for term in terms)

    forward = trace_scalar(partial(sum_terms, [jnp.sin, jnp.cos, jnp.exp]))
    reverse = trace_scalar(jax.jit(partial(sum_terms, [jnp.exp, jnp.cos, jnp.sin])))
    assert forward.compute_digest() == reverse.compute_digest()


PACKAGE_SOURCE = """
def make_density(y):
    log_density = jax.custom_jvp(lambda x: -0.5 * jax.numpy.sum((x - y) ** 2))
    log_density.defjvp(lambda x, dx: (-0.5 * jax.numpy.sum((x[0] - y) ** 2), jax.numpy.sum(y - x[0]) * dx[0]))
    return log_density
"""


@pytest.mark.parametrize("is_traced", [False, True], ids=["closure", "data argument"])
def test_the_rule_of_an_installed_package_uses_its_new_data(is_traced):
    package = {"jax": jax}
    exec(compile(PACKAGE_SOURCE, "/lib/site-packages/package.py", "exec"), package)
    for mean in (0.0, 5.0):
        y = mean + np.array([-1.0, 1.0])
        if is_traced:
            model = Model(lambda x, y: package["make_density"](y + 0)(x), 0.0, data=y)
        else:
            model = Model(package["make_density"](y), 0.0)
        # The score is 2 (mean - x), so control variates give the mean from any draws.
        value, score = Target.from_model(model).evaluate(np.ones((1, 1)))
        assert (value[0], 1 + score[0, 0] / 2) == (-1 - (mean - 1) ** 2, mean)
