import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp

from srmc.tracing.owners import NO_OWNER
from srmc.tracing.separable import NotSeparableError, compute_terms
from srmc.tracing.traced_function import trace_function

pytestmark = pytest.mark.usefixtures("fast_compilation", "use_float64")

COUNT = 6
OWNERS = np.r_[[NO_OWNER] * 3, :COUNT]
Y, GROUPS, MATRIX = (
    np.linspace(-1, 2, COUNT),
    np.array([0, 0, 1, 2, 5, 5, -2, 3]),
    np.arange(18.0).reshape(3, COUNT) / 9,
)


def apply_guard(condition, x):
    return jnp.where(condition, x, -jnp.inf)


def sum_through_mutable_array(w, z):
    reference = jax.new_ref(jnp.zeros(COUNT))
    reference[...] = z
    return reference[...].sum()


SEPARABLE = {
    "labels": lambda w, z: -jnp.sum((Y - w[z.astype(int)]) ** 2),
    "one-hot product": lambda w, z: jnp.sin((z[:, None] == jnp.arange(3)) @ w).sum(),
    "groups": lambda w, z: jnp.cos(z[GROUPS] * GROUPS).sum() * w[0],
    "chosen column": lambda w, z: jnp.take_along_axis(jnp.outer(Y, w), z.astype(int)[:, None], 1).sum(),
    "inner reduction": lambda w, z: logsumexp(z * MATRIX + w[:, None], 0).mean() / w[1],
    "dot products": lambda w, z: z @ z - Y @ gammaln(1 + z) + w @ (MATRIX * z).sum(1),
    "stacked sums": lambda w, z: jnp.array([z[:2].sum(), -jnp.exp(z[2:]).sum(), w.sum(), z[0] ** 2]).sum(),
    "integer sum": lambda w, z: z.astype(int).sum() * w[2],
    "masked sum": lambda w, z: jnp.where(w[0] > 0, jnp.sin(z).sum(), jnp.cos(z).sum()),
    "guarded sum": lambda w, z: apply_guard(jnp.all(z < 2 + Y), jnp.sin(z).sum()),
    "guarded terms": lambda w, z: (
        2 * apply_guard(jnp.array([(z < 2).all(), w[0] < 9]).all(), apply_guard(z < 3 + Y, z)).sum()
    ),
    "guarded constant": lambda w, z: apply_guard((z != 1).all(), w).sum() + z.sum(),
}
COUPLED = {
    "neighbors": lambda w, z: z[1:] @ z[:-1],
    "function of a sum": lambda w, z: jnp.sin(z.sum()),
    "product of sums": lambda w, z: z[:2].sum() * z[2:].sum(),
    "divisor": lambda w, z: w[0] / (1 + z.sum()),
    "rounded sum": lambda w, z: (z * Y).sum().astype(int) * w[0],
    "regression": lambda w, z: jnp.square(MATRIX @ z).sum(),
    "permutation": lambda w, z: jnp.sum(z[z.astype(int)] * Y),
    "moving index": lambda w, z: jnp.sum(z[jnp.full(COUNT, w[0].astype(int))] * z),
    "cumulative sum": lambda w, z: jnp.cumsum(z) @ z,
    "maximum": lambda w, z: z.max(),
    "any": lambda w, z: apply_guard(jnp.any(z > 1), z.sum()),
    "finite penalty": lambda w, z: jnp.where(jnp.all(z < 2), z.sum(), -5.0),
    "negated guard": lambda w, z: jnp.where(jnp.all(z < 2), -jnp.inf, z.sum()),
    "guard in a mixture": lambda w, z: jnp.logaddexp(apply_guard(jnp.all(z < 2), z), 0).sum(),
    "unused guard": lambda w, z: jnp.where(w[0] > 0, z.sum(), apply_guard(jnp.all(z < 2), z.sum())),
    "guarded alternative": lambda w, z: jnp.where(jnp.all(z < 2), z.sum(), apply_guard(jnp.all(z < 1), -jnp.inf)),
    "overflowing sum": lambda w, z: jnp.sum((100 * z).astype(jnp.int8), dtype=jnp.int8) * w[0],
    "mutable array": sum_through_mutable_array,
    "callback": lambda w, z: jax.debug.callback(lambda _: None, z) or z.sum(),
    "random keys": lambda w, z: jax.vmap(jax.random.normal)(
        jax.random.split(jax.random.key(0), 3)[z.astype(int)]
    ).sum(),
    "bitcast": lambda w, z: jax.lax.bitcast_convert_type(z, jnp.uint8).sum() * w[0],
    "counted condition": lambda w, z: jnp.all(z < 2) * w[0],
}


def trace_terms(function):
    traced = trace_function(lambda _, x: function(x[:3], x[3:]), [], np.zeros(len(OWNERS)))
    return traced, trace_function(lambda _, x: compute_terms(traced, OWNERS, x), [], np.zeros(len(OWNERS)))


@pytest.mark.parametrize("function", SEPARABLE.values(), ids=SEPARABLE)
def test_each_term_has_the_effect_of_its_variable(function, rng):
    traced, terms = trace_terms(function)
    w, z = rng.normal(size=3), rng.integers(3, size=(20, COUNT))
    # The first row is finite, and the next ones change one variable each.
    z = np.r_[np.zeros((1, COUNT)), np.eye(COUNT), 2 * np.eye(COUNT), z]
    values, rows = jax.jit(jax.vmap(lambda x: (traced(x), terms(x))))(np.c_[np.tile(w, (len(z), 1)), z])
    changes = np.asarray(rows - rows[0])
    np.testing.assert_allclose(changes.sum(1), values - values[0], atol=1e-12)
    assert not changes[z == 0].any()


@pytest.mark.parametrize("function", COUPLED.values(), ids=COUPLED)
def test_coupled_variables_and_unknown_operations_have_no_terms(function):
    with pytest.raises(NotSeparableError):
        trace_terms(function)
