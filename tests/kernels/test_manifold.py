"""The manifold kernels as samplers: invariance, complete runs, and invalid arguments."""

import gc
import weakref

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from compiled import jit
from kernels.test_invariance import HALF_WIDTH, build_tilted_density, compute_quadrature
from scipy import stats
from statistical_assertions import FALSE_POSITIVE_RATE, assert_mean, assert_within_mcse

import srmc
from srmc.kernels import Density
from srmc.kernels.manifold.geometry import PreparedMetric
from srmc.targets import Target

pytestmark = pytest.mark.usefixtures("fast_compilation")


def funnel(x):
    return -(x[0] ** 2) / 18 - jnp.sum(x[1:] ** 2 * jnp.exp(-x[0]) + x[0]) / 2


def run_chains(kernel, density, starts, step_count, rng):
    def run_chain(arguments):
        keys, start = arguments
        state = jax.tree.map(jnp.asarray, kernel.init(density.at(start)))
        return jax.lax.scan(lambda state, key: (kernel.step(key, state, density)[0], None), state, keys)[0].point

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), (len(starts), step_count))
    ends = np.asarray(jit(lambda rows: jax.lax.map(run_chain, rows))((keys, starts)).position)
    assert np.mean(ends != starts) > 0.7, "the identity kernel is also invariant"
    return ends


def compute_normal_p_value(kernel, rng):
    density = Density(lambda x: (-x @ x / 2, -x), prepared=PreparedMetric(lambda x: 1 + 3 * x**2))
    return stats.kstest(run_chains(kernel, density, rng.standard_normal((10_000, 1)), 6, rng)[:, 0], "norm").pvalue


@pytest.mark.usefixtures("use_float64")
class TestInvariance:
    @pytest.mark.parametrize("integrator", ["midpoint", "leapfrog"])
    def test_with_solver_failures(self, integrator, rng):
        assert compute_normal_p_value(srmc.RiemannHMC(step_size=1.0, integrator=integrator), rng) > FALSE_POSITIVE_RATE

    def test_rejects_a_kernel_without_the_determinant(self, rng, monkeypatch):
        monkeypatch.setattr("srmc.kernels.manifold.factors.Diagonal.compute_log_volume", lambda self: jnp.zeros(()))
        assert compute_normal_p_value(srmc.ManifoldMALA(step_size=1.0), rng) < FALSE_POSITIVE_RATE

    @pytest.mark.parametrize(
        ("kernel", "rule"), [(srmc.RiemannHMC(step_size=0.4), "default"), (srmc.ManifoldMALA(step_size=0.6), "shifted")]
    )
    def test_with_a_tilted_density_and_softabs(self, kernel, rule, rng):
        centers, weights = compute_quadrature(rule == "default")
        starts = rng.choice(centers, 4000, p=weights) + rng.uniform(-1, 1, (4000, 2)) * HALF_WIDTH / len(centers) ** 0.5
        ends = run_chains(kernel, build_tilted_density(rule), starts, 6, rng)
        assert_mean(np.c_[ends, ends**2], weights @ np.c_[centers, centers**2])


def test_the_defaults_sample_a_funnel_correctly(seed):
    lengths = {"chains": 2, "warmup": 150, "draws": 400}
    fit = models.call_without_warnings(srmc.sample, funnel, np.zeros(4), kernel=srmc.RiemannHMC(), seed=seed, **lengths)
    row = fit.summary().iloc[0]
    assert_within_mcse([row["mean"], row["sd"]], [row["mean_error"], row["sd_error"]], [0, 3], degrees_of_freedom=10)
    assert fit.draws[..., 0].min() < -4.5 and fit.draws[..., 0].max() > 4.5


def compute_fisher_metric(x, data):
    return jnp.array([1, 4, (x["scale"] + data["shape"]) / 2])


def test_a_user_metric_supports_repellence_and_resuming(seed, tmp_path):
    kernel = srmc.RiemannHMC(compute_fisher_metric)
    fit = models.sample(kernel=kernel, seed=seed)
    assert fit.result.repellence.is_repelled and not fit.problems
    table = fit.summary()
    assert_within_mcse(table["sd"], table["sd_error"] + 1e-6, models.SDS)

    fit.save(path := tmp_path / "run.nc")
    model_arguments = {"target": models.log_density, "data": models.DATA, "derived": models.compute_derived}
    with pytest.raises(srmc.InputError, match="your own `kernel`"):
        srmc.load(path, **model_arguments)
    models.assert_same_run(srmc.load(path, kernel=kernel, **model_arguments).extend(20), fit.extend(20))


def test_a_constant_metric_is_factorized_once_and_can_be_garbage_collected(rng):
    root = rng.normal(size=(4, 4))
    precision = root @ root.T + np.eye(4)
    model = srmc.Model(lambda x, data: -x @ data @ x / 2, np.zeros(4), precision)
    for metric in precision, lambda x, data: data:
        with jax.enable_x64(True):
            assert np.allclose(
                srmc.RiemannHMC(metric).prepare(Target.from_model(model)).constant.inverse @ precision, np.eye(4)
            )

    fit = models.call_without_warnings(
        srmc.sample, model, kernel=srmc.RiemannHMC(metric), repellence=None, dtype="float32", seed=0
    )
    assert_mean((fit.draws[:, ::5].reshape(-1, 4) @ np.linalg.cholesky(precision)) ** 2, 1)
    metric_reference = weakref.ref(metric)
    del fit, metric
    gc.collect()
    assert metric_reference() is None


def test_an_indefinite_metric_is_reported_as_divergences(seed):
    kernel = srmc.ManifoldMALA(lambda x: jnp.where(x < 1, 1.0, -1), simplified=True)
    fit = models.call_without_warnings(
        srmc.sample, models.standard_normal, 0.0, kernel=kernel, repellence=None, seed=seed
    )
    assert "divergences" in models.get_problem_kinds(fit)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("fisher", "a function"),
        (np.ones(2), "3 unconstrained coordinates"),
        (lambda x: 1.0, "shape"),
        (lambda x: {"x": x}, "one array"),
        (np.tri(3), "not symmetric"),
        (-np.eye(3), "positive definite"),
        (lambda x, y, z: x, "must be a function"),
    ],
)
def test_an_invalid_metric_raises_input_error(metric, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(models.standard_normal, np.zeros(3), kernel=srmc.RiemannHMC(metric))


def test_softabs_raises_above_its_maximum_dimension():
    with pytest.raises(srmc.InputError, match="limited to 500"):
        srmc.ManifoldMALA().prepare(Target.from_model(srmc.Model(models.standard_normal, np.zeros(501))))


@pytest.mark.parametrize(
    "arguments", [{"alpha": 0}, {"alpha": 1, "metric": [1]}, {"max_steps": 0}, {"integrator": "x"}]
)
def test_an_invalid_argument_raises_input_error(arguments):
    with pytest.raises(srmc.InputError, match=next(iter(arguments))):
        srmc.RiemannHMC(**arguments)
