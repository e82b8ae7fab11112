"""Prior and posterior predictions of a conjugate regression, through NumPyro and PyMC."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from statistical_assertions import assert_mean, assert_mean_of_draws

import srmc

X, Y = np.array([1.0, 2, 3]), np.array([0.5, 2.5, 2.9])
NEW_X, NEW_Y = np.array([-4.0, 10]), np.array([-3.0, 8])
PRECISION = 1 + X @ X
MEAN = X @ Y / PRECISION


def build_numpyro(x, y=None, name="slope", shape=()):
    def model():
        slope = numpyro.sample(name, dist.Normal().expand(shape))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("line", slope * x)), obs=y)

    return srmc.from_numpyro(model)


def build_pymc(x, y=None, name="slope", shape=()):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        pm.Normal("y", pm.Deterministic("line", pm.Normal(name, shape=shape) * x), observed=y)
        return srmc.from_pymc()


@pytest.fixture(scope="module", params=[build_numpyro, build_pymc])
def build_target(request):
    return request.param


@pytest.fixture(scope="module")
def fit(build_target):
    return srmc.sample(build_target(X, Y), seed=0)


def test_the_prior_predictive_has_the_exact_moments(build_target, seed):
    draws = srmc.prior_predictive(build_target(X, Y), draws=3001, seed=seed)
    assert {name: array.shape[2:] for name, array in draws.items()} == {"slope": (), "line": (3,), "y": (3,)}
    np.testing.assert_allclose(draws["line"], draws["slope"][..., None] * X)
    assert_mean(draws["y"][0] ** 2, 1 + X**2)
    assert_mean((draws["y"] - draws["line"])[0] ** 2, 1)
    np.testing.assert_array_equal(srmc.prior_predictive(build_target(X, Y), draws=3001, seed=seed)["y"], draws["y"])


@pytest.mark.parametrize("y", [None, NEW_Y], ids=["omitted", "given"])
def test_predictions_for_new_rows_have_the_exact_moments(build_target, fit, y, seed):
    deviations = fit.posterior_predictive(seed, target=build_target(NEW_X, y))["y"] - MEAN * NEW_X
    assert_mean_of_draws(deviations, 0)
    assert_mean_of_draws(deviations**2, 1 + NEW_X**2 / PRECISION)


def test_a_loaded_fit_has_the_log_likelihood_of_old_and_new_rows(build_target, fit, tmp_path):
    fit.save(tmp_path / "run.nc")
    loaded, slope = srmc.load(tmp_path / "run.nc"), fit.draws["slope"][..., None]
    np.testing.assert_allclose(loaded.log_likelihood()["y"], stats.norm.logpdf(Y, slope * X))
    actual = loaded.log_likelihood(target=build_target(NEW_X, NEW_Y))["y"]
    np.testing.assert_allclose(actual, stats.norm.logpdf(NEW_Y, slope * NEW_X))


def test_another_model_is_refused(build_target, fit):
    with pytest.raises(srmc.InputError, match="no draws of renamed"):
        fit.posterior_predictive(target=build_target(NEW_X, NEW_Y, name="renamed"))
    with pytest.raises(srmc.InputError, match=r"slope has shape \(\) in the fit and \(2,\) in target"):
        fit.posterior_predictive(target=build_target(NEW_X, NEW_Y, shape=(2,)))
    with pytest.raises(srmc.InputError, match="observed variables"):
        fit.log_likelihood(target=build_target(NEW_X))


def test_arviz_takes_the_fit_and_the_report_has_its_loo(fit, tmp_path):
    import arviz

    data = fit.to_arviz(posterior_predictive=True, seed=0)
    assert data.posterior_predictive["y"].shape == (*fit.draws["slope"].shape, 3)
    fit.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert f"± {arviz.loo(data).se:.1f}, with" in page
    assert "<code>arviz.loo</code>" in page
    assert "replicates from the posterior predictive" in page


def test_old_rows_are_not_silent_after_set_data(seed):
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        x = pm.Data("x", X)
        pm.Normal("y", pm.Normal("slope", dims="group").sum() * x, observed=Y, shape=x.shape)
        fit = srmc.sample(target := srmc.from_pymc(), seed=seed)
        pm.set_data({"x": NEW_X})
    for call in fit.posterior_predictive, fit.log_likelihood, lambda: srmc.prior_predictive(target):
        with pytest.warns(UserWarning, match="data x has changed"):
            assert call()["y"].shape[2] == len(X)
    assert fit.posterior_predictive(target=srmc.from_pymc(model))["y"].shape[2] == len(NEW_X)
    with pytest.raises(srmc.InputError, match="fails on the data of target"):
        fit.log_likelihood(target=srmc.from_pymc(model))


def test_an_ordered_prior_is_sampled_in_order(seed):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        cuts = pm.Normal("cuts", transform=pm.distributions.transforms.ordered, initval=[-1, 1], shape=2)
        pm.Normal("y", cuts[1], observed=0.0)
        draws = srmc.prior_predictive(srmc.from_pymc(), seed=seed)
    assert_mean_of_draws(draws["cuts"], np.array([-1, 1]) / np.sqrt(np.pi))


def test_priors_without_draws_are_refused():
    def model():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))), obs=1
        )

    with pytest.raises(srmc.InputError, match="improper"):
        srmc.prior_predictive(srmc.from_numpyro(model), seed=0)
    with pytest.raises(srmc.InputError, match="prior from its likelihood"):
        srmc.prior_predictive(lambda x: -(x**2))
