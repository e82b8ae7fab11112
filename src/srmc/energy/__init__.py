"""Energy-based models with built-in full conditionals. Pass one to `srmc.sample` as the target."""

from srmc.energy.graph import lattice
from srmc.energy.rbm import RBM
from srmc.energy.spins import Ising, Potts

__all__ = ["RBM", "Ising", "Potts", "lattice"]
