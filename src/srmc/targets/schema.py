"""The names, shapes and annotations of the variables of a target. They are part of the stored format."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import Layout
from srmc.targets.model import Model
from srmc.targets.supports import SupportSpec
from srmc.types import PyTree


class Annotations(NamedTuple):
    """For ArviZ: the names of the axes of each variable, the labels along those axes, and the observations."""

    dims: dict[str, list[str | None]]
    coords: dict[str, np.ndarray]
    observed: dict[str, np.ndarray]

    @classmethod
    def from_model(cls, model: Model, shapes: dict[str, tuple[int, ...]]) -> Self:
        observed = {name: np.array(value) for name, value in (model.observed or {}).items()}
        shapes = {name: value.shape for name, value in observed.items()} | shapes
        coords = {str(dim): _convert_labels(values) for dim, values in (model.coords or {}).items()}
        dims = {
            name: [None if dim is None else str(dim) for dim in ([axes] if isinstance(axes, str) else axes)]
            for name, axes in (model.dims or {}).items()
        }
        for name in dims.keys() & shapes.keys():
            if len(dims[name]) != len(shapes[name]):
                raise InputError(f"{name} has shape {shapes[name]}, which does not match its dims, {dims[name]}.")
            for dim, size in zip(dims[name], shapes[name], strict=True):
                if dim in coords and len(coords[dim]) != size:
                    raise InputError(f"{name} has {size} elements along {dim}, which has {len(coords[dim])} coords.")
        return cls(dims, coords, observed)

    def add_axis_labels(self, layout: Layout, shapes: dict[str, tuple[int, ...]]) -> Layout:
        """Label the arrays of `layout` that have their shape in `shapes`. Repeated labels would be ambiguous."""
        names = [name for name, shape in layout.shapes.items() if name in self.dims and shapes.get(name) == shape]
        labels = {}
        for dim in self.coords.keys() & {dim for name in names for dim in self.dims[name]}:
            values = self.coords[dim]
            if len(np.unique(values)) == len(values):
                labels[dim] = np.datetime_as_string(values, "auto") if values.dtype.kind == "M" else values
        return replace(layout, axis_labels={name: [labels.get(dim or "") for dim in self.dims[name]] for name in names})


def _convert_labels(values: Iterable[Hashable]) -> np.ndarray:
    """Return numbers, datetimes or strings, which are the dtypes that a NetCDF file can store."""
    import pandas

    index = pandas.Index(list(values), tupleize_cols=False)
    array = index.to_numpy()
    return array if array.dtype.kind in "biufM" else np.array([str(value) for value in index], str)


@dataclass(frozen=True)
class VariableSchema:
    """The names and shapes of the columns of a run. It is the part of the target that a stored fit retains."""

    unconstrained_layout: Layout  # Of the continuous coordinates.
    discrete_layout: Layout  # Of the one-hot arrays. Empty if the discrete parameters are not recorded.
    output_layout: Layout  # Of the parameters in constrained space, then the derived quantities.
    tracked_layout: Layout
    tree_structure: PyTree  # Of the parameters.
    tracked_tree_structure: PyTree
    derived_dtypes: dict[str, str]
    mode_jump_count: int = 0  # Innovations that follow the discrete ones: one per mode that tempering may find.
    supports: dict[str, SupportSpec] = field(default_factory=dict, compare=False)  # As in `Parameters`.
    annotations: Annotations = field(default_factory=lambda: Annotations({}, {}, {}), compare=False)

    def __post_init__(self) -> None:
        for name in ("unconstrained_layout", "output_layout"):
            layout = self.annotations.add_axis_labels(getattr(self, name), self.output_layout.shapes)
            object.__setattr__(self, name, layout)

    @property
    def dimension(self) -> int:
        """The number of continuous unconstrained coordinates."""
        return self.unconstrained_layout.size

    def cast_outputs(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Restore the dtype of each output, since all are recorded as floats."""
        dtypes = self.dtypes
        return {name: array.astype(dtypes.get(name, array.dtype), copy=False) for name, array in arrays.items()}

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtypes of the outputs that may not be floats."""
        return dict.fromkeys(self.discrete_layout.shapes, "int") | self.derived_dtypes
