"""Energy models, exact samplers and GAN samplers."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import srmc

CHAIN_COUNT, SWEEP_COUNT, HIDDEN_UNIT_COUNT, LATENT_DIMENSION = 4, 1000, 32, 8


def build_lattice(site_count):
    return srmc.energy.lattice(site_count // 20, 20)


def run_numpy_sweeps(site_count, redraw):
    """Run checkerboard Gibbs sweeps. `redraw(spins, rng)` draws every site given its neighbors."""
    rng = np.random.default_rng(0)
    block_indices = np.indices((site_count // 20, 20)).sum(0) % 2
    spins = np.ones((CHAIN_COUNT, *block_indices.shape), int)
    for step in range(2 * SWEEP_COUNT):
        spins = np.where(block_indices == step % 2, redraw(spins, rng), spins)


def sum_neighbors(spins):
    return sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (-1, -2))


def redraw_ising(spins, rng):
    return np.where(rng.random(spins.shape) < special.expit(sum_neighbors(spins) / 2), 1, -1)


def redraw_potts(spins, rng):
    masses = np.exp(0.5 * sum_neighbors(1.0 * (spins == np.arange(3).reshape(3, 1, 1, 1)))).cumsum(0)
    return (masses < rng.random(spins.shape) * masses[-1]).sum(0)


@cache
def build_rbm_weights(visible_count):
    return np.random.default_rng(0).normal(0, visible_count**-0.5, (visible_count, HIDDEN_UNIT_COUNT))


def run_numpy_rbm(visible_count, _):
    rng = np.random.default_rng(0)
    units = np.zeros((CHAIN_COUNT, visible_count))
    for matrix in [build_rbm_weights(visible_count), build_rbm_weights(visible_count).T] * SWEEP_COUNT:
        units = rng.random((CHAIN_COUNT, matrix.shape[1])) < special.expit(units @ matrix)


def multimodal_log_density(x, xp=jnp):
    return xp.sum(xp.cos(3 * x) - x**2 / 4, 0)


def run_numpy_rejection(draws, _):
    rng = np.random.default_rng(0)
    while draws > 0:
        draws -= np.sum(np.log(rng.random(100_000)) < multimodal_log_density(rng.uniform(-6, 6, (2, 100_000)), np) - 2)


def build_exact_feature(sampler):
    return (
        lambda draws: sampler(multimodal_log_density, [-6, -6], [6, 6], draws=draws, seed=0),
        DRAW_SIZE,
        REJECTION_BASELINE,
    )


def build_envelope(_):
    """Return the proposal and its log scale: exp(2 - x·x / 4) is the density of N(0, 2I) times 4πe²."""
    return stats.multivariate_normal(np.zeros(2), 2), -2 - np.log(4 * np.pi)


def run_numpy_top_k(count, _):
    np.argsort(np.random.default_rng(0).gumbel(size=(100, count)) + np.linspace(0, 5, count))[:, -10:]


def discriminate(x):
    return multimodal_log_density(x) / 4


@jax.jit
def _evaluate_network(key):
    latents = jax.random.normal(key, (100_000, LATENT_DIMENSION))
    return jax.vmap(jax.value_and_grad(lambda z: discriminate(jnp.tanh(z))))(latents)


def run_network_passes(_, result):
    jax.block_until_ready(_evaluate_network(jax.random.key(0)))
    return result.evaluations / 100_000


def build_gan_feature(sampler):
    def run(count):
        return sampler(srmc.gan.latent_target(jnp.tanh, discriminate, latent_shape=LATENT_DIMENSION), count, seed=0)

    return run, (10_000, "samples"), ("Network passes with gradients", run_network_passes)


@cache
def generate_examples(count):
    return np.random.default_rng(0).normal(0, [[[0.5]], [[1.0]]], (2, count, LATENT_DIMENSION))


def run_scipy_calibration(count, _):
    real, generated = (multimodal_log_density(samples.T, np) / 4 for samples in generate_examples(count))

    def compute_loss(coefficients):
        return np.logaddexp(0, np.r_[-np.polyval(coefficients, real), np.polyval(coefficients, generated)]).mean()

    optimize.minimize(compute_loss, np.zeros(2))


def sample_and_estimate(model):
    return srmc.sample(model, seed=0).estimate()


SPIN_SIZE = (400, "spins")
DRAW_SIZE = (10_000, "draws")
REJECTION_BASELINE = ("NumPy's rejection", run_numpy_rejection)
FEATURES = {
    "`energy.Ising`": (
        lambda n: sample_and_estimate(srmc.energy.Ising(build_lattice(n), 0.25)),
        SPIN_SIZE,
        ("NumPy's sweeps", lambda n, _: run_numpy_sweeps(n, redraw_ising)),
    ),
    "`energy.Potts`": (
        lambda n: sample_and_estimate(srmc.energy.Potts(build_lattice(n), 3, 0.5)),
        SPIN_SIZE,
        ("NumPy's sweeps", lambda n, _: run_numpy_sweeps(n, redraw_potts)),
    ),
    "`energy.RBM`": (
        lambda n: sample_and_estimate(srmc.energy.RBM(build_rbm_weights(n))),
        (400, "units"),
        ("NumPy's sweeps", run_numpy_rbm),
    ),
    "`exact.astar`": build_exact_feature(srmc.exact.astar),
    "`exact.os_star`": build_exact_feature(srmc.exact.os_star),
    "`exact.accept_reject`": (
        lambda n: srmc.exact.accept_reject(multimodal_log_density, build_envelope, draws=n, seed=0),
        DRAW_SIZE,
        REJECTION_BASELINE,
    ),
    "`exact.top_k`": (
        lambda n: srmc.exact.top_k(np.linspace(0, 5, n), 10, draws=100, seed=0),
        (10_000, "weights"),
        ("NumPy's sort", run_numpy_top_k),
    ),
    "`gan.refine`": build_gan_feature(srmc.gan.refine),
    "`gan.reject`": build_gan_feature(srmc.gan.reject),
    "`gan.metropolis_hastings`": build_gan_feature(srmc.gan.metropolis_hastings),
    "`gan.calibrate`": (
        lambda n: srmc.gan.calibrate(discriminate, *generate_examples(n)),
        (10_000, "samples"),
        ("SciPy's BFGS", run_scipy_calibration),
    ),
}
