"""Kernels for one binary or categorical parameter, given all the others."""

from srmc.kernels.discrete.base import DiscreteDensity, DiscreteKernel
from srmc.kernels.discrete.gibbs import Gibbs
from srmc.kernels.discrete.gradient_informed import GWG, DiscreteMALA

__all__ = ["GWG", "DiscreteDensity", "DiscreteKernel", "DiscreteMALA", "Gibbs"]
