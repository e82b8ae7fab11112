"""Quasi-Newton ascent by central differences, from several starts in shared batches. The constants are empirical.

The differences are taken along the columns of a factor of the inverse Hessian, over a fraction of an sd. So they
measure each column's scale too, and they tolerate noise and kinks.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from srmc.surrogate.walls import Evaluate

DIFFERENCE_STEP = 0.25  # In sds.
MAX_RESCALING = 3.0  # Of a column in one iteration, upward.
MAX_TRUSTED_CURVATURE = 400.0  # Along a column. Above it the differences are repeated with the new scale.
STEP_LENGTHS = np.array([1.0, 3.0, 0.3, 0.05])  # As multiples of the quasi-Newton step.
MIN_GAIN, MAX_STALL_COUNT = 0.1, 2  # In log density, and in consecutive iterations.
MAX_ITERATION_COUNT, MAX_RESCALING_COUNT = 100, 10
STEP_LIMIT_GROWTH = 0.2
MIN_GAIN_FRACTION = 0.4  # Of the best step's, for the first step to count as a success.
PACE_ITERATION_COUNT, MAX_PACE_MULTIPLE = 4, 8  # An ascent is assumed to gain at most this many times its recent gain.

StoppingRule = Callable[[np.ndarray, float], bool]  # Of the position, and the highest log density still to expect.


class Peak(NamedTuple):
    position: np.ndarray
    log_density: float
    factor: np.ndarray  # Times its transpose, it approximates the covariance.

    @property
    def log_mass(self) -> float:
        """By Laplace's approximation, up to a constant."""
        return self.log_density + np.linalg.slogdet(self.factor)[1]


def ascend_together(
    evaluate: Evaluate, starts: list[Peak], max_steps: np.ndarray, should_stop: StoppingRule
) -> list[Peak]:
    """`max_steps` limits a step in each coordinate, and grows with the distance from the start."""
    ascents = {index: _ascend(start, max_steps, should_stop) for index, start in enumerate(starts)}
    requests, peaks = {index: next(ascent) for index, ascent in ascents.items()}, list(starts)
    while requests:
        edges = np.cumsum([len(request) for request in requests.values()])[:-1]
        values = np.split(evaluate(np.concatenate([*requests.values()])), edges)
        for index, part in zip(list(requests), values, strict=True):
            try:
                requests[index] = ascents[index].send(part)
            except StopIteration as stop:
                peaks[index] = stop.value
                del requests[index]
    return peaks


def _ascend(start: Peak, max_steps: np.ndarray, should_stop: StoppingRule) -> Generator[np.ndarray, np.ndarray, Peak]:
    """Yield the positions to evaluate, and receive their log densities."""
    (position, value, factor), stall_count, trust, expects_success = start, 0, 1.0, False
    move = previous_gradient = stencil_values = None  # Vectors are in the coordinates of `factor`.
    history, rescaling_count = [value], 0
    for _ in range(MAX_ITERATION_COUNT):
        stencil = position + DIFFERENCE_STEP * np.r_[factor.T, -factor.T]
        if stencil_values is None:
            stencil_values = yield stencil
        gradient, curvature = _differentiate(stencil_values - value)
        scale = np.maximum(curvature, MAX_RESCALING**-2) ** -0.5
        limits = np.maximum(max_steps, STEP_LIMIT_GROWTH * np.abs(position - start.position))
        scale = np.minimum(scale, 1 / np.abs(factor / limits[:, None]).max(0))
        if curvature.max() > MAX_TRUSTED_CURVATURE:
            if (rescaling_count := rescaling_count + 1) > MAX_RESCALING_COUNT:  # It is at a discontinuity.
                break
            factor, move, stencil_values = factor * np.minimum(scale, 1), None, None
            continue
        factor, gradient = factor * scale, gradient * scale
        if move is not None:
            update = _compute_bfgs_update(move / scale, previous_gradient * scale - gradient)
            factor, gradient = factor @ update, gradient @ update
        step = factor @ gradient
        trials = position + STEP_LENGTHS[:, None] * step * min(trust, 1 / np.abs(step / limits).max())
        # While the first step succeeds, its differences join the same batch. That halves the wait for a pool.
        next_stencil = trials[0] + DIFFERENCE_STEP * np.r_[factor.T, -factor.T][: 2 * len(factor) * expects_success]
        trial_values, next_values = np.split((yield np.r_[trials, next_stencil]), [len(trials)])
        candidates, gains = np.r_[trials, stencil], np.r_[trial_values, stencil_values] - value
        is_success = gains[0] > MIN_GAIN_FRACTION * max(gains.max(), 0)
        best = 0 if is_success and expects_success else int(gains.argmax())
        stencil_values = next_values if is_success and expects_success else None
        move, previous_gradient, expects_success = None, gradient, is_success and gains[0] > MIN_GAIN
        if gains[best] > 0:
            move = np.linalg.lstsq(factor, candidates[best] - position)[0]
            position, value = candidates[best], np.r_[trial_values, value + gains[len(trials) :]][best]
        trust = min(trust * MAX_RESCALING * STEP_LENGTHS[min(best, len(trials) - 1)], 1)
        stall_count = stall_count + 1 if gains[best] < MIN_GAIN else 0
        history.append(value)
        pace = value - history[-PACE_ITERATION_COUNT - 1] if len(history) > PACE_ITERATION_COUNT else np.inf
        if stall_count >= MAX_STALL_COUNT * (1 if gradient @ gradient < 1 else 2) or should_stop(
            position, value + MAX_PACE_MULTIPLE * pace
        ):
            break
    return Peak(position, value, factor)


def _differentiate(changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the magnitude of the curvature. No ascent goes toward a point of zero density."""
    forward, backward = changes.reshape(2, -1)
    is_finite = np.isfinite([forward, backward])
    forward, backward = np.where(is_finite, [forward, backward], 0)
    gradient = (forward - backward) / (2 * DIFFERENCE_STEP)
    gradient = np.clip(gradient, *np.where(is_finite[::-1], [[-np.inf], [np.inf]], 0))
    curvature = np.abs(forward + backward) / DIFFERENCE_STEP**2
    one_sided = np.where(is_finite.any(0), np.maximum(curvature * DIFFERENCE_STEP, 1), 2 * MAX_TRUSTED_CURVATURE)
    return gradient, np.where(is_finite.all(0), curvature, one_sided)


def _compute_bfgs_update(move: np.ndarray, gradient_decrease: np.ndarray) -> np.ndarray:
    """A factor of the BFGS update of the identity, with Powell's damping."""
    length, product = move @ move, move @ gradient_decrease
    if product < (minimum := length / MAX_RESCALING**2):
        gradient_decrease = gradient_decrease + (minimum - product) / (length - product) * (move - gradient_decrease)
        product = minimum
    if not 0 < product < np.inf:
        return np.eye(len(move))
    return np.eye(len(move)) + np.outer(move, move / np.sqrt(length * product) - gradient_decrease / product)
