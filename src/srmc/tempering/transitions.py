"""The two tempered transitions: parallel tempering, and annealing to the reference and back."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.loop import derive_keys
from srmc.engine.state import ChainState, SamplerState
from srmc.engine.sweep import BlockInfos
from srmc.engine.transition import Transition, TransitionContext, TransitionResult
from srmc.kernels import Point
from srmc.kernels.base import compute_acceptance_probability
from srmc.recording.findings import Findings
from srmc.recording.records import StatisticsLayout
from srmc.targets import Target
from srmc.targets.layout import Layout
from srmc.targets.reference import Reference
from srmc.targets.schema import VariableSchema
from srmc.tempering import moves
from srmc.tempering.state import AnnealingSchedule, Ladder, ReplicaState
from srmc.tempering.tempered_sweep import JumpResult, Particle, TemperedSweep, split_keys
from srmc.types import Array, PyTree


class LadderSums(NamedTuple):
    """The statistics of one draw that are summed over the run."""

    weights: Array  # For each pair of levels: the stepping-stone weight.
    swaps: Array  # For each pair of levels: the acceptance probability.
    round_trips: Array
    uncovered: Array  # Nonzero if the target's replica is where the reference has no density.
    bridge: Array

    @classmethod
    def build_layout(cls, pair_count: int) -> Layout:
        return Layout(dict(zip(cls._fields, [(pair_count,), (pair_count,), (), (), (2,)], strict=True)))


@dataclass(frozen=True)
class LadderTransition(Transition):
    ladder: Ladder
    allows_jumps: bool = field(metadata={"static": True})

    crosses_modes = True

    def prepare(self, target: Target) -> Reference | None:
        return target.reference

    def allows_conditionals(self, target: Target) -> bool:
        # The conditionals ignore a reference that favors some discrete values.
        return bool(target.reference and target.reference.is_uniform)

    def build_tempered_sweep(self, context: TransitionContext) -> TemperedSweep:
        reference = context.prepared._replace(center=self.ladder.reference_center, scale=self.ladder.reference_scale)
        return TemperedSweep(context.sweep, reference, self.ladder)

    @np.errstate(all="ignore")
    def update_findings(self, findings: Findings, target: Target, sampler: SamplerState) -> Findings:
        """Locate a proposal of any replica at which the target's log density is NaN or +inf."""
        recorded, dimension = sampler.chains.transition_state.nan_position, target.schema.dimension
        if recorded is None or findings.nan_replica_location:
            return findings
        positions = np.array(recorded, float)
        for level in range(1, positions.shape[1]):
            preconditioner = self.ladder.get_preconditioner(level - 1)
            positions[:, level, :dimension] = preconditioner.unwhiten(positions[:, level, :dimension])
        if not len(positions := positions[np.isfinite(positions).all(-1)]):
            return findings
        # A tempered density is also NaN where the reference's is, and a diverged trajectory overflows in any model.
        has_finite_values = np.isfinite(target.evaluate_outputs(positions)[:, : target.parameters.layout.size]).all(1)
        if not len(positions := positions[has_finite_values & ~(target.evaluate(positions)[0] < np.inf)]):
            return findings
        nearest = np.abs(sampler.preconditioner.whiten(positions[:, :dimension])).max(1).argmin()
        return replace(findings, nan_replica_location=target.describe(positions[nearest]))


class _ReferenceDraw(NamedTuple):
    flat_position: jax.Array
    log_density: jax.Array  # Of the target.
    log_ratio: jax.Array


