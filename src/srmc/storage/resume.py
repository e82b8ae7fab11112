"""The state that a run continues from: its document, and its restoration around the user's code."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax

from srmc.adaptation.kernel_selection import KernelAssignment
from srmc.adaptation.stage import WarmupStage
from srmc.engine.state import ChainState, SamplerState
from srmc.errors import InputError
from srmc.kernels import Kernel, State
from srmc.recording.placeholder import has_placeholder, restore_tree
from srmc.repellence import BatchState
from srmc.runtime.atomic_write import PathLike
from srmc.runtime.dtypes import use_dtype
from srmc.sampling.config import SamplerConfig
from srmc.sampling.state import RunState
from srmc.storage.encoding import Document, decode, encode
from srmc.storage.identity import TargetFingerprint
from srmc.storage.runs import SavedRun, report_malformed_document
from srmc.targets import Target
from srmc.targets.reparameterization import apply_transform
from srmc.transforms import Transform
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree

RESUME_VERSION = 1  # Independent of the file's format version.

Tree = TypeVar("Tree")


class MismatchError(Exception):
    """The stored run has another model, kernel or setting. The message ends "was made with another ..."."""


class ResumeState(NamedTuple):
    config: SamplerConfig
    fingerprint: TargetFingerprint
    stages: tuple[WarmupStage, ...]
    sampler: SamplerState  # Without its preconditioner and transform, which are in the result.
    rollback_state: ChainState | None
    target_draw_count: int


def encode_resume_state(run: RunState, fingerprint: TargetFingerprint) -> Document:
    sampler = replace(run.sampler, preconditioner=None, transform=None)  # type: ignore[arg-type]
    state = ResumeState(run.config, fingerprint, run.stages, sampler, run.rollback_state, run.target_draw_count)
    return {"version": RESUME_VERSION} | {name: encode(value) for name, value in state._asdict().items()}


def is_resumable(document: Document) -> bool:
    return document["version"] == RESUME_VERSION


def require_resumable(document: Document, name: PathLike) -> None:
    if not is_resumable(document):
        raise InputError(
            f"{name} has version {document['version']} of the state for resuming, and this srmc reads version "
            f"{RESUME_VERSION}. Its results can be used, but to continue it, upgrade srmc."
        )


def decode_resume_state(document: Document, path: PathLike) -> ResumeState:
    require_resumable(document, path)
    with report_malformed_document(path):
        return ResumeState(*(decode(document[name]) for name in ResumeState._fields))


def restore_model(
    saved: SavedRun, state: ResumeState, target: Target, transform: Transform | TriangularMap | None
) -> RunState:
    """Return the run, still with any placeholders for kernels, if `target` and `transform` are those that it had."""
    result = saved.result
    if isinstance(result.transform, TriangularMap) and not isinstance(transform, Transform):
        transform = result.transform  # Warm-up has learned it, so the file holds all of it.
    if (result.transform is None) != (transform is None) or has_placeholder(transform):
        raise MismatchError("value of `transform`")
    transform = restore_tree(result.transform, transform, "transform")
    sampler = replace(state.sampler, preconditioner=result.preconditioner, transform=transform)
    if difference := state.fingerprint.find_model_difference(target, sampler, result.trace):
        raise MismatchError(difference)
    return RunState(
        config=state.config,
        stages=state.stages,
        sampler=sampler,
        trace=replace(result.trace, schema=target.schema),
        findings=result.findings,
        has_gradient=result.has_gradient,
        target_draw_count=state.target_draw_count,
        is_repelled=result.repellence.is_repelled,
        rollback_state=state.rollback_state,
        is_finished=result.is_finished,
        stop_reason=result.stop_reason,
    )


def restore_kernels(run: RunState, state: ResumeState, target: Target, kernels: KernelAssignment) -> RunState:
    """Replace the placeholders for kernels, and give the user's classes back to what those kernels carry."""

    def choose(stored: Tree, given: Tree | None) -> Tree:
        if not has_placeholder(stored):
            return stored
        if given is None:
            raise MismatchError("value of `kernel`")
        return given

    sampler = run.sampler
    if has_placeholder([sampler.kernel, sampler.blocks]):
        blocks = (block._replace(kernel=choose(block.kernel, kernels.discrete[block.name])) for block in sampler.blocks)
        sampler = replace(sampler, kernel=choose(sampler.kernel, kernels.continuous), blocks=tuple(blocks))
        if difference := state.fingerprint.find_kernel_difference(apply_transform(target, sampler.transform), sampler):
            raise MismatchError(difference)
    with use_dtype(target.dtype):
        templates = [
            _create_template(kernel, batch)
            for kernel, batch in zip(
                sampler.kernels, (sampler.chains.continuous, *sampler.chains.discrete), strict=True
            )
        ]
    sampler = replace(sampler, chains=_restore_states(sampler.chains, templates))
    stages = tuple(stage.restore_states(sampler) for stage in run.stages)
    return replace(run, stages=stages, sampler=sampler, rollback_state=_restore_states(run.rollback_state, templates))


def _create_template(kernel: Kernel, batch: BatchState) -> State:
    return kernel.init(jax.tree.map(lambda leaf: leaf[0], batch.states.point))


def _restore_states(tree: Tree, templates: list[State]) -> Tree:
    """Wherever `tree` holds the states of all kernels, the continuous one comes first."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, State))
    indices = [index for index, node in enumerate(nodes) if isinstance(node, State)]
    for count, index in enumerate(indices):
        nodes[index] = _restore_state(nodes[index], templates[count % len(templates)])
    return jax.tree.unflatten(structure, nodes)


def _restore_state(state: State, template: State) -> PyTree:
    # Format 1 stored a tuning for every kernel.
    tuning = None if template.tuning is None else restore_tree(state.tuning, template.tuning, "`state.tuning`")
    return state._replace(tuning=tuning, memory=restore_tree(state.memory, template.memory, "`state.memory`"))
