"""The sampling features, on a Poisson regression with 10 weights."""

import json
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import srmc

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
INITIAL_POSITION = np.zeros(10)
MAX_BASELINE_CALL_COUNT = 20_000  # The time of further calls is extrapolated.
MODEL_SOURCE = """
import jax.numpy as jnp
init = jnp.zeros(10)
def log_density(w, data):
    return (data["y"] * (data["X"] @ w) - jnp.exp(data["X"] @ w)).sum() - w @ w / 2
"""


def get_temporary_path(name):
    return Path(TEMPORARY_DIRECTORY.name) / name


@cache
def simulate_data(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(0, 0.3, (row_count, 10))
    return {"X": X, "y": 1.0 * rng.poisson(np.exp(X @ rng.normal(size=10)))}


def log_density(w, data, xp=jnp):
    log_rates = data["X"] @ w
    return (data["y"] * log_rates - xp.exp(log_rates)).sum() - w @ w / 2


def compute_fisher_metric(w, data):
    return data["X"].T * jnp.exp(data["X"] @ w) @ data["X"] + jnp.eye(10)


def sample(row_count, **settings):
    return srmc.sample(log_density, INITIAL_POSITION, data=simulate_data(row_count), seed=0, **settings)


def sample_with_checkpoint(row_count):
    get_temporary_path("checkpoint.nc").unlink(missing_ok=True)
    return sample(row_count, checkpoint=get_temporary_path("checkpoint.nc"))


def sample_from_numpyro(row_count):
    import numpyro
    import numpyro.distributions as dist

    def model(X, y):
        w = numpyro.sample("w", dist.Normal().expand([10]))
        numpyro.sample("y", dist.Poisson(jnp.exp(X @ w)), obs=y)

    return srmc.sample(srmc.from_numpyro(model, **simulate_data(row_count)), seed=0)


def sample_from_pymc(row_count):
    import pymc

    data = simulate_data(row_count)
    with pymc.Model():
        weights = pymc.Normal("w", shape=10)
        pymc.Poisson("y", pymc.math.exp(data["X"] @ weights), observed=data["y"])
        return srmc.sample(srmc.from_pymc(), seed=0)


def build_numpy_density(row_count):
    return partial(log_density, data=simulate_data(row_count), xp=np)


def build_numpy_value_and_gradient(row_count):
    data = simulate_data(row_count)
    return lambda w: (log_density(w, data, np), (data["y"] - np.exp(data["X"] @ w)) @ data["X"] - w)


def build_torch_density(row_count):
    import torch

    data = {name: torch.tensor(array) for name, array in simulate_data(row_count).items()}
    return partial(log_density, data=data, xp=torch)


def build_torch_gradient(row_count):
    import torch

    function = build_torch_density(row_count)
    return lambda w: torch.autograd.grad(function(w := torch.tensor(w, requires_grad=True)), w)


def sample_from_cli(row_count):
    model_path = get_temporary_path("model.py")
    model_path.write_text(MODEL_SOURCE)
    data_path = get_temporary_path("data.json")
    data_path.write_text(json.dumps({name: array.tolist() for name, array in simulate_data(row_count).items()}))
    run_python("-m", "srmc", "sample", model_path, "--data", data_path, "--seed", "0")


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)


@partial(jax.jit, static_argnums=0)
def _call_repeatedly(function, data, call_count):
    return jax.lax.fori_loop(0, call_count, lambda _, w: w + 1e-9 * function(w, data), INITIAL_POSITION)


