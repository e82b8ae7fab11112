"""Builds the first state of a run."""

from dataclasses import replace

import jax
import numpy as np

from srmc.adaptation.coupling import find_coupling
from srmc.adaptation.fallback import FALLBACK_KERNEL
from srmc.adaptation.kernel_selection import choose_discrete_kernel
from srmc.adaptation.map_learning import MapLearning
from srmc.adaptation.proposal_learning import MAX_DIMENSION, ProposalLearning
from srmc.adaptation.schedule import WindowedWarmup
from srmc.adaptation.stage import WarmupStage
from srmc.adaptation.trajectory import set_trajectory_tuning
from srmc.engine.executor import Executor
from srmc.engine.placement import choose_chain_batch_count
from srmc.engine.state import ChainPosition, ChainState, DiscreteBlock, SamplerState, evaluate_points
from srmc.engine.transition import SingleSweep
from srmc.errors import InputError
from srmc.kernels import HMC, Gibbs, Kernel, Slice
from srmc.kernels.base import get_kernel_name
from srmc.recording.findings import Findings
from srmc.recording.placeholder import Placeholder, restore_tree
from srmc.recording.result import KernelSummary, RunResult
from srmc.recording.trace import Trace
from srmc.repellence import PublishedRepellence, Repelled
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.distributed import broadcast_seed
from srmc.runtime.dtypes import use_dtype
from srmc.sampling.config import SamplerConfig
from srmc.sampling.state import RunState
from srmc.targets import Target
from srmc.targets.initialization import find_initial_positions
from srmc.targets.reparameterization import apply_transform, check_transform
from srmc.tempering import ParallelTempering
from srmc.tempering.setup import add_tempering
from srmc.tracing.broadcast_check import find_outer_broadcast
from srmc.tracing.index_check import check_indices
from srmc.transforms import Preconditioner, Transform
from srmc.transforms.base import copy_transform
from srmc.transforms.triangular import TriangularMap


def create_run_state(
    target: Target,
    config: SamplerConfig,
    draw_count: int,
    starts: np.ndarray | None,
    transform: Transform | TriangularMap | None,
    warm_start: RunResult | None,
) -> tuple[RunState, Executor]:
    """`starts` has an exact unconstrained position for each chain."""
    trace = Trace.create(target.schema, config.kept_names, config.chain_count, config.thin, config.dtype)
    trace.require_capacity(draw_count)
    requested = np.tile(target.initial_position, (config.chain_count, 1)) if starts is None else starts
    with use_dtype(target.dtype):
        for name, function in ("the log density", target.log_density), ("derived or track", target.compute_outputs):
            if not target.program or target.extend_row:
                check_indices(name, function, requested[0].astype(target.dtype))
    findings = Findings(find_outer_broadcast(target.log_density.graph), nan_data_hint=target.data.describe_nan_data())

    executor = Executor(apply_transform(target, transform))
    target, seeds = executor.get_target(), broadcast_seed(config.seed)
    check_transform(target, requested)
    requested, rng = target.from_unconstrained(requested), np.random.default_rng(seeds.spawn(1)[0])
    positions = find_initial_positions(target, requested, starts is not None, rng)
    if starts is not None and (moved := np.flatnonzero((positions != requested).any(1)).tolist()):
        findings = findings.add_note(
            f"Chains {moved} start near, not at, their `starts`, where the density is not finite."
        )

    # Replicas would wait for the longest tree.
    allows_fallback = config.kernel is None and config.tempering is None and not _lacks_gradient(target)
    inherits_fallback = allows_fallback and warm_start and warm_start.kernel.is_fallback
    kernel = config.kernel or (Slice() if _lacks_gradient(target) else FALLBACK_KERNEL if inherits_fallback else HMC())
    preconditioner = _choose_preconditioner(target, config, kernel, warm_start)
    blocks = _create_blocks(executor, config, positions[0], rng)
    prng_seeds = seeds.generate_state(2 * config.chain_count).reshape(-1, 2)
    sampler = _create_sampler(target, config, kernel, preconditioner, blocks, positions, prng_seeds)
    if allows_fallback:
        sampler = set_trajectory_tuning(sampler, momentum_refresh_count=0.0, max_refinement_count=0.0, repeat_count=1.0)
    if warm_start:
        sampler = _inherit_tuning(sampler, warm_start.kernel, config.kernel is None)
    warmup = WindowedWarmup(config.warmup_step_count, allows_fallback, warm_start is not None)
    if _can_learn_map(target, config, kernel):
        warmup = replace(warmup, learning=MapLearning())
    stages: tuple[WarmupStage, ...] = (warmup,)
    if _can_learn_proposal(target, config):
        stages = (ProposalLearning(config.warmup_step_count, starts is not None, config.tempering is not None),)
    elif config.tempering:
        stages, sampler, findings = add_tempering(config.tempering, target, warmup, sampler, findings)
    sampler = executor.collect_evaluations(sampler)
    return RunState(config, stages, sampler, trace, findings, target.backend.has_gradient, draw_count), executor


def _lacks_gradient(target: Target) -> bool:
    return target.schema.dimension > 0 and not target.backend.has_gradient


def _can_learn_proposal(target: Target, config: SamplerConfig) -> bool:
    """Any option of the ladder requests a ladder. The processes of a job would each repeat every call."""
    is_default = config.kernel is None and config.reparameterize and config.warmup_step_count != 0
    is_supported = target.schema.dimension <= MAX_DIMENSION and not target.parameters.discrete
    has_ladder = config.tempering not in (None, ParallelTempering())
    return _lacks_gradient(target) and is_default and is_supported and not has_ladder and jax.process_count() == 1


