import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean, assert_within_mcse

import srmc
from srmc import gan

parametrize_samplers = pytest.mark.parametrize("sampler", [gan.refine, gan.reject, gan.metropolis_hastings])
MAX_LOGIT = 1.35981385


def compute_logit(x):
    return np.log(2) - 1.5 * x**2 + 4 * x - 2


def assert_gaussian_target_distribution(draws):
    assert stats.kstest(draws, stats.norm(1, 0.5).cdf).pvalue > FALSE_POSITIVE_RATE


def assert_binomial_fraction(fraction, count, expected):
    assert stats.binomtest(round(fraction * count), count, expected).pvalue > FALSE_POSITIVE_RATE


@parametrize_samplers
def test_samples_follow_the_reweighted_distribution(sampler, gaussian_target, seed):
    result = sampler(gaussian_target, 20_000, seed=seed)
    assert_gaussian_target_distribution(result.draws)
    assert_mean((result.draws[::2] - 1) * (result.draws[1::2] - 1), 0)
    assert len(np.unique(result.draws)) > 19_900, "only rounding repeats a sample"
    np.testing.assert_array_equal(result.draws, result.latents)
    np.testing.assert_allclose(result.logits, compute_logit(result.draws), atol=1e-4)
    assert "20,000 samples" in repr(result) and result.verdict in repr(result)
    assert result.problems == []


@parametrize_samplers
def test_mode_weights_match_the_target(sampler, bimodal_target, seed):
    assert_binomial_fraction(np.mean(sampler(bimodal_target, 4000, seed=seed).draws > 0), 4000, 0.75)


@parametrize_samplers
def test_equal_seeds_give_bit_identical_samples(sampler, gaussian_target):
    first, repeated, other_seed = (sampler(gaussian_target, 600, seed=seed).draws for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other_seed)


@parametrize_samplers
def test_samples_with_zero_density_are_never_returned(sampler, build_piecewise_target, seed):
    target = build_piecewise_target(range(6), np.zeros(6), min_x=1)
    assert (
        stats.kstest(sampler(target, 2000, seed=seed).draws, stats.truncnorm(1, np.inf).cdf).pvalue
        > FALSE_POSITIVE_RATE
    )


@settings(max_examples=6)
@given(n=st.integers(1, 1100), constant=st.floats(-300, 300))
def test_constant_logit_offset_does_not_change_the_samples(n, constant):
    with jax.enable_x64(True):
        offsets = np.array([[2.0], [constant]])
        targets = [gan.latent_target(lambda z: z, lambda x, offset=offset: offset - x**2, 1) for offset in offsets]
        for sampler in (gan.reject, gan.metropolis_hastings):
            baseline, with_offset = (sampler(target, n, seed=0).draws for target in targets)
            assert baseline.shape == (n, 1)
            np.testing.assert_array_equal(baseline, with_offset)


# refine


def test_unadjusted_langevin_has_the_expected_bias(gaussian_target, seed):
    draws = gan.refine(gaussian_target, 40_000, kernel=srmc.ULA(step_size=0.1 / 2), steps=80, seed=seed).draws
    assert_mean(np.c_[draws, (draws - 1) ** 2], [1, 0.277778])


def test_local_kernel_keeps_the_generator_mode_weights_and_warns(bimodal_target, seed):
    with pytest.warns(srmc.SamplingWarning, match="correlated with their initial states"):
        result = gan.refine(bimodal_target, 2000, kernel=srmc.HMC(step_size=0.03, steps=2), steps=200, seed=seed)
    assert np.mean(result.draws > 0) < 0.6
    assert [problem.kind for problem in result.problems] == ["not_converged"]


def test_insufficient_steps_warn(gaussian_target, seed):
    with pytest.warns(srmc.SamplingWarning, match="not yet stationary"):
        gan.refine(gaussian_target, 2000, steps=2, seed=seed)


