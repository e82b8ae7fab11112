"""Kernels with a position-dependent metric (Girolami and Calderhead 2011)."""

from srmc.kernels.manifold.base import ManifoldState
from srmc.kernels.manifold.hamiltonian import RiemannHMC
from srmc.kernels.manifold.langevin import ManifoldMALA
from srmc.kernels.manifold.trajectory_length import TrajectoryLengthState

__all__ = ["ManifoldMALA", "ManifoldState", "RiemannHMC", "TrajectoryLengthState"]
