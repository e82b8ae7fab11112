"""The algorithm of Hu, Chen, Kim, Choi, Han and Eun, "Score-Repellent Monte Carlo" (arXiv:2604.22948)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.kernels import Density, Point
from srmc.kernels.discrete import DiscreteDensity
from srmc.recording.result import RepellenceSummary
from srmc.repellence.base import CalibrationInputs, RepellenceConfig, RepellenceRule
from srmc.targets import Target
from srmc.transforms.preconditioner import Preconditioner
from srmc.types import Array, PyTree
from srmc.validation import require_choice, require_in_range, require_integer

MIN_DECAY = 0.5  # Exclusive. The squares of the gains must be summable (Robbins and Monro 1951).


@dataclass(frozen=True)
class PublishedRepellence(RepellenceConfig):
    """The paper's settings. `Repellence.published` creates and documents them."""

    alpha: float
    gain: float
    decay: float
    force: str
    epsilon: float
    offset: float
    min_gain: float
    schedule: str
    ramp: float
    freeze_after: int | None
    score: str

    def __post_init__(self) -> None:
        for name in ("alpha", "offset", "min_gain"):
            if not (np.isscalar(value := getattr(self, name)) and value == 0):
                require_in_range(name, value)
        for name in ("gain", "epsilon", "ramp"):
            require_in_range(name, getattr(self, name))
        require_in_range("decay", self.decay, MIN_DECAY)
        if self.decay > 1:
            raise InputError(f"decay must be above {MIN_DECAY} and at most 1, got {self.decay!r}.")
        require_choice("force", self.force, ("exact", "difference", "shifted"))
        require_choice("score", self.score, ("ratio", "relaxed"))
        require_choice("schedule", self.schedule, ("fixed", "linear", "adaptive"))
        if self.freeze_after is not None:
            require_integer("freeze_after", self.freeze_after)

    def require_support(self, target: Target, is_tempered: bool) -> None:
        if is_tempered:
            raise InputError("Tempering needs exact moves, so it does not take published repellence.")
        if target.schema.dimension and not target.backend.has_gradient:
            raise InputError("Repellence needs a gradient. Give `srmc.from_callable` one, or omit `repellence`.")
        if counts := ", ".join(target.parameters.counts):
            raise InputError(f"Repellence.published has no score for the counts {counts}. Use `srmc.Repellence()`.")
        if target.parameters.discrete and len(target.parameters.layout.shapes) > 1:
            raise InputError("Repellence.published takes one discrete parameter alone. Use `srmc.Repellence()`.")

    def calibrate(self, inputs: CalibrationInputs) -> RepellenceRule:
        return (PublishedRule if inputs.schema.dimension else PublishedDiscreteRule)(inputs.preconditioner, self)

    def complete_summary(self, summary: RepellenceSummary, discrete_histories: list[PyTree]) -> RepellenceSummary:
        summary = replace(summary, is_requested=bool(self.alpha), published_alpha=float(self.alpha))
        if not (self.alpha and any(discrete_histories)):
            return summary
        residual_tilt = self.alpha * np.abs(discrete_histories[0].mean_score).mean(0).max()
        return replace(summary, discrete_score=self.score, residual_tilt=float(residual_tilt))

    def compute_alpha(self, step_count: Array) -> Array | float:
        count = step_count if self.freeze_after is None else jnp.minimum(step_count, self.freeze_after)
        if self.schedule == "linear":
            return self.alpha * jnp.minimum(count / self.ramp, 1)
        if self.schedule == "adaptive":
            return self.alpha * count / (self.alpha * self.ramp + jnp.maximum(count, 1))
        return self.alpha


class ScoreHistory(NamedTuple):
    mean_score: Array  # θ, whitened as scores are.
    step_count: Array


