"""Markov transitions on one chain, with their tuning. They are independent of repellence and preconditioning."""

from srmc.kernels.base import Density, Info, Kernel, Point, State, metropolis
from srmc.kernels.discrete import GWG, DiscreteMALA, Gibbs
from srmc.kernels.hmc import HMC
from srmc.kernels.langevin import MALA, ULA, UnderdampedLangevin
from srmc.kernels.nuts import NUTS
from srmc.kernels.random_walk import RandomWalk
from srmc.kernels.slice import Slice

__all__ = [
    "GWG",
    "HMC",
    "MALA",
    "NUTS",
    "ULA",
    "Density",
    "DiscreteMALA",
    "Gibbs",
    "Info",
    "Kernel",
    "Point",
    "RandomWalk",
    "Slice",
    "State",
    "UnderdampedLangevin",
    "metropolis",
]
