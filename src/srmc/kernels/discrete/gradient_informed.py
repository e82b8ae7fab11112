"""Metropolis kernels whose proposals follow the gradient of the density, relaxed to real numbers.

Repellence tilts the proposal by half the field, which follows the drift from one proposal to the next. Rejections add
noise to the drift. Its effect on the flow between two states is cancelled in the acceptance probability, and its effect
on the field's variance by a weight. The constants are empirical.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from srmc.errors import InputError
from srmc.kernels.base import Info, Point, State, compute_acceptance_probability, tree_where
from srmc.kernels.discrete.base import (
    DiscreteDensity,
    DiscreteKernel,
    compute_log_probability,
    draw_one_hot,
    draw_uniforms,
    finish_step,
    is_nan_or_posinf,
    logits_to_probabilities,
)
from srmc.tracing.derivatives import compute_value_and_score
from srmc.types import Scalar
from srmc.validation import require_integer

if TYPE_CHECKING:
    from srmc.targets import Target

GRADIENT_CLIP = 60.0  # In log density per unit. Any finite gradient gives a valid proposal.
SELF_TRANSITION_WEIGHT = 0.5  # Of proposing no change. It keeps the chain aperiodic if every flip is accepted.
INITIAL_STEP_SIZE = 0.3  # Of `DiscreteMALA`.
STEP_SIZE_RATE_DIVISOR = 3  # The probability of a move is exponential in 1 / step_size, so that must adapt slowly.
MAX_PROPOSALS_PER_ELEMENT = 2  # In one step, for each element of the one-hot array.


class ProposalCountState(NamedTuple):
    proposal_count: Scalar  # In one step.
    change_deficit: Scalar  # One minus the last step's changes as a fraction of those of a Gibbs sweep.


class _StepTotals(NamedTuple):
    """Accumulated over the proposals of one step."""

    drift: jax.Array
    position: jax.Array  # Before each proposal.
    rejections: jax.Array  # See `Info.rejections`.
    acceptance: jax.Array
    change_count: jax.Array  # Expected, in elements of the one-hot array.
    has_invalid_state: jax.Array


_PointWithLogits = tuple[Point, jax.Array]


@dataclass(frozen=True, kw_only=True)
class _GradientInformedKernel(DiscreteKernel):
    proposals: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proposals is not None:
            require_integer("proposals", self.proposals)

    @property
    def _tunes_proposal_count(self) -> bool:
        return self.proposals is None and self.step_size is None

    def get_conditionals(self, target: "Target", name: str) -> None:
        if not target.parameters.discrete[name].is_relaxed:
            raise InputError(
                f"{type(self).__name__} needs a gradient, but the density receives {name} as integers. "
                "Use `srmc.categorical(k, one_hot=True)`, or `srmc.Gibbs()`."
            )

    def init(self, point: Point) -> State:
        return super().init(point)._replace(memory=ProposalCountState(float(self.proposals or 1), 0.0))

    @abstractmethod
    def _compute_logits(self, point: Point, step_size: Scalar) -> jax.Array: ...

    @abstractmethod
    def _compute_expected_move(self, logits: jax.Array, one_hot: jax.Array) -> jax.Array: ...

    @abstractmethod
    def _tilt_logits(self, logits: jax.Array, one_hot: jax.Array, field: jax.Array) -> jax.Array:
        """Multiply the probability of each proposal by exp(`field` · move), and normalize them."""

    @abstractmethod
    def _propose(self, key: jax.Array, logits: jax.Array, one_hot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a proposal, and a uniform variate for the acceptance test."""

    @abstractmethod
    def _compute_log_proposal_probability(
        self, logits: jax.Array, one_hot: jax.Array, proposed: jax.Array
    ) -> jax.Array: ...

    def step(self, key: jax.Array, state: State, density: DiscreteDensity) -> tuple[State, Info]:  # type: ignore[override]
        def evaluate(one_hot: jax.Array) -> _PointWithLogits:
            log_density, gradient = compute_value_and_score(density.log_density, one_hot)
            point = Point(one_hot, log_density, jnp.clip(jnp.nan_to_num(gradient), -GRADIENT_CLIP, GRADIENT_CLIP))
            return point, self._compute_logits(point, state.step_size)

        def apply_proposal(
            index: jax.Array, carry: tuple[_PointWithLogits, _StepTotals]
        ) -> tuple[_PointWithLogits, _StepTotals]:
            (current, forward_logits), totals = carry
            drift = totals.drift + self._compute_expected_move(forward_logits, current.position)
            field = density.field + density.gain * drift
            tilted_logits = self._tilt_logits(forward_logits, current.position, field / 2)
            proposed, uniform = self._propose(jax.random.fold_in(key, index), tilted_logits, current.position)
            proposal, reverse_logits = evaluate(proposed)
            move = proposed - current.position
            log_reverse = self._compute_log_proposal_probability(reverse_logits, proposed, current.position)
            log_forward = self._compute_log_proposal_probability(forward_logits, current.position, proposed)
            log_ratio = (proposal.log_density + log_reverse) - (current.log_density + log_forward)
            acceptance = compute_acceptance_probability(log_ratio)
            tilt = jnp.sum(field * move)
            log_weight = log_forward - self._compute_log_proposal_probability(tilted_logits, current.position, proposed)
            is_accepted = uniform < acceptance * (1 + (1 - acceptance) * tilt * jnp.exp(log_weight))
            rejection_weight = (1 - acceptance) * jnp.exp(log_weight + (1 - acceptance) * tilt / 2)
            return tree_where(is_accepted, (proposal, reverse_logits), (current, forward_logits)), _StepTotals(
                drift - rejection_weight * move,
                totals.position + current.position,
                totals.rejections + jnp.outer(jnp.array([(1 - acceptance) ** 2, 1]), jnp.abs(move).max(0)),
                totals.acceptance + acceptance,
                totals.change_count + acceptance * jnp.abs(move).sum(),
                totals.has_invalid_state | is_nan_or_posinf(proposal.log_density),
            )

        start, start_logits = evaluate(state.point.position)
        proposal_count = jnp.round(state.memory.proposal_count).astype(jnp.int32)
        zero = jnp.zeros_like(start.log_density)
        zeros = jnp.zeros_like(start.position)
        totals = _StepTotals(zeros, zeros, jnp.zeros((2, zeros.shape[1]), zeros.dtype), zero, zero, jnp.bool(False))
        (end, _), totals = jax.lax.fori_loop(0, proposal_count, apply_proposal, ((start, start_logits), totals))
        # The drift balances all visited states, but only a step's ends are recorded. Their excess over the others has
        # mean zero too. It enters as a drift does if a step relaxes each variable once, which tuning arranges.
        move = end.position - start.position
        excess = start.position + move / 2 - (totals.position + move / 2) / proposal_count
        gibbs_change_count = 1 + jnp.abs(logits_to_probabilities(start.score) - start.position).sum()
        change_deficit = jnp.maximum(1 - totals.change_count / gibbs_change_count, -1)
        state, info = finish_step(
            state._replace(memory=ProposalCountState(state.memory.proposal_count, change_deficit)),
            density,
            end.position,
            totals.drift - self._tunes_proposal_count * excess,
            acceptance=totals.acceptance / proposal_count,
            evaluation_count=proposal_count + 1,
            has_invalid_state=totals.has_invalid_state,
        )
        return state, info._replace(rejections=totals.rejections)

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        if not self._tunes_proposal_count:
            return state
        proposal_count, change_deficit = state.memory
        max_count = MAX_PROPOSALS_PER_ELEMENT * state.point.position.size
        proposal_count = jnp.clip(proposal_count * jnp.exp(rate / 2 * change_deficit), 1, max_count)
        return state._replace(memory=ProposalCountState(proposal_count, change_deficit))


