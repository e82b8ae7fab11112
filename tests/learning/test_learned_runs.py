import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from models import call_without_warnings, create_random_map, get_problem_kinds
from scipy import stats
from statistical_assertions import assert_mean_of_draws, assert_within_mcse

import srmc
from srmc.adaptation import map_learning
from srmc.learning import map_fit
from srmc.storage import checkpoints
from srmc.targets import Model, Target

pytestmark = pytest.mark.usefixtures("fast_compilation")

FUNNEL_INIT = {"log_variance": 0.0, "x": np.zeros(9)}


def compute_funnel(p):
    return -(p["log_variance"] ** 2) / 18 - jnp.sum(p["x"] ** 2 * jnp.exp(-p["log_variance"]) + p["log_variance"]) / 2


def sample_funnel(**options):
    return call_without_warnings(srmc.sample, compute_funnel, FUNNEL_INIT, seed=0, **options)


@pytest.fixture(scope="module")
def fit():
    return sample_funnel()


def test_a_funnel_has_the_right_moments_and_neck(fit):
    row = fit.summary().loc["log_variance"]
    assert_within_mcse(row[["mean", "sd"]].to_numpy(float), row[["mean_error", "sd_error"]].to_numpy(float), [0, 3])
    assert_mean_of_draws(fit.draws["log_variance"] < stats.norm(0, 3).ppf(0.01), 0.01)
    assert set(get_problem_kinds(fit)) <= {"heavy_tails"}  # Those of x are log-normal.
    assert "x scales with log_variance" in fit.verdict


def test_a_saved_run_holds_its_map(fit, tmp_path):
    fit.save(path := tmp_path / "fit.nc")
    loaded = srmc.load(path, target=compute_funnel)
    jax.tree.map(
        np.testing.assert_array_equal, *(call_without_warnings(each.extend, 20).draws for each in (loaded, fit))
    )
    assert pickle.loads(pickle.dumps(fit)).summary().equals(fit.summary())


def test_tuning_inherits_the_map(fit):
    tuned = sample_funnel(tuning=fit)
    jax.tree.map(np.testing.assert_array_equal, tuned.result.transform, fit.result.transform)


