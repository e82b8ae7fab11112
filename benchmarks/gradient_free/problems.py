"""Likelihoods in NumPy with independent priors, on simulated data. This module needs only NumPy and SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats


class Problem(NamedTuple):
    log_likelihood: Callable[[np.ndarray], float]
    priors: list  # A frozen SciPy distribution for each parameter.


def create_uniform(low, high):
    return stats.uniform(low, high - low)


def compute_normal_log_likelihood(residuals, sd):
    return -0.5 * np.sum(np.square(residuals / sd) + np.log(2 * np.pi * np.square(sd)))


def build_ridge() -> Problem:
    """Exponential saturation observed far below its plateau, which determines little more than amplitude × rate."""
    times = np.linspace(0.1, 1, 20)
    observed = 5 * -np.expm1(-0.4 * times) + np.random.default_rng(1).normal(0, 0.05, len(times))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed + x[0] * np.expm1(-x[1] * times), 0.05)

    return Problem(log_likelihood, [create_uniform(0, 30), create_uniform(0, 3)])


def build_modes() -> Problem:
    """A source located by sensors near one plane. Its mirror image fits nearly as well."""
    rng = np.random.default_rng(2)
    sensors = rng.uniform(-4, 4, (12, 3)) * [1, 1, 0.005]

    def predict(x):
        return x[3] + np.linalg.norm(sensors - x[:3], axis=1) / x[4]

    observed = predict(np.array([1.0, -0.5, 3.0, 0.3, 1.5])) + rng.normal(0, 0.02, len(sensors))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed - predict(x), 0.02)

    priors = [create_uniform(-5, 5), create_uniform(-5, 5), create_uniform(-7, 8), create_uniform(-2, 2)]
    return Problem(log_likelihood, [*priors, create_uniform(1, 2.5)])


def build_spectrum() -> Problem:
    """Poisson counts of a power-law continuum and two emission lines."""
    energies = np.linspace(1, 10, 200)

    def predict(x):
        heights, centers, widths = x[2:].reshape(2, 3).T[..., None]
        return x[0] * energies ** -x[1] + np.sum(heights * np.exp(-0.5 * ((energies - centers) / widths) ** 2), 0)

    counts = np.random.default_rng(3).poisson(predict(np.array([100, 1.2, 25, 3.5, 0.2, 7, 6.5, 0.35])))
    constant = special.gammaln(counts + 1).sum()

    def log_likelihood(x):
        rates = predict(x)
        return counts @ np.log(rates) - rates.sum() - constant

    priors = [stats.loguniform(10, 1000), create_uniform(0, 3)]
    for low, high in (2, 5), (5, 9):
        priors += [create_uniform(0, 100), create_uniform(low, high), stats.loguniform(0.05, 1)]
    return Problem(log_likelihood, priors)


def build_bounds() -> Problem:
    """The abundances of 12 overlapping templates, of which five are zero and one is at its upper bound."""
    rng, grid = np.random.default_rng(4), np.linspace(0, 1, 100)
    templates = np.exp(-0.5 * ((grid[:, None] - np.linspace(0.05, 0.95, 12)) / 0.06) ** 2)
    observed = templates @ [0.5, 0, 0, 0.3, 1, 0, 0.7, 0.05, 0, 0.4, 0, 0.2] + rng.normal(0, 0.05, len(grid))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed - templates @ x, 0.05)

    return Problem(log_likelihood, [create_uniform(0, 1)] * 12)


def build_orbit() -> Problem:
    """Radial velocities of a planet on a nearly circular orbit, with unknown extra noise."""
    rng = np.random.default_rng(5)
    times, sds = np.sort(rng.uniform(-60, 60, 40)), rng.uniform(1.5, 3, 40)

    def predict(x):
        period, amplitude, eccentricity, periastron, longitude, offset = x[:6]
        anomaly = mean_anomaly = 2 * np.pi * times / period + longitude - periastron
        for _ in range(8):
            residual = anomaly - eccentricity * np.sin(anomaly) - mean_anomaly
            anomaly = anomaly - residual / (1 - eccentricity * np.cos(anomaly))
        true_anomaly = 2 * np.arctan(np.sqrt((1 + eccentricity) / (1 - eccentricity)) * np.tan(anomaly / 2))
        return offset + amplitude * (np.cos(true_anomaly + periastron) + eccentricity * np.cos(periastron))

    observed = predict([23.4, 12, 0.12, 2.5, 4.0, 1]) + rng.normal(0, np.hypot(sds, 1.5))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed - predict(x), np.hypot(sds, x[6]))

    priors = [stats.loguniform(10, 50), create_uniform(0, 40), create_uniform(0, 0.7)]
    priors += [create_uniform(0, 2 * np.pi)] * 2
    return Problem(log_likelihood, [*priors, stats.norm(0, 10), create_uniform(0, 10)])


def build_diffusion() -> Problem:
    """Thirty cosine coefficients of a rod's log conductivity, from temperatures under three heat sources."""
    cell_count, orders = 60, np.arange(1, 31)
    basis = np.cos(np.pi * np.outer((np.arange(cell_count) + 0.5) / cell_count, orders - 1)) / orders
    sources = np.eye(cell_count - 1)[:, [9, 29, 49]] / cell_count

    def predict(x):
        conductivity = np.exp(basis @ x)
        bands = np.array([-conductivity[:-1], conductivity[:-1] + conductivity[1:]])
        return linalg.solveh_banded(bands, sources)[1::3].ravel()

    rng = np.random.default_rng(6)
    observed = predict(rng.normal(size=len(orders)))
    observed += rng.normal(0, sd := 0.03 * observed.mean(), len(observed))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed - predict(x), sd)

    return Problem(log_likelihood, [stats.norm(0, 1)] * len(orders))


