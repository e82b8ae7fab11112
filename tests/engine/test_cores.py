"""The default number of chains, on simulated machines."""

import models
import numpy as np
import pytest
from statistical_assertions import assert_mean_of_draws

import srmc
from srmc.runtime import threads


def sample_normal(**options):
    return srmc.sample(models.standard_normal, np.zeros(2), seed=0, **options)


@pytest.mark.parametrize(("core_count", "chain_count"), [(1, 4), (4, 4), (6, 6), (64, 16)])
def test_each_core_gets_a_chain(monkeypatch, core_count, chain_count):
    monkeypatch.setattr(threads, "CORE_COUNT", core_count)
    fit = sample_normal()
    assert fit.draws.shape == (chain_count, 1000, 2)
    assert fit._run.sampler.batch_count == min(core_count, chain_count)
    assert_mean_of_draws(fit.draws[..., 0] ** 2, 1)


def test_a_requested_count_and_a_checkpoint_do_not_depend_on_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(threads, "CORE_COUNT", 8)
    assert len(sample_normal(chains=4).draws) == len(sample_normal(checkpoint=tmp_path / "run.nc").draws) == 4


@pytest.mark.parametrize(("quota", "variable", "expected"), [("max 100", "", 8), ("250 100", "", 3), ("max 1", "5", 5)])
def test_a_quota_and_the_environment_limit_the_cores(monkeypatch, tmp_path, quota, variable, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads, "CPU_QUOTA_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("SRMC_MAX_CORES", variable)
    assert threads.count_cores() == expected
