"""The container that the installed ArviZ takes."""

from collections.abc import Mapping
from typing import Any


def is_legacy_arviz() -> bool:
    """Whether it is a version before 1.0, which has its own container."""
    import arviz

    return arviz.__version__.startswith("0.")


def build_inference_data(groups: Mapping[str, Any]) -> Any:
    """`groups` has an xarray `Dataset` for each name."""
    import arviz
    import xarray

    return arviz.InferenceData(**groups) if is_legacy_arviz() else xarray.DataTree.from_dict(groups)
