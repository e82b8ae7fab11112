"""The large entries of the Hessian and of its derivative, from central differences of the score.

Up to `MAX_DENSE_DIMENSION` each coordinate is shifted alone. Above it, only those with many neighbors are. The others
are shifted in two crossed partitions of about sqrt(d) groups, and a score that changes equally for a group of each
identifies one neighbor. The constants are empirical.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

RELATIVE_STEP = 0.1  # In conditional sds.
MIN_RESPONSE = 1e-5  # Of a score, in its own typical size.
MAX_DENSE_DIMENSION = 1024
MIN_GROUP_COUNT, MAX_HUB_COUNT, HUB_PROBE_COUNT = 256, 128, 15
MAX_MATCH_ERROR = 0.1  # Between the logs of two responses.
MAX_ROW_ENTRY_COUNT = 96
MAX_BLOCK_ELEMENTS = 2**20  # Of the positions that are evaluated together.
MIN_PRECISION, MAX_SENSITIVITY = 1e-9, 3.0

ScoreFunction = Callable[[np.ndarray], np.ndarray]  # Of the rows of an array.


class Curvature(NamedTuple):
    """In units of the draws' sds. The last four fields list pairs of neighbors, each in both orders."""

    precisions: np.ndarray  # (d,): the diagonal.
    nonnormalities: np.ndarray  # (d,): how much each coordinate changes the log of its own precision.
    rows: np.ndarray
    columns: np.ndarray
    correlations: np.ndarray  # The size of the Hessian's entry, relative to its diagonal.
    nonlinearities: np.ndarray  # How much the column changes the row's log precision, and bends its mean.

    def compute_strengths(self, priors: np.ndarray) -> np.ndarray:
        """How much each coordinate acts as a scale parameter, given the relative odds that it is one."""
        return np.bincount(self.columns, self.nonlinearities**2, len(priors)) * self.nonnormalities * priors


class _Entries(NamedTuple):
    """The first and second derivatives of the score's rows along the columns."""

    rows: np.ndarray
    columns: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray

    def select(self, indices: np.ndarray) -> "_Entries":
        return _Entries(*(field[indices] for field in self))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class _Prober:
    compute_scores: ScoreFunction  # At shifts of one draw.
    steps: np.ndarray

    def probe_groups(self, groups: np.ndarray) -> _Entries:
        """Shift each group by its `steps`, where -1 is no group. The derivatives are with respect to that shift."""
        center, parts = self.compute_scores(np.zeros((1, len(groups)))), []
        indices, length = np.arange(groups.max() + 1), 1 + MAX_BLOCK_ELEMENTS // (2 * len(groups))
        for start in indices[::length]:
            shifts = (groups == indices[start : start + length, None]) * self.steps
            upper, lower = np.split(self.compute_scores(np.r_[shifts, -shifts]), 2)
            slopes, bends = (upper - lower) / 2, upper + lower - 2 * center
            columns, rows = np.nonzero(
                (np.abs(slopes * self.steps) > MIN_RESPONSE * RELATIVE_STEP) & np.isfinite(bends)
            )
            parts.append(_Entries(rows, start + columns, slopes[columns, rows], bends[columns, rows]))
        entries = _Entries.join(parts)
        if np.bincount(entries.rows).max(initial=0) <= MAX_ROW_ENTRY_COUNT:
            return entries
        entries = entries.select(np.lexsort((-np.abs(entries.slopes), entries.rows)))
        ranks = np.arange(len(entries.rows)) - np.searchsorted(entries.rows, entries.rows)
        return entries.select((ranks < MAX_ROW_ENTRY_COUNT) | (entries.columns == groups[entries.rows]))

    def probe_singly(self, coordinates: np.ndarray) -> _Entries:
        groups = np.full(len(self.steps), -1)
        groups[coordinates] = np.arange(len(coordinates))
        entries = self.probe_groups(groups)
        return self._normalize(entries._replace(columns=coordinates[entries.columns]))

    def probe_crossed(self, coordinates: np.ndarray) -> _Entries:
        """`coordinates` are in random order."""
        groups, count = np.full((2, len(self.steps)), -1), max(MIN_GROUP_COUNT, math.isqrt(len(coordinates)) + 1)
        quotients, remainders = np.divmod(np.arange(len(coordinates)), count)
        groups[:, coordinates] = remainders, (quotients + remainders) % count
        first, second = map(self.probe_groups, groups)
        is_second = np.arange(len(first.rows) + len(second.rows)) >= len(first.rows)
        entries = _Entries.join([first, second])
        order = np.lexsort((entries.slopes, entries.rows))
        entries, is_second = entries.select(order), is_second[order]
        errors = np.abs(np.log(entries.slopes[1:] / entries.slopes[:-1]))
        errors[(np.diff(entries.rows) != 0) | (is_second[1:] == is_second[:-1]) | np.isnan(errors)] = np.inf
        padded = np.pad(errors, 1, constant_values=np.inf)
        lower = np.flatnonzero((errors < MAX_MATCH_ERROR) & (errors <= padded[:-2]) & (errors <= padded[2:]))
        matched, sums = entries.select(lower + is_second[lower]), entries.columns[lower + 1 - is_second[lower]]
        indices = (sums - matched.columns) % count * count + matched.columns
        matched = matched._replace(columns=coordinates.take(indices, mode="clip"))
        is_valid = (indices < len(coordinates)) & (groups[0, matched.rows] >= 0) & (matched.rows != matched.columns)
        diagonal = first.select(first.columns == groups[0, first.rows])
        return self._normalize(_Entries.join([matched.select(is_valid), diagonal._replace(columns=diagonal.rows)]))

    def find_hubs(self, rng: np.random.Generator) -> np.ndarray:
        """Return the coordinates whose scores respond most to typical small random groups."""
        shifts = (rng.integers(MIN_GROUP_COUNT, size=(HUB_PROBE_COUNT, len(self.steps))) == 0) * self.steps
        responses = np.median(np.abs(self.compute_scores(shifts) - self.compute_scores(-shifts)), 0) * np.abs(
            self.steps
        )
        hubs = np.argsort(-responses)[:MAX_HUB_COUNT]
        return hubs[responses[hubs] > MIN_RESPONSE * RELATIVE_STEP]

    def _normalize(self, entries: _Entries) -> _Entries:
        steps = self.steps[entries.columns]
        return entries._replace(slopes=entries.slopes / steps, bends=entries.bends / steps**2)


