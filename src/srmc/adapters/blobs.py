"""The extra results of a log density, which emcee calls blobs, as derived quantities."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import Layout, build_layout, flatten_with_paths

CACHE_SIZE = 2048  # In calls. A draw's blobs are read soon after its log density.


def split_result(result: object) -> tuple[object, Sequence[object]]:
    """Return the log density and the blobs."""
    if not (isinstance(result, tuple | list) and len(result) > 1):
        return result, ()
    return result[0], () if all(blob is None for blob in result[1:]) else result[1:]


def name_blobs(blobs: Sequence[object], names: Sequence[str] | None) -> dict[str, np.ndarray]:
    if names is not None and len(names) != len(blobs):
        raise InputError(f"blobs names {len(names)} results, but the function returned {len(blobs)} after the first.")
    tree = blobs[0] if blobs else {}
    if names is not None or len(blobs) > 1 or not isinstance(tree, Mapping):
        tree = dict(zip(names or [f"blob_{index}" for index in range(len(blobs))], blobs, strict=True))
    arrays = {name: np.asarray(leaf) for name, leaf in flatten_with_paths(tree)[0].items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"A blob must be a real number or an array of them, but {name} is {array!r:.80}.")
    return arrays


class BlobCache:
    """The blobs of the latest calls as flat rows, so that recording a draw needs no second call."""

    def __init__(self, example: dict[str, np.ndarray], names: Sequence[str] | None) -> None:
        self.layout: Layout = build_layout(example)
        self._names = names
        self._entries: OrderedDict[bytes, tuple[float, np.ndarray]] = OrderedDict()

    def find(self, key: bytes) -> tuple[float, np.ndarray] | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def store(self, key: bytes, log_density: float, blobs: Sequence[object]) -> None:
        row = np.full(self.layout.size, np.nan)
        if np.isfinite(log_density):  # Elsewhere a function may return any blobs, or none.
            arrays = name_blobs(blobs, self._names)
            if (shapes := build_layout(arrays).shapes) != self.layout.shapes:
                raise InputError(f"The blobs must always have the shapes {self.layout.shapes}, got {shapes}.")
            row = np.concatenate([arrays[name].ravel() for name in self.layout.shapes], dtype=float)
        self._entries[key] = log_density, row
        if len(self._entries) > CACHE_SIZE:
            self._entries.popitem(last=False)
