"""The interface of discrete kernels, and arithmetic on one-hot arrays.

A position is an array (row, variable) of zeros and ones. A binary parameter has one row, and its logits are log odds.
A categorical parameter has a row for each level, and its logits are log weights.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from srmc.kernels.base import Info, Kernel, Point, State
from srmc.types import Scalar

if TYPE_CHECKING:
    from srmc.targets import Target
    from srmc.targets.conditionals import FullConditionals


@dataclass(frozen=True)
class DiscreteDensity:
    """The density that a discrete kernel samples: exp(log_density(one_hot) + Σ field·one_hot)."""

    log_density: Callable[[jax.Array], jax.Array]
    _: KW_ONLY
    logits: Callable[[jax.Array], jax.Array] | None = None  # Of each variable's full conditional, if those are known.
    block_indices: jax.Array | None = None  # With `logits`. The variables of a block are conditionally independent.
    is_reversed: bool = False  # Whether to run the time reversal of the kernel.
    field: Scalar = 0.0  # The coefficients of the linear tilt.
    gain: Scalar = 0.0  # The factor by which repellence adds the drift to `field`.
    # With `logits`: a further field, from the current one-hot array and the drift of the variables drawn so far.
    compute_pair_field: Callable[[jax.Array, jax.Array], jax.Array] | None = None

    def build_point(self, one_hot: jax.Array, drift: jax.Array) -> Point:
        """Return the final point of a step. Its score is the drift, which repellence averages."""
        return Point(one_hot, self.log_density(one_hot), drift)


@dataclass(frozen=True, kw_only=True)
class DiscreteKernel(Kernel):
    """The base class of discrete kernels.

    The other parameters change between steps, so `step` must not use the cached log density. It must end with
    `finish_step`.
    """

    @property
    def has_declared_conditionals(self) -> bool:
        """Whether `get_conditionals` returns a user-defined function."""
        return False

    def get_conditionals(self, target: "Target", name: str) -> "FullConditionals | None":
        """Experimental. Return the full conditionals of the parameter `name`, if the kernel uses them."""
        return None


def finish_step(
    state: State,
    density: DiscreteDensity,
    one_hot: jax.Array,
    drift: jax.Array,
    *,
    acceptance: Scalar,
    evaluation_count: Scalar,
    has_invalid_state: jax.Array,
) -> tuple[State, Info]:
    """`drift` is an unbiased estimate of the untilted kernel's expected move, so its mean under the target is zero."""
    point = density.build_point(one_hot, drift)
    innovation = one_hot - state.point.position - drift
    info = Info(acceptance, point, evaluation_count, has_invalid_state, innovation=innovation)
    return state._replace(point=point), info


def logits_to_probabilities(logits: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(logits) if len(logits) == 1 else jax.nn.softmax(logits, 0)


def compute_log_probability(logits: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Return the log probability of `one_hot` under independent variables. `logits` must be finite."""
    log_normalizers = jax.nn.softplus(logits[0]) if len(logits) == 1 else jax.nn.logsumexp(logits, 0)
    return jnp.sum(logits * one_hot) - log_normalizers.sum()


def draw_uniforms(key: jax.Array, count: int, dtype: DTypeLike) -> jax.Array:
    """Draw from the open interval (0, 1), with 32 random bits each: half of what JAX uses in double precision."""
    unused_bit_count = max(0, 32 - jnp.finfo(dtype).nmant)
    bits = jax.random.bits(key, (count,), jnp.uint32) >> unused_bit_count
    return (bits.astype(dtype) + 0.5) * 2.0 ** (unused_bit_count - 32)


def draw_one_hot(probabilities: jax.Array, uniform: jax.Array) -> jax.Array:
    if len(probabilities) == 1:
        return (uniform < probabilities).astype(probabilities.dtype)
    cumulative = jnp.cumsum(probabilities, 0)
    level = jnp.argmax((cumulative >= uniform * cumulative[-1]) & (probabilities > 0), 0)
    return jax.nn.one_hot(level, len(probabilities), axis=0, dtype=probabilities.dtype)


def is_nan_or_posinf(value: jax.Array) -> jax.Array:
    """A log density of -inf excludes a state. NaN and +inf exclude it too, but are model errors, and are reported."""
    return ~(value < jnp.inf)
