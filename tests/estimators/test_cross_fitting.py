import numpy as np
import pytest

from srmc.estimators.cross_fitting import accumulate_moments, compute_held_out_residuals, split_range


@pytest.mark.parametrize(
    ("count", "round_up", "expected_stops"), [(10, True, [3, 5, 8, 10]), (10, False, [2, 5, 7, 10]), (2, True, [1, 2])]
)
def test_split_range_gives_nonempty_even_slices(count, round_up, expected_stops):
    assert split_range(count, 4, round_up) == list(map(slice, [0, *expected_stops[:-1]], expected_stops))


@pytest.mark.parametrize(("chain_count", "block_max_elements"), [(1, 100), (3, 1), (130, 10**6)])
def test_held_out_residuals_match_a_refit(rng, chain_count, block_max_elements):
    features, responses = rng.normal(size=(2, 3, chain_count, 23)), rng.normal(size=(2, 4, chain_count, 23))
    edges, folds = np.array([0, 3, 5, 9, 12, 15, 20, 23]), split_range(7, 3)

    def evaluate_block(chains, draws):
        return [array[..., chains, draws].reshape(*array.shape[:2], -1) for array in (features, responses)]

    def predict(training, fold_index, held_out_features):
        return [np.linalg.solve(*training.compute_covariances()).swapaxes(1, 2) @ held_out_features]

    data, fold_moments = accumulate_moments(evaluate_block, chain_count, edges, folds, block_max_elements)
    (residual_sums,) = compute_held_out_residuals(data, fold_moments, predict)

    for fold in folds:
        training_draws = np.delete(np.arange(23), slice(edges[fold.start], edges[fold.stop]))
        for group, (x, y) in enumerate(zip(*evaluate_block(slice(None), training_draws), strict=True)):
            coefficients = np.linalg.lstsq(np.vstack([x, np.ones(x.shape[1])]).T, y.T)[0][:-1]
            residuals = responses[group] - np.tensordot(coefficients.T, features[group], 1)
            expected = np.add.reduceat(residuals, edges[:-1], -1)
            np.testing.assert_allclose(residual_sums[group, ..., fold], expected[..., fold], atol=1e-12)
