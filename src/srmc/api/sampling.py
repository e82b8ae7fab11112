"""The entry point `sample`."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from srmc.adaptation.kernel_selection import assign_kernels
from srmc.engine.executor import Executor
from srmc.engine.placement import MAX_DEFAULT_CHAIN_COUNT, choose_chain_count
from srmc.errors import InputError
from srmc.kernels import Kernel
from srmc.modes.mixture import MAX_MODE_COUNT
from srmc.recording.records import build_full_layout
from srmc.recording.result import RunResult
from srmc.repellence import Repellence
from srmc.repellence.base import RepellenceConfig
from srmc.results.fit import Fit, run_and_diagnose
from srmc.runtime.atomic_write import PathLike
from srmc.runtime.devices import use_cpu
from srmc.sampling.config import (
    SamplerConfig,
    compute_start_digest,
    parse_dtype,
    parse_keep,
    require_counts,
    select_kept_names,
    split_starts,
)
from srmc.sampling.initialization import choose_transform, create_run_state, select_warm_start
from srmc.sampling.stopping import Precision
from srmc.storage.checkpoints import acquire_checkpoint, resume_run, write_checkpoints
from srmc.targets import Model, Target
from srmc.targets.target import use_target
from srmc.tempering.config import TemperingConfig
from srmc.tempering.setup import require_tempering_support
from srmc.tracing.compiler_choice import is_costly
from srmc.transforms import Transform
from srmc.types import PyTree

MAX_FILLING_ELEMENT_COUNT = 2**26  # Of the records of a run that gets a chain for each core: half a gigabyte.
_INIT_OR_STARTS = "Give either init, one point to start near, or starts, an exact point for each chain."


def sample(
    target: Callable[..., PyTree] | Model,
    init: PyTree = None,
    *,
    starts: PyTree = None,
    data: PyTree = None,
    support: PyTree = None,
    kernel: Kernel | Mapping[str, Kernel] | None = None,
    repellence: RepellenceConfig | None = Repellence(),  # noqa: B008 (it is immutable)
    tempering: TemperingConfig | None = None,
    transform: Transform | None = None,
    reparameterize: bool = True,
    chains: int | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    seed: int | None = None,
    derived: Callable[..., PyTree] | None = None,
    keep: Iterable[str] | None = None,
    thin: int = 1,
    tuning: Fit | None = None,
    until: Precision | None = None,
    track: Callable[..., PyTree] | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    dtype: DTypeLike = "float64",
) -> Fit:
    """Draw from a density, and return the draws with estimates and diagnostics.

    Args:
        target: `log_density(x)`, or `log_density(x, data)` when data is given, written with `jax.numpy`;
            or a `Model`, as from `srmc.from_stan` or `srmc.from_pymc`, which has its own `init` and supports.
        init: one point in the constrained space: an array or any pytree. Chains start near it.
        starts: instead of init, exact initial positions with a leading chain axis.
        data: arrays and floats are traced, so new data of one shape compiles nothing; ints and strings are static.
        support: one support, or a dict by name; what is not named is real. A value in the dict may be a function
            of the parameters named before it.
        kernel: by default HMC, which falls back to NUTS where the geometry is hard, and Gibbs for discrete
            parameters. With no gradient, moves from a learned proposal. A dict gives kernels by name.
        repellence: calibrated in warm-up; None disables it.
        tempering: `ParallelTempering()` or `TemperedTransitions()`, for separated modes.
        transform: a nonlinear reparameterization of the unconstrained coordinates, for the kernel to sample in.
        reparameterize: without `transform`, warm-up learns one where that helps, as in a funnel; False keeps it affine.
        chains: 4, one for each core up to 16, two for each process of a distributed job, or as many as `starts` has.
        draws: steps per chain, after warm-up.
        warmup: steps per chain; by default it stops when the adaptation has converged.
        seed: makes the result bit-identical, on one machine and version. For a GPU, see the manual.
        derived: `f(x)` or `f(x, data)`, a dict of quantities to store and summarize with the parameters.
        keep: store only these names.
        thin: store only every thin-th draw.
        tuning: an earlier fit whose step size and preconditioner warm-up starts from.
        until: sample until each MCSE is small enough.
        track: `f(x)` or `f(x, data)`; keep only its running estimate, in constant memory, and no draws.
        checkpoint: a path to save to periodically; the same call again resumes from it. It has one writer at a time.
        progress: by default a bar shows when there is a terminal or notebook.
        dtype: "float64" or "float32". JAX's own setting is left as it is.

    Raises:
        InputError: before any sampling, if an argument or the model is invalid.
    """
    for name, value, kind, example in [
        ("kernel", kernel, Kernel | Mapping, "a kernel such as srmc.NUTS()"),
        ("repellence", repellence, RepellenceConfig, "srmc.Repellence() or srmc.Repellence.published(alpha)"),
        ("tempering", tempering, TemperingConfig, "srmc.ParallelTempering() or srmc.TemperedTransitions()"),
        ("transform", transform, Transform, "an instance of a subclass of srmc.Transform"),
        ("derived", derived, Callable, "a function"),
        ("track", track, Callable, "a function"),
        ("tuning", tuning, Fit, "an earlier fit"),
        ("until", until, Precision, "a precision such as srmc.Precision(0.01)"),
        ("checkpoint", checkpoint, str | os.PathLike, "a path"),
        ("progress", progress, bool, "True or False"),
    ]:
        if value is not None and not isinstance(value, kind):  # type: ignore[arg-type]
            raise InputError(f"{name} must be None or {example}, got {value!r}.")
    if not isinstance(reparameterize, bool | np.bool):
        raise InputError(f"reparameterize must be True or False, got {reparameterize!r}.")
    if init is not None and starts is not None:
        raise InputError(_INIT_OR_STARTS)
    model = Model.from_arguments(target, init=init, data=data, support=support, kernel=kernel)
    model.warn_if_stale()
    warm_start = tuning.result if tuning else None
    with acquire_checkpoint(checkpoint):
        built, config, draw_count, positions = configure_run(
            model,
            starts=starts,
            repellence=repellence,
            tempering=tempering,
            transform=transform,
            reparameterize=reparameterize,
            chains=chains,
            draws=draws,
            warmup=warmup,
            seed=seed,
            derived=derived,
            keep=keep,
            thin=thin,
            warm_start=warm_start,
            until=until,
            track=track,
            dtype=dtype,
            allows_more_chains=not checkpoint,  # It must resume on any machine.
        )
        warm_start = select_warm_start(built, config, warm_start)
        chosen = choose_transform(transform, warm_start)
        with use_target(built):
            if checkpoint and Path(checkpoint).expanduser().exists():
                run, executor = resume_run(checkpoint, built, config, draw_count, chosen), Executor(built)
            else:
                run, executor = create_run_state(built, config, draw_count, positions, chosen, warm_start)
            with write_checkpoints(checkpoint, built, run) as writer:
                return run_and_diagnose(run, built, executor, progress, writer)


class RunRequest(NamedTuple):
    target: Target
    config: SamplerConfig
    draw_count: int
    starts: np.ndarray | None  # Unconstrained.


def _gains_from_more_chains(target: Target, draw_count: int) -> bool:
    element_count = MAX_DEFAULT_CHAIN_COUNT * draw_count * build_full_layout(target.schema).size
    # XLA splits a costly gradient over the cores.
    is_parallel = target.backend.is_thread_safe and not is_costly(target.log_density.graph.jaxpr)
    return is_parallel and element_count <= MAX_FILLING_ELEMENT_COUNT


def configure_run(
    model: Model,
    *,
    repellence: RepellenceConfig | None,
    tempering: TemperingConfig | None,
    seed: int | None,
    dtype: DTypeLike,
    starts: PyTree = None,
    transform: Transform | None = None,
    reparameterize: bool = False,
    chains: int | None = None,
    draws: int = 1,
    warmup: int | None = None,
    derived: Callable[..., PyTree] | None = None,
    keep: Iterable[str] | None = None,
    thin: int = 1,
    warm_start: RunResult | None = None,
    until: Precision | None = None,
    track: Callable[..., PyTree] | None = None,
    allows_more_chains: bool = False,
) -> RunRequest:
    """Validate the arguments, and trace the model."""
    model.check_names("starts", starts)
    if starts is not None:
        init, chains = split_starts(starts, chains)
        model = replace(model, init=init)
    elif model.init is None:
        raise InputError(_INIT_OR_STARTS)
    require_counts(1 if chains is None else chains, draws, warmup, seed, thin, until)
    prefixes = parse_keep(keep, track is not None)
    target = Target.from_model(model, derived=derived, track=track, dtype=parse_dtype(dtype), kept=prefixes)
    kernels, reference = assign_kernels(target, model.kernel), None
    if repellence:
        repellence.require_support(target, is_tempered=tempering is not None)
    if tempering:
        require_tempering_support(kernels.continuous, warmup)
        reference = model.reference if tempering.reference is None else tempering.reference
        target, tempering = target.with_reference(reference, MAX_MODE_COUNT), replace(tempering, reference=None)
    if warm_start and warm_start.trace.schema.unconstrained_layout != target.schema.unconstrained_layout:
        raise InputError("tuning is a fit of other parameters: their names or shapes differ.")
    positions = None if starts is None else target.unconstrain(starts)
    if chains is None:
        with use_cpu(target.backend.runs_on_host):
            chains = choose_chain_count(allows_more_chains and _gains_from_more_chains(target, draws))
    config = SamplerConfig(
        chain_count=int(chains),
        warmup_step_count=None if warmup is None else int(warmup),
        seed=None if seed is None else int(seed),
        kernel=kernels.continuous,
        discrete_kernels=kernels.discrete,
        repellence=repellence,
        tempering=tempering,
        has_reference=reference is not None,
        kept_names=select_kept_names(prefixes, target.schema, track is not None),
        thin=int(thin),
        precision=until,
        dtype=target.dtype.name,
        start_digest=compute_start_digest(
            target.initial_position if positions is None else positions, warm_start, transform
        ),
        reparameterize=bool(reparameterize),
    )
    return RunRequest(target, config, min(int(draws), until.max_draws) if until else int(draws), positions)
