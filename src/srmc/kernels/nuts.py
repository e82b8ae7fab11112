"""The No-U-Turn sampler (Hoffman and Gelman 2014), with Stan's multinomial sampling and U-turn checks.

The tree is built iteratively. Leaves are numbered in the order of integration, from 0 at the initial point, so leaf n
completes one subtree for each trailing 1 bit of n. A stack holds, for each height, the subtree that awaits its sibling.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from srmc.kernels.base import (
    DIVERGENT_ENERGY_ERROR,
    Density,
    Info,
    Kernel,
    Point,
    State,
    draw_normal_and_uniform,
    tree_where,
)
from srmc.kernels.integrators import IntegratorState, LeapfrogStep, take_leapfrog_step
from srmc.validation import require_integer

REVERSAL_PROBABILITY = 0.5  # Detailed balance needs both directions of doubling to be equally likely.

_MergeState = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # Height, first momentum, momentum sum, U-turn flag.


class _Sample(NamedTuple):
    """A point drawn from a set of leaves."""

    point: Point
    energy: jax.Array
    log_weight: jax.Array  # Of the whole set, relative to the initial point.


class _Span(NamedTuple):
    """The momenta of consecutive leaves. In a stack, each array has a leading axis of heights."""

    first: jax.Array
    last: jax.Array
    total: jax.Array

    def get_row(self, height: jax.Array) -> "_Span":
        return _Span(*(jax.lax.dynamic_index_in_dim(rows, height, keepdims=False) for rows in self))

    def set_row(self, height: jax.Array, span: "_Span") -> "_Span":
        return jax.tree.map(lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, height, 0), self, span)


class _Tree(NamedTuple):
    front: IntegratorState  # The end that is being extended. Its momentum points outward.
    stack: _Span
    step_count: jax.Array
    acceptance_sum: jax.Array
    max_error: jax.Array  # The largest absolute energy error, or inf after a divergence.
    max_error_point: Point
    is_turning: jax.Array
    is_valid: jax.Array  # False if the newest subtree diverged or has a U-turn within it.

    @property
    def can_grow(self) -> jax.Array:
        return self.is_valid & ~self.is_turning


@dataclass(frozen=True, kw_only=True)
class NUTS(Kernel):
    """Doubles each trajectory until it makes a U-turn or diverges.

    Args:
        max_depth: The maximum number of doublings.
    """

    max_depth: int = 10
    uses_leapfrog: ClassVar[bool] = True
    supports_padding: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("max_depth", self.max_depth)

    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        """`Info.proposal` is the point of divergence, or else the point with the largest absolute energy error."""
        momentum, uniforms = draw_normal_and_uniform(
            jax.random.fold_in(key, 0), state.point.position, 2 * self.max_depth
        )
        start = IntegratorState.from_point(state.point, momentum, density)
        initial_energy = start.compute_energy(density)
        zero = jnp.zeros_like(initial_energy)

        def add_leaf(depth: jax.Array, tree: _Tree, sample: _Sample) -> tuple[_Tree, _Sample]:
            leaf = take_leapfrog_step(tree.front, LeapfrogStep.from_size(state.step_size), density)
            index = tree.step_count + 1
            energy = leaf.compute_energy(density)
            error = energy - initial_energy
            is_divergent = ~jnp.isfinite(error) | (error > DIVERGENT_ENERGY_ERROR)
            error = jnp.where(is_divergent, jnp.inf, error)

            log_weight = jnp.logaddexp(sample.log_weight, -error)
            uniform = jax.random.uniform(jax.random.fold_in(key, index), dtype=error.dtype)
            is_selected = uniform < jnp.exp(-error - log_weight)
            sample = tree_where(is_selected, _Sample(leaf.point, energy, zero), sample)._replace(log_weight=log_weight)

            stack, height, is_turning = _push_leaf(tree.stack, index, leaf.momentum)
            return _Tree(
                leaf,
                stack,
                index,
                tree.acceptance_sum + jnp.exp(jnp.minimum(-error, 0)),
                jnp.maximum(jnp.abs(error), tree.max_error),
                tree_where(jnp.abs(error) >= tree.max_error, leaf.point, tree.max_error_point),
                is_turning,
                # Only the merge with the old tree reaches a height above `depth`.
                ~is_divergent & (~is_turning | (height > depth)),
            ), sample

        def double_tree(
            carry: tuple[jax.Array, _Tree, IntegratorState, _Sample],
        ) -> tuple[jax.Array, _Tree, IntegratorState, _Sample]:
            depth, tree, back, sample = carry
            # Extending the other end is the same as extending the front of the time-reversed trajectory.
            is_reversed = uniforms[2 * depth] < REVERSAL_PROBABILITY
            total = tree.stack.get_row(depth).total
            front, back = tree_where(is_reversed, (back, tree.front), (tree.front, back))
            span = _Span(-back.momentum, front.momentum, jnp.where(is_reversed, -total, total))
            tree, subtree_sample = jax.lax.while_loop(
                lambda inner: inner[0].can_grow & (inner[0].step_count < (2 << depth) - 1),
                lambda inner: add_leaf(depth, *inner),
                (
                    tree._replace(front=front, stack=tree.stack.set_row(depth, span)),
                    sample._replace(log_weight=zero - jnp.inf),
                ),
            )
            # Biased progressive sampling favors the new subtree, which is farther from the initial point.
            weight_ratio = jnp.exp(subtree_sample.log_weight - sample.log_weight)
            is_selected = tree.is_valid & (uniforms[2 * depth + 1] <= weight_ratio)
            log_weight = jnp.logaddexp(sample.log_weight, subtree_sample.log_weight)
            return (
                depth + 1,
                tree,
                back,
                tree_where(is_selected, subtree_sample, sample)._replace(log_weight=log_weight),
            )

        stack = _Span(*[jnp.broadcast_to(start.momentum, (self.max_depth + 1, momentum.size))] * 3)
        tree = _Tree(start, stack, jnp.int32(0), zero, zero, state.point, jnp.bool(False), jnp.bool(True))
        _, tree, _, sample = jax.lax.while_loop(
            lambda carry: carry[1].can_grow & (carry[0] < self.max_depth),
            double_tree,
            (jnp.int32(0), tree, start._replace(momentum=-start.momentum), _Sample(state.point, initial_energy, zero)),
        )
        acceptance = tree.acceptance_sum / tree.step_count
        is_divergent = jnp.isinf(tree.max_error)
        info = Info(acceptance, tree.max_error_point, tree.step_count, is_divergent, sample.energy)
        return state._replace(point=sample.point), info


def _push_leaf(stack: _Span, index: jax.Array, momentum: jax.Array) -> tuple[_Span, jax.Array, jax.Array]:
    """Merge the subtrees that leaf `index` completes, up to the first U-turn.

    Returns the stack, the height of the last merged subtree, and whether that subtree has a U-turn.
    """

    def merge_sibling(carry: _MergeState) -> _MergeState:
        height, right_first, right_sum, _ = carry
        left_first, left_last, left_sum = stack.get_row(height)
        total = left_sum + right_sum
        # A span of nearly a whole period passes the first check, so each half is also checked with one more leaf.
        spans = [
            (left_first, momentum, total),
            (left_first, right_first, left_sum + right_first),
            (left_last, momentum, left_last + right_sum),
        ]
        # On a CPU, a matrix-vector product is faster than two inner products.
        products = jnp.stack([jnp.stack(ends) @ span_sum for *ends, span_sum in spans])
        return height + 1, left_first, total, jnp.any(products <= 0)

    height, first, total, is_turning = jax.lax.while_loop(
        lambda carry: ((index >> carry[0]) & 1 == 1) & ~carry[3],
        merge_sibling,
        (jnp.int32(0), momentum, momentum, jnp.bool(False)),
    )
    return stack.set_row(height, _Span(first, momentum, total)), height, is_turning
