"""Create the replicas of a sampler, and move them to new temperatures. This runs in NumPy, between rounds."""

from dataclasses import replace

import jax
import numpy as np

from srmc.adaptation.trajectory import set_trajectory_tuning
from srmc.engine.executor import Executor
from srmc.engine.state import SamplerState
from srmc.engine.sweep import BlockStates
from srmc.modes.curves import ONE_SD_QUANTILES
from srmc.modes.mixture import LaplaceApproximation
from srmc.modes.search import compute_search_radius
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.memory import require_memory
from srmc.targets import Target
from srmc.targets.reference_check import draw_from_reference
from srmc.tempering.config import ParallelTempering, TemperingConfig
from srmc.tempering.schedule import find_nearest_betas, predict_cumulative_barrier
from srmc.tempering.state import Ladder, ReplicaState
from srmc.tempering.transitions import LadderTransition, ParallelTemperingTransition
from srmc.transforms import Preconditioner

MAX_REPLICA_LEAPFROG_STEPS = 24.0  # Empirical. All replicas wait for the longest trajectory.
LOGISTIC_SCALE_PER_SD = 0.55  # √3 / π
INITIAL_LOG_RATIO = 1e30  # So high that the first swap does not replace the initial position.
BYTES_PER_REPLICA_COORDINATE = 160  # About 20 arrays in float64.
INITIAL_PHASE_STEP_COUNT = 128  # Empirical.
PUSHFORWARD_DRAW_COUNT = 64  # They give the sd of a wide reference to about 10%.


def get_ladder(sampler: SamplerState) -> Ladder:
    assert isinstance(sampler.transition, LadderTransition)
    return sampler.transition.ladder


def fits_preconditioners(sampler: SamplerState) -> bool:
    return bool(sampler.preconditioner.dimension and sampler.kernel.uses_preconditioner and sampler.step_count)


def build_parallel_transition(config: TemperingConfig, ladder: Ladder, scan_count: int) -> ParallelTemperingTransition:
    stores_replicas = isinstance(config, ParallelTempering) and config.keep_rungs
    return ParallelTemperingTransition(ladder, config.jumps, np.int32(scan_count), stores_replicas)


def predict_barrier(target: Target, sampler: SamplerState) -> np.ndarray | None:
    """`predict_cumulative_barrier` for normal approximations of the reference and of the chains' mode."""
    reference, fitted = target.reference, sampler.preconditioner
    if not reference or reference.transform or sampler.blocks or not fits_preconditioners(sampler):
        return None
    offsets, sds = np.zeros(fitted.dimension), compute_search_radius(fitted)
    if not (is_default := np.asarray(reference.is_default)).all():
        with use_dtype(target.dtype):
            low, median, high = np.quantile(draw_from_reference(reference, target.parameters), ONE_SD_QUANTILES, 0)
        offsets, sds = np.where(is_default, [offsets, sds], [median - fitted.center, (high - low) / 2])
    marginal_sds = fitted.compute_marginal_sds()
    barrier = predict_cumulative_barrier(offsets / marginal_sds, sds / marginal_sds)
    return barrier if np.isfinite(barrier[-1]) else None


def create_replicas(
    target: Target,
    sampler: SamplerState,
    config: TemperingConfig,
    betas: np.ndarray,
    modes: LaplaceApproximation | None,
) -> SamplerState:
    """Copy each chain to every temperature, with preconditioners between the target's and the reference's."""
    fitted = sampler.preconditioner
    reference_sds, target_sds = compute_search_radius(fitted), fitted.compute_marginal_sds()
    preconditioners = [
        Preconditioner.from_diagonal(fitted.center, (beta / target_sds**2 + (1 - beta) / reference_sds**2) ** -0.5)
        if fits_preconditioners(sampler) and beta < 1
        else fitted
        for beta in betas[1:]
    ]
    unconstrained = _push_forward(target, sampler)
    reference_scale = LOGISTIC_SCALE_PER_SD * compute_search_radius(unconstrained)
    ladder = Ladder(betas, fitted, unconstrained.center, reference_scale, np.zeros(0), modes)
    sampler = set_trajectory_tuning(
        replace(sampler, transition=build_parallel_transition(config, ladder, 1)),
        max_posterior_sd=1.0,
        max_leapfrog_steps=MAX_REPLICA_LEAPFROG_STEPS,
        momentum_refresh_count=None,
    )
    blocks = BlockStates(sampler.chains.continuous, sampler.chains.discrete)
    single = blocks, sampler.get_flat_positions(), np.full(sampler.chain_count, INITIAL_LOG_RATIO)
    sources = jax.tree.map(lambda leaf: leaf[:, None], single)
    return _assign_replicas(sampler, sources, np.zeros(len(betas) - 1, int), ladder, preconditioners)


