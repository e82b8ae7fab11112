"""Whole runs on densities with no gradient, against exact answers."""

import contextlib
import re

import numpy as np
import pytest
from models import assert_bit_identical
from scipy import special, stats
from statistical_assertions import assert_within_mcse

import srmc

ROTATION = stats.ortho_group.rvs(6, random_state=0) * np.geomspace(1e-3, 1e3, 6)[:, None]


def compute_two_modes(x):
    return np.logaddexp(np.log(0.3) - x @ x / 2, np.log(0.7 * 8) - 2 * (x - 6) @ (x - 6))


def compute_triangle(x):
    return 0.0 if 0 < x[0] < x[1] < 1 else -np.inf


# The log density, the initial position, the support, the means and the log evidence.
TARGETS = {
    "scales": (
        lambda x: -np.sum(np.linalg.solve(ROTATION, x - 5) ** 2) / 2,
        np.full(6, 4.0),
        None,
        np.full(6, 5.0),
        3 * np.log(2 * np.pi),
    ),
    "ridge": (lambda x: -(x[0] ** 2 + (x[1] - x[0] ** 2) ** 2 / 0.09) / 2, [0, 0], None, [0, 1], np.log(0.6 * np.pi)),
    "modes": (compute_two_modes, np.zeros(3), None, np.full(3, 4.2), 1.5 * np.log(2 * np.pi)),
    "bound": (
        lambda x: np.sum(29 * np.log1p(-x)),
        np.full(4, 0.5),
        srmc.interval(0, 1),
        np.full(4, 1 / 31),
        -4 * np.log(30),
    ),
    "oblique wall": (compute_triangle, [0.2, 0.5], None, [1 / 3, 2 / 3], np.log(0.5)),
    "penalty": (
        lambda x: -x @ x / 2 if x[0] > x[1] else -1e100,
        [1.0, 0.0],
        None,
        np.array([1, -1]) / np.pi**0.5,
        np.log(np.pi),
    ),
    "scalar": (lambda x: 2 * np.log(x) - x, 50.0, srmc.positive, [3], special.gammaln(3)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_means_and_evidence_are_exact_within_their_errors(name, seed):
    log_density, init, support, means, log_evidence = TARGETS[name]
    fit = srmc.sample(srmc.from_callable(log_density), init, support=support, seed=seed)
    summary = fit.summary()
    assert_within_mcse(summary["mean"], summary["mean_error"], means)
    assert_within_mcse(*fit.log_evidence, log_evidence)
    assert fit.log_evidence.error < 0.05
    assert fit.gradients / summary["effective_draws"].min() < 25


def test_an_extended_or_loaded_run_equals_a_longer_one(tmp_path):
    target = srmc.from_callable(compute_two_modes)
    longer, fit = (srmc.sample(target, np.zeros(3), draws=draws, thin=2, seed=0) for draws in (300, 214))
    fit.save(tmp_path / "run.nc")
    assert srmc.load(tmp_path / "run.nc").log_evidence == fit.log_evidence
    for shorter in fit, srmc.load(tmp_path / "run.nc", target=target):
        assert_bit_identical(shorter.extend(86).draws, longer.draws)


def test_tempering_searches_from_the_reference_without_a_ladder(seed):
    def log_density(x):
        return special.logsumexp(-np.square(x - np.array([[0, 0], [70, -40], [-90, 20]])).sum(1) / 2)

    tempering = srmc.ParallelTempering(stats.norm(0, 60))
    fit = srmc.sample(srmc.from_callable(log_density), np.zeros(2), tempering=tempering, draws=400, seed=seed)
    assert_within_mcse(*fit.log_evidence, np.log(6 * np.pi))
    with pytest.raises(srmc.InputError, match="Slice"):
        _ = fit.ladder


def test_modes_beyond_the_limit_are_reported(monkeypatch, seed):
    monkeypatch.setattr("srmc.surrogate.learning.MAX_MODE_COUNT", 2)
    target = srmc.from_callable(lambda x: 30 * np.cos(x), prior=stats.uniform(-3 * np.pi, 8 * np.pi))
    with pytest.warns(srmc.SamplingWarning, match="missed_mode"):
        srmc.sample(target, draws=200, seed=seed)


def test_progress_shows_the_calls_and_the_time_left(monkeypatch):
    labels, calls = [], []
    on_progress = contextlib.nullcontext(lambda label, *_: labels.append(label))
    monkeypatch.setattr("srmc.results.fit.show_progress", lambda _: on_progress)
    fit = srmc.sample(srmc.from_callable(lambda x: calls.append(x) or -(x**2)), 1.0, draws=200, seed=0)
    assert re.fullmatch(r"Learning a proposal: \d+ calls, over \d+:\d\d:\d\d left", labels[0])
    assert labels[-1] == f"Sampling: {fit.gradients:,} calls, about 0:00:00 left"
    assert fit.gradients == pytest.approx(len(calls), rel=0.02)
