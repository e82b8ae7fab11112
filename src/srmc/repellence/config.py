"""The default value of `sample(repellence=...)`, and when it declines to repel."""

from dataclasses import dataclass

import numpy as np

from srmc.estimators.geometry import find_funnel_axis
from srmc.estimators.stein_features import find_stein_violation
from srmc.kernels import GWG, DiscreteMALA, Kernel
from srmc.repellence.base import CalibrationInputs, RepellenceConfig, RepellenceRule
from srmc.repellence.default import DefaultRule, MixedRule
from srmc.repellence.discrete import GIBBS_SCHEDULE, METROPOLIS_SCHEDULE, DiscreteRule
from srmc.repellence.gradient_informed import GradientInformedRule
from srmc.repellence.pairs import PairRule
from srmc.repellence.published import PublishedRepellence
from srmc.repellence.rotated import RotatedRule
from srmc.repellence.tails import MAX_TAIL_DIMENSION, TailRule
from srmc.targets import Target
from srmc.targets.conditionals import FullConditionals
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION

MIN_PILOT_STEP_COUNT, MIN_PILOT_DRAW_COUNT = 16, 64  # Per chain, and over all chains. Empirical.
MAX_FUNNEL_SLOPE = 0.7  # E-folds of the scores per sd. Empirical: a tilt by such scores halves the ESS.


@dataclass(frozen=True)
class Repellence(RepellenceConfig):
    """The default rule. It calibrates its strength, and disables itself where it would bias the draws."""

    @staticmethod
    def published(
        alpha: float,
        gain: float = 1.0,
        decay: float = 0.6,
        force: str = "exact",
        *,
        epsilon: float | None = None,
        offset: float = 1.0,
        min_gain: float = 0.0,
        schedule: str = "fixed",
        ramp: float = 1000.0,
        freeze_after: int | None = None,
        score: str = "ratio",
    ) -> PublishedRepellence:
        """The paper's algorithm as written. It has no safeguards, but a run that it ruins reports a problem.

        After warm-up each chain samples p(x)·exp(-α θ·s(x)), and then θ moves by γ_n towards the score s(x).

        Args:
            alpha: α, in squared units of the target's unconstrained coordinates.
            gain, decay, offset, min_gain: γ_n = max(gain·(n + offset)^-decay, min_gain) for n = 1, 2, ...
            force: for gradient kernels, s(x) - α H θ by an "exact" Hessian-vector product, by the "difference"
                (s(x + ε θ) - s(x)) / ε, or as the "shifted" score s(x - α θ). Each costs one more gradient.
            epsilon: ε; by default α.
            schedule: α_n is "fixed", rises in a "linear" way over `ramp` steps, or is the "adaptive"
                n / (ramp + n / α).
            freeze_after: the step after which α_n stays as it is.
            score: for a discrete target, the "ratio" p(x with one site mirrored) / p(x) - 1, which evaluates every
                neighbour, or the gradient of the "relaxed" density, whose mean is not zero, so it biases the draws.
        """
        if epsilon is None:
            epsilon = alpha if np.isscalar(alpha) and alpha else 1.0
        return PublishedRepellence(
            alpha, gain, decay, force, epsilon, offset, min_gain, schedule, ramp, freeze_after, score
        )

    def create_warmup_rule(self, target: Target) -> RepellenceRule | None:
        if not (target.schema.dimension and target.backend.has_gradient):
            return None
        if target.parameters.discrete:
            return MixedRule.create_disabled(target.schema.dimension)
        has_tails = target.schema.dimension <= MAX_TAIL_DIMENSION
        return (TailRule if has_tails else DefaultRule).create_disabled(target.schema.dimension)

    def create_discrete_rule(
        self, kernel: Kernel, row_count: int, variable_count: int, conditionals: FullConditionals | None
    ) -> RepellenceRule:
        if isinstance(kernel, GWG | DiscreteMALA):
            return GradientInformedRule.create(row_count, variable_count)
        schedule = GIBBS_SCHEDULE if kernel.is_gibbs else METROPOLIS_SCHEDULE
        rule = DiscreteRule.from_schedule(schedule, row_count, variable_count)
        return (conditionals and PairRule.extend_rule(rule, conditionals)) or rule

    def calibrate(self, inputs: CalibrationInputs) -> RepellenceRule | str | None:
        if not isinstance(inputs.rule, DefaultRule):
            return None
        if inputs.stein_violation:
            return inputs.stein_violation
        pilot = inputs.pilot
        if pilot is None or len(pilot) * pilot.stride < MIN_PILOT_STEP_COUNT or pilot.draw_count < MIN_PILOT_DRAW_COUNT:
            return "warm-up was too short to calibrate its strength"
        position, score = pilot["position"], pilot["score"]
        if np.any(np.ptp(position, 2).min(0) == 0):
            return "a chain did not move at the end of warm-up"
        if inputs.kernel.uses_local_metric and find_funnel_axis(position, score)[0] > MAX_FUNNEL_SLOPE:
            return "the target is a funnel, whose neck would dominate the history"
        rule = RotatedRule.fit_pilot(pilot, inputs.chains_per_history) if _needs_rotation(inputs) else None
        min_time = float(rule.axis_times.max()) / pilot.stride if rule else 1.0
        if (coordinate := find_stein_violation(position, score, min_time)) is not None:
            label = inputs.schema.unconstrained_layout.get_label(coordinate)
            return f"at the end of warm-up the scores of {label} did not average to zero"
        if rule:
            return rule
        draws, chain_count = (position.astype(float), score.astype(float)), inputs.chains_per_history
        if not isinstance(inputs.rule, TailRule):
            return inputs.rule.calibrate(*draws, chain_count, pilot.stride)
        first_order = DefaultRule.calibrate(*draws, chain_count, pilot.stride)
        # Only an acceptance test sees the weight of a tail.
        return TailRule.extend_rule(first_order, inputs.preconditioner, *draws, chain_count * inputs.kernel.is_adjusted)


def _needs_rotation(inputs: CalibrationInputs) -> bool:
    kernel, schema = inputs.kernel, inputs.schema
    has_metric = kernel.uses_preconditioner or kernel.uses_local_metric
    return (
        not (has_metric or schema.discrete_layout.size)
        and kernel.is_adjusted
        and schema.dimension <= MAX_DENSE_DIMENSION
    )
