"""The entry point `anneal`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from srmc.api.sampling import configure_run
from srmc.diagnostics.density_checks import check_density
from srmc.diagnostics.mode_checks import NARROW_REFERENCE
from srmc.diagnostics.problems import Problem, format_diagnostics, split_notes
from srmc.errors import InputError, SamplingWarning
from srmc.estimators.evidence import estimate_log_mean_weight
from srmc.estimators.mcse import Estimate
from srmc.kernels import Kernel
from srmc.recording.result import RunResult
from srmc.runtime.memory import require_memory
from srmc.runtime.progress import show_progress
from srmc.sampling.driver import run_warmup
from srmc.sampling.initialization import create_run_state
from srmc.targets import Model
from srmc.targets.layout import unflatten_from_paths
from srmc.targets.target import use_target
from srmc.tempering.annealing import anneal_particles
from srmc.tempering.config import AnnealingConfig
from srmc.tempering.setup import DROPPED_CONSTANTS
from srmc.types import PyTree
from srmc.validation import require_integer

MIN_PARTICLE_COUNT = 4  # For an MCSE.
MIN_WEIGHT_ESS = 20  # Empirical: below it, the MCSE of the evidence is too low.
BYTES_PER_PARTICLE_COORDINATE = 32  # Four copies in float64.


@dataclass(frozen=True)
class AnnealingResult:
    """The result of `srmc.anneal`.

    Attributes:
        log_evidence: forward it is a lower bound in expectation, and in reverse an upper one.
        draws: shaped like `init`, with arrays (particle, ...). Forward, they follow the target once weighted.
        log_weights: forward, the mean weight is the evidence; in reverse, its reciprocal.
        effective_particles: the ESS of the weights.
        notes: findings that need not make the result wrong, as in `fit.notes`.
    """

    log_evidence: Estimate
    draws: PyTree
    log_weights: np.ndarray
    effective_particles: float
    gradients: int
    problems: list[Problem]
    notes: list[str]


def anneal(
    target: Callable[..., PyTree] | Model,
    init: PyTree = None,
    *,
    reference: PyTree = None,
    reverse_from: PyTree = None,
    particles: int = 256,
    steps: int | None = None,
    data: PyTree = None,
    support: PyTree = None,
    kernel: Kernel | Mapping[str, Kernel] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: DTypeLike = "float64",
) -> AnnealingResult:
    """Annealed importance sampling, with temperatures and kernels that a short parallel tempering run tunes first.

    Args:
        reference: as for `ParallelTempering`.
        reverse_from: exact draws of the target, with a leading axis, to anneal from instead; or a single one. They are
            repeated until there are `particles`, and the MCSE treats those as independent.
        steps: the number of temperatures. By default it grows with the square of the barrier, up to 4,096.

    The other arguments are those of `srmc.sample`.
    """
    require_integer("particles", particles, minimum=MIN_PARTICLE_COUNT)
    tempering = AnnealingConfig(reference, jumps=False, steps=steps)
    model = Model.from_arguments(target, init=init, data=data, support=support, kernel=kernel)
    built, config, draw_count, _ = configure_run(model, tempering=tempering, repellence=None, seed=seed, dtype=dtype)
    if built.program and built.program.may_drop_constants:
        raise InputError(DROPPED_CONSTANTS)
    starts = None if reverse_from is None else built.unconstrain(reverse_from)
    count = max(particles, 0 if starts is None else len(starts))
    require_memory(BYTES_PER_PARTICLE_COORDINATE * count * len(built.initial_position), f"{count:,} particles")
    with show_progress(progress) as on_progress, use_target(built):
        run, executor = create_run_state(built, config, draw_count, None, None, None)
        run = run_warmup(run, executor, on_progress)
        final = anneal_particles(run.sampler, executor, count, starts, on_progress)

    with np.errstate(all="ignore"):
        log_overlap = estimate_log_mean_weight(np.log(np.asarray(final.overlap, float)))
        log_weights = np.fmax(np.asarray(final.log_weight, float), -np.inf) - log_overlap.value
        ess = float(np.nan_to_num(np.exp(2 * np.logaddexp.reduce(log_weights) - np.logaddexp.reduce(2 * log_weights))))
    value, error = estimate_log_mean_weight(log_weights)
    evidence = Estimate(float(value if starts is None else -value), float(np.hypot(error, log_overlap.error)))
    problems, notes = split_notes(_check_annealing(run.get_result(), ess, count))
    if problems:
        warnings.warn(format_diagnostics(problems), SamplingWarning, stacklevel=2)
    # A particle of weight zero may lie outside a support.
    positions = np.where(
        np.isneginf(log_weights)[:, None], final.flat_position[log_weights.argmax()], final.flat_position
    )
    outputs = built.schema.cast_outputs(built.schema.output_layout.split(built.evaluate_outputs(positions)))
    gradient_count = run.sampler.gradient_count + int(final.gradient_count.sum(dtype=float))
    draws = unflatten_from_paths(built.schema.tree_structure, outputs)
    return AnnealingResult(evidence, draws, log_weights, ess, gradient_count, problems, notes)


def _check_annealing(result: RunResult, ess: float, particle_count: int) -> Iterator[Problem | str]:
    yield from check_density(result)
    if result.findings.is_reference_too_narrow:
        yield NARROW_REFERENCE
    if not ess >= min(MIN_WEIGHT_ESS, particle_count / 2):
        assert result.findings.ladder
        yield Problem(
            "few_draws",
            f"The ESS of the weights is only {ess:.0f}, so the error of the evidence may exceed its MCSE. Use more "
            f"than {len(result.findings.ladder.betas) - 1} steps, or a reference closer to the target.",
        )
