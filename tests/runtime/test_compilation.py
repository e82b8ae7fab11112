import os
from collections import OrderedDict
from pathlib import Path

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest

import srmc
from srmc.codegen import program
from srmc.runtime import compilation
from srmc.runtime.devices import get_default_device
from srmc.runtime.threads import parallel_map
from srmc.targets import Target


@pytest.fixture
def compilation_events(monkeypatch):
    """A list that gains one entry per compilation, by XLA or by LLVM."""
    events, build = [], program.build_object_code
    monkeypatch.setattr(program, "build_object_code", lambda module: events.append("llvm") or build(module))

    def record_event(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_fits_with_new_data_seeds_and_lengths_compile_once(compilation_events):
    def run_fit(index):
        data = {"y": np.full(7, float(index)), "sd": 1.0 + index}
        result = models.call_without_warnings(
            srmc.sample,
            lambda x, data: -0.5 * jnp.sum(((x - data["y"]) / data["sd"]) ** 2),
            index,
            data=data,
            draws=50 + index,
            seed=index,
        )
        assert result.estimate().value == pytest.approx(index, abs=1e-5)

    run_fit(0)
    assert compilation_events
    compilation_events.clear()
    for index in range(1, 100, 7):
        run_fit(index)
    assert not compilation_events


def test_a_new_python_function_reuses_the_program_and_keeps_its_own_results_and_errors(compilation_events):
    def run_fit(mean, max_call_count=np.inf):
        calls = []

        def evaluate(x):
            calls.append(x)
            if len(calls) > max_call_count:
                raise ZeroDivisionError(mean)
            return -((x - mean) ** 2) / 2, mean - x

        return models.call_without_warnings(srmc.sample, srmc.from_callable(evaluate, gradient=True), 0.0, draws=100)

    run_fit(1.0)
    compilation_events.clear()
    with pytest.raises(ZeroDivisionError, match="2"):
        run_fit(2.0, max_call_count=100)
    assert run_fit(3.0).estimate().value == pytest.approx(3, abs=1e-5)
    assert not compilation_events


def test_a_shared_program_leaves_the_exception_of_another_function_alone():
    first, second = (Target.from_model(srmc.Model(srmc.from_callable(np.sum), np.zeros(17))) for _ in range(2))
    first.evaluate(np.ones((1, 17)))
    callback = first.log_density.graph.host_callbacks[0]
    callback.error = error = ValueError()  # As if another thread's call had not yet returned.
    assert second.evaluate(np.ones((1, 17)))[0] == 17
    assert callback.error is error


def test_the_programs_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(compilation, "_programs", OrderedDict())
    monkeypatch.setattr(compilation, "MAX_PROGRAMS_IN_MEMORY", 2)
    for size in range(1, 5):
        ones = np.ones(size, "float32")
        assert compilation.compile_cached(jnp.sum, (), ones)(ones) == size
    assert len(compilation._programs) == 2


def test_programs_are_written_to_the_cache_directory(fit):
    assert any(Path(os.environ["SRMC_CACHE_DIR"]).rglob("*-cache"))


def test_compilation_succeeds_if_the_cache_directory_cannot_be_created(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SRMC_CACHE_DIR", str(tmp_path / "file"))
    one = np.float32(1)
    assert compilation.compile_cached(lambda x: x + 41, (), one)(one) == 42


def test_every_program_is_compiled_for_the_default_device(monkeypatch):
    monkeypatch.setattr(compilation, "_programs", OrderedDict())
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        models.call_without_warnings(srmc.sample, models.standard_normal, 0.0, draws=10, seed=0)
        assert parallel_map(lambda _: get_default_device(), range(2)) == [cpu, cpu]
    assert {key[-1] for key in compilation._programs} == {cpu}
