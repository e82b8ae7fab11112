"""The suite in NumPyro. Each function has the name of its module in the suite."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro import factor, sample
from numpyro.distributions import constraints


def _sample_improper(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def schools(data):
    z = sample("z", dist.Normal().expand([8]))
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(mu + tau * z, data["sigma"]), obs=data["y"])


def kidiq(data):
    b = _sample_improper("b", shape=(4,))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    hs, iq = data["mom_hs"], data["mom_iq"]
    sample("y", dist.Normal(b[0] + b[1] * hs + b[2] * iq + b[3] * hs * iq, sigma), obs=data["kid_score"])


def garch(data):
    mu = _sample_improper("mu")
    alpha0 = _sample_improper("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Uniform(0, 1))
    # With ImproperUniform, NumPyro ignores the dependence of the bound on alpha1, and constrains the draws incorrectly.
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
    factor("flat", jnp.log1p(-alpha1))  # Cancels the density of the uniform on beta1

    def step(variance, shock):
        variance = shock + beta1 * variance
        return variance, variance

    y = data["y"]
    initial_variance = data["sigma1"] ** 2
    _, later_variances = jax.lax.scan(step, initial_variance, alpha0 + alpha1 * (y[:-1] - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(initial_variance, later_variances))), obs=y)


def diamonds(data):
    b = sample("b", dist.Normal().expand([24]))
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(intercept + data["Xc"] @ b, sigma), obs=data["Y"])


def german(data):
    b = sample("b", dist.Normal(0, 10).expand([25]))
    logits = data["X"] @ b
    factor("y", (data["y"] * logits - jax.nn.softplus(logits)).sum())


def radon(data):
    z = sample("z", dist.Normal().expand([85]))
    mu = sample("mu", dist.Normal(0, 10))
    b = sample("b", dist.Normal(0, 10))
    sigma_a = sample("sigma_a", dist.HalfNormal())
    sigma_y = sample("sigma_y", dist.HalfNormal())
    mean = mu + sigma_a * z[data["county"]] + b * data["floor_measure"]
    sample("y", dist.Normal(mean, sigma_y), obs=data["log_radon"])


def _sample_autoregression(size, coefficient, innovation):
    x = _sample_improper("x", shape=(size,))
    initial_log_density = dist.Normal(0, innovation / jnp.sqrt(1 - coefficient**2)).log_prob(x[0])
    factor("x_prior", initial_log_density + dist.Normal(coefficient * x[:-1], innovation).log_prob(x[1:]).sum())
    return x


def volatility(data):
    beta = _sample_improper("beta", constraints.positive)
    sigma = _sample_improper("sigma", constraints.positive)
    phi = _sample_improper("phi", constraints.interval(-1, 1))
    factor("prior", -jnp.log(beta) - 11 * jnp.log(sigma) - 0.25 / sigma**2 + dist.Beta(20, 1.5).log_prob((phi + 1) / 2))
    x = _sample_autoregression(2000, phi, sigma)
    sample("y", dist.Normal(0, beta * jnp.exp(x / 2)), obs=data["y"])


def chain(data):
    _sample_autoregression(1000, data["rho"], jnp.sqrt(1 - data["rho"] ** 2))


def seizures(data):
    z = sample("z", dist.Normal().expand([40]))
    b = sample("b", dist.Normal(0, 2.5).expand([4]))
    tau = sample("tau", dist.HalfNormal())
    phi = sample("phi", dist.Gamma(2, 0.1))
    y = data["y"]
    log_mean = data["X"] @ b + tau * z[data["patient"]]
    # Explicit, because NegativeBinomial2's log density has an error of about 1e-5 on these data.
    normalizer = gammaln(y + phi) - gammaln(phi) + phi * jnp.log(phi)
    factor("y", (normalizer + y * log_mean - (y + phi) * jnp.log(phi + jnp.exp(log_mean))).sum())


def mixture(data):
    weight = sample("weight", dist.Beta(5, 5))
    mu = sample("mu", dist.Normal(0, 2))
    gap = sample("gap", dist.HalfNormal(5))
    sigma = sample("sigma", dist.LogNormal(0, 0.5).expand([2]))
    labels = dist.Categorical(jnp.stack([weight, 1 - weight]))
    sample("y", dist.MixtureSameFamily(labels, dist.Normal(jnp.stack([mu, mu + gap]), sigma)), obs=data["y"])


def emax(data):
    e0 = sample("e0", dist.Normal(0, 10))
    effect = sample("emax", dist.Normal(0, 20))
    ed50 = sample("ed50", dist.LogNormal(3, 1))
    hill = sample("hill", dist.LogNormal(0, 0.5))
    sigma = sample("sigma", dist.HalfNormal(5))
    mean = e0 + effect * jax.nn.sigmoid(hill * jnp.log(data["dose"] / ed50))
    sample("y", dist.StudentT(4, mean, sigma), obs=data["y"])


def horseshoe(data):
    z = sample("z", dist.Normal(jnp.zeros(20)))
    local = sample("local", dist.Uniform(jnp.zeros(20), 100))
    factor("local_prior", -jnp.log1p(local**2).sum())
    tau = sample("tau", dist.HalfNormal(0.2))
    sigma = sample("sigma", dist.HalfNormal(2))
    sample("y", dist.Normal(data["x"] @ (z * local * tau), sigma), obs=data["y"])