@dataclass(frozen=True)
class ScoreTiltedDensity(Density):
    """p(x)·exp(-α θ·s(x)) for a fixed θ, which is given as a displacement of the whitened position."""

    theta: Array
    alpha: Array | float
    config: PublishedRepellence

    def value(self, point: Point) -> jax.Array:
        return point.log_density - self.alpha * jnp.sum(self.theta * super().force(point))

    def rough_value(self, point: Point) -> jax.Array:
        return self.value(point)

    def force(self, point: Point) -> jax.Array:
        def compute_shifted_score(shift: Array | float) -> Array:
            return self.at(point.position + shift * self.theta).score

        if self.config.force == "shifted":
            gradient = compute_shifted_score(-self.alpha)
        elif self.config.force == "difference":
            difference = compute_shifted_score(self.config.epsilon) - point.score
            gradient = point.score - self.alpha * difference / self.config.epsilon
        else:
            gradient = point.score - self.alpha * jax.jvp(compute_shifted_score, (0.0,), (1.0,))[1]
        return super().force(point._replace(score=jnp.asarray(gradient)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PublishedRule(RepellenceRule):
    """Each chain has its own history, and α is in the target's unconstrained coordinates."""

    preconditioner: Preconditioner
    config: PublishedRepellence = field(metadata={"static": True})

    extra_gradient_count = 1

    @property
    def is_active(self) -> bool:
        return self.config.alpha > 0

    def init_history(self, chain_count: int, *shape: int) -> ScoreHistory:
        return ScoreHistory(np.zeros((chain_count, *shape)), np.zeros(chain_count, np.int32))

    def tilt_density(self, density: Any, history: ScoreHistory) -> Any:
        mean_score = self.preconditioner.unwhiten_score(jnp.asarray(history.mean_score))
        theta = self.preconditioner.linear_map.apply(mean_score / self.preconditioner.scale, invert=True)
        alpha = self.config.compute_alpha(history.step_count)
        return ScoreTiltedDensity(**vars(density), theta=theta, alpha=alpha, config=self.config)

    def update_history(self, history: ScoreHistory, points: Point) -> ScoreHistory:
        count, config = history.step_count + 1, self.config
        gain = jnp.maximum(config.gain * (count + float(config.offset)) ** -config.decay, config.min_gain)
        return ScoreHistory(history.mean_score + gain[0] * (points.score - history.mean_score), count)


@dataclass(frozen=True)
class ScoreTiltedDiscreteDensity(DiscreteDensity):
    """Its `log_density` is the tilted one, which the kernel samples as it would any other."""

    untilted: DiscreteDensity
    compute_score: Callable[[jax.Array], jax.Array]

    def build_point(self, one_hot: jax.Array, drift: jax.Array) -> Point:
        return self.untilted.build_point(one_hot, self.compute_score(one_hot))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PublishedDiscreteRule(PublishedRule):
    extra_gradient_count = 0

    def tilt_density(self, density: DiscreteDensity, history: ScoreHistory) -> ScoreTiltedDiscreteDensity:
        def compute_ratios(one_hot: jax.Array) -> jax.Array:
            """p(x with one variable mirrored) / p(x) - 1, in the first row."""
            mirrored, indices = 1 - one_hot if len(one_hot) == 1 else one_hot[::-1], jnp.arange(one_hot.shape[1])
            values = jax.vmap(lambda index: density.log_density(jnp.where(indices == index, mirrored, one_hot)))(
                indices
            )
            return jnp.zeros_like(one_hot).at[0].set(jnp.expm1(values - density.log_density(one_hot)))

        def compute_tilted_log_density(one_hot: jax.Array) -> jax.Array:
            value = density.log_density(one_hot)
            tilt = alpha * jnp.sum(history.mean_score * compute_score(one_hot))
            return jnp.where(value > -jnp.inf, value - tilt, value)

        alpha = self.config.compute_alpha(history.step_count)
        compute_score = compute_ratios if self.config.score == "ratio" else jax.grad(density.log_density)
        return ScoreTiltedDiscreteDensity(compute_tilted_log_density, density, compute_score)
