"""Models based on the notebooks in PyMC's gallery. Each function simulates its data and returns the model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit


def build_varying_slopes(rng):
    """Correlated intercepts and slopes by county, with an LKJ prior."""
    county = rng.integers(20, size=300)
    floor = rng.integers(2, size=300)
    effects = rng.multivariate_normal([1.5, -0.6], [[0.16, -0.05], [-0.05, 0.09]], 20)
    y = rng.normal(effects[county, 0] + effects[county, 1] * floor, 0.7)
    with pm.Model(coords={"county": [f"c{i}" for i in range(20)], "effect": ["level", "slope"]}) as model:
        county = pm.Data("county_index", county, dims="house")
        floor = pm.Data("floor", floor, dims="house")
        cholesky_factor, *_ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(0.5))
        mean_effects = pm.Normal("mean_effects", 0, 5, dims="effect")
        county_effects = mean_effects + (cholesky_factor @ pm.Normal("z", dims=("effect", "county"))).T
        county_effects = pm.Deterministic("county_effects", county_effects, dims=("county", "effect"))
        mean = county_effects[county, 0] + county_effects[county, 1] * floor
        pm.Normal("y", mean, pm.Exponential("noise", 1), observed=y, dims="house")
    return model


def build_ordered_mixture(rng):
    """A mixture of three normals, identified by an ordered transform."""
    y = rng.normal(*np.array([[-5, 0.5], [0, 2], [5, 0.75]])[rng.integers(3, size=300)].T)
    with pm.Model(coords={"cluster": range(3)}) as model:
        ordered = pm.distributions.transforms.ordered
        centers = pm.Normal("centers", 0, 5, transform=ordered, initval=[-4, 0, 4], dims="cluster")
        scales = pm.HalfNormal("scales", 1, dims="cluster")
        pm.NormalMixture("y", pm.Dirichlet("weights", np.ones(3), dims="cluster"), centers, scales, observed=y)
    return model


def build_process_classification(rng):
    """A latent Gaussian process under Bernoulli observations."""
    x = np.linspace(0, 10, 40)
    with pm.Model() as model:
        length_scale = pm.InverseGamma("length", mu=1.5, sigma=0.5)
        amplitude = pm.Exponential("height", 1)
        f = pm.gp.Latent(cov_func=amplitude**2 * pm.gp.cov.Matern52(1, length_scale)).prior("f", x[:, None])
        pm.Bernoulli("y", logit_p=f, observed=rng.binomial(1, expit(3 * np.sin(x))))
    return model


def build_volatility(rng):
    """A centered random walk of 200 log variances, under Student's t."""
    returns = 0.01 * np.exp(np.cumsum(rng.normal(0, 0.15, 200))) * rng.standard_t(8, 200)
    with pm.Model(coords={"day": np.datetime64("2020-01-01") + np.arange(200)}) as model:
        innovation_sd = pm.Exponential("step", 10)
        log_volatility = pm.GaussianRandomWalk(
            "level", sigma=innovation_sd, init_dist=pm.Normal.dist(0, 100), dims="day"
        )
        pm.StudentT(
            "returns", nu=pm.Exponential("nu", 0.1), lam=pt.exp(-2 * log_volatility), observed=returns, dims="day"
        )
    return model


def build_change_point(rng):
    """Yearly counts, two of them missing, with a discrete year in which the rate changes."""
    years = np.arange(1851, 1962)
    counts = np.ma.masked_array(rng.poisson(np.where(years <= 1890, 3, 1)), np.isin(years, [1890, 1934]))
    with pm.Model() as model:
        switch = pm.DiscreteUniform("switch", years[0], years[-1])
        rate = pt.switch(switch >= years, pm.Exponential("early", 1), pm.Exponential("late", 1))
        pm.Poisson("counts", rate, observed=counts)
    return model


def build_league(rng):
    """Teams' attack and defense, each summing to zero, with Poisson scores."""
    home, away = np.tile(np.nonzero(1 - np.eye(6)), 2)
    attack, defense = rng.normal(0, 0.25, (2, 6))
    scores = rng.poisson(np.exp([3.1 + attack[home] + defense[away], 2.9 + attack[away] + defense[home]]))
    with pm.Model(coords={"team": list("ABCDEF")}) as model:
        attack = pm.ZeroSumNormal("attack", pm.HalfNormal("attack_sd", 2), dims="team")
        defense = pm.ZeroSumNormal("defense", pm.HalfNormal("defense_sd", 2), dims="team")
        intercept = pm.Normal("level", 3, 1)
        advantage = pm.Normal("advantage")
        pm.Poisson("home", pt.exp(intercept + advantage + attack[home] + defense[away]), observed=scores[0])
        pm.Poisson("away", pt.exp(intercept + attack[away] + defense[home]), observed=scores[1])
    return model


def build_survival(rng):
    """Weibull lifetimes, censored at the end of the study."""
    x = rng.normal(size=80)
    times = np.minimum(rng.weibull(1.5, 80) * np.exp(1 + 0.5 * x), 4)
    with pm.Model() as model:
        scale = pt.exp(pm.Normal("level", 0, 5) + pm.Normal("slope", 0, 5) * x)
        pm.Censored("time", pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale), lower=None, upper=4, observed=times)
    return model


EXAMPLES = (
    build_varying_slopes,
    build_ordered_mixture,
    build_process_classification,
    build_volatility,
    build_change_point,
    build_league,
    build_survival,
)
