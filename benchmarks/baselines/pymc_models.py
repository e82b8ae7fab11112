"""The suite in PyMC. Each function is named as its module in the suite, and adds variables to the current model."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def schools(data):
    z = pm.Normal("z", shape=8)
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    pm.Normal("y", mu + tau * z, data["sigma"], observed=data["y"])


def kidiq(data):
    b = pm.Flat("b", shape=4)
    sigma = pm.HalfCauchy("sigma", 2.5)
    hs, iq = data["mom_hs"], data["mom_iq"]
    pm.Normal("y", b[0] + b[1] * hs + b[2] * iq + b[3] * hs * iq, sigma, observed=data["kid_score"])


def garch(data):
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat", pt.log1p(-alpha1))  # Cancels the density of the uniform on beta1
    y = data["y"]
    initial_variance = pt.as_tensor(data["sigma1"] ** 2)
    later_variances = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=initial_variance,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([initial_variance[None], later_variances])), observed=y)


def diamonds(data):
    b = pm.Normal("b", shape=24)
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("y", intercept + pt.dot(data["Xc"], b), sigma, observed=data["Y"])


def german(data):
    b = pm.Normal("b", 0, 10, shape=25)
    logits = pt.dot(data["X"], b)
    pm.Potential("y", (data["y"] * logits - pt.softplus(logits)).sum())


def radon(data):
    z = pm.Normal("z", shape=85)
    mu = pm.Normal("mu", 0, 10)
    b = pm.Normal("b", 0, 10)
    sigma_a = pm.HalfNormal("sigma_a")
    sigma_y = pm.HalfNormal("sigma_y")
    pm.Normal("y", mu + sigma_a * z[data["county"]] + b * data["floor_measure"], sigma_y, observed=data["log_radon"])


def _add_autoregression(size, coefficient, innovation):
    x = pm.Flat("x", shape=size)
    initial_log_density = pm.logp(pm.Normal.dist(0, innovation / pt.sqrt(1 - coefficient**2)), x[0])
    pm.Potential(
        "x_prior", initial_log_density + pm.logp(pm.Normal.dist(coefficient * x[:-1], innovation), x[1:]).sum()
    )
    return x


def volatility(data):
    beta = pm.HalfFlat("beta")
    sigma = pm.HalfFlat("sigma")
    phi = pm.Uniform("phi", -1, 1)
    prior = -pt.log(beta) - 11 * pt.log(sigma) - 0.25 / sigma**2 + pm.logp(pm.Beta.dist(20, 1.5), (phi + 1) / 2)
    pm.Potential("prior", prior)
    x = _add_autoregression(2000, phi, sigma)
    pm.Normal("y", 0, beta * pt.exp(x / 2), observed=data["y"])


def chain(data):
    _add_autoregression(1000, data["rho"], np.sqrt(1 - data["rho"] ** 2))


def seizures(data):
    z = pm.Normal("z", shape=40)
    b = pm.Normal("b", 0, 2.5, shape=4)
    tau = pm.HalfNormal("tau")
    phi = pm.Gamma("phi", 2, 0.1)
    mean = pt.exp(pt.dot(data["X"], b) + tau * z[data["patient"]])
    pm.NegativeBinomial("y", mu=mean, alpha=phi, observed=data["y"])


def mixture(data):
    weight = pm.Beta("weight", 5, 5)
    mu = pm.Normal("mu", 0, 2)
    gap = pm.HalfNormal("gap", 5)
    sigma = pm.LogNormal("sigma", 0, 0.5, shape=2)
    pm.NormalMixture("y", pt.stack([weight, 1 - weight]), pt.stack([mu, mu + gap]), sigma, observed=data["y"])


def emax(data):
    e0 = pm.Normal("e0", 0, 10)
    effect = pm.Normal("emax", 0, 20)
    ed50 = pm.LogNormal("ed50", 3, 1)
    hill = pm.LogNormal("hill", 0, 0.5)
    sigma = pm.HalfNormal("sigma", 5)
    mean = e0 + effect * pt.sigmoid(hill * pt.log(data["dose"] / ed50))
    pm.StudentT("y", nu=4, mu=mean, sigma=sigma, observed=data["y"])


def horseshoe(data):
    z = pm.Normal("z", shape=20)
    local = pm.Uniform("local", 0, 100, shape=20, initval=np.ones(20))
    pm.Potential("local_prior", -pt.log1p(local**2).sum())
    tau = pm.HalfNormal("tau", 0.2)
    sigma = pm.HalfNormal("sigma", 2)
    pm.Normal("y", pt.dot(data["x"], z * local * tau), sigma, observed=data["y"])