class _ScanResult(NamedTuple):
    """What a draw takes from its last scan."""

    infos: BlockInfos  # Of the target's replica.
    innovation: jax.Array
    reference_draw: _ReferenceDraw


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParallelTemperingTransition(LadderTransition):
    scan_count: np.int32
    stores_replicas: bool = field(metadata={"static": True})

    def get_statistics_layout(self, schema: VariableSchema) -> StatisticsLayout:
        count = len(self.ladder.betas) - 1
        output_count = (schema.output_layout.size + schema.tracked_layout.size) * self.stores_replicas
        others = {"log_ratio": (count + 1,), "position": (count, schema.dimension), "score": (count, schema.dimension)}
        others["outputs"] = (count + 1, output_count)
        return StatisticsLayout(LadderSums.build_layout(count), Layout(others), self.stores_replicas)

    def __call__(self, context: TransitionContext, chains: ChainState) -> TransitionResult:
        # Jitted, so that it is traced once for both its shapes and the loop.
        scan = jax.jit(partial(self._scan, context, derive_keys(chains.prng_seed, 0, context.step_index)))

        def add_scan(index: jax.Array, carry: PyTree) -> PyTree:
            replicas, last, sums = scan(index, carry[0])
            return replicas, last, jax.tree.map(jnp.add, sums, carry[2])

        zeros = jax.tree.map(jnp.zeros_like, scan.eval_shape(jnp.int32(0), chains.transition_state)[1:])
        replicas, last, (sums, gradient_count) = jax.lax.fori_loop(
            jnp.int32(0), self.scan_count, add_scan, (chains.transition_state, *zeros)
        )
        sums = sums._replace(weights=sums.weights / self.scan_count, swaps=sums.swaps / self.scan_count)
        point, draw = replicas.blocks.continuous.states.point, last.reference_draw
        statistics = *sums, jnp.c_[draw.log_ratio, replicas.log_ratio], point.position, point.score
        if self.stores_replicas:
            positions = jnp.concatenate([draw.flat_position[:, None], replicas.flat_position], 1)
            statistics = *statistics, jax.vmap(jax.vmap(context.compute_outputs))(positions)
        states = _select_target_replica(replicas.blocks)
        step_size = states.continuous.states.step_size
        return TransitionResult(states, replicas, last.infos, step_size, gradient_count, last.innovation, statistics)

    def _scan(
        self, context: TransitionContext, keys: jax.Array, index: jax.Array, replicas: ReplicaState
    ) -> tuple[ReplicaState, _ScanResult, tuple[LadderSums, jax.Array]]:
        """One round of swaps, then a sweep at every temperature."""
        tempered = self.build_tempered_sweep(context)
        swap_keys, move_keys, jitter_keys = split_keys(jax.vmap(jax.random.fold_in, (0, None))(keys, index), 3)
        exchange = partial(self._exchange, tempered, context.step_index * self.scan_count + index)
        positions, directions, innovation, sums, draw = jax.vmap(exchange)(swap_keys, replicas)
        # The replicas are vectorized, so they share the random length of a trajectory.
        jitter = jax.random.uniform(jitter_keys[0], (2,), positions.dtype)
        step = jax.vmap(replace(tempered, sweep=replace(tempered.sweep, jitter=jitter)).step, (1, 0, 0, 1, 1), 1)
        replica_keys = jax.vmap(partial(jax.random.split, num=positions.shape[1]))(move_keys)
        blocks, infos, positions = step(
            replica_keys, self.ladder.preconditioners, self.ladder.betas[1:], replicas.blocks, positions
        )
        replicas = ReplicaState(
            jax.vmap(context.tune, 1, 1)(blocks, infos),
            positions,
            jax.vmap(jax.vmap(tempered.evaluate_log_ratio))(positions),
            directions,
            _update_nan_positions(replicas.nan_position, draw, infos.continuous.proposal, positions),
        )
        gradient_count = infos.count_gradients().sum(1, dtype=positions.dtype)
        return replicas, _ScanResult(_select_target_replica(infos), innovation, draw), (sums, gradient_count)

    def _exchange(
        self, tempered: TemperedSweep, parity: jax.Array, key: jax.Array, replicas: ReplicaState
    ) -> tuple[jax.Array, jax.Array, jax.Array, LadderSums, _ReferenceDraw]:
        """For one chain: draw from the reference, swap, and jump between modes."""
        draw_key, swap_key, jump_key = jax.random.split(key, 3)
        position, betas = tempered.reference.draw(draw_key), self.ladder.betas
        log_density = tempered.evaluate_target(position)
        draw_log_ratio = moves.compute_log_ratio(log_density, tempered.reference.log_prob(position))
        log_ratios = jnp.append(draw_log_ratio, replicas.log_ratio)
        uniforms = jax.random.uniform(swap_key, replicas.log_ratio.shape, betas.dtype)
        sources, probabilities = moves.swap_replicas(uniforms, parity, betas, log_ratios)
        positions = jnp.concatenate([position[None], replicas.flat_position])[sources[1:]]
        directions, has_returned = moves.update_round_trips(jnp.asarray(replicas.round_trip_direction)[sources])
        jump = tempered.jump(jump_key, positions[-1], self.allows_jumps)
        weights = jnp.exp(jnp.diff(betas) * log_ratios[:-1] - self.ladder.log_ratio_offsets)
        round_trips, uncovered = has_returned.astype(betas.dtype), jnp.isposinf(log_ratios[-1]).astype(betas.dtype)
        sums = LadderSums(weights, probabilities, round_trips, uncovered, jump.bridge_terms)
        draw = _ReferenceDraw(position, log_density, draw_log_ratio)
        return positions.at[-1].set(jump.flat_position), directions, jump.innovation, sums, draw


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TemperedTransition(LadderTransition):
    """Only the target's replica moves. The others lend their tuning to the nearest temperatures."""

    schedule: AnnealingSchedule

    def get_statistics_layout(self, schema: VariableSchema) -> StatisticsLayout:
        return StatisticsLayout(LadderSums.build_layout(1), Layout({}))

    def __call__(self, context: TransitionContext, chains: ChainState) -> TransitionResult:
        tempered, replicas = self.build_tempered_sweep(context), chains.transition_state
        proposal_keys, move_keys = split_keys(derive_keys(chains.prng_seed, 0, context.step_index), 2)
        jump, sums, gradient_count = jax.vmap(partial(self._propose, tempered))(proposal_keys, replicas)
        states = _select_target_replica(replicas.blocks)
        states, infos, positions = tempered.step(
            move_keys, context.sweep.preconditioner, 1.0, states, jump.flat_position
        )
        blocks, positions = jax.tree.map(
            lambda whole, last: whole.at[:, -1].set(last),
            (replicas.blocks, replicas.flat_position),
            (states, positions),
        )
        replicas, step_size = (
            replicas._replace(blocks=blocks, flat_position=positions),
            states.continuous.states.step_size,
        )
        gradient_count += infos.count_gradients()
        return TransitionResult(states, replicas, infos, step_size, gradient_count, jump.innovation, tuple(sums))

    def _propose(
        self, tempered: TemperedSweep, key: jax.Array, replicas: ReplicaState
    ) -> tuple[JumpResult, LadderSums, jax.Array]:
        """For one chain: a tempered transition, then a jump between modes."""
        proposal_key, accept_key, jump_key = jax.random.split(key, 3)
        current = jnp.asarray(replicas.flat_position[-1])
        proposal, reverse_log_weight, forward_log_weight = moves.propose_transition(
            proposal_key,
            Particle(current, jnp.zeros((), current.dtype)),
            tempered.build_annealing_pass(self.schedule, replicas.blocks, is_reversed=True),
            lambda key, particle: particle._replace(flat_position=tempered.reference.draw(key)),
            tempered.build_annealing_pass(self.schedule, replicas.blocks, is_reversed=False),
        )
        probability = compute_acceptance_probability(reverse_log_weight + forward_log_weight)
        is_accepted = jax.random.uniform(accept_key, (), current.dtype) < probability
        jump = tempered.jump(jump_key, jnp.where(is_accepted, proposal.flat_position, current), self.allows_jumps)
        weight = jnp.exp(jnp.fmax(forward_log_weight, -jnp.inf) - self.ladder.log_ratio_offsets.sum())
        is_uncovered = jnp.isposinf(tempered.evaluate_log_ratio(current))
        return (
            jump,
            LadderSums(weight, probability, is_accepted, is_uncovered, jump.bridge_terms),
            proposal.gradient_count,
        )


def _select_target_replica(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[:, -1], tree)


def _update_nan_positions(
    nan_positions: Array | None, draw: _ReferenceDraw, proposal: Point, flat_positions: jax.Array
) -> jax.Array | None:
    if nan_positions is None:
        return None
    proposed = jnp.concatenate([proposal.position, flat_positions[..., proposal.position.shape[-1] :]], -1)
    positions = jnp.concatenate([draw.flat_position[:, None], proposed], 1)
    is_invalid = ~(jnp.c_[draw.log_density, proposal.log_density] < jnp.inf) & jnp.isfinite(positions).all(-1)
    return jnp.where(is_invalid[..., None], positions, nan_positions)
