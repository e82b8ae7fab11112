"""Stored runs: netCDF-4 files that ArviZ opens directly.

The container is the same in all format versions:

    /                attribute `srmc_format`, the version
    /posterior       a variable for each name, with dimensions (chain, draw, NAME_dim_0, ...) unless a model names them
    /sample_stats    likewise
    /log_likelihood  likewise, as is /posterior_predictive; srmc never reads the latter or the next two
    /observed_data   likewise, with no chain or draw
    /estimates       the summary, with the dimension `statistic` instead
    /srmc/manifest   JSON as bytes: each variable's original name, dtype and CRC-32, and the tree of the state
    /srmc/arrays     the concatenated bytes of the state's arrays

An empty group is omitted.
The manifest holds the CRC-32 of `arrays`, and the attribute `crc32` of `/srmc` that of the manifest.
"""

from __future__ import annotations

import io
import json
import os
import re
import struct
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from srmc.errors import InputError
from srmc.runtime.atomic_write import PathLike, write_atomically
from srmc.types import PyTree

if TYPE_CHECKING:
    import h5netcdf
    import h5py
    import xarray

FORMAT_VERSION = 2

_CHECKSUMMED_GROUPS = ("posterior", "sample_stats", "log_likelihood")  # Format 1 has no checksum of the last.
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEADER_BYTES = 48  # The size of the superblock. HDF5 itself detects truncation after it.
_RAW_DTYPE_KINDS = "biufcMU"  # Dtypes whose raw bytes fully represent their values.
_CHUNK_MAX_BYTES = 2**22  # Bytes per write of a large array. Empirical.
_MAX_LABEL_BYTES = 200  # netCDF allows 256 bytes, including the suffixes that are appended here.
# ArviZ creates dimensions with these names, and fails on a variable that has one.
_RESERVED_NAMES = frozenset({"chain", "draw", "sample", "metric", "summary", "quantile", "hdi", "ci_bound"})


class StoredGroups(NamedTuple):
    """The contents of a file that srmc reads back. Arrays are shaped (chain, draw, ...).

    `state` is a tree of dicts with string keys, lists, None, bools, ints, floats, strings, and NumPy arrays and
    scalars of numbers, bools, times or text.
    """

    posterior: dict[str, np.ndarray]
    sample_stats: dict[str, np.ndarray]
    state: PyTree = None
    version: int = FORMAT_VERSION  # Of the file that it was read from. `write` always writes the newest.
    log_likelihood: Mapping[str, np.ndarray] = {}  # From `read`. `write` takes it among the extras.


class ArvizExtras(NamedTuple):
    """Additional groups and labels for ArviZ. `read` does not return them."""

    dims: Mapping[str, Sequence[str | None]] = {}  # By variable, for the axes after chain and draw.
    coords: Mapping[str, np.ndarray] = {}
    observed_data: Mapping[str, np.ndarray] = {}
    log_likelihood: Mapping[str, np.ndarray] = {}
    posterior_predictive: Mapping[str, np.ndarray] = {}
    estimates: Mapping[str, np.ndarray] = {}  # Each is shaped (statistic, ...).
    statistics: Sequence[str] = ()


class _Variable(NamedTuple):
    name: str
    label: str  # The name, sanitized for netCDF and ArviZ.
    dims: tuple[str, ...]
    values: np.ndarray


def write(path: PathLike, stored: StoredGroups, extras: ArvizExtras | None = None) -> None:
    """Write a run atomically."""
    # HDF5 can crash the process after a failed write, so it writes to memory only.
    with io.BytesIO() as buffer:
        _write_run(buffer, stored, extras or ArvizExtras())
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())


