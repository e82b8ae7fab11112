"""One model with a closed-form posterior, written in NumPyro and in PyMC."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from scipy import stats
from statistical_assertions import assert_mean, assert_within_mcse

import srmc
from srmc.targets import Target
from srmc.targets.conditionals import check_conditionals, derive_conditionals
from srmc.targets.initialization import find_initial_positions

Y, W = np.array([0.5, -1.0, 2.0]), 5.2
BONUS_PROBABILITIES = np.array([0.8, 0.15, 0.05])
DAYS = np.datetime64("2024-02-28") + np.arange(3)
# The posterior weights by `die` (3 to 6) and `bonus` (0 to 2).
POSTERIOR_WEIGHTS = stats.norm.pdf(W, np.arange(3, 7)[:, None] + np.arange(3)) * BONUS_PROBABILITIES / 4
EXACT_MEANS = {
    "a": 0.5,
    "b": 0.25,
    "mu": Y / 2,
    "die": np.average(np.arange(3, 7), weights=POSTERIOR_WEIGHTS.sum(1)),
    "bonus": np.average(np.arange(3), weights=POSTERIOR_WEIGHTS.sum(0)),
    "twice": Y,
}


def build_numpyro_model(y=Y):
    def model(y, w):
        numpyro.sample("b", dist.Uniform(0, 1 - numpyro.sample("a", dist.Uniform(0, 1))))
        with numpyro.plate("day", len(np.unique(y))):
            mu = numpyro.sample("mu", dist.Normal())
            numpyro.deterministic("twice", 2 * mu)
            numpyro.sample("y", dist.Normal(mu), obs=y)
        total = numpyro.sample("die", dist.DiscreteUniform(3, 6)) + numpyro.sample(
            "bonus", dist.Categorical(BONUS_PROBABILITIES)
        )
        numpyro.sample("w", dist.Normal(total), obs=w)

    return replace(srmc.from_numpyro(model, y, w=W), coords={"day": DAYS})


def build_pymc_model(y=Y):
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"day": DAYS}):
        pm.Uniform("b", 0, 1 - pm.Uniform("a", 0, 1))
        mu = pm.Normal("mu", dims="day")
        pm.Deterministic("twice", 2 * mu, dims="day")
        pm.Normal("y", mu, observed=pm.Data("y_data", y, dims="day"), dims="day")
        pm.Normal("w", pm.DiscreteUniform("die", 3, 6) + pm.Categorical("bonus", BONUS_PROBABILITIES), observed=W)
        return srmc.from_pymc()


@pytest.fixture(scope="module", params=[build_numpyro_model, build_pymc_model])
def build_model(request):
    return request.param


@pytest.fixture(scope="module")
def model(build_model):
    return build_model()


def compute_sum(x):
    return {"sum": x["twice"].sum()}


@pytest.fixture(scope="module")
def fit(model, seed):
    return srmc.sample(model, derived=compute_sum, seed=seed)


def test_supports_discrete_values_and_deterministics_are_converted(fit):
    value, error = fit.estimate()
    for name, expected in (EXACT_MEANS | {"sum": Y.sum()}).items():
        assert_within_mcse(value[name], error[name] + 1e-9, expected)
    assert np.unique(fit.draws["die"]).tolist() == [3, 4, 5, 6]
    assert fit.draws["die"].dtype.kind == "i"
    assert np.all(fit.draws["a"] + fit.draws["b"] < 1)
    assert not jax.config.jax_enable_x64


def test_pointwise_log_likelihoods(fit):
    actual, x = fit.log_likelihood(), fit.draws
    assert actual.keys() == {"y", "w"}
    np.testing.assert_allclose(actual["y"], stats.norm.logpdf(Y, x["mu"]))
    np.testing.assert_allclose(actual["w"], stats.norm.logpdf(W, x["die"] + x["bonus"]))


def test_predictions_have_independent_noise(fit, seed):
    actual, x = fit.posterior_predictive(seed=seed), fit.draws
    noise = np.c_[(actual["y"] - x["mu"]).reshape(-1, 3), (actual["w"] - x["die"] - x["bonus"]).ravel()]
    assert_mean(noise[:, :, None] * noise[:, None], np.eye(4))
    assert_mean(noise[1:] * noise[:-1], 0)


def test_predictions_are_reproducible_from_the_seed(fit, model, seed):
    draws = {name: fit.draws[name][:, :5] for name in model.init}
    np.testing.assert_array_equal(model.predict(draws, seed)["y"], model.predict(draws, seed)["y"])


def test_prior_draws_follow_the_prior_density(model, use_float64, seed):
    keys = jax.random.split(jax.random.key(seed), 2000)
    x = jax.lax.map(model.reference.sample, keys)
    assert_mean(np.c_[x["a"], x["b"], x["mu"], x["die"], x["bonus"]], [0.5, 0.25, 0, 0, 0, 4.5, 0.25])
    first_draw = jax.tree.map(lambda array: np.asarray(array[0]), x)
    expected = stats.norm.logpdf(first_draw["mu"]).sum() + np.log(
        BONUS_PROBABILITIES[int(first_draw["bonus"])] / 4 / (1 - first_draw["a"])
    )
    assert jax.jit(model.reference.log_prob)(first_draw) == pytest.approx(expected)


def test_init_may_name_some_parameters(model):
    assert srmc.Model.from_arguments(model, init={"a": 0.1}).init == {**model.init, "a": 0.1}
    with pytest.raises(srmc.InputError, match="starts names 'twice'"):
        srmc.sample(model, starts={name: value[None] for name, value in (model.init | {"twice": Y}).items()})


def test_different_data_gives_the_same_program(build_model, model):
    assert Target.from_model(build_model(Y + 1)).log_density.graph == Target.from_model(model).log_density.graph


def test_labels_and_mcse_are_exported_with_the_draws(fit, model, tmp_path):
    fit.save(path := tmp_path / "run.nc")
    with xarray.open_datatree(path, engine="h5netcdf") as stored:
        for tree in stored, fit.to_datatree(), srmc.load(path).to_datatree():
            assert tree["posterior/twice"].dims == ("chain", "draw", "day")
            np.testing.assert_array_equal(tree["observed_data/y"].sel(day="2024-02-29"), Y[1])
            np.testing.assert_array_equal(tree["estimates/b"], fit.summary().loc["b"])
            assert tree["estimates/b"].sel(statistic="mean_error") == fit.summary().loc["b", "mean_error"]
        np.testing.assert_array_equal(stored["log_likelihood/y"], fit.log_likelihood()["y"])
    with pytest.raises(srmc.InputError, match="target="):
        srmc.load(path).posterior_predictive()
    extended = srmc.load(path, target=model, derived=compute_sum).extend(10)
    np.testing.assert_array_equal(extended.log_likelihood()["y"][:, :1000], fit.log_likelihood()["y"])


@pytest.mark.filterwarnings("ignore")
def test_arviz_accepts_the_datatree(fit):
    arviz = pytest.importorskip("arviz")
    pytest.importorskip("matplotlib").use("agg")
    tree = fit.to_datatree(posterior_predictive=True, seed=0)
    tree = arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
    assert tree["posterior_predictive"]["y"].dims == ("chain", "draw", "day")
    assert arviz.summary(tree, var_names="b")["mean"].item() == pytest.approx(fit.draws["b"].mean(), abs=0.01)
    assert arviz.plot_trace(tree, var_names="a") is not None
    # The leave-one-out density is the prior predictive. Importance sampling has a high variance here.
    loo = arviz.loo(tree, var_name="y")
    elpd = loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd
    assert elpd == pytest.approx(stats.norm.logpdf(Y, 0, 2**0.5).sum(), abs=1)


def build_numpyro_counts(label_count):
    def model():
        numpyro.sample("successes", dist.Binomial(numpyro.sample("n", dist.Poisson(20.0)), 0.4), obs=9)
        trials = numpyro.sample("k", dist.Geometric(0.2)) + numpyro.sample("m", dist.NegativeBinomial2(3.0, 2.0))
        numpyro.sample("none", dist.Bernoulli(0.5**trials), obs=1)
        if label_count:
            z = numpyro.sample("z", dist.Categorical(BONUS_PROBABILITIES).expand([label_count]))
            numpyro.sample("y", dist.Normal(0, jnp.arange(1.0, 4)[z]), obs=np.ones(label_count))

    return srmc.from_numpyro(model)


def build_pymc_counts(label_count):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        pm.Binomial("successes", pm.Poisson("n", 20), 0.4, observed=9)
        pm.Bernoulli("none", 0.5 ** (pm.Geometric("k", 0.2) - 1 + pm.NegativeBinomial("m", 3, 2)), observed=1)
        if label_count:
            z = pm.Categorical("z", BONUS_PROBABILITIES, shape=label_count)
            pm.Normal("y", 0, pm.HalfNormal("sd", shape=3)[z], observed=np.ones(label_count))
        return srmc.from_pymc()


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("build_counts, lowest_k", [(build_numpyro_counts, 0), (build_pymc_counts, 1)])
def test_latent_counts_match_their_exact_posteriors(build_counts, lowest_k, seed):
    """Given the data, n - 9 is Poisson(12), and the other two keep their families."""
    summary = srmc.sample(build_counts(0), seed=seed).summary().loc[["n", "k", "m"]]
    exact = [stats.poisson(12, 9), stats.geom(0.6, lowest_k - 1), stats.nbinom(2, 0.7)]
    assert_within_mcse(summary["mean"], summary["mean_error"], np.array([each.mean() for each in exact]))
    assert_within_mcse(summary["sd"], summary["sd_error"], np.array([each.std() for each in exact]))


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("build_counts", [build_numpyro_counts, build_pymc_counts])
def test_the_labels_of_a_mixture_have_derived_conditionals(build_counts, rng):
    target = Target.from_model(build_counts(30))
    position = find_initial_positions(target, target.initial_position[None], True, rng)[0]
    check_conditionals(target, "z", jax.device_get(derive_conditionals(target, "z")), position, rng)
