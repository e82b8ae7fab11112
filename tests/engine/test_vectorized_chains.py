"""Hundreds of chains, vectorized as on an accelerator. Without an accelerator, the same code runs on the CPU."""

import models
import numpy as np
import pytest
from statistical_assertions import assert_within_mcse

import srmc
from srmc.adaptation import stage
from srmc.engine import loop, placement, transition
from srmc.repellence import wrapper
from srmc.runtime import batching
from srmc.targets import Target


@pytest.fixture(scope="module", autouse=True)
def vectorize_chains(fast_compilation):
    """`fast_compilation` also keeps the vectorized programs from being reused by other modules."""
    with pytest.MonkeyPatch.context() as patch:
        for module in transition, wrapper, loop, placement, batching:
            patch.setattr(module, "is_on_cpu", lambda: False)
        yield


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_means_and_sds_are_correct(dtype, seed):
    fit = models.sample(chains=256, draws=200, dtype=dtype, seed=seed)
    summary = fit.summary().loc[models.LABELS]
    assert fit.problems == []
    rounding_error = 64 * np.finfo(dtype).eps
    assert_within_mcse(summary["mean"], summary["mean_error"] + rounding_error, models.MEANS)
    assert_within_mcse(summary["sd"], summary["sd_error"] + rounding_error, models.SDS)


def test_tracked_means_are_correct(seed):
    fit = models.sample(chains=256, draws=200, track=lambda x: x["mu"] ** 3, seed=seed)
    assert_within_mcse(*fit.estimate(), np.array([4, -9.5]))


def test_chains_share_trajectory_length(seed):
    gradient_counts = models.sample(chains=256, draws=200, seed=seed).stats["gradients"]
    assert gradient_counts.max(0).mean() < 1.01 * gradient_counts.mean()
    assert np.ptp(gradient_counts[0]) > 0


def test_thinned_pilot_enables_repellence(monkeypatch, seed):
    monkeypatch.setattr(stage, "WINDOW_MAX_ELEMENTS", 1)
    assert "Repellence is off" not in models.sample(chains=256, draws=200, seed=seed).verdict


@pytest.mark.parametrize("point_count", [1, 31, 33, 512, 600])
def test_evaluate_accepts_any_point_count(point_count, rng):
    points = rng.normal(size=(point_count, 3))
    values, scores = Target.from_model(srmc.Model(models.standard_normal, np.zeros(3))).evaluate(points)
    np.testing.assert_allclose(np.c_[values, scores], np.c_[-0.5 * np.sum(points**2, 1), -points], rtol=1e-12)
