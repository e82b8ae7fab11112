"""Seeds, `extend`, `thin`, `keep`, `track`, stopping rules and warm starts."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from models import assert_bit_identical, assert_same_run, call_without_warnings
from statistical_assertions import assert_coverage, assert_within_mcse

import srmc
from srmc.engine import loop
from srmc.recording import trace
from srmc.recording.buffers import ThinnedBuffer


def compute_tracked(x):
    return {"square": x["scale"] ** 2, "above": x["mu"] > models.MEANS[:2]}


@pytest.fixture(scope="module")
def default_fit():
    return models.sample()


def test_same_seed_is_bit_identical(default_fit):
    repeated_fit = models.sample()
    assert_same_run(repeated_fit, default_fit)
    assert repeated_fit.gradients == default_fit.gradients


def test_different_seeds_give_different_draws(default_fit):
    final_draws = [models.sample(seed=seed).draws["scale"][0, -1] for seed in (1, 2**70, None, None)]
    assert len({default_fit.draws["scale"][0, -1], *final_draws}) == 5


def test_draws_do_not_depend_on_chunk_length(monkeypatch):
    options = {"warmup": 300, "draws": 300}
    expected = models.sample(**options)
    monkeypatch.setattr(loop, "TARGET_SECONDS_PER_CHUNK", 1e-9)  # One step per chunk.
    assert_same_run(models.sample(**options), expected)


def test_concurrent_runs_are_bit_identical(default_fit):
    with ThreadPoolExecutor(3) as pool:
        for fit in pool.map(lambda _: srmc.sample(**models.build_arguments()), range(3)):
            assert_same_run(fit, default_fit)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"thin": 7}, {"keep": ["scale"]}, {"track": compute_tracked}, {"repellence": None}],
    ids=["default", "thin", "keep", "track", "no repellence"],
)
def test_extend_equals_longer_run_and_preserves_original(overrides):
    short_fit, long_fit = (models.sample(draws=draw_count, **overrides) for draw_count in (300, 1000))
    for _ in range(2):
        extended = call_without_warnings(short_fit.extend, 700)
        assert_same_run(extended, long_fit)
        # The extended run also counts the model checks at the end of the short run.
        assert 0 < extended.gradients - long_fit.gradients < 1500
    assert_same_run(short_fit, models.sample(draws=300, **overrides))


@pytest.mark.parametrize("draw_count", [0, -1, 1.5, 10**13])
def test_extend_rejects_invalid_draw_count(default_fit, draw_count):
    with pytest.raises(srmc.InputError):
        default_fit.extend(draw_count)


def test_thin_stores_every_nth_draw(default_fit):
    thinned = models.sample(thin=7)
    expected = jax.tree.map(lambda array: array[:, 6::7], (default_fit.draws, default_fit.stats))
    assert_bit_identical((thinned.draws, thinned.stats), expected)


@pytest.mark.parametrize("keep", [["scale"], ["total"], ["mu", "total"]])
def test_keep_stores_only_requested_names(default_fit, keep):
    fit = models.sample(keep=keep)
    assert_bit_identical(fit.draws, {name: default_fit.draws[name] for name in keep})
    summary = fit.summary()
    expected = [models.MEANS[models.LABELS.index(label)] for label in summary.index]
    assert_within_mcse(summary["mean"], summary["mean_error"], expected)
    with pytest.raises(srmc.InputError, match="keep"):
        _ = fit.unconstrained


def test_track_stores_estimate_without_draws(seed):
    fit = models.sample(track=compute_tracked, draws=5001, seed=seed)
    assert fit.draws is None
    value, mcse = fit.estimate()
    assert_within_mcse(value["square"], mcse["square"], 30)
    assert_within_mcse(value["above"], mcse["above"], 0.5)
    assert fit.summary().index.tolist() == ["square", "above[0]", "above[1]"]
    with pytest.raises(srmc.InputError, match="keep"):
        fit.estimate(compute_tracked)


def test_track_uses_all_draws_in_constant_memory(monkeypatch, seed):
    monkeypatch.setattr(trace, "MAX_SUBSAMPLE_LENGTH", 256)
    short_fit = models.sample(track=compute_tracked, draws=2000, seed=seed)
    long_fit = models.sample(track=compute_tracked, draws=50_000, seed=seed)
    short_sizes = [buffer.array.nbytes for buffer in short_fit.result.trace.buffers]
    long_sizes = [buffer.array.nbytes for buffer in long_fit.result.trace.buffers]
    assert long_sizes == short_sizes
    value, mcse = (tree["above"] for tree in long_fit.estimate())
    assert_within_mcse(value, mcse, 0.5)
    assert np.all(mcse < 0.5 / np.sqrt(20_000))


def test_buffer_is_chunk_invariant_and_persistent(rng):
    steps = np.arange(1000.0).reshape(1, 1, -1)
    buffers = [ThinnedBuffer(np.empty((1, 1, 0)), max_length=40).reserve(1000)]
    for chunk in np.split(steps, np.sort(rng.integers(1000, size=20)), 2):
        buffers.append(buffers[-1].append(chunk))
    assert buffers[-1].stride == 32
    for buffer in buffers:
        np.testing.assert_array_equal(buffer.filled, steps[..., buffer.stride - 1 : buffer.step_count : buffer.stride])


def test_until_reaches_tolerance_with_coverage(seed):
    until = srmc.Precision(0.02, of=("mean", "q50"))
    summaries = [models.sample(until=until, draws=100, seed=30 * seed + i).summary() for i in range(30)]
    for summary in summaries:
        assert np.all(summary[["mean_error", "q50_error"]].max(axis=1) <= 0.02 * summary["sd"])
    medians = np.array([summary[["q50", "q50_error"]].values[:2].T for summary in summaries])
    assert_coverage(medians[:, 0], medians[:, 1], models.MEANS[:2])


def test_until_equals_fixed_length_run():
    fit = models.sample(until=srmc.Precision(0.02, of=["q95"]), draws=100)
    draw_count = fit.draws["scale"].shape[1]
    assert draw_count > 100
    assert_same_run(fit, models.sample(draws=draw_count))


def test_until_ignores_numerically_constant_quantity():
    def compute_constant(x):
        return {"one": jnp.sin(x["scale"]) ** 2 + jnp.cos(x["scale"]) ** 2}

    fit = models.sample(derived=compute_constant, until=srmc.Precision(0.05, max_draws=5000))
    assert fit.draws["one"].shape == (4, 1000)


def test_until_applies_to_tracked_quantities():
    summary = models.sample(track=compute_tracked, until=srmc.Precision(0.005)).summary()
    assert np.all(summary["mean_error"] <= 0.005 * summary["sd"])


@pytest.mark.parametrize(("limit_name", "value"), [("max_draws", 500), ("max_draws", 1500), ("max_seconds", 1e-9)])
def test_until_limit_is_reported(limit_name, value):
    with pytest.warns(srmc.SamplingWarning, match=limit_name):
        fit = srmc.sample(**models.build_arguments(until=srmc.Precision(1e-12, **{limit_name: value})))
    assert "precision_not_reached" in models.get_problem_kinds(fit)
    assert limit_name == "max_seconds" or fit.draws["scale"].shape == (4, value)


@pytest.mark.parametrize(
    "overrides",
    [
        {"error": 0},
        {"error": np.nan},
        {"error": "1%"},
        {"of": ()},
        {"of": ("mode",)},
        {"max_draws": 0},
        {"max_seconds": 0},
    ],
    ids=str,
)
def test_invalid_precision_raises(overrides):
    with pytest.raises(srmc.InputError):
        srmc.Precision(**{"error": 0.01} | overrides)


def test_tuning_shortens_warmup(default_fit):
    assert models.sample(tuning=default_fit, draws=10).gradients < models.sample(draws=10).gradients


def test_tuning_without_warmup_keeps_step_size(default_fit):
    fit = models.sample(tuning=default_fit, warmup=0, seed=1)
    assert np.all(fit.stats["step_size"] == default_fit.stats["step_size"][0, 0])


def test_tuning_from_different_data_is_correct(default_fit, seed):
    fit = models.sample(tuning=default_fit, data={"center": np.array([80.0, 50.0]), "shape": 400.0}, seed=seed)
    assert_within_mcse(*fit.estimate(lambda x: jnp.append(x["mu"], x["scale"])), [80, 50, 400])
    assert fit.summary()["r_hat"].max() < 1.05


def test_tuning_from_different_parameters_raises(default_fit):
    with pytest.raises(srmc.InputError, match="other parameters"):
        srmc.sample(models.standard_normal, np.zeros(3), tuning=default_fit)


def test_mode_search_adds_under_10_percent_of_gradients(fit, seed, monkeypatch):
    monkeypatch.setattr("srmc.diagnostics.model_checks.search_missed_regions", lambda *_: ())
    assert 1 < fit.gradients / models.sample(seed=seed).gradients < 1.1
