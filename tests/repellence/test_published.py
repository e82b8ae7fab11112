"""`Repellence.published`, compared with the formulas and results of the paper."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE

import srmc
from srmc.kernels import Density, Info, Point
from srmc.repellence import Repelled
from srmc.repellence.published import PublishedRule, ScoreHistory
from srmc.transforms.preconditioner import Preconditioner

create_published = srmc.Repellence.published
POSITION = np.array([1.0, -2.0])
THETA = np.array([0.3, 0.5])
LOW_RANK_PRECONDITIONER = Preconditioner.from_low_rank(
    np.array([1.0, 2.0]), np.array([0.5, 3.0]), np.array([[0.6, 0.8]]), np.array([4.0])
)


def whiten_density(preconditioner, value_and_score):
    def evaluate(z):
        value, score = value_and_score(preconditioner.unwhiten(z))
        return value, preconditioner.whiten_score(score)

    return Density(evaluate)


def evaluate_quartic(x):
    return -jnp.sum(x**4) / 4, -(x**3)


@pytest.mark.parametrize(
    "preconditioner", [Preconditioner.create_identity(2), LOW_RANK_PRECONDITIONER], ids=["identity", "low rank"]
)
@pytest.mark.parametrize(
    ("options", "expected_gradient"),
    [
        ({"force": "exact"}, -(POSITION**3) + 2 * 3 * POSITION**2 * THETA),
        ({"force": "shifted"}, -((POSITION - 2 * THETA) ** 3)),
        ({"force": "difference"}, -(POSITION**3) + ((POSITION + 2 * THETA) ** 3 - POSITION**3)),
        (
            {"force": "difference", "epsilon": 0.1},
            -(POSITION**3) + 2 * ((POSITION + 0.1 * THETA) ** 3 - POSITION**3) / 0.1,
        ),
    ],
)
def test_tilt_and_gradient_match_paper_in_target_coordinates(use_float64, preconditioner, options, expected_gradient):
    history = ScoreHistory(preconditioner.whiten_score(THETA), 1)
    rule = PublishedRule(preconditioner, create_published(2.0, **options))
    tilted_density = rule.tilt_density(whiten_density(preconditioner, evaluate_quartic), history)
    point = tilted_density.at(preconditioner.whiten(POSITION))
    assert float(tilted_density.value(point)) == pytest.approx(-17 / 4 + 2 * THETA @ POSITION**3)
    gradient = preconditioner.unwhiten_score(np.asarray(tilted_density.force(point)))
    np.testing.assert_allclose(gradient, expected_gradient)


@pytest.mark.parametrize(
    ("options", "expected_alphas"),
    [
        ({}, [2, 2, 2]),
        ({"schedule": "linear", "ramp": 400}, [0.5, 2, 2]),
        ({"schedule": "adaptive"}, [100 / 1050, 1000 / 1500, 10_000 / 6000]),
        ({"schedule": "adaptive", "freeze_after": 1000}, [100 / 1050, 1000 / 1500, 1000 / 1500]),
    ],
)
def test_alpha_schedules(options, expected_alphas):
    actual = create_published(2.0, **options).compute_alpha(np.array([100, 1000, 10_000]))
    np.testing.assert_allclose(actual, expected_alphas, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected_gain"),
    [({}, 11**-0.6), ({"gain": 0.1, "decay": 1, "offset": 0}, 0.01), ({"min_gain": 0.5}, 0.5)],
)
def test_gain_at_step_10(use_float64, options, expected_gain):
    rule = PublishedRule(Preconditioner.create_identity(2), create_published(1.0, **options))
    history = rule.update_history(ScoreHistory(THETA[None], np.array([9])), Point(None, None, POSITION[None]))
    np.testing.assert_allclose(history.mean_score[0], THETA + expected_gain * (POSITION - THETA))


class GradientAscent(srmc.Kernel):
    """Follows the proposal gradient without noise, so that its draws can be computed exactly."""

    def step(self, key, state, density):
        point = density.at(state.point.position + state.step_size * density.force(state.point))
        return state._replace(point=point), Info(1.0, point)


def compute_expected_draws(x, step_count):
    """The paper's recursion on a standard normal, for step size 0.1, α = 0.5 and gain 0.7."""
    theta = 0
    positions = []
    for step_number in range(1, step_count + 1):
        x = x + 0.1 * (-x + 0.5 * theta)
        theta = theta + 0.7 * (step_number + 1) ** -0.6 * (-x - theta)
        positions.append(x)
    return np.stack(positions, 1)


