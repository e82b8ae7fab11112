"""Fit one coordinate given its parents. The fit starts linear, and gains a switch, tails and products as they help.

Its inputs are 1, the nonlinear parents, the other parents, and the exponentials of the nonlinear parents. The constants
are empirical.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from srmc.learning.least_squares import minimize, prune_terms, regress, select_terms
from srmc.learning.residuals import Regression, linearize
from srmc.transforms.triangular import (
    BUMP,
    CONTRAST,
    EXPONENT,
    LEFT_POWER,
    LOG_GAIN,
    LOG_SD,
    MEAN,
    RIGHT_POWER,
    SKEW,
    SWITCH,
)

LINEAR_STEP_COUNT, SWITCH_STEP_COUNT, STEP_COUNT = 3, 10, 5
MAX_LOSS_RATIO = 0.85  # For a switch or tails to be kept.
CLEAR_LOSS_RATIO = 0.1  # For no other switch to be tried.
MIN_RELATIVE_GAIN, SELECTION_FACTOR = 0.5, 5  # Of a term, and of a loss that gets more terms, to the tolerance.
MAX_FINAL_LOSS = 0.001  # Of a fit that new points do not refine. In a neck, a few points have all the loss.
MIN_TAIL_LOSS = 0.01  # Below it, tails are not worth their cost in each gradient.
MAX_GATED_PARENT_COUNT, MAX_PRODUCT_PARENT_COUNT = 12, 12  # In the first fit of a switch, and in products.
MAX_ADDED_TERM_COUNT = 32  # In one fit.
MIN_INITIAL_WEIGHT, MAX_INITIAL_SCALE_SD = 0.02, 3.0
INITIAL_POWER_EXCESS = 1e-3  # At 0, the tails would be skipped.
SCORE_FLOOR, LOG_SCORE_OFFSET, LOG_SD_SHRINKAGE = 0.05, 0.5, 0.1  # For the initial values.


class ConditionalFit(NamedTuple):
    terms: np.ndarray  # As in `TriangularMap`, with the indices of inputs.
    coefficients: np.ndarray
    loss: float


@dataclass(frozen=True)
class ConditionalFitter:
    regression: Regression
    scale_sds: np.ndarray  # Of each nonlinear parent before it was standardized, or 0 if it is no scale.
    tolerance: float  # A smaller loss needs no improvement.

    def fit(self, previous: ConditionalFit | None) -> ConditionalFit:
        if previous is None:
            fit = self._fit_linear()
        elif (fit := self._minimize(*previous[:2], 0)).loss < min(self.tolerance, MAX_FINAL_LOSS):
            return fit
        else:
            fit = self._minimize(*previous[:2], STEP_COUNT)
        if fit.loss > self.tolerance and len(self.scale_sds) and SWITCH not in fit.terms[:, 0]:
            fit = self._choose(fit, self._add_best_switch(fit))
        if fit.loss > MIN_TAIL_LOSS and LEFT_POWER not in fit.terms[:, 0]:
            terms = np.array([[LEFT_POWER, 0, 0], [RIGHT_POWER, 0, 0], [SKEW, 0, 0]])
            fit = self._choose(fit, self._extend(fit, terms, np.full(len(terms), INITIAL_POWER_EXCESS), STEP_COUNT))
        if fit.loss > SELECTION_FACTOR * self.tolerance and len(self.regression.inputs) > 1:
            fit = self._add_best_terms(fit)
        linearization = linearize(self.regression, *fit[:2])  # Numba would compile it again inside each caller.
        is_kept, coefficients = prune_terms(self.regression.inputs, *fit[:2], linearization, self.min_gain)
        if is_kept.all():
            return fit
        pruned = self._minimize(fit.terms[is_kept], coefficients[is_kept], 1)
        return pruned if MAX_LOSS_RATIO * pruned.loss < fit.loss + len(is_kept) * self.min_gain else fit

    @property
    def min_gain(self) -> float:
        """Of the loss, for a term to be worth its cost."""
        return MIN_RELATIVE_GAIN * self.tolerance

    @property
    def _counts(self) -> tuple[int, int]:
        """Of all parents, and of the nonlinear ones."""
        return len(self.regression.inputs) - 1 - len(self.scale_sds), len(self.scale_sds)

    def _minimize(self, terms: np.ndarray, initial: np.ndarray, step_count: int) -> ConditionalFit:
        return ConditionalFit(terms, *minimize(self.regression, terms, initial, step_count))

    def _extend(self, fit: ConditionalFit, terms: np.ndarray, initial: np.ndarray, step_count: int) -> ConditionalFit:
        return self._minimize(
            np.concatenate([fit.terms, terms]), np.concatenate([fit.coefficients, initial]), step_count
        )

    def _fit_linear(self) -> ConditionalFit:
        """The size of the score gives the initial sd, and then a Newton step gives the mean."""
        (values, scores, _, inputs), (parent_count, nonlinear_count) = self.regression, self._counts
        sizes, scale_inputs = np.abs(scores), inputs[: 1 + nonlinear_count]
        log_sizes = np.log(sizes + SCORE_FLOOR * np.sort(sizes)[len(sizes) // 2]) + LOG_SCORE_OFFSET
        slopes = -regress(scale_inputs, log_sizes, LOG_SD_SHRINKAGE * len(values))
        sds = np.exp(slopes @ scale_inputs)
        means = regress(inputs[: 1 + parent_count] / sds, values / sds + sds * scores, 1.0)
        return self._minimize(_list_linear_terms(*self._counts), np.concatenate([slopes, means]), LINEAR_STEP_COUNT)

    def _add_best_switch(self, fit: ConditionalFit) -> ConditionalFit:
        """Start as a normal hierarchy would be, if the widest scale parameter were the log of an sd.

        The data may hide that form at every draw, and yet it decides whether the chains can enter the neck.
        """
        nonlinear_count, (forms, firsts, seconds) = len(self.scale_sds), fit.terms.T
        slopes, is_slope = (
            np.zeros(1 + nonlinear_count),
            (forms == LOG_SD) & (firsts <= nonlinear_count) & (seconds == 0),
        )
        slopes[firsts[is_slope]] = fit.coefficients[is_slope]
        widest, best = 1 + int(np.argmax(np.abs(slopes[1:]) * (self.scale_sds**2 + self.min_gain))), fit
        # A centered effect, a population mean, and a non-centered effect.
        variants = [(-0.5, CONTRAST), (0.5, CONTRAST), (-0.5, BUMP)]
        for exponent, gated_form in variants[:: 1 if slopes[widest] > 0 else -1]:
            candidate = self._add_switch(fit, slopes.copy(), widest, exponent, gated_form)
            best = min(best, candidate, key=lambda each: each.loss)
            if best.loss < max(self.tolerance, CLEAR_LOSS_RATIO * fit.loss):
                break
        return best

    def _add_switch(
        self, fit: ConditionalFit, slopes: np.ndarray, widest: int, exponent: float, gated_form: int
    ) -> ConditionalFit:
        """`slopes` are those of the log sd. The weight falls to 0 with the scale."""
        slope, sd = slopes[widest], min(self.scale_sds[widest - 1] or 1, MAX_INITIAL_SCALE_SD)
        weight = abs(slope) / sd if slope * exponent > 0 else 1 - abs(slope) / sd
        weight, switch = min(max(weight, MIN_INITIAL_WEIGHT), 1 - MIN_INITIAL_WEIGHT), np.zeros(len(slopes))
        switch[0], switch[widest] = math.log(weight / (1 - weight)), 2 * sd
        slopes[0], slopes[widest] = slopes[0] + exponent * math.log(1 - weight), slope - 2 * exponent * weight * sd
        terms, (forms, firsts, seconds) = _list_switch_terms(*self._counts, widest, gated_form), fit.terms.T
        initial = np.concatenate([slopes, switch, [exponent], np.zeros(len(terms) - 2 * len(slopes) - 1)])
        # In a neck, a mean that is linear in a log scale would move the conditional by many of its sds.
        is_kept = (forms == MEAN) & (seconds == 0) & (firsts != widest) & (firsts <= self._counts[0]) | (
            forms > EXPONENT
        )
        kept = ConditionalFit(fit.terms[is_kept], fit.coefficients[is_kept], np.inf)
        return self._extend(kept, terms, initial, SWITCH_STEP_COUNT)

    def _add_best_terms(self, fit: ConditionalFit) -> ConditionalFit:
        terms = np.concatenate([fit.terms, _list_candidates(*self._counts, SWITCH in fit.terms[:, 0])])
        inputs, linearization = self.regression.inputs, linearize(self.regression, *fit[:2])
        is_selected = select_terms(inputs, terms, len(fit.terms), linearization, MAX_ADDED_TERM_COUNT, self.min_gain)
        added = terms[is_selected][len(fit.terms) :]
        return self._extend(fit, added, np.zeros(len(added)), STEP_COUNT) if len(added) else fit

    def _choose(self, fit: ConditionalFit, larger: ConditionalFit) -> ConditionalFit:
        return larger if larger.loss < min(MAX_LOSS_RATIO * fit.loss, fit.loss - self.min_gain) else fit


@cache
def _list_linear_terms(parent_count: int, nonlinear_count: int) -> np.ndarray:
    return np.array(
        [*product([LOG_SD], range(1 + nonlinear_count), [0]), *product([MEAN], range(1 + parent_count), [0])]
    )


@cache
def _list_switch_terms(parent_count: int, nonlinear_count: int, widest: int, gated_form: int) -> np.ndarray:
    gated = [index for index in range(1 + min(parent_count, MAX_GATED_PARENT_COUNT)) if index != widest]
    logs = product([LOG_SD, SWITCH], range(1 + nonlinear_count), [0])
    return np.array([*logs, (EXPONENT, 0, 0), *product([gated_form], gated, [0])])


@cache
def _list_candidates(parent_count: int, nonlinear_count: int, has_switch: bool) -> np.ndarray:
    parents, nonlinear = range(1, 1 + parent_count), range(1, 1 + nonlinear_count)
    exponentials = range(1 + parent_count, 1 + parent_count + nonlinear_count)
    squares = list(combinations_with_replacement(nonlinear, 2))
    simple = [*product([*parents, *exponentials], [0]), *squares]
    products = [
        *product(parents[nonlinear_count : nonlinear_count + MAX_PRODUCT_PARENT_COUNT], [*nonlinear, *exponentials]),
        *product(nonlinear, exponentials),
    ]
    means, logs = ([MEAN, CONTRAST, BUMP], [LOG_SD, SWITCH]) if has_switch else ([MEAN], [LOG_SD])
    scales = [*product([*parents[:MAX_PRODUCT_PARENT_COUNT], *exponentials], [0]), *squares]
    candidates = [*product(means, [(0, 0), *simple, *products]), *product(logs, scales)]
    candidates += product([LOG_GAIN] * has_switch, product(nonlinear, [0]))
    return np.array([(form, *pair) for form, pair in candidates])
