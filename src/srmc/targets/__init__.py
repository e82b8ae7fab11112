"""The target distribution: the user's log density as a function of one flat unconstrained position."""

from srmc.targets.model import Model
from srmc.targets.target import Target

__all__ = ["Model", "Target"]