def test_a_checkpoint_after_a_fit_resumes_exactly(fit, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "MIN_SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(checkpoints, "MAX_SAVING_TIME_FRACTION", np.inf)
        patch.setattr(map_learning.MapLearning, "_has_generalized", interrupt)
        sample_funnel(checkpoint=tmp_path / "checkpoint.nc")
    assert (tmp_path / "checkpoint.nc").exists()
    jax.tree.map(np.testing.assert_array_equal, sample_funnel(checkpoint=tmp_path / "checkpoint.nc").draws, fit.draws)


def test_a_normal_target_gets_no_map_and_the_same_draws():
    fits = [srmc.sample(lambda x: -x @ x / 2, np.zeros(3), reparameterize=flag, seed=0) for flag in (True, False)]
    assert fits[0].result.transform is None
    np.testing.assert_array_equal(fits[0].draws, fits[1].draws)


@pytest.mark.parametrize("is_forced", [True, False])
def test_a_bad_map_leaves_the_target_invariant_and_is_discarded(is_forced, monkeypatch):
    transform = create_random_map(np.random.default_rng(0), 3)
    transform = transform._replace(coefficients=(3 if is_forced else 6) * transform.coefficients)
    monkeypatch.setattr(map_fit, "learn_map", lambda *_: transform)
    monkeypatch.setattr(map_learning, "_measure_nonlinearity", lambda *_: np.inf)
    for name in ["MAX_COST_RATIO", "MAX_MIXING_COST_RATIO"] * is_forced:
        monkeypatch.setattr(map_learning, name, np.inf)
    fit = call_without_warnings(srmc.sample, lambda x: -x @ x / 2, np.zeros(3), draws=4000, seed=0)
    assert (fit.result.transform is not None) == is_forced
    assert_mean_of_draws(np.dstack([fit.draws, fit.draws**2]), [0, 0, 0, 1, 1, 1])
    np.testing.assert_allclose(fit.unconstrained, (fit.draws, -fit.draws), atol=1e-9)
    np.testing.assert_allclose(fit.stats["log_density"], -np.square(fit.draws).sum(2) / 2, atol=1e-9)


def compute_funnel_and_mode(p, data):
    funnel = norm.logpdf(p["v"]) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()
    mode = norm.logpdf(p["v"], data["v"]) + norm.logpdf(p["x"], data["x"]).sum()
    return jnp.logaddexp(np.log(0.7) + funnel, np.log(0.3) + mode)


def sample_funnel_and_mode(v, x, **options):
    init, data = {"v": 0.0, "x": np.zeros(3)}, {"v": v, "x": x}
    return call_without_warnings(srmc.sample, compute_funnel_and_mode, init, data=data, **options)


@pytest.mark.parametrize("location", [(7.0, 0.0), (0.0, 12.0)])
def test_a_map_does_not_hide_another_mode(location, seed):
    kinds = get_problem_kinds(sample_funnel_and_mode(*location, seed=seed))
    assert {"missed_mode", "disagreement"} & set(kinds)


def test_an_inherited_map_is_dropped_where_it_cannot_be_used(fit):
    assert sample_funnel(tuning=fit, reparameterize=False, draws=10, warmup=20).result.transform is None


def test_an_inherited_map_is_refitted_to_another_target(fit):
    shifted = call_without_warnings(
        srmc.sample, lambda p: compute_funnel(p | {"x": p["x"] - 1}), FUNNEL_INIT, tuning=fit, seed=0
    )
    assert set(get_problem_kinds(shifted)) <= {"heavy_tails"}
    assert_mean_of_draws(shifted.draws["log_variance"] < stats.norm(0, 3).ppf(0.05), 0.05)


def test_a_centered_hierarchy_has_the_mass_of_its_neck(seed):
    y, errors = np.array([2.8, 0.8, -0.3, 0.7, -0.1, 0.1]), np.array([1.5, 1.0, 1.6, 1.1, 0.9, 1.1])

    def log_density(p):
        prior = norm.logpdf(p["mean"], 0, 5) + norm.logpdf(p["sd"]) + norm.logpdf(p["a"], p["mean"], p["sd"]).sum()
        return prior + norm.logpdf(y, p["a"], errors).sum()

    fit = srmc.sample(log_density, {"a": y, "mean": 0.0, "sd": 1.0}, support={"sd": srmc.positive}, seed=seed)
    grid = np.arange(0.005, 5, 0.01)
    weights = stats.norm.pdf(grid) * [
        stats.multivariate_normal.pdf(y, cov=25 + np.diag(errors**2 + sd**2)) for sd in grid
    ]
    assert_mean_of_draws(fit.draws["sd"] < 0.02, weights[:2].sum() / weights.sum())
    assert "a scales with sd" in fit.verdict


def test_a_map_serves_float32_a_discrete_parameter_and_a_while_loop(seed):
    def log_density(p):
        doubled = jax.lax.while_loop(lambda pair: pair[0] < 1, lambda pair: (pair[0] + 1, 2 * pair[1]), (0, p["v"]))[1]
        return norm.logpdf(p["v"]) + norm.logpdf(p["x"], 0, jnp.exp(doubled / 2)).sum() + p["flag"]

    init = {"v": 0.0, "x": np.zeros(4), "flag": 0}
    fit = call_without_warnings(
        srmc.sample, log_density, init, support={"flag": srmc.binary}, dtype="float32", seed=seed
    )
    assert fit.result.transform is not None
    assert_mean_of_draws(
        np.dstack([fit.draws["v"], fit.draws["v"] ** 2, fit.draws["flag"]]), [0, 1, 1 / (1 + np.exp(-1))]
    )


def test_a_callback_may_raise_at_the_points_that_only_the_fit_visits(seed):
    def compute_value_and_gradient(x):
        if abs(x[0]) > 6.5:
            raise OverflowError
        precision = np.exp(-2 * x[0])
        squares = precision * x[1:] @ x[1:]
        return -(x[0] ** 2 + squares) / 2 - 4 * x[0], np.r_[squares - x[0] - 4, -precision * x[1:]]

    target = Target.from_model(Model(srmc.from_callable(compute_value_and_gradient, gradient=True), np.zeros(5)))
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(192, 5))
    assert map_fit.learn_map(target, np.c_[z[:, 0], np.exp(z[:, :1]) * z[:, 1:]], rng).misfit < 0.01
