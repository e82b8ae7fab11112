import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import jit
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean, assert_within_mcse

import srmc
from examples.gan_25_gaussians import CENTERS, COMPONENT_SD, draw_real_samples, measure_quality
from srmc import gan


@pytest.mark.parametrize("critic", [lambda x: 50 * x + 7, lambda x: -x / 100], ids=["steep", "reversed"])
def test_logistic_calibration_recovers_the_log_density_ratio(critic, rng):
    """For N(1, 1) against N(0, 1) it is x - 1/2, for any class sizes."""
    real, generated, points = rng.normal(1, 1, 20_000), rng.normal(0, 1, 60_000), np.array([-1.0, 2.0])
    design = np.c_[np.r_[real, generated], np.ones(80_000)]
    probabilities = 1 / (1 + 3 * np.exp(0.5 - design[:, 0]))
    covariance = np.linalg.inv(design.T * probabilities * (1 - probabilities) @ design)
    standard_errors = [np.sqrt(np.array([x, 1]) @ covariance @ [x, 1]) for x in points]
    assert_within_mcse(jax.vmap(gan.calibrate(critic, real, generated))(points), standard_errors, points - 0.5)


def test_isotonic_calibration_inverts_a_monotone_distortion(rng):
    def compute_score(x):
        """A probability that decreases with the density ratio."""
        return jax.nn.sigmoid(-x)

    data_sets = [(rng.normal(1, 1, 5000), rng.normal(0, 1, 10_000)) for _ in range(8)]
    fits = [gan.calibrate(compute_score, real, generated, method="isotonic") for real, generated in data_sets]
    points = np.array([-0.5, 0.5, 1.5])
    values, slope = jit(lambda points: ([jax.vmap(logit)(points) for logit in fits], jax.grad(fits[0])(points[1])))(
        points
    )
    assert_mean(values, points - 0.5)
    assert slope > 0


@pytest.mark.parametrize("method", ["logistic", "isotonic"])
@settings(max_examples=6)
@given(separation=st.sampled_from([0, 0.5, 100]), resolution=st.sampled_from([1, 1000]), seed=st.integers(0, 100))
def test_logits_are_finite_and_monotone_with_ties_or_separated_classes(method, separation, resolution, seed):
    real, generated = (
        np.round(np.random.default_rng(seed).normal([[separation], [0]], 1, (2, 20)) * resolution) / resolution
    )
    logit = gan.calibrate(lambda x: x, real, generated, method=method)
    logits = np.asarray(jax.vmap(logit)(np.linspace(-200, 200, 4001)))
    assert np.isfinite(logits).all()
    assert np.all(np.diff(logits) >= -1e-5) or (separation < 100 and np.all(np.diff(logits) <= 1e-5))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"discriminator": jax.nn.sigmoid}, "probabilities"),
        ({"discriminator": jnp.zeros_like}, "same score"),
        ({"discriminator": jnp.log}, "NaN or infinite"),
        ({"discriminator": 3}, "must be a function"),
        ({"real": np.zeros((20, 2))}, "of the same shape"),
        ({"real": np.zeros(3)}, "at least 10"),
        ({"generated": [[1], [1, 2]]}, "array of real numbers"),
        ({"method": "platt"}, "'logistic', 'isotonic'"),
    ],
)
def test_invalid_arguments_raise_input_error(overrides, message):
    valid_arguments = {"discriminator": jnp.sin, "real": np.linspace(0, 2, 20), "generated": np.linspace(-1, 1, 20)}
    with pytest.raises(srmc.InputError, match=message):
        gan.calibrate(**valid_arguments | overrides)


def test_quality_metrics_of_the_25_gaussians_match_their_expected_values(seed):
    exact_draws = np.asarray(jit(lambda: draw_real_samples(jax.random.key(seed), 50_000))())
    high_quality_fraction, counts, sd = measure_quality(exact_draws)
    assert stats.binomtest(counts.sum(), len(exact_draws), 0.999665).pvalue > FALSE_POSITIVE_RATE
    assert_within_mcse(counts, np.sqrt(len(exact_draws) * 0.04 * 0.96), len(exact_draws) * high_quality_fraction / 25)
    # Truncation at four sds reduces the variance slightly.
    assert_within_mcse(sd, COMPONENT_SD / np.sqrt(4 * len(exact_draws)), COMPONENT_SD * np.sqrt(1 - 8 / np.expm1(8)))

    high_quality_fraction, counts, sd = measure_quality(np.tile(CENTERS[3], (100, 1)))
    assert (high_quality_fraction, np.count_nonzero(counts), sd) == (1, 1, 0), (
        "mode collapse passes only the first metric"
    )


def test_optimal_discriminator_recovers_the_25_gaussians(seed):
    def compute_logit(x):
        return jax.nn.logsumexp(-jnp.sum((x - CENTERS) ** 2, 1) / (2 * COMPONENT_SD**2)) + x @ x / (2 * 1.5**2)

    draws = gan.refine(gan.latent_target(lambda z: 1.5 * z, compute_logit, 2), 1000, seed=seed).draws
    high_quality_fraction, counts, sd = measure_quality(draws)
    assert stats.binomtest(round(1000 * high_quality_fraction), 1000, 0.999665).pvalue > FALSE_POSITIVE_RATE
    assert_within_mcse(counts, np.sqrt(1000 * 0.04 * 0.96), 40)
    assert_within_mcse(sd, COMPONENT_SD / np.sqrt(4 * 1000), COMPONENT_SD)