def compute_hessian_rows(
    compute_scores: ScoreFunction, point: np.ndarray, coordinates: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """`steps` has an entry for every continuous coordinate."""
    shifts = np.eye(len(point))[coordinates] * steps[coordinates, None]
    return (compute_scores(point + shifts) - compute_scores(point - shifts)) / (2 * steps[coordinates, None])


@np.errstate(all="ignore")
def probe_curvature(
    score_functions: Sequence[ScoreFunction], typical_scores: np.ndarray, rng: np.random.Generator
) -> Curvature:
    """Each function evaluates the score at shifts of one draw."""
    dimension, steps = len(typical_scores), RELATIVE_STEP / np.maximum(typical_scores, 1)
    if dimension <= MAX_DENSE_DIMENSION:
        draws = [_Prober(function, steps).probe_singly(np.arange(dimension)) for function in score_functions]
        return _average(draws, dimension, 1)
    hubs, draws = _Prober(score_functions[0], steps).find_hubs(rng), []
    for function in score_functions:
        # Random factors tell apart neighbors with equal entries.
        prober = _Prober(function, steps * rng.choice([-1, 1], dimension) * 2 ** rng.uniform(-1, 1, dimension))
        crossed = prober.probe_crossed(rng.permutation(np.setdiff1d(np.arange(dimension), hubs)))
        draws.append(_Entries.join([crossed, prober.probe_singly(hubs)]) if len(hubs) else crossed)
    return _average(draws, dimension, 2)  # A false match does not repeat.


def _average(draws: list[_Entries], dimension: int, min_count: int) -> Curvature:
    diagonals, own_bends = np.full((len(draws), dimension), MIN_PRECISION), np.zeros((len(draws), dimension))
    parts = []
    for entries, diagonal, own_bend in zip(draws, diagonals, own_bends, strict=True):
        own, (rows, columns, slopes, bends) = (
            entries.select(flag == (entries.rows == entries.columns)) for flag in (1, 0)
        )
        diagonal[own.rows], own_bend[own.rows] = np.abs(own.slopes), np.abs(own.bends)
        # Averaging correlations keeps a draw in a funnel's neck from dominating.
        correlations = np.minimum(slopes**2 / (diagonal[rows] * diagonal[columns]), 1)
        # Third derivatives are symmetric, so the bend of a row along a column is the slope of the column's precision.
        sensitivities = np.minimum(np.abs(bends) / diagonal[columns], MAX_SENSITIVITY)
        curvatures = np.minimum(np.abs(bends) / np.sqrt(diagonal[rows]), MAX_SENSITIVITY)
        parts.append([rows * dimension + columns, correlations, curvatures])
        parts.append([columns * dimension + rows, correlations, sensitivities])
    keys, *fields = map(np.concatenate, zip(*parts, strict=True))
    keys, indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    correlations, nonlinearities = (np.bincount(indices, field, len(keys)) for field in fields)
    pairs = *np.divmod(keys, dimension), np.sqrt(correlations / counts), nonlinearities / len(draws)
    nonnormalities = np.minimum(own_bends / diagonals, MAX_SENSITIVITY).mean(0)
    return Curvature(
        np.exp(np.median(np.log(diagonals), 0)), nonnormalities, *(field[counts >= min_count] for field in pairs)
    )