def move_replicas(
    sampler: SamplerState, betas: np.ndarray, preconditioners: list[Preconditioner], modes: LaplaceApproximation | None
) -> SamplerState:
    """Each new temperature takes the state of the nearest old one, and its entry in `preconditioners`."""
    ladder, replicas = get_ladder(sampler), sampler.chains.transition_state
    indices = find_nearest_betas(ladder.betas[1:], betas[1:])
    sources = replicas.blocks, replicas.flat_position, replicas.log_ratio
    ladder = ladder._replace(betas=betas, modes=modes)
    return _assign_replicas(sampler, sources, indices, ladder, [preconditioners[index] for index in indices])


def share_step_sizes(sampler: SamplerState) -> SamplerState:
    """At each temperature, give all chains their median step size."""
    replicas = sampler.chains.transition_state
    step_sizes = replicas.blocks.continuous.states.step_size
    continuous = replicas.blocks.continuous.with_states(
        step_size=np.tile(np.median(step_sizes, 0), (len(step_sizes), 1))
    )
    return sampler.with_chains(
        transition_state=replicas._replace(blocks=replicas.blocks._replace(continuous=continuous))
    )


def estimate_initial_phase_log_density(sampler: SamplerState, executor: Executor) -> tuple[SamplerState, float]:
    """Return the median log density of untempered chains whose discrete variables start exactly at `init`.

    Near a first-order phase transition, tempering can leave the ordered phase permanently, which this value reveals.
    It is -inf if there is no discrete parameter, or if the log density at `init` is not finite. The returned sampler
    differs only in its gradient count.
    """
    target = executor.get_target(sampler)
    if not sampler.blocks or not np.isfinite(target.evaluate(target.initial_position[None])[0][0]):
        return sampler, -np.inf
    positions = np.tile(target.initial_position, (sampler.chain_count, 1))
    # A new tilt would leave the ordered phase too.
    probe = replace(
        sampler, blocks=tuple(block._replace(rule=block.rule and block.rule.disable()) for block in sampler.blocks)
    )
    probe = probe.with_chains(discrete=[block.init_state(target, positions) for block in probe.blocks])
    chunks = []
    for probe, records in executor.run(probe, INITIAL_PHASE_STEP_COUNT):  # noqa: B007, B020
        chunks.append(records["log_density"].copy())
    median = np.median(np.concatenate(chunks, 1)[:, INITIAL_PHASE_STEP_COUNT // 2 :])
    return replace(sampler, gradient_count=probe.gradient_count), float(median)


def _push_forward(target: Target, sampler: SamplerState) -> Preconditioner:
    """The preconditioner's counterpart in the coordinates that the reference is defined in."""
    preconditioner = sampler.preconditioner
    if not (target.reference and target.reference.transform):
        return preconditioner
    z = np.random.default_rng(sampler.chains.prng_seed[0]).normal(
        size=(PUSHFORWARD_DRAW_COUNT, preconditioner.dimension)
    )
    positions = np.tile(sampler.get_flat_positions()[0], (len(z), 1))
    positions[:, : z.shape[1]] = preconditioner.unwhiten(z)
    images = target.to_unconstrained(positions)[:, : z.shape[1]]
    return Preconditioner.from_diagonal(images.mean(0), images.std(0))


def _assign_replicas(
    sampler: SamplerState,
    sources: tuple[BlockStates, np.ndarray, np.ndarray],
    indices: np.ndarray,
    ladder: Ladder,
    preconditioners: list[Preconditioner],
) -> SamplerState:
    shape = sampler.chain_count, len(ladder.betas), sources[1].shape[-1]
    require_memory(BYTES_PER_REPLICA_COORDINATE * int(np.prod(shape)), f"{len(ladder.betas)} temperatures per chain")
    blocks, positions, log_ratios = jax.tree.map(lambda leaf: leaf[:, indices], sources)
    nan_positions = np.full(shape, np.nan) if sampler.preconditioner.dimension else None
    replicas = ReplicaState(blocks, positions, log_ratios, np.zeros(shape[:2], np.int32), nan_positions)
    stacked = jax.tree.map(lambda *leaves: np.array(leaves), *preconditioners)
    ladder = ladder._replace(preconditioners=stacked, log_ratio_offsets=np.zeros(len(indices)))
    transition = replace(sampler.transition, ladder=ladder)  # type: ignore[type-var]
    return replace(sampler, preconditioner=preconditioners[-1], transition=transition).with_chains(
        transition_state=replicas
    )
