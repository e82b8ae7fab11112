"""The posteriors that samplers are compared on.

Each module is a model file for `srmc sample`: it defines `log_density(x, data)`, `init` and `support`. It also defines
`load(data_directory)`, which returns its data, and optionally `load_reference(data_directory)` (posteriordb's draws) or
`get_exact_truth()`. Those import their helpers when called, so that the file also works outside this package.

To add a posterior, write its module, list it below, and add a function of that name to `baselines/pymc_models.py` and
`baselines/numpyro_models.py`. Then `python -m benchmarks.baselines.check` checks that the three densities agree.
"""

import importlib
from types import ModuleType

SMALL = ("schools", "kidiq", "garch", "diamonds", "german", "radon")
LARGE = ("volatility", "chain")
HELD_OUT = ("seizures", "mixture", "emax", "horseshoe")  # Also small, and not used to tune repellence or the estimator.
ALL = SMALL + LARGE + HELD_OUT


def model(name: str) -> ModuleType:
    """Return the module that defines a posterior."""
    return importlib.import_module(f"{__name__}.{name}")


def get_size_class(name: str) -> str:
    """Return "small" or "large". A small posterior gets longer runs and more seeds."""
    return "large" if name in LARGE else "small"


def load_reference(name: str, data_directory) -> dict | None:
    """Return posteriordb's draws as (chain, draw, ...) arrays by the suite's parameter names, or None if absent."""
    module = model(name)
    return module.load_reference(data_directory) if hasattr(module, "load_reference") else None
