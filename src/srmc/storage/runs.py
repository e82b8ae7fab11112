"""A run as a file. Its result is kept apart from the state for resuming, which `load` need not be able to read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from srmc.errors import InputError
from srmc.recording.buffers import ThinnedBuffer
from srmc.recording.records import build_full_layout
from srmc.recording.result import RunResult
from srmc.recording.trace import Trace
from srmc.runtime.atomic_write import PathLike
from srmc.storage import netcdf
from srmc.storage.encoding import Document, decode, encode
from srmc.storage.migrations import migrate_document
from srmc.targets.layout import Layout
from srmc.validation import require_path

ARVIZ_NAMES = {"log_density": "lp", "acceptance": "acceptance_rate", "divergent": "diverging", "gradients": "n_steps"}


class SavedRun(NamedTuple):
    result: RunResult
    resume_document: Document  # See `storage/resume.py`.
    log_likelihood: Mapping[str, np.ndarray] = {}  # Only when read.


def build_arviz_groups(trace: Trace) -> netcdf.StoredGroups:
    stats = {ARVIZ_NAMES.get(name, name): values for name, values in trace.get_stats().items()}
    return netcdf.StoredGroups(trace.get_draws(), stats)


def write_run(path: PathLike, saved: SavedRun, extras: netcdf.ArvizExtras | None = None) -> None:
    trace = saved.result.trace
    document = {"result": encode(replace(saved.result, trace=_split_columns(trace))), "resume": saved.resume_document}
    extras = extras or netcdf.ArvizExtras(*trace.schema.annotations)
    netcdf.write(path, build_arviz_groups(trace)._replace(state=document), extras)


def read_run(path: PathLike) -> SavedRun:
    require_path(path)
    stored = netcdf.read(path)
    with report_malformed_document(path):
        document = migrate_document(stored.state, stored.version)
        result = decode(document["result"])
        trace = _join_columns(result.trace, stored.posterior)
        return SavedRun(replace(result, trace=trace), document["resume"], stored.log_likelihood)


@contextmanager
def report_malformed_document(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not hold a run that srmc can read.") from error


def _split_columns(trace: Trace) -> Trace:
    """Cut each buffer to its filled part, and make the array of each record buffer a dict by column name."""

    def split(buffer: ThinnedBuffer | None, layout: Layout, omitted: str = "") -> ThinnedBuffer | None:
        if buffer is None:
            return None
        columns = {name: buffer.array[rows] for name, rows in layout.slices.items() if name != omitted}
        return replace(buffer, array=columns)  # type: ignore[arg-type]

    trace = trace.map_buffers(lambda buffer: replace(buffer, array=buffer.filled))
    subsample, subsample_layout = trace.subsample_buffer, build_full_layout(trace.schema)
    if subsample and trace.is_subsample_partial:
        subsample, subsample_layout = replace(subsample, array=subsample.array[trace.kept_columns]), trace.kept_layout
    # The outputs of the stored draws are the posterior group.
    draws = split(trace.draw_buffer, trace.kept_layout, omitted="outputs")
    return replace(trace, draw_buffer=draws, subsample_buffer=split(subsample, subsample_layout))


def _join_columns(trace: Trace, posterior: dict[str, np.ndarray]) -> Trace:
    """The inverse of `_split_columns`. A column that a file lacks is zero."""

    def join(columns: dict[str, np.ndarray], layout: Layout) -> np.ndarray:
        array = np.zeros((layout.size, *columns["log_density"].shape[1:]), trace.dtype)
        for name, values in columns.items():
            array[layout.slices[name]] = values
        return array

    draws, subsample, full_layout = trace.draw_buffer, trace.subsample_buffer, build_full_layout(trace.schema)
    if draws:
        draws = replace(draws, array=join(draws.array, trace.kept_layout))  # type: ignore[arg-type]
        outputs = draws.array[trace.kept_layout.slices["outputs"]]
        for name, rows in trace.kept_outputs.slices.items():
            outputs[rows] = np.moveaxis(posterior[name].reshape(*outputs.shape[1:], len(outputs[rows])), -1, 0)
    if subsample:
        array = join(subsample.array, trace.kept_layout if trace.is_subsample_partial else full_layout)  # type: ignore[arg-type]
        if trace.is_subsample_partial:
            kept, array = array, np.zeros((full_layout.size, *array.shape[1:]), trace.dtype)
            array[trace.kept_columns] = kept
        subsample = replace(subsample, array=array)
    return replace(trace, draw_buffer=draws, subsample_buffer=subsample)
