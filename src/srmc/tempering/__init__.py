"""Sequences of densities from a reference to the target: swaps, annealing and the evidence."""

from srmc.tempering.config import ParallelTempering, TemperedTransitions
from srmc.tempering.summary import TemperingSummary

__all__ = ["ParallelTempering", "TemperedTransitions", "TemperingSummary"]
