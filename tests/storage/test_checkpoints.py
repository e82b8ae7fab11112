"""Checkpoints, and interruption by SIGINT."""

import contextlib
import functools
import itertools
import signal

import models
import numpy as np
import pytest
from models import assert_bit_identical, assert_same_run, call_without_warnings

import srmc
from srmc.engine import loop
from srmc.engine.executor import Executor
from srmc.sampling import driver
from srmc.storage import netcdf
from srmc.storage.checkpoints import CheckpointWriter
from srmc.storage.runs import read_run

pytestmark = pytest.mark.usefixtures("fast_compilation")


class SimulatedCrash(BaseException):
    pass


@contextlib.contextmanager
def crash_at_checkpoint(call_number):
    """Write the checkpoint and abort the run at this call of the writer, counted from 1."""
    call_counter = itertools.count(1)
    write_checkpoint = CheckpointWriter.__call__

    def write_and_crash(self, run, is_required):
        if next(call_counter) == call_number:
            write_checkpoint(self, run, True)
            raise SimulatedCrash
        return run

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedCrash):
        patch.setattr(CheckpointWriter, "__call__", write_and_crash)
        # Every chunk has the maximum length, so the calls do not depend on the machine's speed.
        patch.setattr(loop, "TARGET_SECONDS_PER_CHUNK", 1e9)
        patch.setattr(loop, "FIRST_CHUNK_FRACTION", 1e-9)
        yield


@contextlib.contextmanager
def limit_chunk_length_after_warmup(max_step_count):
    """An interrupt takes effect at the end of a chunk. Unlike `MAX_CHUNK_LENGTH`, this limit compiles nothing."""
    begin_sampling, run_steps = driver.begin_sampling, Executor.run

    def run_limited_steps(executor, sampler, step_count):
        return run_steps(executor, sampler, min(step_count, max_step_count))

    def begin_limited_sampling(*arguments):
        patch.setattr(Executor, "run", run_limited_steps)
        return begin_sampling(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "begin_sampling", begin_limited_sampling)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.nc"


@pytest.fixture(scope="module")
def finished_path(tmp_path_factory):
    """The checkpoint of a finished default run."""
    path = tmp_path_factory.mktemp("checkpoint") / "run.nc"
    models.sample(checkpoint=path)
    return path


