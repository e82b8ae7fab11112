import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import jit
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean, assert_within_mcse

import srmc
from srmc import gan
from srmc.kernels import Density


def test_density_is_the_prior_times_the_odds_without_a_jacobian(use_float64):
    target = gan.latent_target(jnp.exp, lambda x: -x.sum(), latent_shape=(2,))
    z = np.array([0.3, -1.0])
    assert isinstance(target, srmc.Model)
    assert target.reference.log_prob(z) == pytest.approx(stats.norm.logpdf(z).sum())
    assert target.log_density(z) == pytest.approx(stats.norm.logpdf(z).sum() - np.exp(z).sum())
    assert target.reference.sample(jax.random.key(0)).shape == (2,)


def test_reference_draws_follow_its_density(gaussian_target, seed):
    draws = gaussian_target.reference.sample(jax.random.key(seed), (5000,))
    assert stats.kstest(draws, "norm").pvalue > FALSE_POSITIVE_RATE
    np.testing.assert_allclose(gaussian_target.reference.log_prob(draws), stats.norm.logpdf(draws), rtol=1e-5)


def test_sample_mixes_between_modes_with_the_default_kernel(bimodal_target, seed):
    fit = srmc.sample(bimodal_target, draws=8000, seed=seed)
    np.testing.assert_array_equal(bimodal_target.generate(fit.draws), fit.draws)
    assert_within_mcse(*fit.estimate(lambda z: bimodal_target.generate(z) > 0), 0.75)


def test_tempering_from_the_prior_estimates_the_evidence(gaussian_target, seed):
    """The logit is an exact log density ratio, so the evidence is 1."""
    tempering = srmc.ParallelTempering(rungs=4, jumps=False)
    fit = srmc.sample(gaussian_target, kernel=srmc.ManifoldMALA(lambda z: 1 + z**2), tempering=tempering, seed=seed)
    assert_within_mcse(*fit.log_evidence, 0)
    assert_mean(fit.draws[:, ::10].ravel(), 1)


def test_redraw_mala_leaves_the_target_invariant(gaussian_target, rng, seed):
    kernel, density = (
        gan.RedrawMALA(step_size=0.6),
        Density(jax.value_and_grad(lambda z: gaussian_target.log_density(z[0]))),
    )
    initial_positions = rng.normal(1, 0.5, (50_000, 1))
    step = jax.vmap(lambda key, z: kernel.step(key, kernel.init(density.at(z)), density)[0].point.position)
    final_positions = np.asarray(
        jit(step)(jax.random.split(jax.random.key(seed), len(initial_positions)), initial_positions)
    )
    assert np.mean(final_positions != np.float32(initial_positions)) > 0.8
    assert_mean(np.c_[final_positions, (final_positions - 1) ** 2], [1, 0.25])


MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def linear_target():
    return gan.latent_target(lambda z: z @ MATRIX, lambda x: -x @ x, 2, batch=7)


@given(batch_shape=st.lists(st.integers(0, 5), max_size=3))
def test_generate_preserves_leading_axes(batch_shape, linear_target):
    z = np.random.default_rng(0).standard_normal((*batch_shape, 2), np.float32)
    samples = linear_target.generate(z)
    assert isinstance(samples, np.ndarray) and samples.shape == (*batch_shape, 3)
    np.testing.assert_allclose(samples, z @ MATRIX, atol=1e-5)
    assert jax.eval_shape(linear_target.generate, z).shape == samples.shape


@pytest.mark.parametrize("z", [np.zeros(3), 1.0, ["a", "b"]])
def test_generate_raises_for_invalid_latents(z, linear_target):
    with pytest.raises(srmc.InputError, match="must end in latent_shape"):
        linear_target.generate(z)


def test_float32_convolution_generates_samples_and_requires_the_dtype_argument():
    def apply_convolution(z):
        return jax.lax.conv(z[None, None], jnp.ones((1, 1, 2), jnp.float32), (1,), "VALID")[0, 0]

    target = gan.latent_target(apply_convolution, lambda x: -x @ x, 3)
    np.testing.assert_array_equal(target.generate(np.array([1.0, 2, 3])), [3, 5])
    with pytest.raises(srmc.InputError, match='dtype="float32"'):
        srmc.sample(target)


@pytest.mark.parametrize(
    ("generator", "logit", "message"),
    [
        (jnp.sin, lambda x: jax.nn.sigmoid(x.sum()), "probabilities"),
        (jnp.sin, lambda x: 1 / (1 + jnp.exp(-x.sum() / 1000)), "probabilities"),
        (jnp.sin, lambda x: jax.nn.softmax(x)[0], "probabilities"),
        (jnp.sin, lambda x: x, "a scalar for one sample"),
        (jnp.sin, lambda x: jnp.log(x[0]), "returned nan"),
        (jnp.sin, lambda x: jax.scipy.special.logit(jax.nn.sigmoid(100 * x[0])), "returned inf.*before its sigmoid"),
        (jnp.sin, lambda x: np.sum(np.asarray(x)), "logit cannot be compiled"),
        (jnp.sin, lambda weights, x: x, "weights bound"),
        (None, jnp.sum, "generator must be a function"),
        (lambda z: z[:, 0], jnp.sum, "no batch axis"),
        (lambda z: (z, z), jnp.sum, "one real array"),
        (jnp.log, jnp.sum, "generator returns NaN"),
        (lambda z: z - z[None].mean(0), jnp.sum, "batch normalization"),
    ],
)
def test_invalid_network_raises_input_error(generator, logit, message):
    with pytest.raises(srmc.InputError, match=message):
        gan.latent_target(generator, logit, 2)


@pytest.mark.parametrize("logit", [lambda x: 0.0, lambda x: 0.5 + x[0] / 20], ids=["perfect", "weak"])
def test_small_logits_are_not_classified_as_probabilities(logit):
    assert gan.latent_target(jnp.sin, logit, 2).latent_shape == (2,)


@pytest.mark.parametrize("options", [{"latent_shape": 0}, {"latent_shape": (2, 1.5)}, {"latent_shape": 2, "batch": 0}])
def test_invalid_sizes_raise_input_error(options):
    with pytest.raises(srmc.InputError, match=r"(latent_shape|batch) must be"):
        gan.latent_target(jnp.sin, jnp.sum, **options)