def test_each_chain_has_its_own_history():
    starts = np.array([[1.0], [-2.0], [0.5], [3.0]])
    options = {
        "kernel": GradientAscent(step_size=0.1),
        "repellence": create_published(0.5, gain=0.7),
        "warmup": 0,
        "draws": 6,
    }
    fit = models.call_without_warnings(srmc.sample, models.standard_normal, starts=starts, **options)
    np.testing.assert_allclose(fit.draws, compute_expected_draws(starts, 6), rtol=1e-12)


def test_repellent_kernel_runs_under_jit(use_float64):
    rule = PublishedRule(Preconditioner.create_identity(1), create_published(0.5, gain=0.7))
    sampler = Repelled(GradientAscent(step_size=0.1), rule)
    density = Density(jax.value_and_grad(models.standard_normal))
    starts = np.array([[1.0], [-2.0]])

    @jax.jit
    def run_two_steps(starts):
        batch_state = sampler.init(jax.vmap(density.at)(starts))
        for keys in jax.random.split(jax.random.key(0), (2, 2)):
            batch_state = sampler.tune(*sampler.step(keys, batch_state, density), 0.1, 0.8)
        return batch_state.states.point.position

    np.testing.assert_allclose(run_two_steps(starts), compute_expected_draws(starts, 2)[:, -1])


def correlated_gaussian_log_density(x):
    """The paper's target: 20 dimensions, unit variances and all correlations 0.9."""
    return -0.5 * (x @ x - 0.9 / 18.1 * x.sum() ** 2) / 0.1


def sample_correlated_gaussian(alpha, chain_count, rng, **options):
    starts = 0.9**0.5 * rng.normal(size=(chain_count, 1)) + 0.1**0.5 * rng.normal(size=(chain_count, 20))
    options |= {"kernel": srmc.MALA(step_size=0.2**0.5), "warmup": 0, "seed": int(rng.integers(2**31))}
    repellence = create_published(alpha) if alpha else None
    return srmc.sample(correlated_gaussian_log_density, starts=starts, repellence=repellence, **options)


def test_variance_reduction_matches_paper(rng):
    chain_count = 128

    def estimate_mse(alpha):
        fit = models.call_without_warnings(sample_correlated_gaussian, alpha, chain_count, rng, draws=10_000, thin=50)
        return np.mean(fit.draws[:, 60:].mean(1) ** 2)

    # The authors' code reduces the MSE 4.5 times. One direction dominates each chain's error.
    mse_ratio = estimate_mse(0) / estimate_mse(1.0)
    critical_ratio = stats.f.isf(FALSE_POSITIVE_RATE / 2, chain_count, chain_count)
    assert 1 / critical_ratio < mse_ratio / 4.5 < critical_ratio


def test_instability_is_reported_with_alpha(rng):
    with pytest.warns(srmc.SamplingWarning, match="α .* = 20"):
        fit = sample_correlated_gaussian(20.0, 4, rng, draws=2000)
    assert "repellence" in models.get_problem_kinds(fit)
    assert "α" in fit.text()


def test_hard_boundary_bias_is_reported(seed):
    data = {"threshold": 0.0, "penalty": np.inf}
    options = {"data": data, "repellence": create_published(1.0), "draws": 200, "seed": seed}
    fit = models.call_without_warnings(srmc.sample, models.discontinuous_log_density, 1.0, **options)
    assert "a hard boundary biases" in fit.verdict


def test_strong_tilt_is_not_an_hmc_divergence():
    # The first history shifts the tilted density by 100 sds, which changes the untilted energy by thousands.
    options = {"kernel": srmc.HMC(step_size=0.01, steps=157), "warmup": 0, "draws": 2, "seed": 0}
    rule = create_published(1000.0, gain=0.1)
    fit = models.call_without_warnings(
        srmc.sample, models.standard_normal, starts=np.ones((8, 1)), repellence=rule, **options
    )
    assert not fit.stats["divergent"].any()
    assert np.abs(fit.draws).max() > 45


@pytest.mark.parametrize(
    "options",
    [
        *({"alpha": alpha} for alpha in (-1, np.nan, np.inf, "1", None, np.ones(2))),
        *({"decay": decay} for decay in (0.5, 1.1)),
        {"gain": 0},
        {"force": "magic"},
        {"epsilon": 0},
        {"offset": -1},
        {"min_gain": -1},
        {"schedule": "cosine"},
        {"ramp": 0},
        {"freeze_after": 0.5},
    ],
    ids=str,
)
def test_invalid_option_raises_with_its_name(options):
    with pytest.raises(srmc.InputError, match=next(iter(options))):
        create_published(**{"alpha": 1.0} | options)