def _project_on_moves(one_hot: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return the product of `gradient` with each single-variable move."""
    return gradient * (1 - 2 * one_hot) if len(one_hot) == 1 else gradient - jnp.sum(gradient * one_hot, 0)


def _sum_moves(weights: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Return the sum of the single-variable moves, each times its entry of `weights`."""
    return weights * (1 - 2 * one_hot) if len(one_hot) == 1 else weights - one_hot * weights.sum(0)


@dataclass(frozen=True, kw_only=True)
class GWG(_GradientInformedKernel):
    """Gibbs with gradients (Grathwohl, Swersky, Hashemi, Duvenaud and Maddison 2021): one variable in each proposal.

    Args:
        proposals: The number in one step. By default, enough to change as many variables as a Gibbs sweep does.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None:
            raise InputError("GWG has no step size. `proposals=` fixes the number of single-variable moves in a step.")

    def _compute_logits(self, point: Point, step_size: Scalar) -> jax.Array:
        """Return the log probability of each move."""
        is_current = (len(point.position) > 1) & (point.position > 0)
        weights = jnp.where(is_current, -jnp.inf, _project_on_moves(point.position, point.score) / 2)
        return weights - jnp.log(SELF_TRANSITION_WEIGHT + jnp.exp(weights).sum())

    def _compute_expected_move(self, logits: jax.Array, one_hot: jax.Array) -> jax.Array:
        return _sum_moves(jnp.exp(logits), one_hot)

    def _tilt_logits(self, logits: jax.Array, one_hot: jax.Array, field: jax.Array) -> jax.Array:
        tilted = logits + _project_on_moves(one_hot, field)
        return tilted - jnp.log1p(jnp.sum(jnp.exp(tilted) - jnp.exp(logits)))

    def _propose(self, key: jax.Array, logits: jax.Array, one_hot: jax.Array) -> tuple[jax.Array, jax.Array]:
        selection_uniform, acceptance_uniform = draw_uniforms(key, 2, one_hot.dtype)
        index = jnp.sum(jnp.cumsum(jnp.exp(logits).ravel()) < selection_uniform)
        selected = (jnp.arange(one_hot.size) == index).reshape(one_hot.shape).astype(one_hot.dtype)
        return one_hot + _sum_moves(selected, one_hot), acceptance_uniform

    def _compute_log_proposal_probability(
        self, logits: jax.Array, one_hot: jax.Array, proposed: jax.Array
    ) -> jax.Array:
        return jnp.sum(jnp.where(proposed != one_hot if len(one_hot) == 1 else proposed > one_hot, logits, 0))


@dataclass(frozen=True, kw_only=True)
class DiscreteMALA(_GradientInformedKernel):
    """The discrete Langevin proposal (Zhang, Liu and Liu 2022): independent changes of all variables.

    Args:
        step_size: α in the proposal exp(gradient·move / 2 - ‖move‖² / 2α). Fixing it makes a step one proposal.
        proposals: The number in one step. By default, enough to change as many variables as a Gibbs sweep does.
    """

    target_accept: float = 0.9  # Rejections add noise that repellence cannot remove.

    def get_initial_step_size(self, dimension: int) -> float:
        return INITIAL_STEP_SIZE

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        state = super().tune(state, info, rate, target_accept)
        return DiscreteKernel.tune(self, state, info, rate / STEP_SIZE_RATE_DIVISOR, target_accept)

    def _compute_logits(self, point: Point, step_size: Scalar) -> jax.Array:
        one_hot = point.position
        return point.score / 2 + (one_hot - (0.5 if len(one_hot) == 1 else 0)) / step_size

    def _compute_expected_move(self, logits: jax.Array, one_hot: jax.Array) -> jax.Array:
        return logits_to_probabilities(logits) - one_hot

    def _tilt_logits(self, logits: jax.Array, one_hot: jax.Array, field: jax.Array) -> jax.Array:
        return logits + field

    def _propose(self, key: jax.Array, logits: jax.Array, one_hot: jax.Array) -> tuple[jax.Array, jax.Array]:
        uniforms = draw_uniforms(key, one_hot.shape[1] + 1, one_hot.dtype)
        return draw_one_hot(logits_to_probabilities(logits), uniforms[1:]), uniforms[0]

    def _compute_log_proposal_probability(
        self, logits: jax.Array, one_hot: jax.Array, proposed: jax.Array
    ) -> jax.Array:
        return compute_log_probability(logits, proposed)
