"""The transition of a density with no gradient. NumPy makes its moves, so that the calls come in batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from srmc.engine.state import ChainPosition, ChainState, SamplerState
from srmc.engine.transition import Transition, TransitionContext, TransitionResult
from srmc.kernels import Point
from srmc.recording.records import (
    RecordBatch,
    StatisticsLayout,
    TransitionStatus,
    build_full_layout,
    build_independence_layout,
)
from srmc.surrogate.moves import BLOCK_LENGTH, Chains, Moves, run_block
from srmc.surrogate.proposal import Proposal
from srmc.targets import Target
from srmc.targets.schema import VariableSchema


@dataclass(frozen=True)
class IndependenceTransition(Transition):
    """Its state is the chains' positions before whitening, which would round them."""

    proposal: Proposal
    local_period: int  # One move in this many is local. This and the next are powers of 2.
    move_count: int  # Per draw.

    kernel_name: ClassVar[str] = "Independence"
    crosses_modes: ClassVar[bool] = True

    def __call__(self, context: TransitionContext, chains: ChainState) -> TransitionResult:
        raise TypeError("IndependenceTransition cannot be compiled. Call `run`.")

    def get_statistics_layout(self, schema: VariableSchema) -> StatisticsLayout:
        return build_independence_layout(schema.dimension)

    @np.errstate(all="ignore")
    def advance(self, target: Target, sampler: SamplerState, step_count: int) -> tuple[SamplerState, RecordBatch]:
        """Take at least one of these steps, and stop at the end of a block."""
        first = sampler.step_count * self.move_count
        block_end = (first // BLOCK_LENGTH + 1) * BLOCK_LENGTH
        stop = min(first + step_count * self.move_count, max(block_end, first + self.move_count))
        blocks = list(self._run_blocks(target, sampler, range(first, stop)))
        states, proposals = (
            Chains(*map(np.concatenate, zip(*each, strict=True))) for each in list(zip(*blocks, strict=True))[:2]
        )
        acceptance = np.concatenate([block.acceptance for block in blocks])
        integrals = np.concatenate([np.full(block.acceptance.shape, block.integral) for block in blocks])
        draws = slice(self.move_count - 1, None, self.move_count)
        is_invalid = ~(proposals.log_densities < np.inf) & np.isfinite(proposals.positions).all(2)

        def group(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, self.move_count, *array.shape[1:])

        positions, layout = states.positions[draws], build_full_layout(target.schema)
        outputs = target.evaluate_outputs(positions.reshape(-1, positions.shape[2])).reshape(*positions.shape[:2], -1)
        rows = np.zeros((*positions.shape[:2], layout.size), target.dtype)
        rows[..., layout.slices["outputs"].start : layout.slices["tracked"].stop] = outputs
        for name, values in {
            "position": _whiten(sampler, positions),
            "log_density": states.log_densities[draws],
            "acceptance": group(acceptance).mean(1),
            "energy": np.full(positions.shape[:2], np.nan),
            "gradients": group(np.isfinite(proposals.positions).all(2)).sum(1),
            "status": TransitionStatus.NONFINITE_DENSITY.value * group(is_invalid).any(1),
        }.items():
            rows[..., layout.slices[name]] = values.reshape(*positions.shape[:2], -1)
        terms, center = np.concatenate([block.innovations for block in blocks]), sampler.preconditioner.center
        innovations = group(_whiten(sampler, center + terms[..., 1:] - center * terms[..., :1])).sum(1)
        statistics = np.r_[
            [integrals[draws].T, states.log_ratios[draws].T, proposals.log_ratios[draws].T], innovations.T
        ]
        sampler = place_chains(sampler, positions[-1], states.log_densities[-1])
        if is_invalid.any():
            worst = _whiten(sampler, np.tile(proposals.positions[is_invalid][0], (sampler.chain_count, 1)))
            sampler = sampler.with_chains(
                worst_proposal=ChainPosition(worst, []), worst_acceptance=-np.ones(len(worst))
            )
        return sampler, RecordBatch(np.ascontiguousarray(rows.T), layout, statistics=statistics)

    def _run_blocks(self, target: Target, sampler: SamplerState, moves: range) -> Iterator[Moves]:
        positions, values = sampler.chains.transition_state, np.asarray(sampler.states.point.log_density, float)
        chains = Chains(positions, values, values - self.proposal.compute_log_density(positions))

        def evaluate(positions: np.ndarray) -> np.ndarray:
            values, is_inside = np.full(len(positions), -np.inf), np.isfinite(positions).all(1)
            if is_inside.any():
                values[is_inside] = target.evaluate(positions[is_inside], is_counted=False)[0]
            return values

        for start in range(moves.start - moves.start % BLOCK_LENGTH, moves.stop, BLOCK_LENGTH):
            rng = np.random.default_rng([start, *np.asarray(sampler.chains.prng_seed[0]).tolist()])
            indices = range(max(moves.start - start, 0), min(moves.stop - start, BLOCK_LENGTH))
            block = run_block(evaluate, self.proposal, self.local_period, chains, indices, rng)
            chains = Chains(*(array[-1] for array in block.states))
            yield block


def place_chains(sampler: SamplerState, positions: np.ndarray, log_densities: np.ndarray) -> SamplerState:
    point = Point(_whiten(sampler, positions), log_densities, np.zeros_like(positions))  # type: ignore[arg-type]
    return sampler.with_states(point=point).with_chains(transition_state=positions)


def _whiten(sampler: SamplerState, positions: np.ndarray) -> np.ndarray:
    """A product of one shape for each step, since BLAS rounds differently for other shapes."""
    return np.reshape(
        [*map(sampler.preconditioner.whiten, positions.reshape(-1, *positions.shape[-2:]))], positions.shape
    )
