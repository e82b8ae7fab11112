"""A basis of the latent variables in which they are independent, whatever the values of a few scale parameters.

A spline or a random walk has the precision A + sd²·B, which the generalized eigenvectors of A and B diagonalize for
every sd. The constants are empirical.
"""

from collections.abc import Iterator

import numpy as np

from srmc.learning.curvature import ScoreFunction, compute_hessian_rows
from srmc.learning.ordering import MAX_NONLINEAR_PARENT_COUNT, Node

MAX_PROBED_DRAW_COUNT, MAX_PROBED_COLUMN_COUNT = 8, 768  # The latter is over all those draws.
SCALE_STEP = 0.02  # In sds.
MIN_EIGENVALUE = 1e-12  # Of a Hessian with a unit diagonal.
BIN_WIDTH = 0.25  # Of the change of a log precision for one sd of a scale parameter.


def find_eigenbasis(
    compute_scores: ScoreFunction, draws: np.ndarray, steps: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, list[list[Node]]]:
    """Return the basis vectors as columns, and the levels of their coefficients. `scales` keep their own axes."""
    from scipy.optimize import linear_sum_assignment  # A slow import, and most maps have no basis.

    dimension, sds = len(steps), draws[:, scales].std(0)
    latents, distances = np.setdiff1d(np.arange(dimension), scales), (draws - np.median(draws, 0))[:, scales] / sds
    count = np.clip(MAX_PROBED_COLUMN_COUNT // dimension, 1, MAX_PROBED_DRAW_COUNT)
    precision, derivatives = np.zeros((len(latents),) * 2), np.zeros((len(scales), len(latents), len(latents)))
    for draw in draws[np.argsort(np.square(distances).sum(1))[:count]]:
        rows = compute_hessian_rows(compute_scores, draw, latents, steps)
        precision -= rows[:, latents]
        # The latent variables follow their conditional mode, or the curvature of a likelihood would change too.
        root, shifts = _compute_inverse_root(rows[:, latents]), np.eye(len(draw))[scales]
        shifts[:, latents] = rows[:, scales].T @ root @ root.T
        for derivative, shift in zip(derivatives, SCALE_STEP * sds[:, None] * shifts, strict=True):
            shifted_rows = compute_hessian_rows(compute_scores, draw + shift, latents, steps)
            derivative += (rows - shifted_rows)[:, latents] / SCALE_STEP
    root = _compute_inverse_root(precision)
    derivatives = root.T @ (derivatives + derivatives.swapaxes(1, 2)) @ root / 2
    order = np.argsort(-np.square(derivatives).sum((1, 2)) * sds)
    # The bins are centered on the eigenvalues 0, ±1 and ±2 of a log scale, which many directions share.
    widths = sds / np.ceil(sds / BIN_WIDTH)
    rotation = np.hstack(list(_diagonalize(derivatives[order], widths[order], np.eye(len(latents)))))
    # Each vector takes the index of a coordinate that it resembles, whose name the messages then use.
    rotation = rotation[:, linear_sum_assignment(-np.abs(np.linalg.solve(root.T, rotation) * (root @ rotation)))[1]]
    matrix = np.eye(dimension)
    matrix[np.ix_(latents, latents)] = root @ rotation
    matrix *= np.linalg.solve(matrix, draws[:, :dimension].T).std(1)
    return matrix, _list_levels(latents, scales, np.linalg.norm(derivatives @ rotation, axis=1))


def _compute_inverse_root(precision: np.ndarray) -> np.ndarray:
    """Return R such that R'·precision·R is the identity, up to the signs of its diagonal."""
    sds = np.abs(np.diag(precision)) ** -0.5
    eigenvalues, vectors = np.linalg.eigh((precision + precision.T) / 2 * sds * sds[:, None])
    return sds[:, None] * vectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE))


def _diagonalize(matrices: np.ndarray, widths: np.ndarray, vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield blocks of approximate joint eigenvectors. Each matrix splits the directions that the earlier ones bin.

    `matrices` are in the basis of `vectors`. `widths` has a bin width for each one that is not yet used.
    """
    if not len(widths) or vectors.shape[1] == 1:
        yield vectors @ np.linalg.eigh(matrices.sum(0))[1]
        return
    eigenvalues, rotation = np.linalg.eigh(matrices[-len(widths)])
    for block in np.split(rotation, 1 + np.flatnonzero(np.diff(np.round(eigenvalues / widths[0]))), axis=1):
        yield from _diagonalize(block.T @ matrices @ block, widths[1:], vectors @ block)


def _list_levels(latents: np.ndarray, scales: np.ndarray, sensitivities: np.ndarray) -> list[list[Node]]:
    """`sensitivities` is shaped (scale, latent)."""

    def create_node(coordinate: int, parents: np.ndarray) -> Node:
        return Node(int(coordinate), parents.tolist(), min(len(parents), MAX_NONLINEAR_PARENT_COUNT))

    leaves = list(map(create_node, latents, scales[np.argsort(-sensitivities.T)]))
    return [leaves, *([create_node(scales[index], scales[:index])] for index in reversed(range(len(scales))))]
