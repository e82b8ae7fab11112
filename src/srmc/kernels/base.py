"""The kernel interface: `init`, `step` and `tune` are pure functions on one chain."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from srmc.errors import InputError
from srmc.types import Array, PyTree, Scalar
from srmc.validation import require_in_range

if TYPE_CHECKING:
    from srmc.adaptation import Adaptation
    from srmc.targets import Target

DIVERGENT_ENERGY_ERROR = 1000.0  # In log density, as in Stan.
MAX_LEAPFROG_STEPS = 1024.0  # In one trajectory. It is Stan's maximum tree depth of 10.
MAX_STEP_SIZE = 10.0  # In whitened units. Empirical. It bounds tuning on a flat density, which accepts any step.


class Point(NamedTuple):
    """A position with the target's untilted log density and score there."""

    position: jax.Array
    log_density: jax.Array
    score: jax.Array


@dataclass(frozen=True)
class Density:
    """The density that a kernel samples, in the kernel's coordinates.

    A kernel evaluates positions with `at`, must leave `exp(value)` invariant, and may use `force` in its proposal.
    Repellence overrides the last two with a tilt that changes between steps, so a kernel must not cache their results
    or read `Point.log_density` in their place.

    Attributes:
        value_and_score: Maps a position to the untilted log density and its gradient.
        prepared: The result of `Kernel.prepare`.
        get_flat_position: Maps a position to the argument of the target's traced functions.
        jitter: Two uniform variates for the trajectory length and step size, or None. Vectorized chains share them,
            so that their trajectories end together.
        mask: 1 at each coordinate and 0 at the padding that follows them, or None. See `Kernel.supports_padding`.
    """

    value_and_score: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    _: KW_ONLY
    prepared: PyTree = None
    get_flat_position: Callable[[jax.Array], jax.Array] = jnp.asarray
    jitter: jax.Array | None = None
    mask: jax.Array | None = None

    def at(self, position: jax.Array) -> Point:
        """Evaluate the target at `position`, for one gradient evaluation."""
        return Point(position, *self.value_and_score(position))

    def value(self, point: Point) -> jax.Array:
        """Return the log density that the acceptance test must use, including any tilt."""
        return point.log_density

    def rough_value(self, point: Point) -> jax.Array:
        """Return an approximation of `value` for detecting divergences. It may approximate a tilt."""
        return point.log_density

    def force(self, point: Point) -> jax.Array:
        """Return the proposal gradient, which may differ from the gradient of `value`."""
        # Any finite vector gives a valid proposal, so a region with a NaN gradient stays reachable.
        return jnp.where(jnp.isfinite(point.score), point.score, 0)

    def get_relative_sds(self) -> Scalar:
        """Return the factor by which any tilt changes the sd of each coordinate of a normal target."""
        return 1.0


class TrajectoryTuning(NamedTuple):
    """The `State.tuning` of a kernel that simulates trajectories. Warm-up sets it from the draws of all chains."""

    max_posterior_sd: Scalar = 1.0  # In the widest whitened direction. It scales the integration time.
    max_leapfrog_steps: Scalar = MAX_LEAPFROG_STEPS
    momentum_refresh_count: Scalar | None = None  # Short trajectories before each full one, if any are needed.
    max_refinement_count: Scalar | None = None  # Attempts with a shorter step after an unstable trajectory.
    repeat_count: Scalar | None = None  # Of all those trajectories, for each draw.


class State(NamedTuple):
    """The state of one chain. `Kernel.step` and `Kernel.tune` must preserve its tree structure and shapes.

    Attributes:
        point: The current position, with its untilted log density and score.
        step_size: The step size, in the kernel's coordinates.
        tuning: The parameters that an `Adaptation` sets. `sample(tuning=...)` inherits them.
        memory: Any other values that the kernel carries between steps, such as a momentum.
    """

    point: Point
    step_size: Scalar
    tuning: PyTree = None
    memory: PyTree = None


class Info(NamedTuple):
    """The statistics of one step.

    Attributes:
        acceptance: The acceptance probability, whose mean is tuned to `target_accept`.
        proposal: The last point evaluated, or the worst of several proposals. The diagnostics report a non-finite log
            density or score there, and search near it if its acceptance probability is very low.
        gradients: The number of density evaluations.
        divergent: Whether the trajectory diverged. For a discrete kernel, whether a log density was NaN or +inf.
        energy: The Hamiltonian, for E-BFMI. It is NaN for a kernel without momentum.
        innovation: For a discrete kernel, the move minus its conditional mean.
        proposal_acceptance: The acceptance probability of `proposal`, if `acceptance` is a mean over several.
        rejections: For `GWG` and `DiscreteMALA`, two sums over the proposals that change each variable: of the squared
            rejection probability, and of 1.
    """

    acceptance: Scalar
    proposal: Point
    gradients: Scalar = 1
    divergent: jax.Array | bool = False
    energy: Scalar = math.nan
    innovation: jax.Array | None = None
    proposal_acceptance: Scalar | None = None
    rejections: jax.Array | None = None


