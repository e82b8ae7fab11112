"""The arguments of `srmc.sample`."""

import warnings

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from statistical_assertions import assert_within_mcse

import srmc
from srmc.engine.executor import Executor

pytestmark = pytest.mark.usefixtures("fast_compilation")

STARTS = {"mu": np.arange(6.0).reshape(3, 2), "scale": np.array([1.0, 2.0, 3.0])}

# The name of an argument, its invalid value, and a pattern of the error message.
INVALID_ARGUMENTS = [
    *(("target", value, "target|log density") for value in (None, 3, lambda x: 0.0, lambda x, data, extra: 0.0)),
    *(("target", lambda x, data, value=value: value, "must return") for value in (None, "a", (1.0, 2.0), 1j)),
    ("target", lambda x, data: x["mu"], "jnp.sum"),
    ("target", lambda x, data: np.exp(x["scale"]), "jax.numpy"),
    ("target", lambda x, data: 0.0 if x["scale"] > 1 else 1.0, "jnp.where"),
    ("init", None, "init"),
    *(("init", {"mu": mu, "scale": 1}, "mu") for mu in ("a", [0, np.nan], [np.inf, 0], [1j, 0], [[1], [1, 2]])),
    ("init", {"mu": [0, 0], "scale": -1}, "scale"),
    ("starts", STARTS, "either"),
    ("data", None, "data"),
    *(("support", value, "support") for value in (3, "positive", [srmc.positive], {"sigma": srmc.positive})),
    *(("kernel", value, "kernel") for value in ("nuts", srmc.NUTS, 0)),
    *(("repellence", value, "repellence") for value in (True, False, 1.0, srmc.Repellence)),
    *((name, value, name) for name in ("chains", "draws", "thin") for value in (0, -1, 2.5, "4", True)),
    *((name, value, name) for name in ("warmup", "seed") for value in (-1, 2.5, "4", True)),
    ("draws", None, "draws"),
    ("thin", 1001, "thin"),
    *(("derived", value, "derived") for value in ({}, lambda x: 1.0, lambda x: {"mu": 1.0}, lambda x: {"a": "b"})),
    *(("derived", value, "derived") for value in (lambda: {}, lambda x, data, extra: {})),
    *(("keep", value, "keep") for value in ([], ["sigma"], "m", 3)),
    *(("track", value, "track") for value in ("mu", lambda x: None, lambda x: "a", lambda: 1.0)),
    ("tuning", 0.1, "tuning"),
    ("until", 0.01, "until"),
    *(("checkpoint", value, "checkpoint|Cannot write") for value in (True, ".", "", "no/such/directory/run.nc")),
    ("progress", "yes", "progress"),
    *(("dtype", value, "dtype") for value in ("float16", int, "real")),
]


@pytest.fixture
def forbid_sampling(monkeypatch):
    monkeypatch.setattr(Executor, "run", lambda *arguments: pytest.fail("Executor.run was called"))


@pytest.mark.parametrize(("name", "value", "message"), INVALID_ARGUMENTS, ids=[case[0] for case in INVALID_ARGUMENTS])
def test_invalid_argument_raises_before_sampling(forbid_sampling, name, value, message):
    with pytest.raises(srmc.InputError, match=message):
        models.sample(**{name: value})


@pytest.mark.parametrize("init", [{}, [], np.zeros(0)])
def test_empty_init_raises(forbid_sampling, init):
    with pytest.raises(srmc.InputError, match="nothing to sample"):
        srmc.sample(models.standard_normal, init)


@pytest.mark.parametrize(
    "overrides",
    [
        {"starts": STARTS, "chains": 4},
        {"starts": STARTS | {"scale": np.ones(2)}},
        {"starts": STARTS | {"scale": 1.0}},
        {"starts": STARTS | {"scale": np.array([1.0, 1.0, -1.0])}},
        {"starts": {}},
    ],
)
def test_inconsistent_starts_raise(forbid_sampling, overrides):
    with pytest.raises(srmc.InputError):
        models.sample(init=None, **overrides)


