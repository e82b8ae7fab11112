"""The calls behind the fixtures in `tests/stored`. Together they store every class of the format.

A fixture is evidence of what a released version wrote, so it is never regenerated. Do not edit an existing call.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from extensions import IndependenceSampler, ScaleByFirst, funnel
from scipy import stats

import srmc
from srmc.kernels import metropolis

DATA = {"y": np.array([1.0, 2.0, 6.0])}


def log_density(x, data):
    return -0.5 * jnp.sum((data["y"] - x["mu"]) ** 2) + jnp.sum(2 * jnp.log(x["rate"]) - x["rate"])


def derived(x):
    return {"is_high": x["mu"] > 3}


def tracked(x):
    return {"square": x["mu"] ** 2}


def correlated_normal(x):
    return -0.5 * jnp.sum(x**2) + 0.49 * jnp.sum(x) ** 2 / len(x)


def constrained_density(x):
    return 2 * jnp.cos(x["angle"]) + jnp.sum(jnp.log(x["weights"])) + jnp.log(x["fraction"])


def singular_density(x):
    return -0.7 * (jnp.log(x["fraction"]) + jnp.log1p(-x["fraction"]) + jnp.sum(jnp.log(x["weights"])))


def two_parts(x):
    return -0.5 * (x["kept"] ** 2 + jnp.sum(x["rest"] ** 2))


def two_modes(x):
    return jnp.logaddexp(-2 * jnp.sum((x - 3) ** 2), -2 * jnp.sum((x + 3) ** 2))


def binary_chain(x):
    return 0.5 * jnp.sum(x[1:] * x[:-1]) - 0.3 * jnp.sum(x)


def mixed_density(x):
    return -0.5 * (x["mu"] - 0.5 * x["label"]) ** 2 + 0.3 * jnp.sum(x["bits"])


def truncated_normal(x):
    return jnp.where(x > 0, -0.5 * x**2, -jnp.inf)


def metric_tensor(x):
    return jnp.eye(2) * (1 + 0.1 * jnp.sum(x**2))


def non_centered_walk(x):
    path = jnp.exp(x["log_sd"]) * jnp.cumsum(x["steps"])
    return -0.5 * (x["log_sd"] ** 2 + jnp.sum(x["steps"] ** 2) + jnp.sum((10 * (path - jnp.arange(12.0))) ** 2))


class Pair(NamedTuple):
    a: float
    b: float


class UniformWalk(srmc.Kernel):
    def step(self, key, state, density):
        move_key, accept_key = jax.random.split(key)
        current = state.point
        move = jax.random.uniform(move_key, current.position.shape, current.position.dtype, -1, 1)
        proposal = density.at(current.position + state.step_size * move)
        log_ratio = density.value(proposal) - density.value(current)
        return metropolis(jax.random.uniform(accept_key), state, proposal, log_ratio)


BASE = {
    "target": log_density,
    "init": {"mu": 0.0, "rate": np.ones(2)},
    "data": DATA,
    "support": {"rate": srmc.positive},
}
SINGULAR_INIT = {"fraction": 0.5, "weights": np.full(3, 1 / 3)}
SINGULAR_SUPPORT = {"fraction": srmc.interval(0, 1), "weights": srmc.simplex}
BINARY = {"target": binary_chain, "init": np.zeros(6), "support": srmc.binary}
BIMODAL = {"target": two_modes, "init": np.full(2, 3.0)}
NORMAL = {"target": correlated_normal, "init": np.zeros(2)}
EXTENSIONS = {"target": funnel, "init": np.zeros(3), "kernel": IndependenceSampler(), "transform": ScaleByFirst(0.0)}
GRADIENT_FREE = {"target": srmc.from_callable(lambda x: -x @ x, prior=[stats.norm(), stats.uniform()])}

_CALLS = {
    "default": BASE | {"derived": derived, "draws": 100},
    "nuts": BASE | {"kernel": srmc.NUTS()},
    "mala": BASE | {"kernel": srmc.MALA(), "repellence": None, "dtype": "float32"},
    "ula": BASE | {"kernel": srmc.ULA(step_size=0.05)},
    "underdamped": BASE | {"kernel": srmc.UnderdampedLangevin()},
    "random_walk": BASE | {"kernel": srmc.RandomWalk(), "thin": 2, "keep": ["mu"]},
    "slice": BASE | {"kernel": srmc.Slice()},
    "user_kernel": BASE | {"kernel": UniformWalk(target_accept=0.4)},
    "published": BASE | {"repellence": srmc.Repellence.published(0.05)},
    "track": BASE | {"track": tracked, "until": srmc.Precision(0.5)},
    "low_rank": {"target": correlated_normal, "init": np.zeros(130), "draws": 8},
    "supports": {
        "target": constrained_density,
        "init": {"angle": 0.0, "weights": np.full(3, 1 / 3), "fraction": 0.5},
        "support": {"angle": srmc.periodic(-np.pi, np.pi), "weights": srmc.simplex, "fraction": srmc.interval(0, 1)},
    },
    "boundary": {"target": truncated_normal, "init": 1.0},
    "missed_mode": BIMODAL,
    "parallel_tempering": BIMODAL | {"tempering": srmc.ParallelTempering(keep_rungs=True), "draws": 20},
    "tempered_transitions": BIMODAL | {"tempering": srmc.TemperedTransitions()},
    "manifold_mala": NORMAL | {"kernel": srmc.ManifoldMALA()},
    "riemann_hmc": NORMAL | {"kernel": srmc.RiemannHMC(metric_tensor)},
    "riemann_hmc_hessian": NORMAL | {"kernel": srmc.RiemannHMC()},
    "named_tuple": {"target": lambda x: -0.5 * (x.a**2 + x.b**2), "init": Pair(0.0, 0.0)},
    "gwg": BINARY | {"kernel": srmc.GWG()},
    "discrete_mala": BINARY | {"kernel": srmc.DiscreteMALA()},
    "published_discrete": BINARY | {"repellence": srmc.Repellence.published(0.01)},
    "mixed": {
        "target": mixed_density,
        "init": {"mu": 0.0, "label": 0, "bits": np.zeros(2)},
        "support": {"label": srmc.categorical(3), "bits": srmc.binary},
    },
    "extensions": EXTENSIONS,  # This and the next eight are not in format 1.
    "indicators": {
        "target": lambda x: -0.5 * (x["weight"] ** 2 + (3 * x["weight"] * x["is_on"] - 2) ** 2),
        "init": {"weight": 0.0, "is_on": 0},
        "support": {"is_on": srmc.binary},
    },
    "tails": NORMAL,
    "pairs": {"target": srmc.energy.Ising([(0, 1), (1, 2)], 0.3)},
    "fixed_step": NORMAL | {"kernel": srmc.MALA(step_size=1.0)},
    "counts": {"target": lambda x: -0.1 * jnp.sum(x), "init": np.zeros(2), "support": srmc.integer(0)},
    "basis": {"target": non_centered_walk, "init": {"log_sd": 0.0, "steps": np.zeros(12)}, "draws": 8},
    "partial_subsample": {"target": two_parts, "init": {"kept": 0.0, "rest": np.zeros(40)}, "keep": ["kept"]},
    "gradient_free": GRADIENT_FREE,
    # Checkpoints of runs that were killed in the named phase.
    "checkpoint_warmup": BASE | {"derived": derived},
    "checkpoint_pilot": BASE | {"derived": derived},  # This and the next four are not in format 1.
    "checkpoint_learning": {"target": funnel, "init": np.zeros(3)},
    "checkpoint_proposal": GRADIENT_FREE,
    "checkpoint_extensions": EXTENSIONS,
    "checkpoint_interrupted": BASE | {"derived": derived, "draws": 300},
    "checkpoint_sampling": BASE | {"derived": derived, "draws": 300},
    "checkpoint_singular": {
        "target": singular_density,
        "init": SINGULAR_INIT,
        "support": SINGULAR_SUPPORT,
        "draws": 300,
    },
    "checkpoint_ladder": BIMODAL | {"tempering": srmc.ParallelTempering(keep_rungs=True), "draws": 20},
}
CALLS = {name: {"chains": 2, "draws": 40, "seed": 0} | call for name, call in _CALLS.items()}