def test_mode_with_low_prior_mass_gets_its_target_weight(build_piecewise_target, seed):
    """The gradient points away from the mode, which has 0.04% of the prior and 5% of the target."""
    threshold, odds = stats.norm.isf(4e-4), 200
    target = build_piecewise_target([-9, 0, threshold, threshold + 1e-5, 8, 9], [9, 0, -threshold, *np.log([odds] * 3)])
    mode_mass = 4e-4 * odds
    assert_binomial_fraction(
        np.mean(gan.refine(target, 2000, seed=seed).draws > threshold), 2000, mode_mass / (mode_mass + np.exp(0.5))
    )


def test_only_refine_converges_in_24_dimensions(use_float64, seed):
    target = gan.latent_target(lambda z: z.ravel(), lambda x: jnp.sum(4 * x - 1.5 * x**2), (2, 12), batch=100)
    result = gan.refine(target, 150, seed=seed)
    assert (result.latents.shape, result.draws.shape, result.draws.dtype) == ((150, 2, 12), (150, 24), np.float64)
    assert_gaussian_target_distribution(result.draws.ravel())
    assert abs(result.acceptance - 0.574) < 0.1, "the step size is adapted"
    assert gan.refine(target, 1, seed=seed).draws.shape == (1, 24)
    with pytest.warns(srmc.SamplingWarning, match="miss about"):
        gan.metropolis_hastings(target, 10, seed=seed)
    with pytest.raises(srmc.InputError, match="max_evaluations"):
        gan.reject(target, 100_000, seed=seed)


@pytest.mark.filterwarnings("ignore::srmc.SamplingWarning")
def test_published_repellence_increases_the_variance_of_final_states(gaussian_target, seed):
    """A chain's target is N(1 + αθ, 1/4), and θ differs from chain to chain."""
    draws = gan.refine(gaussian_target, 4000, repellence=srmc.Repellence.published(1.0), steps=40, seed=seed).draws
    assert_mean(draws, 1)
    assert np.sum((draws - 1) ** 2) / 0.25 > stats.chi2.isf(FALSE_POSITIVE_RATE, 4000)


# reject


@pytest.mark.parametrize("bound", [MAX_LOGIT, None])
def test_exact_rejection_has_the_expected_acceptance_rate(bound, gaussian_target, seed):
    result = gan.reject(gaussian_target, 50_000, bound=bound, seed=seed)
    assert_binomial_fraction(result.acceptance, result.evaluations, 0.25670856)
    assert abs(result.logits.max() - MAX_LOGIT) < 1e-5


def test_accepted_samples_are_retested_when_the_bound_increases(seed):
    """The pilot usually misses the maximum logit. Until a proposal attains it, the acceptance rate is doubled."""
    threshold = stats.norm.isf(1e-4)
    target = gan.latent_target(lambda z: z, lambda x: np.log(2) * (x > threshold) - 1, ())
    # At this sample count, the probability that no proposal attains the maximum is exp(-15).
    result = gan.reject(target, 150_000, seed=seed)
    assert_binomial_fraction(result.acceptance, result.evaluations, (1 + 1e-4) / 2)


def test_gamma_changes_the_target_as_specified(gaussian_target, seed):
    def compute_accepted_density(x):
        log_ratio = compute_logit(x) - MAX_LOGIT
        return stats.norm.pdf(x) * special.expit(log_ratio - np.log(1 - np.exp(log_ratio - 1e-6)) + 2)

    rate, mean = (
        integrate.quad(lambda x, k=k: x**k * compute_accepted_density(x), -6, 6, points=[4 / 3])[0] for k in (0, 1)
    )
    result = gan.reject(gaussian_target, 20_000, gamma=-2, seed=seed)
    assert_binomial_fraction(result.acceptance, result.evaluations, rate)
    assert_mean(result.draws, mean / rate)


def test_sample_at_the_percentile_has_acceptance_probability_one_half(seed):
    target = gan.latent_target(lambda z: z, lambda x: jnp.where(x > 2, 3.0, 0.0), ())
    result = gan.reject(target, 10_000, percentile=80, seed=seed)
    assert_binomial_fraction(result.acceptance, result.evaluations, stats.norm.sf(2) + stats.norm.cdf(2) / 2)


