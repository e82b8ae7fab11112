import contextlib
import operator
import os

# With more cores the default number of chains would differ. srmc reads this when it is imported.
os.environ["SRMC_MAX_CORES"] = "2"

import jax
import models
import numpy as np
import pytest
from hypothesis import settings
from unoptimized import compile_optimized, compile_unoptimized

from srmc.engine import loop
from srmc.runtime import compilation
from srmc.tracing.fusion import call_fused

# Compilation dominates the suite's run time. Subprocesses inherit the environment variable.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None, max_examples=15)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption(
        "--seed", type=int, default=0, help="the seed of the statistical tests; they must pass for any value"
    )


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    """Keep compiled programs out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SRMC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def fast_compilation():
    """For a module whose run time is mostly compilation: it skips optimization and fusion. It must not use `fit`.

    Rounding depends on the optimization level, so the module shares no compiled program with other modules.
    """
    compilation._programs.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", compile_unoptimized)
        patch.setattr(loop, "call_fused", operator.call)
        yield
    compilation._programs.clear()


@pytest.fixture
def optimized_compilation(monkeypatch):
    """Suspend `fast_compilation`, for a test whose run time is mostly sampling."""
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_optimized)
    monkeypatch.setattr(loop, "call_fused", call_fused)


@pytest.fixture(scope="session")
def seed(request):
    return request.config.getoption("--seed")


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def use_float64():
    """Enable float64, for tests that call internal functions directly."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def fit(seed):
    """One default run of the shared model. Tests must not modify it."""
    return models.sample(seed=seed)


@pytest.fixture
def limit_file_size():
    """Return a context manager that limits the size of written files to `max_bytes`."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limit_size(max_bytes):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    return limit_size
