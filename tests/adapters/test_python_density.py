"""The options of `from_callable` for a function with no gradient: priors, blobs, vectorization and pools."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import numpy as np
import pytest
from models import assert_bit_identical
from scipy import stats
from statistical_assertions import assert_within_mcse

import srmc
from srmc.runtime import worker_tasks
from srmc.runtime.workers import Workers
from srmc.targets.scipy_distributions import convert_reference

RUN = {"init": np.zeros(2), "draws": 150, "seed": 0}


def build_normal():
    """A closure, which reaches a worker by value."""
    return lambda x: -0.5 * (x[..., 0] * x[..., 0] + 4 * x[..., 1] * x[..., 1])


@pytest.fixture(scope="module")
def serial_fit():
    return srmc.sample(srmc.from_callable(build_normal()), **RUN)


def test_a_prior_gives_the_posterior_and_the_evidence(seed):
    def log_likelihood(x, data):
        assert x["v"][1] > 0 and 0 < x["v"][2] < 1
        return -0.5 * ((data["y"] - x["v"][0]) / 4) ** 2 + 2 * np.log(x["v"][1]) + np.log(x["v"][2]) - x["s"]

    prior = {"v": [stats.norm(0, 3), stats.expon(), stats.uniform()], "s": stats.gamma(2)}
    fit = srmc.sample(srmc.from_callable(log_likelihood, prior=prior), data={"y": 5.0}, seed=seed)
    summary = fit.summary()
    assert_within_mcse(summary["mean"], summary["mean_error"], [1.8, 3, 2 / 3, 1])
    assert_within_mcse(*fit.log_evidence, np.log(4 / 5) - 0.5 + np.log(2) + np.log(1 / 2) + np.log(1 / 4))


@pytest.mark.parametrize(
    "distribution", [stats.loguniform(1e-3, 10), stats.t(3, 2, 5), stats.gamma([0.1, 2]), stats.weibull_max(2)]
)
def test_a_scipy_reference_has_its_density_and_its_quantiles(distribution, use_float64):
    reference = convert_reference(distribution)
    draws = np.asarray(jax.vmap(reference.sample)(jax.random.split(jax.random.key(0), 2000)))
    np.testing.assert_allclose(reference.log_prob(draws), distribution.logpdf(draws), atol=1e-3)
    assert stats.kstest(distribution.cdf(draws).ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("is_vectorized", [False, True])
def test_blobs_are_those_of_each_draw_and_cost_few_calls(is_vectorized, serial_fit, tmp_path):
    sizes, normal = [], build_normal()

    def log_density(x):
        sizes.append(x.size // 2)
        return normal(x), x.sum(-1), 2 * x

    target = srmc.from_callable(log_density, vectorized=is_vectorized, blobs=["total", "double"])
    fit, call_count = srmc.sample(target, **RUN), sum(sizes)
    assert_bit_identical(fit.draws, serial_fit.draws)
    assert_bit_identical(fit.derived, {"total": fit.draws.sum(2), "double": 2 * fit.draws})
    fit.save(tmp_path / "run.nc")
    assert srmc.load(tmp_path / "run.nc", target=target).extend(8).derived["total"].shape == (4, 158)
    assert call_count < serial_fit.gradients + 300
    assert (max(sizes) > 1) == is_vectorized


def test_every_pool_gives_the_same_draws(serial_fit):
    with ThreadPoolExecutor(3) as executor:
        for pool in 2, executor:
            assert_bit_identical(
                srmc.sample(srmc.from_callable(build_normal(), pool=pool), **RUN).draws, serial_fit.draws
            )


def test_the_function_is_sent_until_every_worker_has_it(monkeypatch):
    stores, payload_counts = [{} for _ in range(5)], []

    class RoundRobinPool:
        def map(self, function, tasks):
            payload_counts.append(sum(task[1] is not None for task in tasks))
            for index, task in enumerate(tasks):
                with monkeypatch.context() as patch:
                    patch.setattr(worker_tasks, "get_functions", lambda index=index: stores[index % 5])
                    result = function(cloudpickle.loads(cloudpickle.dumps(task)))
                yield result

    workers = Workers(lambda x: x + 1, RoundRobinPool())
    for _ in range(20):
        assert workers.map(list(range(64))) == list(range(1, 65))
    assert all(stores)
    assert sum(payload_counts) <= 15


@pytest.mark.parametrize(("failure", "call_count"), [("exception", 250), ("death", 700)])
def test_a_failed_worker_leaves_a_checkpoint_that_resumes(failure, call_count, serial_fit, tmp_path):
    normal, path, calls = build_normal(), tmp_path / "run.nc", []

    def fail_eventually(x):
        calls.append(x)
        if len(calls) > call_count:
            os._exit(1) if failure == "death" else 1 / 0
        return normal(x)

    with pytest.raises(srmc.WorkerError if failure == "death" else ZeroDivisionError) as caught:
        srmc.sample(srmc.from_callable(fail_eventually, pool=1), **RUN, checkpoint=path)
    assert "The same call resumes it" in caught.value.__notes__[-1]
    fit = srmc.sample(srmc.from_callable(normal), **RUN, checkpoint=path)
    assert_bit_identical(fit.draws, serial_fit.draws)
    assert fit.gradients == pytest.approx(serial_fit.gradients, abs=50), "no call is repeated"


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (sum, {"pool": 0}, "number of processes"),
        (sum, {"pool": 2, "gradient": True}, "no `gradient`"),
        (lambda x, lock=threading.Lock(): -x @ x, {"pool": 2}, "picklable"),  # noqa: B008
        (lambda x: np.sum(x), {"vectorized": True}, "one value for each"),
        (lambda x: (0.0, "text"), {}, "real number"),
        (lambda x: (0.0, 1.0), {"blobs": ["a", "b"]}, "names 2 results"),
        (lambda x: (-x @ x, x[x > 0]), {}, "shapes"),
        (sum, {"prior": stats.norm}, "frozen"),
        (sum, {"prior": [stats.norm(0, -1)] * 2}, "invalid parameters"),
        (sum, {"prior": [stats.norm()] * 3}, "shape"),
    ],
)
def test_invalid_options_are_rejected(function, options, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(srmc.from_callable(function, **options), **RUN)