def build_loop_baseline(function):
    """Return a baseline that calls `function` once per gradient of the run, divided between two cores."""

    def run_baseline(row_count, result):
        with jax.enable_x64(True):
            call_count = min(result.gradients // 2, MAX_BASELINE_CALL_COUNT)
            _call_repeatedly(function, simulate_data(row_count), call_count).block_until_ready()
        return result.gradients / 2 / call_count

    return run_baseline


def build_callback_feature(adapt, build_function, build_baseline_function=None, kernel=None):
    """Return the feature for a function outside JAX. Its baseline makes the same number of calls from Python."""

    def run_baseline(row_count, result):
        function = (build_baseline_function or build_function)(row_count)
        call_count = min(result.gradients, MAX_BASELINE_CALL_COUNT)
        for _ in range(call_count):
            function(INITIAL_POSITION)
        return result.gradients / call_count

    return (
        lambda row_count: srmc.sample(adapt(build_function(row_count)), INITIAL_POSITION, kernel=kernel, seed=0),
        DEFAULT_SIZE,
        ("Calls only", run_baseline),
    )


def build_sample_feature(**settings):
    return partial(sample, **settings), DEFAULT_SIZE, GRADIENT_BASELINE


DEFAULT_SIZE, SMALL_SIZE = (300, "rows"), (100, "rows")
GRADIENT_BASELINE = "Gradients only", build_loop_baseline(jax.grad(log_density))
METRIC_BASELINE = (
    "One metric per gradient",
    build_loop_baseline(lambda w, data: jnp.linalg.cholesky(compute_fisher_metric(w, data))[-1]),
)
IMPORT_BASELINE = "Importing JAX", lambda *_: run_python("-c", "import jax")
FEATURES = {
    "`sample`": build_sample_feature(),
    "`NUTS`": build_sample_feature(kernel=srmc.NUTS()),
    "`MALA`": build_sample_feature(kernel=srmc.MALA()),
    "`Repellence.published`": build_sample_feature(repellence=srmc.Repellence.published(0.1, gain=0.01)),
    "`track=`": build_sample_feature(track=jnp.square),
    "`until=`": build_sample_feature(until=srmc.Precision(0.01, of=("q95",))),
    "`checkpoint=`": (sample_with_checkpoint, DEFAULT_SIZE, GRADIENT_BASELINE),
    "`from_numpyro`": (sample_from_numpyro, DEFAULT_SIZE, GRADIENT_BASELINE),
    "`from_pymc`": (sample_from_pymc, DEFAULT_SIZE, GRADIENT_BASELINE),
    "`from_callable`": build_callback_feature(
        partial(srmc.from_callable, gradient=True), build_numpy_value_and_gradient
    ),
    "`from_callable`, `Slice`": build_callback_feature(srmc.from_callable, build_numpy_density, kernel=srmc.Slice()),
    "`from_torch`": build_callback_feature(srmc.from_torch, build_torch_density, build_torch_gradient),
    "`srmc sample`": (sample_from_cli, DEFAULT_SIZE, IMPORT_BASELINE),
    "`ManifoldMALA`": (
        partial(sample, kernel=srmc.ManifoldMALA(compute_fisher_metric, simplified=True)),
        DEFAULT_SIZE,
        METRIC_BASELINE,
    ),
    "`RiemannHMC`": (
        partial(sample, kernel=srmc.RiemannHMC(compute_fisher_metric), draws=200),
        SMALL_SIZE,
        METRIC_BASELINE,
    ),
    "`ParallelTempering`": (partial(sample, tempering=srmc.ParallelTempering(rungs=18)), SMALL_SIZE, GRADIENT_BASELINE),
    "`TemperedTransitions`": (
        partial(sample, tempering=srmc.TemperedTransitions(rungs=18, steps=64), draws=200),
        SMALL_SIZE,
        GRADIENT_BASELINE,
    ),
    "`anneal`": (
        lambda n: srmc.anneal(log_density, INITIAL_POSITION, data=simulate_data(n), steps=256, seed=0),
        SMALL_SIZE,
        GRADIENT_BASELINE,
    ),
    "`Gibbs`, binary weights": build_sample_feature(support=srmc.binary, kernel=srmc.Gibbs()),
    "`GWG`, binary weights": build_sample_feature(support=srmc.binary, kernel=srmc.GWG()),
}
