"""Undo a non-centered parameterization as far as the data dominate it, since they bend it into a narrow ridge.

Let z have a standard normal prior, and let the rest of the density depend on z·exp(g(θ)). With G = score + z and the
Hessian H, the slopes c = dg/dθ then solve (H + I)·(z·c) + G·c = dG/dθ at every point. The conditional precision of z is
1 + a·exp(2g), and the centered value is z times the root of that. The constants are empirical.
"""

from collections.abc import Iterator

import numpy as np

from srmc.learning.curvature import ScoreFunction, compute_hessian_rows
from srmc.transforms.triangular import EXPONENT, SWITCH, TriangularMap

PROBED_POINT_COUNT, PROBED_RADIUS = 7, 2.0  # The radius is in sds of each scale parameter.
MIN_DATA_PRECISION = 0.1  # Of z, at some probed point.
SLOPE_TOLERANCE, MAX_RESIDUAL_RATIO = 0.01, 0.01  # The latter is to the range of a slope that varies.
RIDGE = 1e-7  # For a z that the data do not depend on.


def find_centering(
    compute_scores: ScoreFunction, draws: np.ndarray, steps: np.ndarray, scales: np.ndarray, rng: np.random.Generator
) -> TriangularMap | None:
    """Return the map from the centered values to z, or None if the coordinates `scales` have no such role."""
    dimension = len(steps)
    latents, center = np.setdiff1d(np.arange(dimension), scales), np.zeros(dimension)
    center[scales], points = np.median(draws[:, scales], 0), rng.choice(draws, PROBED_POINT_COUNT, replace=False)
    grid = np.linspace(-PROBED_RADIUS, PROBED_RADIUS, PROBED_POINT_COUNT)
    offsets = rng.permuted(np.outer(grid, draws[:, scales].std(0)), axis=0)
    points[:, scales] = center[scales] + offsets
    slopes, precisions = np.empty((len(latents), len(points), len(scales))), np.empty((len(latents), len(points)))
    for index, (point, score) in enumerate(zip(points, compute_scores(points), strict=True)):
        rows, z = compute_hessian_rows(compute_scores, point, latents, steps), point[latents]
        system = rows[:, latents].T * z + np.diag(score[latents] + 2 * z + RIDGE)
        slopes[:, index], precisions[:, index] = np.linalg.solve(system, rows[:, scales]), -np.diag(rows[:, latents])

    values = np.zeros((len(points), 1 + 2 * dimension))
    values[:, 0], values[:, 1 + scales], values[:, 1 + dimension + scales] = 1, offsets, np.expm1(offsets)
    entries, starts = [], [0] * (1 + len(scales))
    for latent_slopes, data_precisions in zip(slopes, precisions - 1, strict=True):
        switch = list(_fit_switch(values, scales, latent_slopes))
        if switch and (is_informed := data_precisions > MIN_DATA_PRECISION).any():
            sums = sum(coefficient * values[:, first] * values[:, second] for _, first, second, coefficient in switch)
            intercept = np.median((np.log(data_precisions) - sums)[is_informed])
            entries += [*switch, (SWITCH, 0, 0, intercept), (EXPONENT, 0, 0, -0.5)]
        starts.append(len(entries))
    if not entries:
        return None
    rates, table = np.isin(np.arange(dimension), scales) * 1.0, np.array(entries)
    order, terms = np.r_[scales, latents], table[:, :3].astype(int)
    return TriangularMap(center, np.ones(dimension), rates, order, np.array(starts), terms, table[:, 3])


def _fit_switch(values: np.ndarray, scales: np.ndarray, slopes: np.ndarray) -> Iterator[tuple[int, int, int, float]]:
    """Yield the fewest terms of 2g that explain its `slopes` (point, scale), each followed by its coefficient.

    The log of an sd needs only θ. That of a length scale also needs θ², expm1(θ) and its square.
    """
    for scale, scale_slopes in zip(scales, slopes.T, strict=True):
        value, exponential = 1 + scale, 1 + values.shape[1] // 2 + scale
        pairs = (value, 0), (value, value), (exponential, 0), (exponential, exponential)
        offsets, growths = values[:, value], 1 + values[:, exponential]
        derivatives = np.column_stack([np.ones_like(offsets), 2 * offsets, growths, 2 * growths * (growths - 1)])
        for count in 0, 1, len(pairs):  # Four terms must fit far better, or they would fit a slope that is noise.
            coefficients = np.linalg.lstsq(derivatives[:, :count], scale_slopes)[0]
            tolerance = SLOPE_TOLERANCE if count <= 1 else MAX_RESIDUAL_RATIO * np.ptp(scale_slopes)
            if np.abs(derivatives[:, :count] @ coefficients - scale_slopes).max() < tolerance:
                yield from ((SWITCH, *pair, 2 * each) for pair, each in zip(pairs, coefficients, strict=False))
                break
