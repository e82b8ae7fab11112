"""Polynomial Stein control variates, as a summary uses them.

Each quarter of the run is corrected with coefficients fitted on the other three, and each quantity uses the families of
features that reduce its held-out variance. The MCSE of the residuals is valid for repelled draws too: repellence acts
only on the component of a quantity that the features explain, which the regression removes.

The constants are empirical.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from srmc.estimators import stein_features
from srmc.estimators.cross_fitting import (
    BatchedData,
    Moments,
    accumulate_moments,
    compute_held_out_residuals,
    flatten_fold,
    split_range,
)
from srmc.estimators.local_level import estimate_local_level_mean
from srmc.estimators.mcse import Estimate, compute_batch_edges, estimate_batch_mean
from srmc.estimators.solvers import solve_lower_triangular
from srmc.estimators.stein_features import FeatureFamily
from srmc.estimators.tails import has_power_law_tail
from srmc.runtime.threads import limit_blas_threads, parallel_map

FOLD_COUNT, MIN_DRAWS_PER_FOLD = 4, 2  # The draws are per chain.
MAX_FEATURE_COUNT, DRAWS_PER_FEATURE = 400, 8
MAX_CUBIC_FEATURE_COUNT, CUBIC_CAPACITY_DIVISOR = 130, 3  # Tighter maxima on all features, if any has degree 3 or 4.
MAX_INNOVATION_COUNT, BATCHES_PER_FEATURE = 128, 4
BASE_FAMILY_COUNT = 2  # The linear and the square features, which repellence averages and `BatchSums` holds.
MAX_RESIDUAL_VARIANCE_RATIO = 0.8  # Each further family must reduce the held-out variance to this fraction.
MISSING_FAMILY_PENALTY = 2  # Multiplies the held-out variance of a fit to repelled draws that lacks a base family.
RELATIVE_RIDGE, ABSOLUTE_RIDGE = 1e-11, 1e-300  # Added to a feature's variance. The first multiplies its mean square.
INNOVATION_RIDGE = 0.1  # Added to an innovation's sum of squares in each fold.
MIN_COORDINATE_SD = 1e-300  # Prevents a division by zero.
MAX_CORRELATION_COUNT, CORRELATION_DRAW_COUNT = 2**25, 256  # For matching quantities with coordinates.
BLOCK_MAX_ELEMENTS, QUANTITY_BATCH_SIZE = 2**19, 1024

# Maps a block (quantity, draw), and the slice of the series' rows that it holds, to (quantity, expansion, draw).
Expansion = Callable[[np.ndarray, slice], np.ndarray]


class ControlVariateInputs(NamedTuple):
    """Positions of about unit scale and their scores, each with the shape (coordinate, chain, draw)."""

    position: np.ndarray
    score: np.ndarray
    is_repelled: bool = False
    innovations: np.ndarray | None = None  # Those that were recorded, of discrete variables, jumps and proposals.

    def select_first_draws(self, draw_count: int | None) -> "ControlVariateInputs":
        """Return the first `draw_count` draws of each chain, or all for None."""
        draws = np.s_[..., :draw_count]
        innovations = None if self.innovations is None else self.innovations[draws]
        return ControlVariateInputs(self.position[draws], self.score[draws], self.is_repelled, innovations)


class BatchSums(NamedTuple):
    """Batch sums over a whole run, of which the series and the control variate inputs are a thinned copy."""

    series: np.ndarray  # (quantity, expansion, chain, batch)
    features: np.ndarray  # (2, coordinate, chain, batch), of `compute_first_features`.
    innovations: np.ndarray  # (innovation, chain, batch)
    sizes: np.ndarray  # Draws per batch.


class _FeaturePlan(NamedTuple):
    inputs: ControlVariateInputs | None  # None if there is no feature.
    families: list[FeatureFamily]  # In the order in which they enter the model, after any innovations.
    is_per_coordinate: bool  # Whether each quantity uses only the features of one coordinate.


def _expand_identity(block: np.ndarray, rows: slice) -> np.ndarray:
    return block[:, None]


@limit_blas_threads()
def estimate_controlled_mean(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    expand: Expansion = _expand_identity,
    coordinate_indices: np.ndarray | None = None,
    run_sums: BatchSums | None = None,
) -> Estimate:
    """Estimate the means of the functions of each series that `expand` computes, with the shape (quantity, expansion).

    Args:
        coordinate_indices: for each quantity the coordinate of which it is a function, or -1 if that is unknown. If
            there are too many coordinates for one regression, a quantity uses only the features of this one.
        run_sums: if given, the coefficients are applied to these, and the means are those of the whole run.
    """
    has_innovations = controls is not None and controls.innovations is not None
    estimate_mean = estimate_local_level_mean if has_innovations else estimate_batch_mean
    _, chain_count, draw_count = series.shape
    plan = _plan_features(controls, chain_count, draw_count, run_sums)
    rows_per_task, group_coordinates = QUANTITY_BATCH_SIZE, None
    if plan.inputs and plan.is_per_coordinate:
        rows_per_task = max(1, BLOCK_MAX_ELEMENTS // (chain_count * draw_count))
        group_coordinates = _match_coordinates(coordinate_indices, series, plan.inputs.position)

    def estimate_rows(start: int) -> Estimate:
        rows = slice(start, start + rows_per_task)
        coordinates = None if group_coordinates is None else group_coordinates[rows]
        value, error = estimate_mean(*_compute_residual_sums(series, rows, expand, plan, coordinates, run_sums))
        row_count = len(series[rows])
        return Estimate(value.reshape(row_count, -1), error.reshape(row_count, -1))

    with np.errstate(all="ignore"):
        estimates = parallel_map(estimate_rows, range(0, len(series), rows_per_task))
    return Estimate(*map(np.concatenate, zip(*estimates, strict=True)))


def _plan_features(
    inputs: ControlVariateInputs | None, chain_count: int, draw_count: int, run_sums: BatchSums | None
) -> _FeaturePlan:
    """Choose the features that this many draws can fit."""
    if inputs is None or draw_count < MIN_DRAWS_PER_FOLD * FOLD_COUNT:
        return _FeaturePlan(None, [], False)
    dimension = len(inputs.position)
    capacity = min(MAX_FEATURE_COUNT, chain_count * draw_count // DRAWS_PER_FEATURE)
    if inputs.innovations is not None:
        batch_count = len(run_sums.sizes) if run_sums else len(compute_batch_edges(chain_count, draw_count)) - 1
        batch_capacity = min(MAX_INNOVATION_COUNT, chain_count * batch_count // BATCHES_PER_FEATURE, capacity)
        remaining_capacity = batch_capacity - len(inputs.innovations)
        if len(inputs.innovations) and remaining_capacity >= BASE_FAMILY_COUNT * dimension:
            capacity = remaining_capacity
        else:
            inputs = inputs._replace(innovations=None)
    is_per_coordinate = BASE_FAMILY_COUNT * dimension > capacity
    families = _choose_families(1 if is_per_coordinate else dimension, capacity, is_base_only=run_sums is not None)
    if stein_features.CUBES in families and has_power_law_tail(inputs.position, inputs.score).any():
        # Features of a higher degree grow with the position, so the unsampled tail biases their sample mean.
        families = families[: families.index(stein_features.CUBES)]
    if not families and inputs.innovations is None:
        return _FeaturePlan(None, [], False)
    return _FeaturePlan(inputs, families, is_per_coordinate)


def _choose_families(dimension: int, capacity: int, is_base_only: bool) -> list[FeatureFamily]:
    cubic_capacity = min(capacity // CUBIC_CAPACITY_DIVISOR, MAX_CUBIC_FEATURE_COUNT)
    candidates = [
        (stein_features.LINEAR, capacity),
        (stein_features.SQUARES, capacity),
        (stein_features.PAIRS, capacity),
        (stein_features.CUBES, cubic_capacity),
        (stein_features.TRIPLES, cubic_capacity),
        (stein_features.QUARTICS, cubic_capacity),
    ]
    families, feature_count = [], 0
    for family, max_feature_count in candidates[:BASE_FAMILY_COUNT] if is_base_only else candidates:
        family_size = family.count_features(dimension)
        if 0 < family_size <= max_feature_count - feature_count:
            families.append(family)
            feature_count += family_size
    return families


@np.errstate(all="ignore")
def _match_coordinates(coordinate_indices: np.ndarray | None, series: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Replace each unknown index by that of the coordinate with which the quantity is most correlated."""
    indices = np.full(len(series), -1) if coordinate_indices is None else coordinate_indices.copy()
    unknown_rows = np.flatnonzero(indices < 0)
    if not len(unknown_rows) or len(unknown_rows) * len(position) > MAX_CORRELATION_COUNT:
        return np.maximum(indices, 0)
    subsample = np.s_[..., :: max(1, series[0].size // CORRELATION_DRAW_COUNT)]
    values = series[subsample][unknown_rows].reshape(len(unknown_rows), -1)
    values = values - values.mean(1, keepdims=True)
    z = position[subsample].reshape(len(position), -1)
    z = (z - z.mean(1, keepdims=True)) / (z.std(1, keepdims=True) + MIN_COORDINATE_SD)
    indices[unknown_rows] = np.abs(values @ z.T).argmax(1)
    return indices


def _compute_residual_sums(
    series: np.ndarray,
    rows: slice,
    expand: Expansion,
    plan: _FeaturePlan,
    coordinates: np.ndarray | None,
    run_sums: BatchSums | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the batch sums of the residuals (quantity × expansion, chain, batch) of `rows`, and the batch sizes.

    Args:
        coordinates: if given, each quantity is a group of its own, with this coordinate. Otherwise there is one group.
    """
    inputs, families, _ = plan
    series = series[rows]
    quantity_count, chain_count, draw_count = series.shape

    def group_coordinates(array: np.ndarray) -> np.ndarray:
        return array[None] if coordinates is None else array[coordinates[:, None]]

    position, score = (group_coordinates(array) for array in inputs[:2]) if inputs else np.zeros((2, 1, 0))
    group_count, dimension = position.shape[:2]
    family_sizes = [family.count_features(dimension) for family in families]

    def evaluate_block(chains: slice, draws: slice) -> tuple[np.ndarray, np.ndarray]:
        block = series[:, chains, draws].reshape(quantity_count, -1)
        responses = expand(block, rows).reshape(group_count, -1, block.shape[1])
        if not families:
            return responses[:, :0], responses
        block_position = position[..., chains, draws].reshape(group_count, dimension, -1)
        block_score = score[..., chains, draws].reshape(group_count, dimension, -1)
        return stein_features.compute_family_features(families, block_position, block_score), responses

    edges = compute_batch_edges(chain_count, draw_count)
    folds = _split_folds(len(edges) - 1)
    data, fold_moments = accumulate_moments(evaluate_block, chain_count, edges, folds, BLOCK_MAX_ELEMENTS)
    if run_sums:
        responses = run_sums.series[rows].reshape(group_count, -1, chain_count, len(run_sums.sizes))
        features = responses[:, :0]
        if families:
            features = np.concatenate([group_coordinates(sums) for sums in run_sums.features[: len(families)]], 1)
        data = BatchedData(features, responses, run_sums.sizes, _split_folds(len(run_sums.sizes)))
    if inputs is None:
        return data.responses.reshape(-1, chain_count, len(data.sizes)), data.sizes

    # The MCSE of repelled draws is too high unless both base families are removed.
    min_level = min(BASE_FAMILY_COUNT, len(families)) if inputs.is_repelled else 0
    if inputs.innovations is not None:
        innovation_count = len(inputs.innovations)
        if run_sums:
            innovations = run_sums.innovations[:innovation_count]
        else:
            innovations = np.add.reduceat(inputs.innovations, edges[:-1], -1, dtype=float)
        data = data._replace(features=np.concatenate([innovations[None], data.features], 1))
        fold_moments = _compute_batch_moments(data, len(innovations))
        family_sizes = [len(innovations), *family_sizes]
        min_level = min_level + 1 if min_level else 0
    residuals_by_level = compute_held_out_residuals(data, fold_moments, partial(_predict_nested_models, family_sizes))
    residuals = _select_level(chain([data.responses], residuals_by_level), data.sizes, min_level)
    return residuals.reshape(-1, chain_count, len(data.sizes)), data.sizes


def _split_folds(batch_count: int) -> list[slice]:
    return split_range(batch_count, FOLD_COUNT, round_up=False)


def _center_batch_sums(sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    mean = sums.sum((2, 3), keepdims=True) / (sums.shape[2] * sizes.sum())
    return sums - mean * sizes


def _compute_batch_moments(data: BatchedData, innovation_count: int) -> list[Moments]:
    """Return each fold's moments with a batch as one sample, because an innovation also affects later draws."""
    responses = _center_batch_sums(data.responses, data.sizes)
    fold_moments = []
    for fold in data.folds:
        moments = Moments.from_samples(flatten_fold(data.features, fold), flatten_fold(responses, fold))
        # This bounds the coefficient of a discrete variable that rarely changes in the training folds.
        np.einsum("gii->gi", moments.gram)[:, :innovation_count] += INNOVATION_RIDGE
        fold_moments.append(moments)
    return fold_moments


def _predict_nested_models(
    family_sizes: list[int], training: Moments, fold_index: int, features: np.ndarray
) -> list[np.ndarray]:
    """The `Predictor` of least squares on the first 1, 2, ... families. One Cholesky factor solves all of them."""
    covariance, cross_covariance = training.compute_covariances()
    group_count, _, response_count = cross_covariance.shape
    mean_squares = np.einsum("gii->gi", training.gram) / training.sample_count
    np.einsum("gii->gi", covariance)[...] += RELATIVE_RIDGE * mean_squares + ABSOLUTE_RIDGE
    try:
        factor = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:  # The features overflowed.
        return [np.zeros((group_count, response_count, features.shape[2]))] * len(family_sizes)
    whitened = solve_lower_triangular(factor, np.concatenate([cross_covariance, features], 2))
    predictions: list[np.ndarray] = []
    for start, stop in pairwise(np.cumsum([0, *family_sizes])):
        family = whitened[:, start:stop]
        prediction = family[..., :response_count].swapaxes(1, 2) @ family[..., response_count:]
        if predictions:
            prediction += predictions[-1]
        predictions.append(prediction)
    return predictions


def _select_level(residuals_by_level: Iterable[np.ndarray], sizes: np.ndarray, min_level: int) -> np.ndarray:
    """For each response, return the residuals with the least penalized variance. Level k uses the first k families."""
    for level, residuals in enumerate(residuals_by_level):
        deviations = _center_batch_sums(residuals, sizes)
        cost = np.einsum("grcb,grcb->gr", deviations, deviations)
        cost[np.isnan(cost)] = np.inf
        if level < min_level:
            # The penalty is finite, because features with much heavier tails than the quantity add variance.
            cost *= MISSING_FAMILY_PENALTY
        cost /= MAX_RESIDUAL_VARIANCE_RATIO ** max(level - BASE_FAMILY_COUNT, 0)
        if level == 0:
            selected, min_cost = residuals.copy(), cost
        is_better = cost < min_cost
        np.copyto(selected, residuals, where=is_better[..., None, None])
        min_cost = np.minimum(cost, min_cost)
    return selected
