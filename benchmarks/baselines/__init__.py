"""The baseline libraries, each configured as its documentation recommends.

Each library's module defines `prepare(name, data, **options)`, which returns `draw(seed)`. That returns 4 chains of
1,000 draws in float64, as NumPy arrays (chain, draw, ...) by parameter name. Only its first call compiles.
"""

import importlib
import os

CHAIN_COUNT = 4
DRAW_COUNT = 1000

BASELINES = {
    "nutpie-lowrank": ("with_nutpie", {"low_rank": True}),
    "nutpie": ("with_nutpie", {"low_rank": False}),
    "numpyro": ("with_numpyro", {}),
}


def prepare(baseline: str, name: str, data: dict):
    """Import only `baseline`, and return its `draw(seed)` for a model of the suite. Call it in a new process."""
    # JAX reads these when it is imported.
    os.environ.update(JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES=str(CHAIN_COUNT))
    module, options = BASELINES[baseline]
    return importlib.import_module(f"{__name__}.{module}").prepare(name, data, **options)