def _can_learn_map(target: Target, config: SamplerConfig, kernel: Kernel) -> bool:
    """A map of one mode would hide the others from tempering. It has no second derivative, and runs only on a CPU."""
    is_affine = kernel.uses_preconditioner and not kernel.uses_local_metric and kernel.create_adaptation() is None
    is_affine &= not isinstance(target.transform, Transform)
    has_scores = target.backend.has_gradient and target.schema.dimension > 0
    is_compatible = config.tempering is None and not isinstance(config.repellence, PublishedRepellence)
    is_compatible &= kernel.is_adjusted  # A poor map would add to the bias.
    has_cpu = is_on_cpu() or target.backend.runs_on_host
    return config.reparameterize and is_affine and has_scores and is_compatible and has_cpu


def select_warm_start(target: Target, config: SamplerConfig, earlier: RunResult | None) -> RunResult | None:
    """Tuning in the coordinates of a learned map is of no use to a run that cannot have that map."""
    has_map = earlier is not None and isinstance(earlier.transform, TriangularMap)
    return None if has_map and not _can_learn_map(target, config, config.kernel or HMC()) else earlier


def _choose_preconditioner(
    target: Target, config: SamplerConfig, kernel: Kernel, warm_start: RunResult | None
) -> Preconditioner:
    dimension = target.schema.dimension
    if dimension and kernel.uses_preconditioner:
        if warm_start and warm_start.kernel.uses_preconditioner:
            return warm_start.preconditioner
        if config.warmup_step_count != 0:
            return Preconditioner.from_diagonal(target.initial_position[:dimension], np.ones(dimension))
    return Preconditioner.create_identity(dimension)


def _create_blocks(
    executor: Executor, config: SamplerConfig, position: np.ndarray, rng: np.random.Generator
) -> tuple[DiscreteBlock, ...]:
    shapes, repellence, blocks = executor.get_target().parameters.discrete_layout.shapes, config.repellence, []
    variable_count = config.chain_count * sum(count for _, count in shapes.values())
    for name, requested in config.discrete_kernels.items():
        coupling = None
        if requested is None and config.tempering is None and config.warmup_step_count != 0:
            has_conditionals = executor.get_conditionals(name, Gibbs()) is not None
            coupling = find_coupling(executor.get_target(), name, position, has_conditionals)
        kernel = Gibbs() if coupling else choose_discrete_kernel(executor, name, requested, position, rng)
        # A swap of replicas would have to move the history of the edges too.
        conditionals = None if coupling or config.tempering else executor.get_conditionals(name, kernel)
        row_count = shapes[name][0]
        rule = repellence.create_discrete_rule(kernel, row_count, variable_count, conditionals) if repellence else None
        blocks.append(DiscreteBlock(name, kernel, rule, coupling))
    return tuple(blocks)


def _create_sampler(
    target: Target,
    config: SamplerConfig,
    kernel: Kernel,
    preconditioner: Preconditioner,
    blocks: tuple[DiscreteBlock, ...],
    positions: np.ndarray,
    prng_seeds: np.ndarray,
) -> SamplerState:
    # A coupled move ignores the tilt of the coefficients, which then adds to their variance.
    is_coupled = any(block.coupling for block in blocks)
    rule = config.repellence.create_warmup_rule(target) if config.repellence and not is_coupled else None
    with use_dtype(target.dtype):
        continuous = jax.device_get(Repelled(kernel, rule).init(evaluate_points(target, preconditioner, positions)))
    discrete = [block.init_state(target, positions) for block in blocks]
    worst_proposal = ChainPosition.from_states(continuous, discrete) if preconditioner.dimension else None
    chains = ChainState(continuous, discrete, prng_seeds, worst_proposal, np.ones(config.chain_count))
    batch_count = choose_chain_batch_count(config.chain_count, target.backend.is_thread_safe)
    return SamplerState(
        kernel, kernel.target_accept, preconditioner, target.transform, rule, blocks, SingleSweep(), chains, batch_count
    )


def choose_transform(transform: Transform | None, warm_start: RunResult | None) -> Transform | TriangularMap | None:
    """An inherited preconditioner is in the coordinates of the earlier fit's transform, so that is inherited too."""
    if warm_start is None:
        return transform and copy_transform(transform)
    inherited = warm_start.transform
    name = inherited.description if isinstance(inherited, Placeholder) else inherited and type(inherited).__name__
    if transform is not None and type(transform).__name__ != name:
        raise InputError(f"transform is a {type(transform).__name__}, but the transform of `tuning` is {name}.")
    if not isinstance(inherited, Placeholder):
        return inherited
    if transform is None:
        raise InputError("tuning is a loaded fit with a transform, whose code a file cannot hold. Pass `transform`.")
    return restore_tree(inherited, transform, "transform")


def _inherit_tuning(sampler: SamplerState, earlier: KernelSummary, is_default: bool) -> SamplerState:
    if sampler.kernel.step_size is not None or get_kernel_name(sampler.kernel) != earlier.name:
        return sampler
    if is_default and earlier.is_default:
        sampler = replace(sampler, target_accept=earlier.target_accept)
    if sampler.states.tuning is not None:
        sampler = sampler.with_shared_states(
            tuning=restore_tree(earlier.tuning, sampler.states.tuning, "`state.tuning`")
        )
    return sampler.with_states(step_size=earlier.step_size)
