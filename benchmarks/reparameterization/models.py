"""Structures that a reparameterization should handle, on simulated data. Each scale is sampled as its log."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks.reliability.common import Model


def normal(x, mean=0.0, sd=1.0):
    return -jnp.sum(((x - mean) / sd) ** 2 / 2 + jnp.log(sd))


def half_normal(log_scale):
    return jnp.sum(log_scale - jnp.exp(2 * log_scale) / 2)


def half_cauchy(log_scale):
    return jnp.sum(log_scale - jnp.logaddexp(0, 2 * log_scale))


def scale_effects(values, sd, is_centered):
    """Return the effects and the log prior of `values`."""
    return (values, normal(values, 0, sd)) if is_centered else (sd * values, normal(values))


def build_funnel(dimension):
    """Neal's. The sd of x is exp(v / 2)."""

    def log_density(p):
        return normal(p["v"], 0, 3.0) + normal(p["x"], 0, jnp.exp(p["v"] / 2))

    return Model(log_density, {"v": 0.0, "x": np.zeros(dimension - 1)})


def build_hierarchy(count, true_sd):
    rng = np.random.default_rng(1)
    errors = rng.uniform(0.5, 2, count)
    y = rng.normal(1, np.hypot(true_sd, errors))

    def log_density(p):
        prior = half_normal(p["log_sd"]) + normal(p["mean"], 0, 5.0)
        return prior + normal(p["effects"], p["mean"], jnp.exp(p["log_sd"])) + normal(y, p["effects"], errors)

    return Model(log_density, {"effects": np.zeros(count), "mean": 0.0, "log_sd": 0.0})


def build_nested():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(8), 6)
    y = rng.normal(rng.normal(0, 0.4, 8)[groups] + rng.normal(0, 0.3, len(groups)), 1)

    def log_density(p):
        sds, prior = jnp.exp(p["log_sds"]), half_normal(p["log_sds"]) + normal(p["mean"], 0, 5.0)
        prior += normal(p["outer"], p["mean"], sds[0]) + normal(p["inner"], p["outer"][groups], sds[1])
        return prior + normal(y, p["inner"])

    return Model(log_density, {"inner": np.zeros(48), "outer": np.zeros(8), "mean": 0.0, "log_sds": np.zeros(2)})


def build_crossed(is_centered):
    rng, count = np.random.default_rng(1), 1500
    rows, columns = rng.integers(40, size=count), rng.integers(12, size=count)
    y = 1 + rng.normal(0, 1, 40)[rows] + rng.normal(0, 0.7, 12)[columns] + rng.normal(0, 0.5, count)

    def log_density(p):
        sds = jnp.exp(p["log_sds"])
        a, prior_a = scale_effects(p["a"], sds[0], is_centered)
        b, prior_b = scale_effects(p["b"], sds[1], is_centered)
        prior = prior_a + prior_b + half_normal(p["log_sds"]) + normal(p["mean"], 0, 5.0)
        return prior + normal(y, p["mean"] + a[rows] + b[columns], sds[2])

    return Model(log_density, {"a": np.zeros(40), "b": np.zeros(12), "mean": 0.0, "log_sds": np.zeros(3)})


def build_correlated(is_centered):
    """Varying intercepts and slopes, with an LKJ(2) prior."""
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(25), 8)
    x, truth = rng.normal(size=len(groups)), rng.multivariate_normal([1, 0.5], [[1, 0.15], [0.15, 0.09]], 25)
    y = rng.normal(truth[groups, 0] + truth[groups, 1] * x)

    def log_density(p):
        sds, rho, sech, (a, b) = jnp.exp(p["log_sds"]), jnp.tanh(p["r"]), 1 / jnp.cosh(p["r"]), p["effects"]
        prior, means = half_normal(p["log_sds"]) + normal(p["means"], 0, 5.0) + 4 * jnp.log(sech), p["means"]
        if is_centered:
            conditional_mean = means[1] + rho * sds[1] / sds[0] * (a - means[0])
            prior += normal(a, means[0], sds[0]) + normal(b, conditional_mean, sds[1] * sech)
        else:
            prior, a, b = prior + normal(p["effects"]), means[0] + sds[0] * a, means[1] + sds[1] * (rho * a + sech * b)
        return prior + normal(y, a[groups] + b[groups] * x, sds[2])

    return Model(log_density, {"effects": np.zeros((2, 25)), "means": np.zeros(2), "log_sds": np.zeros(3), "r": 0.0})


def build_horseshoe(is_centered):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(100, 30))
    y = rng.normal(x[:, :3] @ np.array([2, -1, 0.5]))

    def log_density(p):
        weights, prior = scale_effects(p["weights"], jnp.exp(p["local"] + p["global"]), is_centered)
        prior += half_cauchy(p["local"]) + half_cauchy(p["global"] + 2) + half_normal(p["log_sd"])
        return prior + normal(y, x @ weights, jnp.exp(p["log_sd"]))

    return Model(log_density, {"weights": np.zeros(30), "local": np.zeros(30), "global": 0.0, "log_sd": 0.0})


