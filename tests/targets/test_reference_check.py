"""A reference's `log_prob` must be the normalized density of its `sample`."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro import distributions

import srmc
from srmc.targets import Model, Target
from srmc.targets.reference import Prior


def build_reference(reference, init=0.0, support=None, log_density=lambda x: 0.0):
    target = Target.from_model(Model(log_density, init, support=support))
    return target.with_reference(reference, max_mode_count=1).reference


def draw_normal(key):
    return 10 * jax.random.normal(key)


@pytest.mark.parametrize(
    "log_prob",
    [lambda x: norm.logpdf(x, 0, 10) - 0.1, lambda x: norm.logpdf(x, 3, 10)],
)
def test_a_wrong_constant_or_shape_raises_input_error(log_prob):
    with pytest.raises(srmc.InputError, match="not the normalized log density"):
        build_reference(SimpleNamespace(log_prob=log_prob, sample=draw_normal))


def test_a_constant_log_prob_raises_input_error_in_sample_and_anneal():
    reference = SimpleNamespace(log_prob=lambda x: 0.0, sample=draw_normal)
    with pytest.raises(srmc.InputError, match="not the normalized log density"):
        srmc.sample(lambda x: -(x**2) / 2, 0.0, tempering=srmc.ParallelTempering(reference, jumps=False))
    with pytest.raises(srmc.InputError, match="not the normalized log density"):
        srmc.anneal(lambda x: -(x**2) / 2, 0.0, reference=reference)


def test_a_wrong_discrete_reference_raises_input_error():
    reference = SimpleNamespace(log_prob=lambda x: 0.0 * x, sample=jax.random.bernoulli)
    with pytest.raises(srmc.InputError, match="not the normalized log density"):
        build_reference(reference, np.zeros(3), srmc.binary)


def test_an_invalid_prior_from_an_adapter_gives_the_default_reference():
    assert build_reference(Prior(lambda x: 0.0, draw_normal)).is_default.all()


@pytest.mark.parametrize(
    ("reference", "init", "support"),
    [
        (distributions.Uniform(-1, 1, validate_args=False), 0.0, None),
        (distributions.LogNormal(0, 500), 1.0, srmc.positive),  # Its draws underflow and overflow.
        (distributions.Geometric(0.3), 0, srmc.categorical(3)),
    ],
)
def test_a_valid_reference_is_accepted(reference, init, support):
    assert not build_reference(reference, init, support).is_default.any()


def test_log_prob_is_ignored_where_the_target_has_no_density():
    reference = SimpleNamespace(log_prob=lambda x: 0.0, sample=jax.random.uniform)
    checked_reference = build_reference(
        reference, 0.5, log_density=lambda x: jnp.where((x > 0) & (x < 1), 0.0, -jnp.inf)
    )
    assert not checked_reference.is_default.any()
