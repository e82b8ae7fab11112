"""The independent proposal: for each mode, a mixture that rejection sampling thins toward the regression.

The mixture only has to cover the mode. The regression gives the accuracy, and its errors cannot remove any region.
"""

from typing import NamedTuple

import numpy as np

from srmc.surrogate.link import Link
from srmc.surrogate.mixture import StudentMixture
from srmc.surrogate.regression import Regression
from srmc.surrogate.walls import Box
from srmc.surrogate.weights import compute_log_sum

SPARE_DRAW_COUNT = 16  # So that one batch of candidates is usually enough.


class Candidates(NamedTuple):
    positions: np.ndarray
    log_mixture: np.ndarray  # This and the next are densities of the linked coordinates.
    predicted: np.ndarray
    log_jacobians: np.ndarray


class Draws(NamedTuple):
    positions: np.ndarray  # Independent.
    integral: float  # An unbiased estimate, for the density of `Proposal.compute_log_density`.
    # For each draw, the sum of (1, position) × (kept - probability) over the candidates since the last. Its mean is 0.
    innovations: np.ndarray


class Thinning(NamedTuple):
    """A candidate is kept with a probability that follows the ratio of the regression to the mixture."""

    exponent: float = 1.0  # Of the regression's density.
    log_ceiling: float = 0.0  # The ratio from which every candidate is kept.
    log_floor: float = 0.0  # Of that probability. It preserves the mixture's heavy tails.
    log_mean: float = 0.0  # An estimate of that probability's mean.

    def compute_log_probability(self, candidates: Candidates) -> np.ndarray:
        log_ratios = self.exponent * candidates.predicted - candidates.log_mixture
        return np.fmin(np.fmax(log_ratios - self.log_ceiling, self.log_floor), 0)


class ModeProposal(NamedTuple):
    link: Link
    walls: Box
    mixture: StudentMixture  # This and the next are of the linked coordinates.
    regression: Regression | None = None
    thinning: Thinning = Thinning()

    def assess(self, positions: np.ndarray) -> Candidates:
        linked, log_jacobians = self.link.apply(positions)
        predicted = log_mixture = self.mixture.compute_log_density(linked)
        if self.regression:
            predicted = self.regression.predict(linked)
            predicted = np.where(self.walls.contains(positions) & np.isfinite(predicted), predicted, -np.inf)
        return Candidates(positions, log_mixture, predicted, log_jacobians)

    def draw_candidates(self, rng: np.random.Generator, count: int) -> Candidates:
        """Those outside the declared bounds are dropped."""
        positions = self.link.invert(self.mixture.draw(rng, count))
        return self.assess(positions[np.isfinite(positions).all(1)])

    def compute_log_mixture(self, positions: np.ndarray) -> np.ndarray:
        linked, log_jacobians = self.link.apply(positions)
        return self.mixture.compute_log_density(linked) + log_jacobians

    def compute_log_density(self, positions: np.ndarray) -> np.ndarray:
        """It is normalized only as accurately as `thinning.log_mean` is known."""
        candidates = self.assess(positions)
        log_kept = self.thinning.compute_log_probability(candidates) - self.thinning.log_mean
        return candidates.log_mixture + candidates.log_jacobians + log_kept

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return Proposal([self], np.zeros(1)).draw(rng, count).positions


class Proposal(NamedTuple):
    modes: list[ModeProposal]
    log_masses: np.ndarray

    def compute_log_density(self, positions: np.ndarray) -> np.ndarray:
        """It is exactly proportional to the density of `draw`."""
        parts = [mode.compute_log_density(positions) for mode in self.modes]
        return compute_log_sum(self.log_masses[:, None] + np.reshape(parts, (len(parts), len(positions))))

    def draw(self, rng: np.random.Generator, count: int) -> Draws:
        rates = np.exp(self.log_masses - [mode.thinning.log_mean for mode in self.modes])
        batches, integrals, kept_count = [], [], 0
        while kept_count < count:
            candidate_count, parts = int((count - kept_count + SPARE_DRAW_COUNT) * rates.sum()), []
            for mode, size in zip(self.modes, rng.multinomial(candidate_count, rates / rates.sum()), strict=True):
                candidates = mode.draw_candidates(rng, size)
                probabilities = np.exp(mode.thinning.compute_log_probability(candidates))
                parts.append(np.c_[rng.random(len(probabilities)) < probabilities, probabilities, candidates.positions])
            batches.append(rng.permutation(np.concatenate(parts)))
            integrals.append(batches[-1][:, 1].sum() / candidate_count * rates.sum())
            kept_count += int(batches[-1][:, 0].sum())
        rows = np.concatenate(batches)
        indices = np.flatnonzero(rows[:, 0])[:count]
        outcomes, probabilities, positions = np.split(rows[: indices[-1] + 1], [1, 2], axis=1)
        terms = (outcomes - probabilities) * np.c_[np.ones(len(positions)), positions]
        # The size of any later batch depends on the first, so only that gives an unbiased integral.
        return Draws(positions[indices], integrals[0], np.add.reduceat(terms, np.r_[0, indices[:-1] + 1]))
