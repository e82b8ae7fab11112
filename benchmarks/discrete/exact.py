"""Exact values for discrete models."""

import itertools

import jax
import numpy as np


def enumerate_states(log_density, shape: tuple[int, ...], levels: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Return every state as an integer array, and its probability."""
    states = np.array(list(itertools.product(range(levels), repeat=int(np.prod(shape))))).reshape(-1, *shape)
    with jax.enable_x64(True):
        return states, np.asarray(jax.nn.softmax(jax.jit(jax.vmap(log_density))(states)))


def compute_torus_log_partition(side: int, coupling: float) -> float:
    """Return the log partition function of the Ising model on a square torus (Kaufman 1949)."""
    k = np.arange(2 * side)
    gamma = np.arccosh(np.cosh(2 * coupling) / np.tanh(2 * coupling) - np.cos(np.pi * k / side))
    gamma[0] = 2 * coupling + np.log(np.tanh(coupling))
    factors = np.array([2 * f(side * gamma[parity::2] / 2) for parity in (0, 1) for f in (np.cosh, np.sinh)])
    log_magnitudes = np.log(np.abs(factors)).sum(1)
    signs = np.sign(factors).prod(1)
    log_sum = log_magnitudes.max() + np.log(signs @ np.exp(log_magnitudes - log_magnitudes.max()) / 2)
    return float(side**2 / 2 * np.log(2 * np.sinh(2 * coupling)) + log_sum)


def compute_torus_energy(side: int, coupling: float) -> float:
    """Return the mean energy over the temperature, by a central difference of the log partition function."""
    above, below = (compute_torus_log_partition(side, coupling * (1 + shift)) for shift in (1e-5, -1e-5))
    return (below - above) / 2e-5