def read(path: PathLike) -> StoredGroups:
    """Read a run, or raise `InputError` that says whether the file is truncated, corrupted, not srmc's or too new."""
    import h5py

    location = os.path.expanduser(path)
    try:
        with open(location, "rb") as stream:
            header = stream.read(_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    wrong_format_error = InputError(
        f"{path} is not a run saved by srmc. Pass a netCDF file from `fit.save` or `--out`."
    )
    if not _HDF5_SIGNATURE.startswith(header[: len(_HDF5_SIGNATURE)]):
        raise wrong_format_error
    try:
        # Pass a stream: given a path, HDF5 cannot open a file that ArviZ has open with other settings.
        with open(location, "rb") as stream, h5py.File(stream, "r") as file:
            if "srmc_format" not in file.attrs:
                raise wrong_format_error
            if (version := file.attrs["srmc_format"].item()) > FORMAT_VERSION:
                raise InputError(
                    f"{path} was saved by a newer srmc, in format {version}; "
                    f"this one reads up to format {FORMAT_VERSION}. Upgrade srmc."
                )
            return _read_run(file)._replace(version=version)
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        is_truncated = len(header) < _HEADER_BYTES or "truncated file" in str(error)
        reason = "truncated, as by an interrupted copy" if is_truncated else "corrupted, or was edited after saving"
        raise InputError(f"{path} is {reason}. Use another copy, or sample again.") from error


def to_datatree(stored: StoredGroups, extras: ArvizExtras | None = None) -> xarray.DataTree:
    """Return the groups that ArviZ would read from the file. The arrays are shared, not copied."""
    import xarray

    return xarray.DataTree.from_dict(
        {
            group: xarray.Dataset({variable.label: (variable.dims, variable.values) for variable in variables}, coords)
            for group, (variables, coords) in _build_groups(stored, extras or ArvizExtras()).items()
        }
    )


def _build_groups(
    stored: StoredGroups, extras: ArvizExtras
) -> dict[str, tuple[list[_Variable], dict[str, np.ndarray]]]:
    draw_dims = "chain", "draw"
    groups = {
        "posterior": _build_group(stored.posterior, draw_dims, extras),
        "sample_stats": _build_group(stored.sample_stats, draw_dims, ArvizExtras()),
        "log_likelihood": _build_group(extras.log_likelihood, draw_dims, extras),
        "posterior_predictive": _build_group(extras.posterior_predictive, draw_dims, extras),
        "observed_data": _build_group(extras.observed_data, (), extras),
        "estimates": _build_group(extras.estimates, ("statistic",), extras),
    }
    groups["estimates"][1]["statistic"] = np.array(extras.statistics, str)
    return {name: group for name, group in groups.items() if group[0]}


def _build_group(
    arrays: Mapping[str, np.ndarray], leading_dims: tuple[str, ...], extras: ArvizExtras
) -> tuple[list[_Variable], dict[str, np.ndarray]]:
    """Return variables and coordinates with unique valid labels. Valid names are reserved first, so never change."""
    used_labels = {*_RESERVED_NAMES, *leading_dims}

    def reserve_label(label: str) -> str:
        while label in used_labels:
            label += "_"
        used_labels.add(label)
        return label

    names = sorted(arrays, key=lambda name: _sanitize_name(name) != name or name in used_labels)
    labels = {name: reserve_label(_sanitize_name(name)) for name in names}
    variables = []
    coords: dict[str, np.ndarray] = {}
    shared_dims: dict[tuple[str, int, int], str] = {}
    for name, array in arrays.items():
        values, dims = np.asarray(array), list(leading_dims)
        sizes = zip(leading_dims, values.shape, strict=False)
        has_size_conflict = any(len(coords.setdefault(dim, np.arange(size))) != size for dim, size in sizes)
        if values.ndim < len(leading_dims) or has_size_conflict:
            raise ValueError(f"{name!r} has shape {values.shape}, but all arrays must share the axes {leading_dims}.")
        # The log likelihood of a vector lacks its last axis.
        requested_dims = [*extras.dims.get(name, ()), *[None] * values.ndim]
        for axis, size in enumerate(values.shape[len(leading_dims) :]):
            if (dim := requested_dims[axis]) is None:
                dims.append(reserve_label(f"{labels[name]}_dim_{axis}"))
            else:
                # A dimension has one size, and occurs at most once per variable.
                key = dim, size, requested_dims[:axis].count(dim)
                dims.append(shared_dims.get(key) or shared_dims.setdefault(key, reserve_label(_sanitize_name(dim))))
            coordinate = extras.coords.get(dim, ()) if dim else ()
            coords[dims[-1]] = np.asarray(coordinate) if 0 < len(coordinate) == size else np.arange(size)
        variables.append(_Variable(name, labels[name], tuple(dims), values))
    return variables, coords


def _sanitize_name(name: str) -> str:
    normalized = unicodedata.normalize("NFC", name)
    label = "".join(character if character.isprintable() and character != "/" else "_" for character in normalized)
    label = label.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore").strip()
    label = label.replace("_nc4_", "_nc4-")  # A marker that netCDF readers strip.
    return label if re.match(r"\w", label) else "_" + label


def _write_run(buffer: io.BytesIO, stored: StoredGroups, extras: ArvizExtras) -> None:
    import h5netcdf

    # From its 1.8 format on, HDF5 checksums its own structures.
    with h5netcdf.File(buffer, "w", libver=("v108", "v108")) as file:
        file.attrs["srmc_format"] = np.int32(FORMAT_VERSION)
        group_manifests = {
            name: _write_group(file.create_group(name), variables, coords)
            for name, (variables, coords) in _build_groups(stored, extras).items()
        }
        manifest: dict[str, Any] = {group: group_manifests.get(group, []) for group in _CHECKSUMMED_GROUPS}
        srmc_group = file.create_group("srmc")
        arrays: list[np.ndarray] = []
        manifest["state"] = _encode_tree(stored.state, arrays)
        manifest["crc32"] = _write_bytes(srmc_group, "arrays", arrays)
        manifest_bytes = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        srmc_group.attrs["crc32"] = np.uint32(_write_bytes(srmc_group, "manifest", [manifest_bytes]))


def _write_group(
    group: h5netcdf.Group, variables: list[_Variable], coords: dict[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Write one group and return its part of the manifest."""
    for dim, index in coords.items():
        group.dimensions[dim] = len(index)
        _write_coordinate(group, dim, index)
    return [
        {"name": name, "label": label, "dtype": values.dtype.str, "crc32": _write_numbers(group, label, dims, values)}
        for name, label, dims, values in variables
    ]


def _write_coordinate(group: h5netcdf.Group, dim: str, index: np.ndarray) -> None:
    import h5py

    if index.dtype.kind == "U":
        texts = [text.replace("\0", "?").encode(errors="replace").decode() for text in index.tolist()]
        group.create_variable(dim, (dim,), h5py.string_dtype(), data=np.array(texts, object))
    elif index.dtype.kind == "M":
        _write_numbers(group, dim, (dim,), index.astype("M8[us]").astype(np.int64))
        group[dim].attrs.update(units="microseconds since 1970-01-01", calendar="proleptic_gregorian")
    else:
        _write_numbers(group, dim, (dim,), index)


def _write_numbers(group: h5netcdf.Group, label: str, dims: tuple[str, ...], values: np.ndarray) -> int:
    """Write `values` as the variable `label`, and return the CRC-32 of the written bytes."""
    # netCDF has neither booleans nor half precision.
    dtype = np.dtype({"?": "i1", "e": "f4"}.get(values.dtype.char, values.dtype.str))
    variable = group.create_variable(label, dims, dtype)
    if values.dtype == bool:
        variable.attrs["dtype"] = "bool"  # The convention of xarray.
    checksum = 0
    for chunk_index in _iterate_chunk_indices(values):
        variable[chunk_index] = chunk = np.asarray(values[chunk_index], dtype, order="C")
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum


def _iterate_chunk_indices(values: np.ndarray) -> Iterator[tuple[int, slice] | EllipsisType]:
    """Yield indices that cover `values` in C order, so that a strided view is copied one chunk at a time."""
    if values.nbytes > _CHUNK_MAX_BYTES and values.ndim > 1:
        chunk_length = max(1, _CHUNK_MAX_BYTES // values[0, 0].nbytes)
        for chain in range(len(values)):
            for start in range(0, values.shape[1], chunk_length):
                yield chain, slice(start, start + chunk_length)
    elif values.size:
        yield ...


def _write_bytes(group: h5netcdf.Group, label: str, arrays: list[np.ndarray]) -> int:
    """Write the bytes of `arrays` consecutively, without concatenating them in memory, and return their CRC-32."""
    group.dimensions[f"{label}_byte"] = sum(array.nbytes for array in arrays)
    variable = group.create_variable(label, (f"{label}_byte",), np.uint8)
    start = checksum = 0
    for array in arrays:
        variable[start : start + array.nbytes] = content = array.ravel().view(np.uint8)
        checksum = zlib.crc32(content.data, checksum)
        start += array.nbytes
    return checksum


def _read_run(file: h5py.File) -> StoredGroups:
    def read_verified(location: str, checksum: int) -> np.ndarray:
        values = file[location][...]
        if zlib.crc32(values) != checksum:
            raise ValueError(f"The checksum of {location} does not match.")
        return values

    manifest = json.loads(read_verified("srmc/manifest", file["srmc"].attrs["crc32"].item()).tobytes())
    posterior, sample_stats, log_likelihood = (
        {
            entry["name"]: read_verified(f"{group}/{entry['label']}", entry["crc32"]).astype(entry["dtype"], copy=False)
            for entry in manifest.get(group, [])
        }
        for group in _CHECKSUMMED_GROUPS
    )
    arrays = io.BytesIO(read_verified("srmc/arrays", manifest["crc32"]).data)
    return StoredGroups(posterior, sample_stats, _decode_tree(manifest["state"], arrays), log_likelihood=log_likelihood)


def _encode_tree(node: PyTree, arrays: list[np.ndarray]) -> PyTree:
    """Convert a tree to JSON, where a list is [kind, content], and append its arrays to `arrays`."""
    match node:
        case None | bool() | str():
            return node
        case np.ndarray() | np.generic() if node.dtype.kind in _RAW_DTYPE_KINDS:
            arrays.append(np.asarray(node))
            return ["array" if isinstance(node, np.ndarray) else "scalar", [node.dtype.str, node.shape]]
        case int():
            return ["int", hex(node)]  # Python limits the length of decimal integers.
        case float():
            return ["float", struct.pack(">d", node).hex()]  # Bit-exact, even for NaN.
        case list():
            return ["list", [_encode_tree(child, arrays) for child in node]]
        case dict() if all(isinstance(key, str) for key in node):
            return {key: _encode_tree(child, arrays) for key, child in node.items()}
    raise TypeError(f"A stored state cannot contain this {type(node).__name__}: {node!r:.80}")


def _decode_tree(node: PyTree, arrays: io.BytesIO) -> PyTree:
    match node:
        case ["array" | "scalar" as kind, [dtype, shape]] if np.dtype(dtype).kind in _RAW_DTYPE_KINDS:
            array = np.empty(shape, dtype)
            arrays.readinto(array.reshape(-1).view(np.uint8).data)
            return array if kind == "array" else array[()]
        case ["int", digits]:
            return int(digits, 16)
        case ["float", digits]:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["list", children]:
            return [_decode_tree(child, arrays) for child in children]
        case dict():
            return {key: _decode_tree(child, arrays) for key, child in node.items()}
    return node
