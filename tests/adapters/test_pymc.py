import os
import sys

import jax
import numpy as np
import pytest
from models import call_without_warnings
from scipy import special, stats
from statistical_assertions import assert_mean

import srmc
from srmc.targets import Target

pm = pytest.importorskip("pymc")
pytensor = pytest.importorskip("pytensor")


@pytest.fixture(autouse=True)
def disable_c_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def test_the_log_density_matches_pymc(rng):
    with pm.Model(coords={"team": "abc"}) as model:
        cholesky_factor, *_ = pm.LKJCholeskyCov("cholesky_factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        cutpoints = pm.Normal("cutpoints", transform=pm.distributions.transforms.ordered, initval=[-1, 1], shape=2)
        skill = pm.ZeroSumNormal("skill", dims="team")
        low = pm.TruncatedNormal("low", lower=cutpoints[0])
        pm.Potential("tilt", pm.Dirichlet("proportions", np.ones(3)) @ skill)
        with pytest.warns(match="missing"):
            pm.MvNormal("y", cutpoints + low, chol=cholesky_factor, observed=np.array([[0.5, np.nan], [1, 2]]))
    converted = srmc.from_pymc(model)
    target, logp = Target.from_model(converted), model.compile_logp()
    positions = rng.normal(size=(3, target.schema.dimension))
    names = {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}
    expected = [
        logp({names[name]: value for name, value in target.schema.unconstrained_layout.split(row).items()})
        for row in positions
    ]
    np.testing.assert_allclose(target.evaluate(positions)[0], expected)
    assert converted.reference is None, "PyMC's draws of an ordered prior are not ordered"


def test_a_parameter_out_of_range_has_zero_density():
    with pm.Model():
        pm.Bernoulli("y", pm.Normal("p", 0.5), observed=1)
        values = Target.from_model(srmc.from_pymc()).evaluate(np.array([[0.5], [1.5]]))[0]
    assert values == pytest.approx([np.log(0.5 / np.sqrt(2 * np.pi)), -np.inf])


def test_discrete_ranges_and_missing_counts():
    with pm.Model(), pytest.warns(match="missing"):
        pm.Bernoulli("binary", 0.5)
        count = (
            pm.Truncated("count", pm.Poisson.dist(3), lower=2, upper=9) + pm.Binomial("successes", [2, 5], 0.5).sum()
        )
        pm.Poisson("y", count, observed=np.ma.masked_array([3, 0], [False, True]))
        converted = srmc.from_pymc()
    ranges = {name: (support.low, support.level_count) for name, support in converted.support.items()}
    assert ranges == {"binary": (0, 2), "count": (2, 8), "successes": (0, 6)}
    predictions = converted.predict({name: value[None, None] for name, value in converted.init.items()}, 0)
    assert predictions["y"].shape == (1, 1, 2)
    assert predictions["y"][0, 0, 1] == predictions["y_unobserved"].item()


def test_later_set_data_does_not_affect_the_converted_model():
    with pm.Model():
        pm.Normal("y", pm.Flat("x"), observed=pm.Data("y_data", [1.0, 2.0]))
        converted = srmc.from_pymc()
        pm.set_data({"y_data": [10.0, 20.0]})
    assert Target.from_model(converted).evaluate(np.zeros((1, 1)))[1].item() == 3
    assert converted.reference is None


@pytest.mark.parametrize(
    ("define_model", "message"),
    [
        (lambda: pm.Normal("y", observed=1), "nothing to sample"),
        (lambda: pm.Normal("y", pm.DiscreteWeibull("n", 0.5, 1), observed=1), "n is discrete"),
        (lambda: pm.Poisson("n", 3), "pm.draw"),
        (lambda: pm.Binomial("k", pm.Binomial("n", 5, 0.5), 0.5), "variable k depends"),
        (lambda: pm.Normal("y", pm.Normal("x"), observed=pm.Minibatch(np.ones(9), batch_size=3)), "Minibatch"),
        (lambda: pm.Normal("x", transform=pm.distributions.transforms.log, initval=-1.0), "initial value of x"),
        (
            lambda: pm.Normal("z", pm.Multinomial("y", 5, [0.2, 0.3, 0.5], observed=[1, np.nan, np.nan])[1]),
            "y_unobserved have a fixed total",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*missing values", "ignore:invalid value encountered in cast")
def test_invalid_models_are_rejected(define_model, message):
    with pm.Model(), pytest.raises(srmc.InputError, match=message):
        define_model()
        Target.from_model(srmc.from_pymc())


@pytest.fixture
def restore_jax_settings(monkeypatch):
    """Undo the imports of PyMC's JAX sampler, and their side effects."""
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    yield
    jax.config.update("jax_enable_x64", False)
    for name in [name for name in sys.modules if name.startswith(("pytensor.link.jax.dispatch", "pymc.sampling.jax"))]:
        del sys.modules[name]


@pytest.mark.filterwarnings("ignore")
def test_conversion_has_no_side_effects_on_jax_or_pymc(restore_jax_settings, seed):
    with pm.Model():
        x = pm.Normal("x", 1e6, 0.01)
        pm.Normal("y", x, 0.01, observed=1e6)
        pm.Deterministic("padded", pytensor.tensor.zeros(2)[np.array([True, False])].set(x))  # Needs a rewrite for JAX.
        Target.from_model(srmc.from_pymc())
        assert not jax.config.jax_enable_x64
        assert "device_count" not in os.environ["XLA_FLAGS"]
        trace = pm.sample(500, tune=300, chains=1, nuts_sampler="numpyro", random_seed=seed, progressbar=False)
    # Adjacent float32 values are 0.06 apart at 1e6.
    assert np.std(trace.posterior["x"].values) == pytest.approx(0.01 / np.sqrt(2), rel=0.3)


def test_a_user_registered_jax_translation_is_used(restore_jax_settings):
    from pytensor.link.jax.dispatch import jax_funcify

    class Double(pytensor.graph.Op):
        itypes = otypes = (pytensor.tensor.dscalar,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.asarray(2 * inputs[0])

    jax_funcify.register(Double, lambda op, **_: lambda x: 2 * x)
    with pm.Model():
        pm.Potential("tilt", Double()(pm.Flat("x")))
        assert Target.from_model(srmc.from_pymc()).evaluate(np.zeros((1, 1)))[1].item() == 2


def integrate_mean(target, grid):
    """Return the mean of a one-parameter target, by quadrature over a uniform `grid` in unconstrained space."""
    return np.average(target.evaluate_outputs(grid[:, None])[:, 0], weights=np.exp(target.evaluate(grid[:, None])[0]))


def test_variable_names_are_not_parsed():
    names = ["1|county_sigma", "half", "double", "f8", "a,b"]
    with pm.Model():
        for mean, name in enumerate(names):
            pm.Normal(name, mean)
        target = Target.from_model(srmc.from_pymc())
    assert [*target.init] == names
    np.testing.assert_allclose(target.evaluate(np.zeros((1, 5)))[1], [range(5)])


def test_a_student_t_truncated_at_its_mean(use_float64, seed):
    with pm.Model():
        pm.Truncated("s", pm.StudentT.dist(nu=3, mu=0, sigma=36), lower=0)
        model = srmc.from_pymc()
    mean = integrate_mean(Target.from_model(model), np.linspace(-15, 15, 301))
    assert mean == pytest.approx(36 * 2 * np.sqrt(3) / np.pi)
    draws = jax.lax.map(model.reference.sample, jax.random.split(jax.random.key(seed), 300))["s"]
    assert_mean(2 * stats.t.cdf(draws, 3, scale=36) - 1, 0.5)


def test_a_prior_whose_sampler_raises_gives_no_reference():
    def draw(rng, size):
        raise OverflowError

    with pm.Model():
        pm.CustomDist("x", logp=lambda x: -(x**2), random=draw, initval=0.0)
        assert srmc.from_pymc().reference is None


def test_an_interpolated_density():
    with pm.Model():
        pm.Interpolated("x", np.array([0, 1, 3]), np.array([0, 1, 0]))
        target = Target.from_model(srmc.from_pymc())
    assert integrate_mean(target, np.linspace(-12, 12, 8001)) == pytest.approx(4 / 3)
    assert not target.log_density.graph.host_callbacks


def test_pytensor_evaluates_what_jax_cannot():
    with pm.Model():
        x = pm.Normal("x")
        pm.Potential("bessel", pm.Deterministic("k", pytensor.tensor.kv(1.5, x)))
        target = Target.from_model(srmc.from_pymc())
    assert target.evaluate(np.ones((1, 1)))[1].item() == pytest.approx(special.kvp(1.5, 1) - 1)
    assert target.evaluate_outputs(np.ones((1, 1)))[0] == pytest.approx([1, special.kv(1.5, 1)])


def test_pytensor_differentiates_what_jax_cannot():
    with pm.Model():
        pm.Potential("cdf", pytensor.tensor.betainc(pm.Flat("a"), 1.0, np.float64(0.5)))  # 0.5**a
        score = Target.from_model(srmc.from_pymc()).evaluate(np.full((1, 1), 2.0))[1]
    assert score.item() == pytest.approx(0.25 * np.log(0.5))


def test_an_operation_without_a_gradient_gives_no_scores():
    scalars = [pytensor.tensor.dscalar]
    with pm.Model():
        pm.Potential("tilt", pytensor.compile.ops.wrap_py(scalars, scalars)(lambda x: np.asarray(2 * x))(pm.Flat("x")))
        target = Target.from_model(srmc.from_pymc())
    assert target.evaluate(np.ones((1, 1)))[0].item() == 2
    assert not target.backend.has_gradient


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_model_of_pymc_dims(rng):
    import pymc.dims as pmd

    with pm.Model(coords={"team": [*"abc"], "side": [0, 1]}) as pymc_model:
        skill = pmd.ZeroSumNormal("skill", core_dims="team", dims=("team", "side"))
        mean = pmd.Deterministic("mean", skill + pm.Normal("offset"))
        observed = pmd.as_xtensor(rng.normal(size=(2, 3)), dims=("side", "team"))
        pmd.Normal("y", mean, pmd.HalfNormal("noise"), observed=observed, dims=("side", "team"))
    model = srmc.from_pymc(pymc_model)
    target = Target.from_model(model)
    position = rng.normal(size=(1, 6))
    point = {
        pymc_model.rvs_to_values[pymc_model[name]].name: value
        for name, value in target.schema.unconstrained_layout.split(position[0]).items()
    }
    assert target.evaluate(position)[0].item() == pytest.approx(pymc_model.compile_logp()(point))
    assert target.schema.output_layout.shapes["mean"] == (3, 2)
    assert model.support["noise"] == srmc.positive
    assert model.reference is not None


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_missing_multinomial_entries_are_marginalized(seed):
    counts = np.ma.masked_equal([[1, -1, -1, 3], [1, 2, 3, 4]], -1)
    with pm.Model():
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(4)), observed=counts)
        model = srmc.from_pymc()
    p = np.array([0.1, 0.2, 0.3, 0.4])
    expected = [
        special.logsumexp([stats.multinomial.logpmf([1, k, 6 - k, 3], 10, p) for k in range(7)]),
        stats.multinomial.logpmf(counts.data[1], 10, p),
    ]
    draws = {"p": np.tile(p, (1, 100, 1))}
    np.testing.assert_allclose(model.log_likelihood(draws)["y_observed"][0, 0], expected)
    imputed = model.predict(draws, seed)["y_unobserved"][0]
    assert np.all(imputed.sum(-1) == 6)
    assert_mean(imputed[:, 0], 6 * 0.4)


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_variables_without_a_transform_keep_their_bounds():
    with pm.Model():
        pm.HalfNormal("x", default_transform=None)
        pm.Truncated("y", pm.Exponential.dist(), lower=np.array([1.0, 2.0]), observed=np.array([2, np.nan]))
        support = srmc.from_pymc().support
    assert support["x"] == srmc.positive
    assert support["y_unobserved"].low.tolist() == [2]


def test_lkj_correlations_follow_their_prior(rng):
    with pm.Model():
        pm.LKJCorr("correlation", n=10, eta=1)
        target = Target.from_model(srmc.from_pymc())
    # Each coordinate gives one partial correlation, and those are independent (Lewandowski et al. 2009).
    # The first is the correlation of variables 0 and 1, so its marginal is the density along one axis.
    positions = np.tile(rng.normal(size=45), (201, 1))
    positions[:, 0] = np.linspace(-3, 3, 201)
    log_density, values = target.evaluate(positions)[0], target.evaluate_outputs(positions)
    assert np.isfinite(log_density).all()
    correlation = values[:, 0 if target.init["correlation"].ndim == 1 else 10]  # PyMC 6 has a Cholesky factor.
    assert np.sqrt(np.average(correlation**2, weights=special.softmax(log_density))) == pytest.approx(11**-0.5, 1e-3)


def test_float32_constants_survive_a_learned_map(seed):
    with pm.Model():
        scale = pm.HalfCauchy("scale", 5)
        pm.Normal("y", pm.Normal("effects", 0, scale, shape=4), 10.0, observed=np.arange(4.0))
        fit = call_without_warnings(srmc.sample, srmc.from_pymc(), draws=50, seed=seed)
    assert fit.result.transform is not None


def test_the_range_of_a_mixture_covers_its_components():
    with pm.Model() as model:
        n = pm.ZeroInflatedPoisson("n", 0.7, np.array([3.0, 100.0]))
        pm.Normal("y", n + pm.ZeroInflatedBinomial("k", 0.7, 5, 0.5), observed=np.ones(2))
    supports = Target.from_model(srmc.from_pymc(model)).schema.supports
    assert supports == {"n": srmc.integer(0), "k": srmc.integer(0, 5)}
