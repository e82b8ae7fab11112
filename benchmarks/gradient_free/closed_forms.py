"""Random targets whose evidence is known exactly. Each density takes NumPy or `jax.numpy` as its first argument."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import srmc

EXACT_DRAW_COUNT = 400_000


class ClosedForm(NamedTuple):
    log_density: Callable
    init: np.ndarray
    support: object
    log_evidence: float
    draws: np.ndarray  # Exact.


def draw_linear_map(rng, dimension):
    rotation = stats.ortho_group.rvs(dimension, random_state=rng)
    return np.exp(rng.normal(0, 1, (dimension, 1))) * rotation * np.exp(rng.uniform(-2, 0, dimension))


def build_affine(rng, dimension, compute_log_density, standard_draws) -> ClosedForm:
    """A random rotation, scaling and shift of a normalized density, times a random constant."""
    matrix, constant = draw_linear_map(rng, dimension), rng.normal(0, 50)
    center = rng.normal(0, 3, dimension) * np.linalg.norm(matrix, axis=1)
    inverse, offset = np.linalg.inv(matrix), constant - np.linalg.slogdet(matrix)[1]

    def log_density(xp, x):
        return compute_log_density(xp, inverse @ (x - center)) + offset

    return ClosedForm(log_density, np.zeros(dimension), None, constant, center + standard_draws @ matrix.T)


def compute_normal_log_density(z):
    return -(z @ z + len(z) * np.log(2 * np.pi)) / 2


def build_student(rng) -> ClosedForm:
    dimension, degrees = rng.integers(2, 16), rng.uniform(5, 12)
    constant = dimension * stats.t.logpdf(0, degrees)
    draws = rng.standard_t(degrees, (EXACT_DRAW_COUNT, dimension))
    return build_affine(
        rng, dimension, lambda xp, z: constant - (degrees + 1) / 2 * xp.log1p(z**2 / degrees).sum(), draws
    )


def build_skewed(rng) -> ClosedForm:
    dimension = rng.integers(2, 21)
    shapes = rng.uniform(1, 8, dimension)
    draws = np.log(rng.gamma(shapes, size=(EXACT_DRAW_COUNT, dimension)))
    constant = special.gammaln(shapes).sum()
    return build_affine(rng, dimension, lambda xp, z: shapes @ z - xp.exp(z).sum() - constant, draws)


def build_curved(rng) -> ClosedForm:
    """Up to two pairs of coordinates are bent into parabolas."""
    dimension = rng.integers(2, 11)
    bends = np.zeros((dimension, dimension))
    for row in range(1, min(dimension, 4), 2):
        bends[row, row - 1] = rng.uniform(0.3, 1.5)
    z = rng.standard_normal((EXACT_DRAW_COUNT, dimension))
    return build_affine(rng, dimension, lambda xp, y: compute_normal_log_density(y - bends @ y**2), z + z**2 @ bends.T)


def build_bounded(rng) -> ClosedForm:
    """Beta distributions, some of them highest or infinite at a bound."""
    dimension = rng.integers(2, 13)
    a, b = np.exp(rng.uniform(-0.5, 1.5, dimension)), np.exp(rng.uniform(0, 5, dimension))

    def log_density(xp, x):
        return (a - 1) @ xp.log(x) + (b - 1) @ xp.log1p(-x)

    draws = rng.beta(a, b, (EXACT_DRAW_COUNT, dimension))
    return ClosedForm(log_density, np.full(dimension, 0.5), srmc.interval(0, 1), special.betaln(a, b).sum(), draws)


def build_mixture(rng) -> ClosedForm:
    """Two separated normals of unequal weight and width."""
    dimension, weight, sd = rng.integers(2, 9), rng.uniform(0.15, 0.85), rng.uniform(0.5, 1)
    shift = rng.normal(size=dimension)
    shift *= rng.uniform(8, 14) / np.linalg.norm(shift)

    def compute_log_density(xp, z):
        second = compute_normal_log_density((z - shift) / sd) - dimension * np.log(sd)
        return xp.logaddexp(np.log1p(-weight) + compute_normal_log_density(z), np.log(weight) + second)

    z = rng.standard_normal((EXACT_DRAW_COUNT, dimension))
    draws = np.where(rng.random((len(z), 1)) < weight, shift + sd * z, z)
    return build_affine(rng, dimension, compute_log_density, draws)


def build_funnel(rng) -> ClosedForm:
    dimension, slope = rng.integers(3, 9), rng.uniform(0.2, 0.6)

    def log_density(xp, x):
        scaled = xp.concatenate([x[:1], x[1:] * xp.exp(-slope * x[0])])
        return compute_normal_log_density(scaled) - (dimension - 1) * slope * x[0]

    draws = rng.standard_normal((EXACT_DRAW_COUNT, dimension))
    draws[:, 1:] *= np.exp(slope * draws[:, :1])
    return ClosedForm(log_density, np.ones(dimension), None, 0.0, draws)


FAMILIES = {
    "student": build_student,
    "skewed": build_skewed,
    "curved": build_curved,
    "bounded": build_bounded,
    "mixture": build_mixture,
    "funnel": build_funnel,
}