def test_derived_name_cannot_shadow_parameter_group(forbid_sampling):
    with pytest.raises(srmc.InputError, match="'a'"):
        srmc.sample(lambda x: -(x["a"]["b"] ** 2), {"a": {"b": 0.0}}, derived=lambda x: {"a": 1.0})


def test_jax_key_as_seed_raises():
    with pytest.raises(srmc.InputError, match="integer"):
        models.sample(seed=jax.random.key(0))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"draws": 10**9, "chains": 1000}, r"GB.*thin"),
        ({"chains": 10**9}, "chains must be at most"),
        ({"warmup": 10**12}, "warmup must be at most"),
        ({"draws": 10**12, "track": models.compute_derived}, "at most"),
    ],
)
def test_oversized_request_raises(forbid_sampling, overrides, message):
    with pytest.raises(srmc.InputError, match=message):
        models.sample(**overrides)


def test_starts_set_initial_positions_and_chain_count():
    fit = models.sample(init=None, starts=STARTS, kernel=srmc.RandomWalk(step_size=1e-12), warmup=0, draws=5)
    for name, initial_position in STARTS.items():
        np.testing.assert_allclose(fit.draws[name][:, -1], initial_position, atol=1e-9)
    assert np.all(fit.stats["step_size"] == 1e-12)


@pytest.mark.parametrize("chain_count", [1, 5])
def test_means_are_correct_for_any_chain_count(chain_count, seed):
    fit = models.sample(chains=np.int64(chain_count), seed=seed)
    assert fit.draws["mu"].shape == (chain_count, 1000, 2)
    assert len(np.unique(fit.draws["scale"][:, -1])) == chain_count
    assert_within_mcse(*fit.summary()[["mean", "mean_error"]].T.values, models.MEANS)


@pytest.mark.parametrize("draw_count", [1, 2, 3, 4, 9])
def test_very_short_run_is_printable(draw_count):
    fit = models.sample(draws=draw_count)
    assert fit.draws["scale"].shape == (4, draw_count)
    assert "Diagnostics" in repr(fit)


def test_derived_receives_data_and_keeps_dtypes():
    fit = models.sample(derived=lambda x, data: {"above": x["mu"] > data["center"], "n": jnp.int32(3)}, draws=50)
    np.testing.assert_array_equal(fit.derived["above"], fit.draws["mu"] > models.DATA["center"], strict=True)
    assert fit.draws["n"].dtype == np.int32


@pytest.mark.parametrize("is_x64_enabled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dtype_is_independent_of_jax_config(is_x64_enabled, dtype, seed):
    with jax.enable_x64(is_x64_enabled):
        initial_config = dict(jax.config.values)
        devices = jax.devices()
        fit = models.sample(dtype=dtype, seed=seed)
        assert_within_mcse(*fit.estimate(lambda x: x["scale"] ** 2), 30)
        assert dict(jax.config.values) == initial_config
        assert jax.devices() == devices
        assert jnp.zeros(1).dtype == ("float64" if is_x64_enabled else "float32")
    assert type(fit.draws["mu"]) is np.ndarray
    assert fit.draws["mu"].dtype == dtype
    assert_within_mcse(*fit.summary()[["mean", "mean_error"]].T.values, models.MEANS)


def test_strict_promotion_modes_are_supported():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fit = models.call_without_warnings(srmc.sample, lambda x: -0.25 * (x - 3) @ (x - 3), np.zeros(2), seed=0)
    np.testing.assert_allclose(fit.estimate().value, 3)


def test_problems_emit_one_warning_at_caller():
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        fit = srmc.sample(**models.build_arguments(kernel=srmc.RandomWalk(step_size=1e-3), warmup=0, draws=200))
    (warning,) = recorded_warnings
    assert (warning.category, warning.filename) == (srmc.SamplingWarning, __file__)
    assert all(problem.message in str(warning.message) for problem in fit.problems)


@pytest.mark.parametrize(("progress", "is_shown"), [(True, True), (False, False), (None, False)])
def test_progress_bar_is_opt_in_without_terminal(capsys, progress, is_shown):
    models.sample(progress=progress)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert ("1000/1000" in captured.err) == bool(captured.err) == is_shown
