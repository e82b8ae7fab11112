"""A transform, and a kernel with its own adaptation, that are defined outside the package."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extensions import IndependenceSampler, Proposal, ScaleByFirst, funnel
from models import assert_bit_identical, assert_same_run, call_without_warnings, get_problem_kinds
from statistical_assertions import assert_mean_of_draws, assert_within_mcse

import srmc
from srmc.storage.checkpoints import CheckpointWriter

pytestmark = pytest.mark.usefixtures("fast_compilation")

FUNNEL = {"target": funnel, "init": np.zeros(3)}
FIXED = FUNNEL | {"transform": ScaleByFirst(0.5)}
LEARNED = FUNNEL | {"transform": ScaleByFirst(0.0), "kernel": IndependenceSampler()}
CALLS = {"fixed": FIXED, "learned": LEARNED}


@pytest.fixture(scope="module", params=CALLS)
def call_and_fit(request, seed):
    return CALLS[request.param], call_without_warnings(srmc.sample, **CALLS[request.param], draws=2000, seed=seed)


def test_the_draws_follow_the_funnel_into_its_neck(call_and_fit):
    assert "transform" not in get_problem_kinds(call_and_fit[1])
    x = call_and_fit[1].draws
    first, standardized = x[..., :1], x[..., 1:] * np.exp(-x[..., :1] / 2)
    moments = np.concatenate([first, first**2, first < -6, standardized, standardized**2], -1)
    assert_mean_of_draws(moments, [0, 9, 0.02275, 0, 0, 1, 1])
    value, error = call_and_fit[1].estimate(lambda x: x[0] ** 2)
    assert_within_mcse(value, error, 9)


def test_the_statistics_are_in_the_users_parameters(call_and_fit, use_float64):
    fit = call_and_fit[1]
    log_density, score = jax.vmap(jax.vmap(jax.value_and_grad(funnel)))(fit.draws)
    np.testing.assert_allclose(fit.stats["log_density"], log_density, atol=1e-9)
    np.testing.assert_allclose(fit.unconstrained.draws, fit.draws, rtol=1e-9)
    np.testing.assert_allclose(fit.unconstrained.scores, score, rtol=1e-7, atol=1e-9)


def test_a_fit_survives_save_load_and_extend(call_and_fit, tmp_path):
    (call, fit), path = call_and_fit, tmp_path / "fit.nc"
    fit.save(path)
    for results_only in srmc.load(path), pickle.loads(pickle.dumps(fit)):
        assert results_only.text() == fit.text()
    with pytest.raises(srmc.InputError, match="transform"):
        _ = results_only.unconstrained
    with pytest.raises(srmc.InputError, match="your own `transform`"):
        srmc.load(path, **call | {"transform": None})
    assert_same_run(call_without_warnings(srmc.load(path, **call).extend, 50), call_without_warnings(fit.extend, 50))


def test_a_warm_start_inherits_the_transform_and_the_tuning(call_and_fit, tmp_path):
    call, fit = call_and_fit
    fit.save(tmp_path / "fit.nc")
    live = call_without_warnings(srmc.sample, **call | {"transform": None}, tuning=fit, warmup=0, draws=50, seed=1)
    loaded = call_without_warnings(
        srmc.sample, **call, tuning=srmc.load(tmp_path / "fit.nc"), warmup=0, draws=50, seed=1
    )
    assert_same_run(loaded, live)
    assert live.result.transform.slope == fit.result.transform.slope
    assert_bit_identical(jax.tree.leaves(live.result.kernel.tuning), jax.tree.leaves(fit.result.kernel.tuning))


def test_the_adaptation_learns_the_transform_and_resumes_from_any_window(tmp_path, monkeypatch):
    fit = call_without_warnings(srmc.sample, **LEARNED, draws=50, seed=0)
    assert fit.result.transform.slope == pytest.approx(0.5, abs=0.25)
    assert isinstance(fit.result.kernel.tuning, Proposal)
    write = CheckpointWriter.__call__

    def write_and_stop(self, run, is_required):
        write(self, run, True)
        if run.stages:
            raise InterruptedError
        return run

    monkeypatch.setattr(CheckpointWriter, "__call__", write_and_stop)
    for _ in range(50):
        try:
            return assert_same_run(
                call_without_warnings(srmc.sample, **LEARNED, draws=50, seed=0, checkpoint=tmp_path / "run.nc"), fit
            )
        except InterruptedError:
            continue
    pytest.fail("resuming makes no progress")


class WideFunnel:
    def log_prob(self, x):
        return funnel(x / 1.2) - len(x) * np.log(1.2)

    def sample(self, key):
        return 1.2 * ScaleByFirst(0.5).forward(jax.random.normal(key, (3,)) * jnp.array([3, 1, 1]))[0]


@pytest.mark.parametrize("reference", [None, WideFunnel()], ids=["default", "given"])
def test_the_evidence_is_unchanged_by_a_transform(reference, seed):
    tempering = srmc.ParallelTempering(reference, rungs=5, jumps=False)
    assert_within_mcse(
        *call_without_warnings(srmc.sample, **FIXED, kernel=srmc.MALA(), tempering=tempering, seed=seed).log_evidence, 0
    )


def test_a_checkpoint_refuses_another_transform(tmp_path):
    class Steeper(ScaleByFirst):
        def forward(self, w):
            return ScaleByFirst(2 * self.slope).forward(w)

        def inverse(self, x):
            return ScaleByFirst(2 * self.slope).inverse(x)

    call = FIXED | {"draws": 50, "seed": 0, "checkpoint": tmp_path / "run.nc"}
    call_without_warnings(srmc.sample, **call)
    for transform in None, ScaleByFirst(0.4), Steeper(0.5):
        with pytest.raises(srmc.InputError, match=r"another .*transform"):
            srmc.sample(**call | {"transform": transform})


def test_changing_a_transform_later_does_not_affect_its_fit():
    transform = ScaleByFirst(0.5)
    fit = call_without_warnings(srmc.sample, **FUNNEL, transform=transform, draws=50, seed=0)
    transform.slope = 0.0
    assert_same_run(
        call_without_warnings(fit.extend, 50), call_without_warnings(srmc.sample, **FIXED, draws=100, seed=0)
    )


class WrongDeterminant(ScaleByFirst):
    def forward(self, w):
        return super().forward(w)[0], self.slope * w[0]


class NotSurjective(srmc.Transform):
    def forward(self, w):
        return jnp.exp(w) - 1, w.sum()

    def inverse(self, x):
        return jnp.log1p(x)


class WithoutDeterminant(ScaleByFirst):
    def forward(self, w):
        return super().forward(w)[0]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (WrongDeterminant(0.5), "log determinant"),
        (NotSurjective(), "bijection"),
        (WithoutDeterminant(0.5), "must return a tuple"),
        (ScaleByFirst, "instance"),
    ],
)
def test_an_invalid_transform_is_refused(transform, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(**FUNNEL, transform=transform)


def test_a_transform_that_truncates_the_target_is_reported(seed):
    class Bounded(srmc.Transform):
        def forward(self, w):
            return 3 * jnp.tanh(w / 3), -2 * jnp.log(jnp.cosh(w / 3)).sum()

        def inverse(self, x):
            return 3 * jnp.arctanh(x / 3)

    fit = call_without_warnings(srmc.sample, lambda x: -x @ x / 18, np.zeros(1), transform=Bounded(), seed=seed)
    assert "transform" in get_problem_kinds(fit)


def test_a_warm_start_refuses_a_transform_of_another_class(call_and_fit):
    with pytest.raises(srmc.InputError, match="the transform of `tuning` is ScaleByFirst"):
        srmc.sample(**FUNNEL, transform=NotSurjective(), tuning=call_and_fit[1])


def test_a_subclass_whose_declarations_would_be_ignored_is_refused():
    with pytest.raises(srmc.InputError, match="is_adjusted"):
        type("Unadjusted", (IndependenceSampler,), {"adjusted": False})
    with pytest.raises(srmc.InputError, match="slots"):
        type("Slotted", (ScaleByFirst,), {"__slots__": ("slope",)})


def test_an_adaptation_needs_a_transform_to_start_from():
    with pytest.raises(srmc.InputError, match="same structure as `transform=`"):
        srmc.sample(**LEARNED | {"transform": None})
