"""The default repellence with a fixed step size, where the kernel has no preconditioner."""

import numpy as np
import pytest
from models import call_without_warnings
from statistical_assertions import assert_mean, compute_variance_ratio_lower_bound

import srmc

pytestmark = pytest.mark.usefixtures("fast_compilation")

RUN_COUNT = 24
SDS, AXES = np.array([1.0, 1.0, 6.0]), np.linalg.qr(np.vander([1.0, 2.0, 3.0]))[0]


def log_density(x):
    return -0.5 * ((x @ AXES / SDS) ** 2).sum()


def sample_standardized(seed, repellence):
    """Return (run, draw, axis)."""
    options = {"kernel": srmc.MALA(step_size=1.0), "chains": 1, "draws": 4000, "repellence": repellence}
    fits = [
        call_without_warnings(srmc.sample, log_density, np.zeros(3), seed=RUN_COUNT * seed + index, **options)
        for index in range(RUN_COUNT)
    ]
    return np.concatenate([fit.draws for fit in fits]) @ AXES / SDS


def test_the_slow_axis_has_a_lower_variance_and_no_bias(seed):
    baseline, repelled = sample_standardized(seed, None), sample_standardized(seed, srmc.Repellence())
    assert compute_variance_ratio_lower_bound(baseline.mean(1)[:, -1:], repelled.mean(1)[:, -1:]) > 4
    assert_mean(np.square(repelled).mean(1), 1)
