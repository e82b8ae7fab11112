"""Targets whose mode weights or evidence are known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import srmc
from srmc.energy import RBM, Ising, Potts, lattice

# By importance sampling, with standard errors of at most 0.003.
LOGISTIC_LOG_EVIDENCE = {"australian": -274.01, "german": -585.03, "pima": -267.99, "heart": -143.73, "ripley": -86.97}


@dataclass(frozen=True)
class Normal:
    sd: float

    def log_prob(self, x):
        return norm.logpdf(x, 0, self.sd)

    def sample(self, key):
        return self.sd * jax.random.normal(key)


@dataclass
class ReferenceTarget:
    model: srmc.Model  # Its `init` is in the mode with the lowest weight.
    log_evidence: float = np.nan
    compute_indicators: Callable | None = None  # Returns indicators of the modes, or of other events.
    weights: np.ndarray | float = np.nan  # The expectation of the indicators.


def build_mixture(weights, centers, sds) -> ReferenceTarget:
    weights, centers, sds = map(np.asarray, (weights, centers, sds))

    def get_component_log_densities(x):
        return np.log(weights) + norm.logpdf(x, centers, sds[:, None]).sum(1)

    model = srmc.Model(lambda x: jax.nn.logsumexp(get_component_log_densities(x)), centers[weights.argmin()])
    return ReferenceTarget(model, 0.0, lambda x: jax.nn.softmax(get_component_log_densities(x)), weights)


def build_bimodal_mixture() -> ReferenceTarget:
    """The modes overlap, so the sign of the first coordinate identifies them."""
    target = build_mixture([0.8, 0.2], [[-2.0, 0], [2, 0]], [0.18, 1])
    negative_probability = 0.8 + 0.2 * special.ndtr(-2)
    return replace(target, compute_indicators=lambda x: 1.0 * (x[0] < 0), weights=negative_probability)


def build_20d_mixture() -> ReferenceTarget:
    return build_mixture([0.6, 0.3, 0.1], np.random.default_rng(0).normal(0, 2, (3, 20)), [0.7, 1, 0.5])


def build_label_switching() -> ReferenceTarget:
    """The three means of a normal mixture. Each of their six permutations has the same weight."""
    y = np.random.default_rng(1).normal(np.repeat([-3.0, 0, 4], 30))

    def log_density(mean):
        return norm.logpdf(mean, 0, 5).sum() + jax.nn.logsumexp(norm.logpdf(y[:, None], mean), 1).sum()

    def indicate_permutation(mean):
        return 1.0 * (2 * mean.argmin() + (mean.argmax() == (mean.argmin() + 1) % 3) == jnp.arange(6))

    return ReferenceTarget(
        srmc.Model(log_density, np.array([-3.0, 0, 4])),
        compute_indicators=indicate_permutation,
        weights=np.full(6, 1 / 6),
    )


def build_ordered_ising(side: int = 32, coupling: float = 0.5, field: float = 4e-4) -> ReferenceTarget:
    """The field is so weak that each phase has the spontaneous magnetization (Yang 1952)."""
    magnetization = side**2 * (1 - np.sinh(2 * coupling) ** -4) ** 0.125
    positive_probability = special.expit(2 * field * magnetization)
    return ReferenceTarget(
        Ising(lattice(side, side), coupling, field),
        compute_indicators=lambda x: 1.0 * (x.mean() > 0.5),
        weights=positive_probability,
    )


def build_gamma_product() -> ReferenceTarget:
    shapes = np.array([0.7, 2.0, 9.0])
    model = srmc.Model(lambda x: jnp.sum((shapes - 1) * jnp.log(x) - x), np.ones(3), support=srmc.positive)
    return ReferenceTarget(model, special.gammaln(shapes).sum())


def build_student_t_product() -> ReferenceTarget:
    model = srmc.Model(lambda x: -2.5 * jnp.log1p(x**2 / 4).sum(), np.zeros(5))
    return ReferenceTarget(model, 5 * np.log(8 / 3))


def build_small_rbm() -> ReferenceTarget:
    rng = np.random.default_rng(2)
    model = RBM(rng.normal(size=(12, 8)), rng.normal(size=12), rng.normal(size=8))
    states = (np.arange(2**12)[:, None] >> np.arange(12)) & 1
    log_weights = -model.free_energy(states)
    marginals = special.softmax(log_weights) @ states
    return ReferenceTarget(model, special.logsumexp(log_weights), lambda x: 1.0 * x["visible"], marginals)


def build_logistic_regression(name: str, data_directory: Path) -> ReferenceTarget:
    table = np.loadtxt(data_directory / "logistic" / f"{name}.csv", delimiter=",")
    x = table[:, :-1]
    signs = np.where(table[:, -1] > table[:, -1].min(), 1.0, -1.0)
    x = (x - x.mean(0)) / x.std(0, ddof=1)
    x = np.column_stack([np.ones(len(x)), *(x**power for power in ((1, 2, 3) if name == "ripley" else (1,)))])

    def log_density(beta, rows):
        return norm.logpdf(beta, 0, 10).sum() + jax.nn.log_sigmoid(rows @ beta).sum()

    return ReferenceTarget(
        srmc.Model(log_density, np.zeros(x.shape[1]), signs[:, None] * x, reference=Normal(10.0)),
        LOGISTIC_LOG_EVIDENCE[name],
    )


def build_critical_potts(side: int = 12, state_count: int = 10) -> ReferenceTarget:
    """At the first-order transition. The ordered phase's weight is from 64 Swendsen-Wang chains, to about 0.005."""
    graph = lattice(side, side)
    coupling = np.log(1 + np.sqrt(state_count))
    rng = np.random.default_rng(0)

    def is_ordered(x):
        return 1.0 * ((x.reshape(*x.shape[:-2], -1, 1) == np.arange(state_count)).mean(-2).max(-1) > 0.5)

    x = np.zeros(64 * side**2, int)
    ordered_fractions = []
    edges = np.concatenate([graph.edges + chain * side**2 for chain in range(64)]).T
    for _ in range(8000):
        bonds = edges[:, (x[edges[0]] == x[edges[1]]) & (rng.random(edges.shape[1]) > np.exp(-coupling))]
        adjacency = coo_array((np.ones(bonds.shape[1]), bonds), (len(x),) * 2)
        cluster_count, clusters = connected_components(adjacency, directed=False)
        x = rng.integers(state_count, size=cluster_count)[clusters]
        ordered_fractions.append(is_ordered(x.reshape(64, side, side)).mean())
    return ReferenceTarget(
        Potts(graph, state_count, coupling), compute_indicators=is_ordered, weights=np.mean(ordered_fractions[1000:])
    )
