"""Models based on NumPyro's documented examples. Each function simulates its data and returns (model, args)."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy.special import expit


def build_batting(rng):
    """Hierarchical and centered, with a Pareto prior on the concentration."""

    def model(at_bats, hits):
        mean = sample("mean", dist.Uniform(0, 1))
        concentration = sample("concentration", dist.Pareto(1, 1.5))
        with plate("player", len(hits)):
            batting_average = sample("batting_average", dist.Beta(mean * concentration, (1 - mean) * concentration))
            sample("hits", dist.Binomial(at_bats, batting_average), obs=hits)

    return model, (np.full(18, 45), rng.binomial(45, rng.beta(20, 55, 18)))


def build_labeled_mixture(rng):
    """A mixture with a discrete label for each of 200 points."""

    def model(y):
        weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
        centers = sample("centers", dist.Normal(jnp.array([-4.0, 0, 4]), 1).to_event(1))
        scale = sample("scale", dist.LogNormal(0, 1))
        with plate("point", len(y)):
            label = sample("label", dist.Categorical(weights))
            sample("y", dist.Normal(centers[label], scale), obs=y)

    return model, (rng.normal(rng.choice([-4, 0, 3.5], 200, p=[0.3, 0.5, 0.2]), 1),)


def build_process_regression(rng):
    """A Gaussian process with very wide priors on its three scales."""

    def model(x, y):
        variance = sample("variance", dist.LogNormal(0, 10))
        length_scale = sample("length_scale", dist.LogNormal(0, 10))
        noise = sample("noise", dist.LogNormal(0, 10))
        correlation = jnp.exp(-0.5 * ((x[:, None] - x) / length_scale) ** 2)
        covariance = variance * correlation + (noise + 1e-6) * jnp.eye(len(x))
        sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)

    x = np.linspace(-1, 1, 25)
    y = x + 0.6 * np.sin(4 * x) * (0.5 + x) ** 2 + rng.normal(0, 0.15, 25)
    return model, (x, (y - y.mean()) / y.std())


def build_autoregression(rng):
    """AR(2), with NumPyro's scan and a deterministic site inside it."""

    def model(y):
        first, second, constant = (sample(name, dist.Normal()) for name in ("first", "second", "constant"))
        scale = sample("scale", dist.HalfNormal())

        def step(lagged_values, _):
            mean = numpyro.deterministic("mean", constant + first * lagged_values[0] + second * lagged_values[1])
            return (sample("y", dist.Normal(mean, scale)), lagged_values[0]), None

        with numpyro.handlers.condition(data={"y": y[2:]}):
            scan(step, (y[1], y[0]), jnp.arange(len(y) - 2))

    y = np.zeros(142)
    for t in range(2, len(y)):
        y[t] = 0.3 + 1.1 * y[t - 1] - 0.4 * y[t - 2] + rng.normal(0, 0.5)
    return model, (jnp.asarray(y),)


def build_ordinal(rng):
    """Ordered logistic regression with an improper prior on the cut points."""

    def model(x, y):
        slope = sample("slope", dist.Normal(0, 5))
        cutpoints = sample("cutpoints", dist.ImproperUniform(constraints.ordered_vector, (), (3,)))
        with plate("row", len(y)):
            sample("y", dist.OrderedLogistic(slope * x, cutpoints), obs=y)

    x = rng.normal(size=60)
    return model, (x, np.digitize(1.4 * x + rng.logistic(size=60), [-1.5, 0, 1.2]))


def build_imputation(rng):
    """Logistic regression with a fifth of one predictor missing."""

    def model(age, group, survived):
        with plate("group", len(np.unique(group))):
            intercept = sample("intercept", dist.Normal())
            age_mean = sample("typical_age", dist.Normal())
            age_sd = sample("standard_deviation", dist.HalfNormal())
        missing_indices = np.flatnonzero(np.isnan(age))
        missing_group = group[missing_indices]
        imputed_age = sample("imputed_age", dist.Normal(age_mean[missing_group], age_sd[missing_group]).mask(False))
        age = jnp.asarray(age).at[missing_indices].set(imputed_age)
        age = sample("age", dist.Normal(age_mean[group], age_sd[group]), obs=age)
        sample("survived", dist.Bernoulli(logits=intercept[group] + sample("slope", dist.Normal()) * age), obs=survived)

    group = rng.integers(3, size=200)
    age = rng.normal(group - 1, 0.7)
    survived = rng.binomial(1, expit(0.5 * group - 0.8 * age))
    return model, (np.where(rng.random(200) < 0.2, np.nan, age), group, survived)


def build_horseshoe(rng):
    """Sparse regression with half-Cauchy local and global scales."""

    def model(x, y):
        global_scale = sample("overall", dist.HalfCauchy(1))
        with plate("predictor", x.shape[1]):
            local_scale = sample("local", dist.HalfCauchy(1))
            coefficients = numpyro.deterministic("slopes", global_scale * local_scale * sample("unit", dist.Normal()))
        sample("y", dist.Normal(x @ coefficients, sample("noise", dist.HalfNormal())), obs=y)

    x = rng.normal(size=(100, 10))
    return model, (x, x[:, :3] @ [2, -1, 0.5] + rng.normal(0, 0.5, 100))


EXAMPLES = (
    build_batting,
    build_labeled_mixture,
    build_process_regression,
    build_autoregression,
    build_ordinal,
    build_imputation,
    build_horseshoe,
)
