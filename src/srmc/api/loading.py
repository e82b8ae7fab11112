"""The entry point `load`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from srmc.adaptation.kernel_selection import assign_kernels
from srmc.errors import InputError
from srmc.kernels import Kernel
from srmc.modes.mixture import MAX_MODE_COUNT
from srmc.recording.placeholder import has_placeholder
from srmc.recording.result import StopReason
from srmc.results.fit import Fit
from srmc.runtime.atomic_write import PathLike
from srmc.storage.resume import MismatchError, decode_resume_state, is_resumable, restore_kernels, restore_model
from srmc.storage.runs import read_run
from srmc.targets import Model, Target
from srmc.targets.batch_density import BatchDensity
from srmc.targets.layout import unflatten_from_paths
from srmc.targets.native_program import NativeProgram
from srmc.targets.target import use_target
from srmc.transforms import Transform
from srmc.types import PyTree


def load(
    path: PathLike,
    *,
    target: Callable[..., PyTree] | Model | None = None,
    data: PyTree = None,
    init: PyTree = None,
    support: PyTree = None,
    kernel: Kernel | Mapping[str, Kernel] | None = None,
    transform: Transform | None = None,
    derived: Callable[..., PyTree] | None = None,
    track: Callable[..., PyTree] | None = None,
    reference: PyTree = None,
) -> Fit:
    """Read a saved fit or a checkpoint. Nothing in the file is ever executed.

    Only `extend` needs the other arguments: the target and its data, and whatever else of the original call was your
    own code, such as `derived` or a support that is a function. The arrays of `transform` are read from the file.
    """
    saved = read_run(path)
    result, schema = saved.result, saved.result.trace.schema
    if result.trace.step_count < result.trace.thin:
        raise InputError(f"{path} is a checkpoint with no draws yet. Repeat the call that made it, to resume.")
    if not (result.is_finished or result.stop_reason):
        saved = saved._replace(result=replace(result, stop_reason=StopReason.INTERRUPTION))
    if target is None or not is_resumable(saved.resume_document):
        return Fit(saved.result, saved.resume_document, log_likelihood=dict(saved.log_likelihood))

    state = decode_resume_state(saved.resume_document, path)
    model = Model.from_arguments(target, init=init, data=data, support=support, kernel=kernel, reference=reference)
    program = model.log_density if isinstance(model.log_density, NativeProgram) else None
    has_derived = bool(schema.derived_dtypes.keys() - (program.output_layout.shapes if program else ()))
    has_derived &= not isinstance(model.log_density, BatchDensity)  # They may be blobs.
    for name, given, is_needed in [
        ("init", model.init, has_placeholder(schema.tree_structure)),
        ("support", model.support, has_placeholder(schema.supports)),
        ("kernel", model.kernel, has_placeholder([state.sampler.kernel, state.sampler.blocks])),
        ("transform", transform, has_placeholder(result.transform)),
        ("reference", model.reference, state.config.has_reference),
        ("derived", derived or model.derived, has_derived),
        ("track", track, bool(schema.tracked_layout.shapes)),
    ]:
        if is_needed and given is None:
            raise InputError(f"{path} cannot hold your own `{name}`. Pass it again: `srmc.load(..., {name}=...)`.")
    init = unflatten_from_paths(schema.tree_structure, state.fingerprint.init) if model.init is None else model.init
    model = replace(model, init=init, support=schema.supports if model.support is None else model.support)
    built = Target.from_model(
        model, derived=derived, track=track, dtype=state.config.dtype, kept=state.config.kept_names
    )
    if state.config.tempering:
        built = built.with_reference(model.reference, MAX_MODE_COUNT)
    try:
        with use_target(built):
            run = restore_model(saved, state, built, transform)
            run = restore_kernels(run, state, built, assign_kernels(built, model.kernel))
    except MismatchError as error:
        raise InputError(f"{path} was made with another {error}.") from None
    return Fit(run.get_result(), saved.resume_document, run, built)
