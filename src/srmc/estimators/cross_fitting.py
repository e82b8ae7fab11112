"""Cross-fitted linear regression on features of mean zero, in one pass and without storing the features.

`accumulate_moments` reduces the draws to batch sums and one Gram matrix per fold. `compute_held_out_residuals` fits
each fold's complement from those, and subtracts the fitted control variate from the fold. The caller supplies the
features and the solver. A group is one regression problem, and all groups are solved together.

The constants are empirical.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from srmc.runtime.threads import parallel_map

CHAINS_PER_TASK, MAX_TASKS_PER_FOLD = 64, 8  # Many chains are partitioned, to use more cores than there are folds.


def split_range(count: int, part_count: int, round_up: bool = True) -> list[slice]:
    """Partition `range(count)` into `min(part_count, count)` even slices, with boundaries rounded up or down."""
    part_count = min(part_count, count)
    offset = part_count - 1 if round_up else 0
    boundaries = [(count * index + offset) // part_count for index in range(part_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


class Moments(NamedTuple):
    """The sufficient statistics of a regression: sums over a set of samples."""

    sample_count: int
    feature_sum: np.ndarray  # (group, feature)
    response_sum: np.ndarray  # (group, response)
    gram: np.ndarray  # (group, feature, feature)
    cross: np.ndarray  # (group, feature, response)

    @classmethod
    def from_samples(cls, features: np.ndarray, responses: np.ndarray) -> "Moments":
        """Both arrays have the shape (group, row, sample)."""
        gram = features @ features.swapaxes(1, 2)
        cross = features @ responses.swapaxes(1, 2)
        return cls(features.shape[2], features.sum(2), responses.sum(2), gram, cross)

    @classmethod
    def from_parts(cls, parts: Sequence["Moments"]) -> "Moments":
        """Return the moments of the union of disjoint sets of samples."""
        return cls._make(sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))

    def exclude(self, subset: "Moments") -> "Moments":
        """Return the moments of the complement of `subset`."""
        return Moments(*map(operator.sub, self, subset))

    def compute_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of the features, and their covariance with the responses, as new arrays."""
        feature_mean = self.feature_sum / self.sample_count
        response_mean = self.response_sum / self.sample_count
        covariance = self.gram / self.sample_count
        covariance -= feature_mean[:, :, None] * feature_mean[:, None]
        cross_covariance = self.cross / self.sample_count
        cross_covariance -= feature_mean[:, :, None] * response_mean[:, None]
        return covariance, cross_covariance


class BatchedData(NamedTuple):
    """The sums of the features and the responses within each batch."""

    features: np.ndarray  # (group, feature, chain, batch)
    responses: np.ndarray  # (group, response, chain, batch)
    sizes: np.ndarray  # Draws per batch.
    folds: list[slice]  # Of the batch axis. A fold spans all chains.


# Maps slices of the chains and of the draws to the features and the responses there, each (group, row, chain × draw).
BlockEvaluator = Callable[[slice, slice], tuple[np.ndarray, np.ndarray]]
# Maps the training moments, the index of the held-out fold and its features (group, feature, sample) to the control
# variate (group, response, sample) of each candidate model.
Predictor = Callable[[Moments, int, np.ndarray], Iterable[np.ndarray]]


def accumulate_moments(
    evaluate_block: BlockEvaluator, chain_count: int, edges: np.ndarray, folds: list[slice], block_max_elements: int
) -> tuple[BatchedData, list[Moments]]:
    """Return the batch sums, and the moments of each fold.

    Args:
        edges: the draw indices of the batch boundaries, in every chain.
        block_max_elements: of the features and responses that one call of `evaluate_block` returns. A block holds at
            least one batch.
    """
    sizes = np.diff(edges)
    first_draw = evaluate_block(slice(0, 1), slice(0, 1))
    feature_sums, response_sums = (np.zeros((*part.shape[:2], chain_count, len(sizes))) for part in first_draw)
    group_count, feature_count = feature_sums.shape[:2]
    response_count = response_sums.shape[1]
    chain_groups = split_range(chain_count, min(MAX_TASKS_PER_FOLD, 1 + chain_count // CHAINS_PER_TASK))
    elements_per_batch = chain_groups[0].stop * group_count * (feature_count + response_count) * int(sizes[0])
    batches_per_block = max(1, block_max_elements // elements_per_batch)

    def accumulate(task: tuple[slice, slice]) -> Moments:
        fold, chains = task
        task_chain_count = chains.stop - chains.start
        gram = np.zeros((group_count, feature_count, feature_count))
        cross = np.zeros((group_count, feature_count, response_count))
        for start in range(fold.start, fold.stop, batches_per_block):
            batches = slice(start, min(start + batches_per_block, fold.stop))
            offsets = edges[batches] - edges[start]
            features, responses = evaluate_block(chains, slice(edges[start], edges[batches.stop]))
            response_sums[..., chains, batches] = _sum_batches(responses, task_chain_count, offsets)
            if feature_count:
                feature_sums[..., chains, batches] = _sum_batches(features, task_chain_count, offsets)
                gram += features @ features.swapaxes(1, 2)
                cross += features @ responses.swapaxes(1, 2)
        feature_sum = feature_sums[..., chains, fold].sum((2, 3))
        response_sum = response_sums[..., chains, fold].sum((2, 3))
        return Moments(task_chain_count * sizes[fold].sum(), feature_sum, response_sum, gram, cross)

    task_moments = parallel_map(accumulate, list(product(folds, chain_groups)))
    fold_moments = [Moments.from_parts(task_moments[tasks]) for tasks in split_range(len(task_moments), len(folds))]
    return BatchedData(feature_sums, response_sums, sizes, folds), fold_moments


def compute_held_out_residuals(
    data: BatchedData, fold_moments: list[Moments], predict: Predictor
) -> Iterator[np.ndarray]:
    """Yield the batch sums of each candidate model's residuals, with the shape of `data.responses`.

    The features enter the control variate uncentered. Centering them would reproduce the sample mean.
    """
    total = Moments.from_parts(fold_moments)

    def predict_fold(index: int) -> Iterable[np.ndarray]:
        return predict(total.exclude(fold_moments[index]), index, flatten_fold(data.features, data.folds[index]))

    for predictions in zip(*parallel_map(predict_fold, range(len(data.folds))), strict=True):
        residuals = np.empty_like(data.responses)
        for fold, prediction in zip(data.folds, predictions, strict=True):
            responses = data.responses[..., fold]
            np.subtract(responses, prediction.reshape(responses.shape), out=residuals[..., fold])
        yield residuals


def flatten_fold(batch_sums: np.ndarray, fold: slice) -> np.ndarray:
    """Select a fold of (group, row, chain, batch), as (group, row, chain × batch)."""
    return batch_sums[..., fold].reshape(*batch_sums.shape[:2], -1)


def _sum_batches(block: np.ndarray, chain_count: int, offsets: np.ndarray) -> np.ndarray:
    """Reduce (group, row, chain × draw) to (group, row, chain, batch). The batches start at `offsets` in each chain."""
    if chain_count == 1:
        return np.add.reduceat(block, offsets, -1)[:, :, None]
    # With several chains a block has few batches, and a matrix product is faster than `reduceat`.
    draw_count = block.shape[-1] // chain_count
    membership = np.searchsorted(offsets, np.arange(draw_count), "right")[:, None] == np.arange(1, len(offsets) + 1)
    sums = block.reshape(-1, draw_count) @ membership.astype(float)
    return sums.reshape(*block.shape[:2], chain_count, len(offsets))
