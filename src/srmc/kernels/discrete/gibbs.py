"""Gibbs sampling (Geman and Geman 1984): by variable, or by block if the full conditionals are known."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.kernels.base import Info, State
from srmc.kernels.discrete.base import (
    DiscreteDensity,
    DiscreteKernel,
    draw_one_hot,
    draw_uniforms,
    finish_step,
    is_nan_or_posinf,
    logits_to_probabilities,
)
from srmc.targets.conditionals import FullConditionals, build_declared_conditionals, derive_conditionals
from srmc.types import Scalar

if TYPE_CHECKING:
    from srmc.targets import Target

LEVEL_BATCH_SIZE = 32  # Levels of one variable that are evaluated together, which bounds the memory. Empirical.


@dataclass(frozen=True, kw_only=True)
class Gibbs(DiscreteKernel):
    """A step draws every variable once from its full conditional. It needs no gradient and no tuning.

    That costs one density evaluation for each other level of each variable, unless the conditionals are given or can
    be derived: if the density is a sum of one term for each variable, or is quadratic in them.

    Args:
        conditionals: `f(x)` or `f(x, data)`, the full conditional of each variable: log odds shaped like a binary
            parameter, or log weights with a last axis for the categories. It is checked against the density.
        blocks: Integers shaped like the parameter. Variables with the same integer must be conditionally independent,
            and are drawn together. By default all variables are in one block.
        edges: With `conditionals`, rows of two flat indices: the variables that interact. If each has at most 8
            neighbors, repellence also acts on their agreement.
    """

    conditionals: Callable[..., ArrayLike] | None = field(default=None, compare=False, repr=False)
    blocks: ArrayLike | None = field(default=None, compare=False, repr=False)
    edges: ArrayLike | None = field(default=None, compare=False, repr=False)
    is_gibbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.step_size is not None:
            raise InputError(f"Gibbs has no step size, got step_size={self.step_size!r}.")
        if not (callable(self.conditionals) or (self.conditionals is self.blocks is self.edges is None)):
            raise InputError(
                f"conditionals must be a function, and is required with blocks or edges, got {self.conditionals!r}."
            )

    @property
    def has_declared_conditionals(self) -> bool:
        return self.conditionals is not None

    def get_conditionals(self, target: "Target", name: str) -> FullConditionals | None:
        if self.conditionals is None:
            return derive_conditionals(target, name)
        return build_declared_conditionals(target, name, self.conditionals, self.blocks, self.edges)

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        return state

    def step(self, key: jax.Array, state: State, density: DiscreteDensity) -> tuple[State, Info]:  # type: ignore[override]
        one_hot = state.point.position
        uniforms = draw_uniforms(key, one_hot.shape[1], one_hot.dtype)
        sweep = _sweep_variables if density.logits is None else _sweep_blocks
        result = sweep(one_hot, uniforms, density)
        return finish_step(
            state,
            density,
            result.one_hot,
            result.drift,
            acceptance=1.0,
            evaluation_count=result.evaluation_count,
            has_invalid_state=result.has_invalid_state,
        )


class _SweepResult(NamedTuple):
    one_hot: jax.Array
    drift: jax.Array
    has_invalid_state: jax.Array
    evaluation_count: jax.Array | int


def _draw_conditional(
    logits: jax.Array, drift: jax.Array, field: Scalar, gain: Scalar, uniform: jax.Array
) -> jax.Array:
    """Adding the drift to the field before the draw cancels the bias of the tilt to first order in `gain`."""
    return draw_one_hot(logits_to_probabilities(logits + field + gain * drift), uniform)


def _sweep_blocks(one_hot: jax.Array, uniforms: jax.Array, density: DiscreteDensity) -> _SweepResult:
    compute_logits, block_indices = density.logits, density.block_indices
    assert compute_logits is not None and block_indices is not None
    block_count = block_indices.max() + 1

    def update_block(iteration: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        one_hot, drift, has_invalid_state = carry
        logits = compute_logits(one_hot)
        is_invalid = jnp.isnan(logits) if len(logits) == 1 else is_nan_or_posinf(logits)
        logits = logits if len(logits) == 1 else jnp.where(is_invalid, -jnp.inf, logits)
        is_in_block = block_indices == (block_count - 1 - iteration if density.is_reversed else iteration)
        block_drift = logits_to_probabilities(logits) - one_hot
        has_invalid_state |= jnp.any(is_in_block & (is_invalid | jnp.isnan(block_drift)))
        is_drawn = is_in_block & ~jnp.isnan(block_drift)
        drift = jnp.where(is_drawn, block_drift, drift)
        field = density.field + (density.compute_pair_field(one_hot, drift) if density.compute_pair_field else 0)
        drawn = _draw_conditional(logits, drift, field, density.gain, uniforms)
        return jnp.where(is_drawn, drawn, one_hot), drift, has_invalid_state

    initial = one_hot, jnp.zeros_like(one_hot), jnp.bool(False)
    one_hot, drift, has_invalid_state = jax.lax.fori_loop(0, block_count, update_block, initial)
    return _SweepResult(one_hot, drift, has_invalid_state, block_count)


def _sweep_variables(one_hot: jax.Array, uniforms: jax.Array, density: DiscreteDensity) -> _SweepResult:
    row_count, variable_count = one_hot.shape
    fields = jnp.broadcast_to(density.field, one_hot.shape)
    alternative_count = max(row_count - 1, 1)

    def update_variable(iteration: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        one_hot, drift, log_density, has_invalid_state = carry
        index = variable_count - 1 - iteration if density.is_reversed else iteration
        current = one_hot[:, index]

        def evaluate_column(column: jax.Array) -> jax.Array:
            return density.log_density(jnp.where(jnp.arange(variable_count) == index, column[:, None], one_hot))

        if row_count == 1:
            alternatives = evaluate_column(1 - current)[None]
        else:
            level = current.argmax()
            alternatives = jax.lax.map(
                lambda shift: evaluate_column(
                    jax.nn.one_hot((level + shift) % row_count, row_count, dtype=current.dtype)
                ),
                jnp.arange(1, row_count),
                batch_size=min(alternative_count, LEVEL_BATCH_SIZE),
            )
        is_invalid = is_nan_or_posinf(alternatives)
        alternatives = jnp.where(is_invalid, -jnp.inf, alternatives)
        if row_count == 1:
            logits = (1 - 2 * current) * (alternatives - log_density)
        else:
            logits = jnp.roll(jnp.append(log_density, alternatives), level)
        variable_drift = logits_to_probabilities(logits) - current
        drawn = _draw_conditional(logits, variable_drift, fields[:, index], density.gain, uniforms[index])
        if row_count == 1:
            log_density = jnp.where(drawn[0] == current[0], log_density, alternatives[0])
        else:
            log_density = logits[drawn.argmax()]
        one_hot = one_hot.at[:, index].set(drawn)
        drift = drift.at[:, index].set(variable_drift)
        return one_hot, drift, log_density, has_invalid_state | is_invalid.any()

    initial = one_hot, jnp.zeros_like(one_hot), density.log_density(one_hot), jnp.bool(False)
    one_hot, drift, _, has_invalid_state = jax.lax.fori_loop(0, variable_count, update_variable, initial)
    return _SweepResult(one_hot, drift, has_invalid_state, variable_count * alternative_count + 1)