@dataclass(frozen=True, kw_only=True)
class Kernel(ABC):
    """A Markov transition on one chain. A subclass must define `step`, and may override the other methods.

    A kernel is an immutable configuration: everything that changes is in `State`. `step` and `tune` are compiled and
    vectorized, so they must be pure JAX functions. `prepare`, `get_cache_key` and `get_conditionals` (of discrete
    kernels) are experimental, and may change in any release.

    Args:
        step_size: Fixes the step size, in the target's unconstrained coordinates, and disables preconditioning.
        target_accept: The mean acceptance probability to which warm-up tunes the step size.

    Attributes:
        is_adjusted: Whether the target is exactly invariant, as after a Metropolis-Hastings test.
        uses_gradient: Whether `step` needs the score.
        is_gibbs: Whether each variable is drawn from its full conditional.
        uses_leapfrog: Whether trajectories are unstable above some step size.
        supports_padding: Whether a built-in kernel leaves the coordinates outside `Density.mask` at zero.
    """

    step_size: float | None = None
    target_accept: float = 0.8

    is_adjusted: ClassVar[bool] = True
    uses_gradient: ClassVar[bool] = True
    is_gibbs: ClassVar[bool] = False
    uses_leapfrog: ClassVar[bool] = False
    supports_padding: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # An unadjusted kernel whose declaration were ignored would be treated as exact.
        if "adjusted" in vars(cls):
            raise InputError(f"{cls.__name__} sets `adjusted`, which has no effect. Set `is_adjusted`.")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if getattr(value, "shape", None) == ():
                object.__setattr__(self, name, value.item())
        if self.step_size is not None:
            require_in_range("step_size", self.step_size)
        require_in_range("target_accept", self.target_accept, 0, 1)

    @property
    def uses_preconditioner(self) -> bool:
        """Whether warm-up whitens the target. Otherwise positions are in its unconstrained coordinates."""
        return self.step_size is None

    @property
    def uses_local_metric(self) -> bool:
        """Whether proposals adapt to the local curvature, so that the diagnostics need not report a funnel."""
        return False

    def prepare(self, target: "Target") -> PyTree:
        """Experimental. Return `Density.prepared`: a pytree of arrays and traced functions that `step` needs."""
        return None

    def get_cache_key(self) -> "Kernel":
        """Experimental. Return the key of the compiled program: this kernel without the objects in `prepare`."""
        return self

    def create_adaptation(self) -> "Adaptation | None":
        """Return an adaptation across chains, or None. Warm-up runs it after each window, with the default ones."""
        return None

    def get_initial_step_size(self, dimension: int) -> float:
        """Return a step size for a standard normal target of this dimension."""
        return dimension**-0.25

    def init(self, point: Point) -> State:
        """Return the initial state. Override this to add `tuning` or `memory`."""
        return State(point, self.step_size or self.get_initial_step_size(point.position.size or 1))

    @abstractmethod
    def step(self, key: jax.Array, state: State, density: Density) -> tuple[State, Info]:
        """Take one step that leaves `exp(density.value)` invariant. `key` is a new PRNG key for each step."""

    def tune(self, state: State, info: Info, rate: Scalar, target_accept: Scalar) -> State:
        """Apply one Robbins-Monro update to the step size. A `rate` of 0 must leave the state unchanged."""
        if self.step_size is not None:
            return state
        change = jnp.exp(rate * (info.acceptance - target_accept))
        return state._replace(step_size=jnp.minimum(state.step_size * change, MAX_STEP_SIZE))


def draw_normal_and_uniform(key: jax.Array, like: jax.Array, uniform_count: int) -> tuple[jax.Array, jax.Array]:
    """Draw a standard normal vector shaped as `like`, and uniform variates. One PRNG call compiles faster than two."""
    epsilon = float(jnp.finfo(like.dtype).eps)
    signed = jax.random.uniform(key, (like.size + uniform_count,), like.dtype, epsilon / 2 - 1, 1)
    return math.sqrt(2) * jax.lax.erf_inv(signed[: like.size]), (signed[like.size :] + 1) / 2


def compute_acceptance_probability(log_ratio: jax.Array) -> jax.Array:
    """Return min(1, ratio), or 0 if `log_ratio` is not finite."""
    return jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)


def tree_where(condition: Array | bool, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def metropolis(uniform: jax.Array, state: State, proposal: Point, log_ratio: jax.Array) -> tuple[State, Info]:
    """Accept or reject a proposal, given a uniform variate and the log Metropolis-Hastings ratio."""
    acceptance = compute_acceptance_probability(log_ratio)
    return state._replace(point=tree_where(uniform < acceptance, proposal, state.point)), Info(acceptance, proposal)


def is_built_in(kernel: Kernel) -> bool:
    """A user-defined kernel may close over mutable values, so only a built-in one's compiled program is reused."""
    return type(kernel).__module__.startswith("srmc.")


def get_kernel_name(kernel: Kernel) -> str:
    kernel_type = type(kernel)
    return kernel_type.__name__ if is_built_in(kernel) else f"{kernel_type.__module__}.{kernel_type.__qualname__}"