def build_epidemic() -> Problem:
    """Overdispersed case counts of an SEIR epidemic whose transmission falls at day 30."""

    def predict(x):
        transmission, incubation, recovery, initial, reduction, reported = x[:6]
        susceptible, exposed, infectious, cases = 1e5, initial, 0.0, []
        for day in range(70):
            rate = transmission * (reduction if day >= 30 else 1)
            infections, onsets = susceptible * -np.expm1(-rate * infectious / 1e5), exposed * -np.expm1(-1 / incubation)
            susceptible, exposed = susceptible - infections, exposed + infections - onsets
            infectious = infectious * np.exp(-1 / recovery) + onsets
            cases.append(reported * onsets + 0.1)
        return np.array(cases)

    means = predict([0.6, 4, 5, 20, 0.25, 0.4])
    counts = np.random.default_rng(7).negative_binomial(20, 20 / (20 + means))

    def log_likelihood(x):
        means, shape = predict(x), x[6]
        terms = special.gammaln(counts + shape) - special.gammaln(shape) - special.gammaln(counts + 1)
        return np.sum(terms - shape * np.log1p(means / shape) - counts * np.log1p(shape / means))

    priors = [stats.lognorm(0.5, scale=0.5), stats.gamma(10, scale=0.4), stats.gamma(10, scale=0.5)]
    return Problem(
        log_likelihood, [*priors, stats.loguniform(1, 200), stats.beta(2, 2), stats.beta(4, 6), stats.expon(0, 30)]
    )


def build_transit() -> Problem:
    """Four bands of a planet's transit: a shared time, duration and ingress, and a depth, trend and noise for each."""
    times = np.linspace(-3, 3, 80)

    def predict(x):
        shape = special.expit((x[1] / 2 - np.abs(times - x[0])) / x[2])
        depths, offsets, slopes = x[3:15].reshape(3, 4, 1)
        return offsets + slopes * times - depths * shape

    truth = np.r_[0.2, 2.5, 0.1, 1.0, 1.1, 0.9, 1.2, np.zeros(4), 0.05, -0.03, 0.0, 0.02]
    observed = predict(truth) + np.random.default_rng(8).normal(0, [[0.3], [0.4], [0.5], [0.8]], (4, len(times)))

    def log_likelihood(x):
        return compute_normal_log_likelihood(observed - predict(x), x[15:, None] * np.ones(len(times)))

    priors = [create_uniform(-1, 1), create_uniform(0.5, 5), stats.loguniform(0.01, 1), *[create_uniform(0, 3)] * 4]
    return Problem(log_likelihood, [*priors, *[stats.norm(0, 1)] * 8, *[stats.loguniform(0.05, 5)] * 4])


DEVELOPMENT_PROBLEMS = {
    "ridge": build_ridge,
    "modes": build_modes,
    "orbit": build_orbit,
    "spectrum": build_spectrum,
    "bounds": build_bounds,
    "diffusion": build_diffusion,
}
HELD_OUT_PROBLEMS = {"epidemic": build_epidemic, "transit": build_transit}
PROBLEMS = DEVELOPMENT_PROBLEMS | HELD_OUT_PROBLEMS
