"""Writes a run periodically, and resumes it."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace

import jax

from srmc.adaptation.kernel_selection import KernelAssignment
from srmc.errors import InputError
from srmc.kernels import Slice
from srmc.runtime.atomic_write import PathLike, require_writable
from srmc.runtime.distributed import any_process
from srmc.sampling.config import SamplerConfig
from srmc.sampling.driver import CheckpointCallback, skip_checkpoint
from srmc.sampling.state import RunState
from srmc.storage.encoding import Document, encode
from srmc.storage.identity import TargetFingerprint
from srmc.storage.locking import lock_checkpoint
from srmc.storage.resume import MismatchError, decode_resume_state, encode_resume_state, restore_kernels, restore_model
from srmc.storage.runs import SavedRun, read_run, write_run
from srmc.targets import Target
from srmc.transforms import Transform
from srmc.transforms.triangular import TriangularMap

MIN_SECONDS_BETWEEN_CHECKPOINTS = 1.0
MAX_SAVING_TIME_FRACTION = 0.05  # Of a run's time.
_ARGUMENT_NAMES = {  # Of the fields of `SamplerConfig` that are not named like their argument.
    "chain_count": "value of `chains`",
    "warmup_step_count": "value of `warmup`",
    "discrete_kernels": "value of `kernel`",
    "has_reference": "reference",
    "kept_names": "value of `keep`",
    "precision": "value of `until`",
    "start_digest": "start, `tuning` or `transform`",
}


@contextmanager
def acquire_checkpoint(path: PathLike | None) -> Iterator[None]:
    """Make this call the only writer of `path`. In a distributed job, the first process holds the lock for all."""
    with ExitStack() as stack:
        if path is not None:
            failure = None
            try:
                require_writable(path)
                if jax.process_index() == 0:
                    stack.enter_context(lock_checkpoint(path))
            except InputError as error:
                failure = error
            if any_process(failure is not None)[0]:
                raise failure or InputError(f"Another process of this job cannot lock or write the checkpoint {path}.")
        yield


@contextmanager
def write_checkpoints(path: PathLike | None, target: Target, run: RunState) -> Iterator[CheckpointCallback]:
    """The calls of a density with no gradient are costly, so its latest state is also saved after an exception."""
    if path is None:
        yield skip_checkpoint
        return
    writer = CheckpointWriter(path, target)
    if run.has_gradient:
        yield writer
        return
    writer(run, True)  # This computes the fingerprint while the density still works.
    try:
        yield writer
    except BaseException as error:
        if writer.save_latest_run():
            error.add_note(f"The run is saved in {path}. The same call resumes it.")
        raise


class CheckpointWriter:
    def __init__(self, path: PathLike, target: Target) -> None:
        self._path, self._target = path, target
        self._due_time = time.monotonic() + MIN_SECONDS_BETWEEN_CHECKPOINTS
        self._fingerprint: tuple[int, Transform | TriangularMap | None, TargetFingerprint] | None = None
        self._latest_run: RunState | None = None

    def __call__(self, run: RunState, is_required: bool) -> RunState:
        start_time, self._latest_run = time.monotonic(), run
        if jax.process_index() != 0 or not (is_required or start_time > self._due_time):
            return run
        run = replace(run, findings=replace(run.findings, checkpoint_error=None))
        try:
            write_run(self._path, SavedRun(run.get_result(), encode_resume_state(run, self._get_fingerprint(run))))
        except OSError as error:
            run = replace(run, findings=replace(run.findings, checkpoint_error=str(error)))
        end_time = time.monotonic()
        self._due_time = end_time + max(
            MIN_SECONDS_BETWEEN_CHECKPOINTS, (end_time - start_time) / MAX_SAVING_TIME_FRACTION
        )
        return run

    def save_latest_run(self) -> bool:
        """Return whether it succeeded. The density is not called."""
        if not (self._latest_run and self._fingerprint):
            return False
        return not self(replace(self._latest_run, is_finished=False), True).findings.checkpoint_error

    def _get_fingerprint(self, run: RunState) -> TargetFingerprint:
        """It costs hundreds of evaluations, so it is renewed only for a doubled draw count or a new transform.

        Without a gradient, it is renewed only at the end.
        """
        epoch = run.trace.step_count.bit_length() if run.has_gradient else int(run.is_finished)
        transform = run.sampler.transform
        if not self._fingerprint or self._fingerprint[0] != epoch or self._fingerprint[1] is not transform:
            self._fingerprint = epoch, transform, TargetFingerprint.compute(self._target, run.sampler, run.trace)
        return self._fingerprint[2]


def resume_run(
    path: PathLike, target: Target, config: SamplerConfig, draw_count: int, transform: Transform | TriangularMap | None
) -> RunState:
    """Return the run in a checkpoint, or raise `InputError` if this call would not have made it."""
    saved = read_run(path)
    state = decode_resume_state(saved.resume_document, path)
    stored = state.config
    if config.precision and stored.precision:
        limits = {"max_draws": config.precision.max_draws, "max_seconds": config.precision.max_seconds}
        stored = replace(stored, precision=replace(stored.precision, **limits))  # type: ignore[arg-type]
    if state.fingerprint.model_digest is None and state.fingerprint.has_init(target):
        # The digest is of unconstrained coordinates, whose last bits differ in files of format 1.
        stored = replace(stored, start_digest=config.start_digest)
    if stored.kernel == Slice() and config.kernel is None and not target.backend.has_gradient:
        stored = replace(stored, kernel=None)  # Format 1 stored that default as if it had been requested.
    try:
        # Another dtype changes the model, and another model changes the settings that follow from it.
        _require_equal_fields(stored, config, ["dtype"])
        run = restore_model(saved, state, target, transform)
        _require_equal_fields(stored, config, [field.name for field in fields(config)])
        if not config.precision and draw_count < run.target_draw_count:
            raise MismatchError(f"value of `draws`, {run.target_draw_count}")
        run = restore_kernels(run, state, target, KernelAssignment(config.kernel, config.discrete_kernels))
    except MismatchError as error:
        raise InputError(
            f"The checkpoint {path} was made with another {error}. Delete it, or choose another path."
        ) from None
    # A run that stopped at a limit of `until` continues, since that limit may have been raised.
    is_finished = run.is_finished and run.stop_reason is None and draw_count <= run.target_draw_count
    trace = run.trace.copy() if run.trace.is_subsample_partial and not is_finished else run.trace
    draw_count = max(draw_count, run.target_draw_count)
    return replace(run, config=config, trace=trace, target_draw_count=draw_count, is_finished=is_finished)


def _require_equal_fields(stored: SamplerConfig, requested: SamplerConfig, names: list[str]) -> None:
    for name in names:
        if _remove_addresses(encode(getattr(stored, name))) != _remove_addresses(encode(getattr(requested, name))):
            raise MismatchError(_ARGUMENT_NAMES.get(name, f"value of `{name}`"))


def _remove_addresses(document: Document) -> Document:
    """The repr of a user's kernel has memory addresses, which vary by process."""
    return jax.tree.map(
        lambda leaf: re.sub(r" at 0x[0-9a-fA-F]+", "", leaf) if isinstance(leaf, str) else leaf, document
    )
