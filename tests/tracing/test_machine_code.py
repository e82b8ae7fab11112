"""A JAX model in machine code has XLA's values and scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import srmc
from srmc.targets import Target

GROUPS = np.array([0, 2, 2, 1, -1, 0])


def compute_hierarchy(x, data):
    rates = jnp.exp(x[0] + x[1:4][GROUPS] + data["features"] @ x[4:])
    return stats.poisson.logpmf(data["counts"], rates).sum() + stats.t.logpdf(x, 4, 0, data["scale"]).sum()


def compute_recursion(x, data):
    def advance(variance, count):
        variance = jnp.exp(x[0]) + jax.nn.sigmoid(x[1]) * variance
        return variance, stats.norm.logpdf(count, x[2:].cumsum()[-1], jnp.sqrt(variance))

    return jax.lax.scan(advance, data["scale"], data["counts"])[1].sum()


def compute_mixture(x, data):
    terms = stats.norm.logpdf(data["counts"][:, None], x[:3], jax.nn.softplus(x[3:]))
    return special.logsumexp(terms, 1).sum() + special.log_ndtr(x[0]) + special.betaln(*jnp.exp(x[:2]))


def compute_constant(x, data):
    return jnp.log(data["scale"])


def create_data(rng):
    return {"features": rng.normal(size=(6, 2)), "counts": rng.poisson(3, 6), "scale": np.array(rng.uniform(1, 2))}


@pytest.mark.parametrize("log_density", [compute_hierarchy, compute_recursion, compute_mixture, compute_constant])
def test_each_data_set_gets_the_values_and_scores_of_xla(use_float64, rng, log_density):
    positions, data_sets = rng.normal(size=(70, 6)), [create_data(rng), create_data(rng)]
    targets = [Target.from_model(srmc.Model(log_density, np.zeros(6), data=data)) for data in data_sets]
    assert all(target.native_log_density for target in targets)
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(log_density), (0, None)))
    for target, data in zip(targets, data_sets, strict=True):
        expected = np.column_stack(evaluate(positions, data))
        np.testing.assert_allclose(np.column_stack(target.evaluate(positions)), expected, 1e-10, 1e-12)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: jnp.sort(x)[0],
        lambda x: jnp.sum(jnp.outer(jnp.arange(5000.0), x) @ jnp.outer(x, x)),
        lambda x: jnp.sin(x[0] * jnp.arange(500_000.0)).sum(),
        lambda x: jax.lax.fori_loop(1, 99, lambda i, h: h.at[i].set(h[i - 1] + x[0]), jnp.zeros(99)).sum(),
        lambda x: jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), jax.lax.stop_gradient(x)),
        lambda x: jax.debug.callback(lambda _: None, x) or x.sum(),
    ],
)
def test_other_functions_are_left_to_xla(log_density):
    target = Target.from_model(srmc.Model(log_density, np.zeros(2)))
    assert target.native_log_density is None
    assert np.isfinite(target.evaluate(np.ones((1, 2)))[0]).all()


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: jnp.log(stats.norm.pdf(x)),
        lambda x: jnp.log(jnp.exp(x)),
        lambda x: jnp.log(stats.norm.pdf(x) / stats.norm.pdf(x, 1)),
        lambda x: jax.lax.scan(lambda _, y: (None, jnp.log(stats.norm.pdf(y, x))), None, jnp.arange(3.0))[1].sum(),
        lambda x: special.xlogy(2.0, jnp.exp(2 * x)),
        lambda x: jnp.log(0.3 ** (x * x)),
    ],
)
def test_the_log_of_an_exponential_does_not_underflow(use_float64, log_density):
    values = Target.from_model(srmc.Model(log_density, 0.0)).evaluate(np.array([[-800.0]]))[0]
    assert np.isfinite(values[0])
    assert values[0] == pytest.approx(jax.jit(log_density)(-800.0))


def test_a_python_loop_over_the_data():
    target = Target.from_model(srmc.Model(lambda x: sum(x[index % 2] for index in range(600)), np.zeros(2)))
    assert target.native_log_density.map_rows(np.array([[1.0, 2.0]])).tolist() == [[900, 300, 300]]