def build_random_walk(is_centered, length=200):
    rng = np.random.default_rng(1)
    y = rng.normal(np.cumsum(rng.normal(0, 0.1, length)))

    def log_density(p):
        sds, x = jnp.exp(p["log_sds"]), p["x"]
        steps, prior = scale_effects(jnp.diff(x) if is_centered else x[1:], sds[0], is_centered)
        path = x if is_centered else x[0] + jnp.cumsum(jnp.pad(steps, (1, 0)))
        return prior + half_normal(p["log_sds"]) + normal(x[0], 0, 5.0) + normal(y, path, sds[1])

    return Model(log_density, {"x": np.zeros(length), "log_sds": np.zeros(2)})


def build_spline(is_centered, knot_count=30):
    """A penalized regression on radial basis functions, whose columns are nearly collinear."""
    rng, knots = np.random.default_rng(1), np.linspace(0, 1, knot_count)
    x = rng.uniform(size=150)
    y, basis = rng.normal(np.sin(7 * x), 0.2), 10 * np.abs(x[:, None] - knots) ** 3

    def log_density(p):
        sds, line = jnp.exp(p["log_sds"]), p["line"]
        weights, prior = scale_effects(p["weights"], sds[0], is_centered)
        prior += half_normal(p["log_sds"]) + normal(line, 0, 10.0)
        return prior + normal(y, line[0] + line[1] * x + basis @ weights, sds[1])

    return Model(log_density, {"weights": np.zeros(knot_count), "line": np.zeros(2), "log_sds": np.zeros(2)})


def build_process(is_centered, size=40):
    """A Gaussian process with a Matérn 3/2 kernel under Poisson counts."""
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, 10, size))
    counts, distances = rng.poisson(np.exp(2 + np.sin(x))), np.sqrt(3) * np.abs(x[:, None] - x)

    def log_density(p):
        sd, scaled = jnp.exp(p["log_sd"]), distances / jnp.exp(p["log_length"])
        factor = sd * jnp.linalg.cholesky((1 + scaled) * jnp.exp(-scaled) + 1e-4 * np.eye(size))
        prior = half_normal(p["log_sd"]) + normal(p["log_length"], 0.5, 0.5) + normal(p["mean"], 0, 5.0)
        if is_centered:
            f = p["f"]
            prior += normal(solve_triangular(factor, f - p["mean"], lower=True)) - jnp.log(jnp.diag(factor)).sum()
        else:
            f, prior = p["mean"] + factor @ p["f"], prior + normal(p["f"])
        return prior + jnp.sum(counts * f - jnp.exp(f))

    return Model(log_density, {"f": np.zeros(size), "mean": 0.0, "log_sd": 0.0, "log_length": 0.0})


def build_trend(length=120):
    """A local linear trend with a weekly season."""
    rng = np.random.default_rng(1)
    y = rng.normal(np.cumsum(np.cumsum(rng.normal(0, 0.02, length))) + np.resize(rng.normal(size=7), length), 0.5)

    def log_density(p):
        sds, level, season = jnp.exp(p["log_sds"]), p["level"], p["season"]
        prior = half_normal(p["log_sds"]) + normal(level[:2], 0, 5.0) + normal(season[:6], 0, 5.0)
        prior += normal(jnp.diff(level, 2), 0, sds[0]) + normal(jnp.convolve(season, np.ones(7), "valid"), 0, sds[1])
        return prior + normal(y, level + season, sds[2])

    return Model(log_density, {"level": np.zeros(length), "season": np.zeros(length), "log_sds": np.zeros(3)})


def build_field(side=30):
    """A Gaussian Markov random field under Poisson counts."""
    grid = np.linspace(0, 3, side)
    counts = np.random.default_rng(1).poisson(np.exp(1 + np.sin(grid)[:, None] * np.cos(grid)))

    def log_density(p):
        x = p["x"]
        squares = jnp.sum(jnp.diff(x, axis=0) ** 2) + jnp.sum(jnp.diff(x, axis=1) ** 2)
        prior = half_normal(p["log_sd"]) - squares * jnp.exp(-2 * p["log_sd"]) / 2 - (x.size - 1) * p["log_sd"]
        return prior + jnp.sum(counts * x - jnp.exp(x))

    return Model(log_density, {"x": np.zeros((side, side)), "log_sd": 0.0})


def build_banana():
    return Model(lambda p: normal(p["x"]) + normal(p["y"], 2 * p["x"] ** 2, 0.25), {"x": 0.0, "y": 0.0})


STRUCTURES = {
    "100 effects": partial(build_hierarchy, 100, 0.5),
    "2,000 effects, strong data": partial(build_hierarchy, 2000, 5.0),
    "nested": build_nested,
    **{
        f"{name}, {form}": partial(build, form == "centered")
        for name, build in [
            ("crossed", build_crossed),
            ("LKJ", build_correlated),
            ("horseshoe", build_horseshoe),
            ("random walk", build_random_walk),
            ("spline", build_spline),
            ("Gaussian process", build_process),
        ]
        for form in ("centered", "non-centered")
    },
    "trend and season": build_trend,
    "spatial field": build_field,
    "banana": build_banana,
}