@pytest.fixture
def schedule_interrupt(monkeypatch):
    """Return a function that schedules one SIGINT, for when a stage has completed `min_step_count` steps."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def schedule_signal(stage_label, min_step_count=0):
        pending_signals = [signal.SIGINT]

        def on_progress(label, step_count, total):
            if pending_signals and label == stage_label and step_count >= min_step_count:
                signal.raise_signal(pending_signals.pop())

        monkeypatch.setattr("srmc.results.fit.show_progress", lambda _: contextlib.nullcontext(on_progress))

    yield schedule_signal
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


@pytest.mark.parametrize(
    "overrides",
    [
        {"draws": 600},
        {"draws": 600, "thin": 7, "keep": ["mu"], "track": models.compute_derived, "warmup": 100},
        {"draws": 100, "until": srmc.Precision(0.03, of=("q50",)), "dtype": "float32"},
    ],
    ids=["default", "thin, keep and track", "until"],
)
def test_resuming_from_every_checkpoint_is_bit_identical(path, overrides):
    crash_count = 0
    while not (crash_count and read_run(path).result.is_finished):
        with crash_at_checkpoint(1):
            models.sample(checkpoint=path, **overrides)
        crash_count += 1
        assert crash_count < 100, "the run did not finish after 100 resumptions"
    assert crash_count > 5
    resumed = models.sample(checkpoint=path, **overrides)
    expected = models.sample(**overrides)
    assert_same_run(resumed, expected)
    assert resumed.gradients == expected.gradients
    assert resumed.problems == expected.problems
    assert resumed.notes == expected.notes


def test_published_repellence_history_resumes(path):
    overrides = {"kernel": srmc.MALA(), "repellence": srmc.Repellence.published(0.1), "warmup": 0}
    with crash_at_checkpoint(3):
        models.sample(checkpoint=path, **overrides)
    assert "interrupted" in models.get_problem_kinds(srmc.load(path))
    assert_same_run(models.sample(checkpoint=path, **overrides), models.sample(**overrides))


def test_loading_warmup_checkpoint_raises(path):
    with crash_at_checkpoint(1):
        models.sample(checkpoint=path)
    with pytest.raises(srmc.InputError, match="no draws"):
        srmc.load(path)


def test_finished_checkpoint_is_returned_or_extended(path):
    fit = models.sample(checkpoint=path, draws=300, seed=None)
    assert_same_run(models.sample(checkpoint=path, draws=300, seed=None), fit)
    assert_same_run(models.sample(checkpoint=path, draws=500, seed=None), call_without_warnings(fit.extend, 200))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target": lambda x, data: 1.001 * models.log_density(x, data)}, "model"),
        ({"derived": lambda x: {"total": x["scale"]}}, "model"),
        ({"derived": None}, "model"),
        ({"support": {"scale": srmc.interval(0, 50)}}, "model"),
        ({"data": models.DATA | {"shape": 5.000001}}, "data"),
        ({"init": models.INIT | {"scale": 2.0}}, "start"),
        ({"seed": 1}, "seed"),
        ({"chains": 2}, "chains"),
        ({"draws": 500}, "draws"),
        ({"warmup": 100}, "warmup"),
        ({"thin": 2}, "thin"),
        ({"keep": ["mu"]}, "keep"),
        ({"kernel": srmc.MALA()}, "kernel"),
        ({"repellence": None}, "repellence"),
        ({"until": srmc.Precision(0.1)}, "until"),
        ({"dtype": "float32"}, "dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_mismatched_checkpoint_raises_and_is_unchanged(finished_path, overrides, message):
    content = finished_path.read_bytes()
    with pytest.raises(srmc.InputError, match=f"another .*{message}"):
        models.sample(checkpoint=finished_path, **overrides)
    assert finished_path.read_bytes() == content


def test_mismatched_initial_position_of_last_chain_raises(path):
    starts = {"mu": np.zeros((4, 2)), "scale": np.ones(4)}
    models.sample(checkpoint=path, init=None, starts=starts)
    with pytest.raises(srmc.InputError, match="start"):
        models.sample(checkpoint=path, init=None, starts=starts | {"scale": np.array([1.0, 1.0, 1.0, 9.0])})


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: b"", lambda content: content[: len(content) // 2], lambda content: b"my notes"],
    ids=["empty", "truncated", "not written by srmc"],
)
def test_invalid_checkpoint_file_raises_and_is_unchanged(path, finished_path, corrupt_content):
    content = corrupt_content(finished_path.read_bytes())
    path.write_bytes(content)
    with pytest.raises(srmc.InputError, match=path.name):
        models.sample(checkpoint=path)
    assert path.read_bytes() == content


def test_interrupted_run_returns_draws_and_continues_bit_identically(schedule_interrupt, path):
    expected = models.sample()
    schedule_interrupt("Sampling", 300)
    with pytest.warns(srmc.SamplingWarning, match="interrupted"):
        interrupted = srmc.sample(**models.build_arguments(checkpoint=path))
    draw_count = interrupted.draws["mu"].shape[1]
    assert 300 <= draw_count < 1000
    assert_bit_identical(interrupted.draws["mu"], expected.draws["mu"][:, :draw_count])
    extended = call_without_warnings(interrupted.extend, 1000 - draw_count)
    resumed = models.sample(checkpoint=path)
    for fit in extended, resumed:
        assert_same_run(fit, expected)
        assert fit.problems == expected.problems


def test_interrupt_during_warmup_raises(schedule_interrupt):
    schedule_interrupt("Warm-up")
    with pytest.raises(KeyboardInterrupt):
        models.sample()


@pytest.mark.parametrize(
    "data",
    [{"threshold": -3.2, "penalty": np.inf}, {"threshold": -3.0, "penalty": 1.0}],
    ids=["hard boundary", "discontinuity"],
)
def test_interrupt_with_late_stein_violation_is_bit_identical(schedule_interrupt, tmp_path, data):
    for seed in range(8):
        sample_model = functools.partial(
            call_without_warnings, srmc.sample, models.discontinuous_log_density, 1.0, data=data, seed=seed
        )
        expected = sample_model()
        path = tmp_path / f"{seed}.nc"
        schedule_interrupt("Sampling", 200)  # Before the first review, at draw 256.
        with limit_chunk_length_after_warmup(50):
            assert "interrupted" in models.get_problem_kinds(sample_model(checkpoint=path))
        assert_same_run(sample_model(checkpoint=path), expected)


def test_write_error_is_reported_and_draws_are_returned(path, monkeypatch):
    def raise_disk_full(path, *_):
        raise OSError(f"Cannot write {path}: No space left on device.")

    monkeypatch.setattr(netcdf, "write", raise_disk_full)
    fit = models.sample(checkpoint=path)
    assert models.get_problem_kinds(fit) == ["checkpoint"]
    assert "No space left" in fit.problems[0].message
    assert_bit_identical(fit.draws, models.sample().draws)