def test_violated_bound_raises_input_error(gaussian_target):
    with pytest.raises(srmc.InputError, match=r"1\.3598.* is above bound=1\.3"):
        gan.reject(gaussian_target, 10, bound=1.3, seed=0)


# metropolis_hastings


def test_chains_initialized_at_real_samples_never_return_one(gaussian_target, rng, seed):
    real = np.float32(rng.normal(1, 0.5, 50))
    with pytest.warns(srmc.SamplingWarning, match="Increase `steps`"):
        one_step_result = gan.metropolis_hastings(gaussian_target, 500, steps=1, real=real, seed=seed)
    assert not np.isin(one_step_result.draws, real).any()
    np.testing.assert_allclose(one_step_result.logits, compute_logit(one_step_result.draws), atol=1e-4)
    assert_gaussian_target_distribution(gan.metropolis_hastings(gaussian_target, 5000, real=real, seed=seed).draws)


def test_metropolis_hastings_needs_no_gradient_and_counts_evaluations(seed):
    def compute_logit_on_host(x):
        return jax.pure_callback(compute_logit, x, x, vmap_method="expand_dims").astype(x.dtype)

    target = gan.latent_target(lambda z: z, compute_logit_on_host, ())
    result = gan.metropolis_hastings(target, 5000, steps=40, seed=seed)
    assert_within_mcse(result.draws.mean(), 0.5 / np.sqrt(5000), 1)
    assert (result.steps, result.evaluations) == (40, 5000 * 42)


def test_samples_can_be_integer_tokens(seed):
    real, generated = np.repeat([0, 1], [1000, 4000]), np.repeat([0, 1], 2500)
    target = gan.latent_target(jnp.argmax, gan.calibrate(lambda token: jnp.array([-1, 2])[token], real, generated), 2)
    assert_binomial_fraction(gan.metropolis_hastings(target, 2000, real=real[::2], seed=seed).draws.mean(), 2000, 0.8)


@pytest.mark.parametrize(
    ("sampler", "overrides", "message"),
    [
        (gan.refine, {"n": 0}, "n must be"),
        (gan.refine, {"n": 10**13}, "GB"),
        (gan.refine, {"target": np.sin}, "latent_target"),
        (gan.refine, {"seed": -1}, "seed must be"),
        (gan.refine, {"steps": 0.5}, "steps must be"),
        (gan.refine, {"kernel": srmc.MALA}, "kernel must be"),
        (gan.refine, {"kernel": srmc.Gibbs()}, "continuous kernel"),
        (gan.refine, {"repellence": srmc.Repellence()}, "use it with `srmc.sample"),
        (gan.reject, {"percentile": 100}, "percentile must be"),
        (gan.reject, {"percentile": 90, "gamma": 1}, "not both"),
        (gan.reject, {"gamma": np.nan}, "gamma must be"),
        (gan.reject, {"bound": np.inf}, "bound must be"),
        (gan.reject, {"bound": 100}, "accepted 0 of"),
        (gan.metropolis_hastings, {"steps": 0}, "steps must be"),
        (gan.metropolis_hastings, {"real": np.zeros((5, 2))}, r"samples of shape \(\)"),
        (gan.metropolis_hastings, {"real": [1, np.nan]}, "NaN"),
    ],
)
def test_invalid_arguments_raise_input_error(sampler, overrides, message, gaussian_target):
    with pytest.raises(srmc.InputError, match=message):
        sampler(**{"target": gaussian_target, "n": 10} | overrides)


def test_reject_warns_if_too_few_proposals_are_accepted_to_estimate_the_bound(seed):
    target = gan.latent_target(lambda z: z, lambda x: 6 * x, ())  # N(6, 1), far in the tail of the proposals.
    with pytest.warns(srmc.SamplingWarning, match="were accepted"):
        gan.reject(target, 1, max_evaluations=20_000, seed=seed)
