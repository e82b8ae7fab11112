"""Score-repellent Monte Carlo on JAX: draws, estimates with calibrated standard errors, and diagnostics."""

from importlib import import_module
from types import ModuleType

from srmc.adaptation import Adaptation
from srmc.adapters import from_bambi, from_callable, from_numpyro, from_pymc, from_stan, from_torch
from srmc.api.annealing import AnnealingResult, anneal
from srmc.api.loading import load
from srmc.api.prior_predictive import prior_predictive
from srmc.api.sampling import sample
from srmc.diagnostics.problems import Problem
from srmc.errors import InputError, SamplingWarning, WorkerError
from srmc.estimators.array_interface import estimate
from srmc.estimators.mcse import Estimate
from srmc.kernels import GWG, HMC, MALA, NUTS, ULA, DiscreteMALA, Gibbs, Kernel, RandomWalk, Slice, UnderdampedLangevin
from srmc.kernels.manifold import ManifoldMALA, RiemannHMC
from srmc.repellence import PublishedRepellence, Repellence
from srmc.results.fit import Fit
from srmc.runtime.distributed import LostProcess
from srmc.sampling.stopping import Precision
from srmc.targets.model import Model
from srmc.targets.supports import binary, categorical, integer, interval, ordered, periodic, positive, real, simplex
from srmc.tempering import ParallelTempering, TemperedTransitions, TemperingSummary
from srmc.transforms import Transform

__version__ = "0.1.0"

__all__ = [
    "GWG",
    "HMC",
    "MALA",
    "NUTS",
    "ULA",
    "Adaptation",
    "AnnealingResult",
    "DiscreteMALA",
    "Estimate",
    "Fit",
    "Gibbs",
    "InputError",
    "Kernel",
    "LostProcess",
    "ManifoldMALA",
    "Model",
    "ParallelTempering",
    "Precision",
    "Problem",
    "PublishedRepellence",
    "RandomWalk",
    "Repellence",
    "RiemannHMC",
    "SamplingWarning",
    "Slice",
    "TemperedTransitions",
    "TemperingSummary",
    "Transform",
    "UnderdampedLangevin",
    "WorkerError",
    "anneal",
    "binary",
    "categorical",
    "estimate",
    "from_bambi",
    "from_callable",
    "from_numpyro",
    "from_pymc",
    "from_stan",
    "from_torch",
    "integer",
    "interval",
    "load",
    "ordered",
    "periodic",
    "positive",
    "prior_predictive",
    "real",
    "sample",
    "simplex",
]


def __getattr__(name: str) -> ModuleType:
    """Import these on first use, so that the sampler starts sooner."""
    if name in ("energy", "exact", "gan"):
        return import_module(f"srmc.{name}")
    raise AttributeError(f"module 'srmc' has no attribute {name!r}")
