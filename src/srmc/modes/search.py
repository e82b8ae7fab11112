"""Search for modes by random probes and gradient ascent, with the target's already compiled program.

The constants are empirical.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from srmc.modes.mixture import LaplaceApproximation
from srmc.targets import Target
from srmc.transforms.preconditioner import Preconditioner

MIN_PROBE_COUNT, MAX_PROBE_COUNT, PROBE_MAX_ELEMENTS = 64, 384, 2**18
# From this dimension, a probe is less likely to hit a basin, and the run itself costs more.
HIGH_DIMENSION, MAX_HIGH_DIMENSION_PROBE_COUNT = 20, 1024
MIN_PROBE_RADIUS, MAX_PROBE_RADIUS = 2.5, 8.0  # In sds.
MIN_SEARCH_RADIUS = 2.5  # In unconstrained units.
MIN_FAR_PROBE_SCALE = 0.15  # As a fraction of the search radius.
COMMON_SHIFTS = np.array([1.5, 3.0, 6.0, 12.0])  # Of all coordinates together, in sds times d^-1/4.
OUTWARD_START_COUNT, HIGH_DENSITY_START_COUNT = 4, 2

DEFAULT_SCORE_TOLERANCE = 1e-3  # The norm of the whitened score at which an ascent stops.
MAX_FIRST_STEP_LENGTH = 1e-2  # In sds. A short first step measures the curvature without leaving a narrow basin.
MIN_BACKTRACKING_DIVISOR, MAX_BACKTRACKING_DIVISOR = 3, 100  # Of the step size, after a step that did not ascend.

MAX_NEWTON_STEPS = 4
NEWTON_TOLERANCE = 0.1  # Of the squared Newton decrement, in log density.
DIFFERENCE_STEP_FACTOR = 10  # Times the cube root of the machine epsilon, in sds.
MIN_CURVATURE_RATIO = 1e-8  # Of the smallest to the largest eigenvalue of a mode's Hessian.
IMPORTANCE_DRAW_COUNT = 32
MIN_SQUARED_MODE_DISTANCE = 2  # In a known mode's sds².


def compute_search_radius(preconditioner: Preconditioner) -> np.ndarray:
    """Return, for each unconstrained coordinate, the distance from the initial mode that the search covers."""
    radius = MAX_PROBE_RADIUS * preconditioner.scale * preconditioner.linear_map.compute_row_norms()
    return np.maximum(radius, np.maximum(2 * np.abs(preconditioner.center), MIN_SEARCH_RADIUS))


class Probes(NamedTuple):
    """Random points. About the first half are near the initial mode, and the rest are far from it."""

    position: np.ndarray
    log_density: np.ndarray
    score: np.ndarray
    center_log_density: float


@dataclass(frozen=True)
class ModeSearch:
    """A search over the continuous parameters, in coordinates z that are whitened around the initial mode."""

    target: Target
    preconditioner: Preconditioner
    rng: np.random.Generator
    # The rest of the flat position, which stays fixed: one vector for all points, or a row for each.
    discrete_part: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def dimension(self) -> int:
        return self.preconditioner.dimension

    def with_discrete_part(self, discrete_part: np.ndarray) -> Self:
        """Return a search at other discrete values. It shares `rng` with this one."""
        return replace(self, discrete_part=discrete_part)

    def get_flat_positions(self, z: np.ndarray) -> np.ndarray:
        if not self.discrete_part.size:
            return self.preconditioner.unwhiten(z)
        discrete_parts = np.broadcast_to(self.discrete_part, (len(z), self.discrete_part.shape[-1]))
        return np.concatenate([self.preconditioner.unwhiten(z), discrete_parts], 1)

    def evaluate_unwhitened(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.target.evaluate_probes(self.get_flat_positions(z))

    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log densities and whitened scores. A row with a non-finite value gets -inf and zeros."""
        log_densities, scores = self.evaluate_unwhitened(z)
        is_finite = np.isfinite(log_densities) & np.isfinite(scores).all(1)
        scores = self.preconditioner.whiten_score(np.where(is_finite[:, None], scores, 0))
        return np.where(is_finite, log_densities, -np.inf), scores

    def draw_probes(self) -> Probes:
        dimension, preconditioner = self.dimension, self.preconditioner
        center = preconditioner.center
        max_count = MAX_PROBE_COUNT if dimension < HIGH_DIMENSION else MAX_HIGH_DIMENSION_PROBE_COUNT
        count = int(np.clip(PROBE_MAX_ELEMENTS // dimension, MIN_PROBE_COUNT, max_count))
        near, far = np.split(self.rng.normal(size=(count, dimension)), [count // 2])
        radii = np.geomspace(MIN_PROBE_RADIUS, MAX_PROBE_RADIUS, len(near)) * dimension**0.25
        near *= (radii / np.linalg.norm(near, axis=1))[:, None]
        # In high dimensions the widest mode dominates at every distant point, so far probes vary in scale and center.
        far *= compute_search_radius(preconditioner) * np.geomspace(MIN_FAR_PROBE_SCALE, 1, len(far))[:, None]
        far += center * self.rng.integers(2, size=(len(far), 1))
        # Random directions rarely hit a mode in high dimensions, and modes often differ by a shift or a sign flip.
        row_norms = preconditioner.linear_map.compute_row_norms()
        shifts = np.r_[-COMMON_SHIFTS, COMMON_SHIFTS][:, None] * preconditioner.scale * row_norms
        z = np.r_[near, preconditioner.whiten(np.r_[far, center + shifts * dimension**-0.25, [-center]])]
        log_densities, scores = self.evaluate(np.r_[z, np.zeros((1, dimension))])
        return Probes(z, log_densities[:-1], scores[:-1], float(log_densities[-1]))

    def select_starts(self, probes: Probes, random_count: int) -> np.ndarray:
        """Return the probes whose scores point most outward, the densest for their distance, and random far ones."""
        z, scores = probes.position, probes.score
        log_ratios = probes.log_density - np.nan_to_num(probes.center_log_density, neginf=0)
        distances = np.linalg.norm(z, axis=1)
        # A zero score ranks below every cosine.
        cosines = np.nan_to_num(np.sum(z * scores, 1) / (distances * np.linalg.norm(scores, axis=1)), nan=-2)
        near_count = len(z) // 2
        indices = (
            np.argsort(-cosines)[:OUTWARD_START_COUNT],
            np.argsort(-log_ratios / distances**2)[:HIGH_DENSITY_START_COUNT],
            near_count + self.rng.choice(len(z) - near_count, random_count),
        )
        return z[np.unique(np.concatenate(indices))]

    def maximize(
        self,
        starts: np.ndarray,
        max_steps: int,
        stop_squared_radii: np.ndarray | float = -np.inf,
        tolerance: float = DEFAULT_SCORE_TOLERANCE,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the end points and log densities of a Barzilai-Borwein ascent from each row of `starts`.

        An ascent stops early if its squared norm falls to `stop_squared_radii`, or its score's norm to `tolerance`.
        """
        z = starts.copy()
        log_densities, scores = self.evaluate(z)
        step_sizes = np.full(len(z), np.inf)
        active = np.flatnonzero(np.isfinite(log_densities))
        for iteration in range(max_steps):
            score_norms = np.linalg.norm(scores[active], axis=1)
            should_continue = (score_norms > tolerance) & (np.square(z).sum(1) > stop_squared_radii)[active]
            active, score_norms = active[should_continue], score_norms[should_continue]
            if not len(active):
                break
            max_length = MAX_FIRST_STEP_LENGTH if iteration == 0 else 2 * np.linalg.norm(z[active], axis=1) + 1
            moves = np.minimum(step_sizes[active], max_length / score_norms)[:, None] * scores[active]
            new_log_densities, new_scores = self.evaluate(z[active] + moves)
            has_ascended = new_log_densities > log_densities[active]
            squared_lengths = np.square(moves).sum(1)
            curvatures = np.einsum("ij,ij->i", moves, scores[active] - new_scores) / squared_lengths
            secant_sizes = np.where(curvatures > 0, 1 / curvatures, np.inf)
            used_sizes = np.sqrt(squared_lengths) / score_norms
            bounds = used_sizes / MAX_BACKTRACKING_DIVISOR, used_sizes / MIN_BACKTRACKING_DIVISOR
            step_sizes[active] = np.where(has_ascended, secant_sizes, np.clip(secant_sizes, *bounds))
            moved = active[has_ascended]
            z[moved] += moves[has_ascended]
            log_densities[moved] = new_log_densities[has_ascended]
            scores[moved] = new_scores[has_ascended]
        return z, log_densities

    def find_modes(
        self, starts: np.ndarray, known_modes: list[LaplaceApproximation], max_steps: int, max_fit_count: int
    ) -> list[LaplaceApproximation]:
        """Maximize from `starts`, and return the new modes among the `max_fit_count` highest distinct end points."""
        ends, log_densities = self.maximize(starts, max_steps)
        new_modes: list[LaplaceApproximation] = []
        fit_count = 0
        for index in np.argsort(-log_densities):
            if fit_count == max_fit_count or not np.isfinite(log_densities[index]):
                break
            if _is_new(self.preconditioner.unwhiten(ends[index]), known_modes + new_modes):
                fit_count += 1
                mode = self._fit_laplace_approximation(ends[index])
                if mode and _is_new(np.asarray(mode.center), known_modes + new_modes):
                    new_modes.append(mode)
        return new_modes

    def _fit_laplace_approximation(self, z: np.ndarray) -> LaplaceApproximation | None:
        """Run Newton's method with finite differences of the score, and estimate the mass by importance sampling."""
        dimension, preconditioner = self.dimension, self.preconditioner
        spacing = np.finfo(self.target.dtype).eps ** (1 / 3) * DIFFERENCE_STEP_FACTOR
        for _ in range(MAX_NEWTON_STEPS):
            log_densities, scores = self.evaluate(z + np.r_[np.zeros((1, dimension)), spacing * np.eye(dimension)])
            hessian = (scores[0] - scores[1:]) / spacing
            if not (np.isfinite(log_densities).all() and np.isfinite(hessian).all()):
                return None
            curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
            if not curvatures[0] > MIN_CURVATURE_RATIO * curvatures[-1] > 0:
                return None
            step = axes @ (scores[0] @ axes / curvatures)
            z = z + step
            if step @ scores[0] < NEWTON_TOLERANCE:
                break
        else:
            return None
        center = preconditioner.unwhiten(z)
        factor = preconditioner.scale[:, None] * preconditioner.linear_map.apply(axes / np.sqrt(curvatures) @ axes.T).T
        # With the symmetric root, equal offsets in two modes of the same shape have the same direction.
        vectors, sds, _ = np.linalg.svd(factor)
        root = vectors * sds @ vectors.T
        inverse_root = vectors / sds @ vectors.T
        log_volume = np.log(sds).sum()
        offsets = self.rng.normal(size=(IMPORTANCE_DRAW_COUNT, dimension))
        log_densities, _ = self.evaluate(preconditioner.whiten(center + offsets @ root))
        log_mean_weight = np.logaddexp.reduce(log_densities + np.square(offsets).sum(1) / 2) - math.log(len(offsets))
        log_mass = log_mean_weight + dimension / 2 * math.log(2 * math.pi) + log_volume
        return LaplaceApproximation(center, root, inverse_root, log_volume, log_mass) if np.isfinite(log_mass) else None


def _is_new(position: np.ndarray, modes: list[LaplaceApproximation]) -> bool:
    return all(mode.compute_squared_distances(position) > MIN_SQUARED_MODE_DISTANCE for mode in modes)
