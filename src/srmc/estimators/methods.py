"""The methods that estimate a mean from draws and their scores. Pass one as `method=`, or its name for its defaults.

The set of methods is closed: these classes hold options, and are not meant to be subclassed.
"""

from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, assert_never

import numpy as np

from srmc.errors import InputError
from srmc.estimators.control_functionals import MAX_INDUCING_POINT_COUNT, KernelRegression
from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.cross_validation import FOLD_COUNT, Batches
from srmc.estimators.mcse import Estimate
from srmc.estimators.mean_estimation import apply_estimator
from srmc.estimators.model_averaging import estimate_averaged_mean
from srmc.estimators.regression import estimate_zero_variance_mean
from srmc.estimators.riemann import estimate_riemann_sum
from srmc.estimators.stein_features import count_polynomials
from srmc.estimators.stein_kernels import ScoredDraws, compute_hermite_kernel
from srmc.validation import require_choice, require_in_range, require_integer

__all__ = [
    "Auto",
    "BayesHermite",
    "ControlFunctional",
    "Plain",
    "Polynomial",
    "RiemannSum",
    "SemiExact",
    "ZeroVariance",
]

MAX_POLYNOMIAL_COUNT, MAX_ORDER = 2500, 20  # Empirical. At this count, each fold's Gram matrix takes 50 MB.
MIN_LENGTH_SCALE, MAX_LENGTH_SCALE = 1e-6, 1e6  # In standard deviations of the draws. Empirical.


@dataclass(frozen=True)
class Plain:
    """The sample mean."""


@dataclass(frozen=True)
class Polynomial:
    """Cross-fitted control variates of the degree that minimizes the held-out variance. A summary uses this method."""


@dataclass(frozen=True)
class Auto:
    """`Polynomial`, or a weighted average of control functionals of orders 0 to 2 if its held-out error is lower.

    For a normal target the average includes the kernel of `BayesHermite`.

    Args:
        budget: the maximum number of operations for fitting control functionals. The default takes about a second.
            If the exact form exceeds it, the Nyström form is fitted, and if that exceeds it too, neither is.
    """

    budget: float = 1.2e10

    def __post_init__(self) -> None:
        require_in_range("budget", self.budget)


@dataclass(frozen=True)
class ZeroVariance:
    """Regression on the Stein features of all monomials up to a degree (Mira, Solgi and Imparato 2013).

    Args:
        order: that degree. The estimate is exact for such polynomials under a normal target.
        penalty: None, "ridge" or "lasso". Its strength is cross-validated.
    """

    order: int = 2
    penalty: str | None = None

    def __post_init__(self) -> None:
        _require_count("order", self.order, MAX_ORDER)
        if self.penalty is not None:
            require_choice("penalty", self.penalty, ("ridge", "lasso"))


@dataclass(frozen=True, kw_only=True)
class _KernelOptions:
    length_scale: float | None = None
    nugget: float | None = None

    def __post_init__(self) -> None:
        if self.length_scale is not None:
            require_in_range("length_scale", self.length_scale, MIN_LENGTH_SCALE, MAX_LENGTH_SCALE)
        if self.nugget is not None and self.nugget != 0:
            require_in_range("nugget", self.nugget)


@dataclass(frozen=True)
class ControlFunctional(_KernelOptions):
    """Regression with a Stein kernel (Oates, Girolami and Chopin 2017).

    Args:
        form: "simplified" fits all draws, and is biased but the most accurate. "split" fits and tunes on the first
            half, and averages the residuals of the second: it is unbiased for independent draws. So is "averaged",
            which corrects each quarter with a fit to the other three.
        length_scale: l in the Gaussian kernel exp(-|x - y|²/(2l²)), in standard deviations of the draws.
            Cross-validated if None.
        nugget: added to the diagonal of the kernel matrix, as a fraction of it. Cross-validated if None.
    """

    form: str = "simplified"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("form", self.form, ("simplified", "split", "averaged"))


@dataclass(frozen=True)
class SemiExact(_KernelOptions):
    """A control functional plus zero-variance polynomials (South, Karvonen, Nemeth, Girolami and Oates 2022).

    Args:
        order: of the polynomials, for which the estimate is exact under a normal target.
        centres: use the Nyström form with this many inducing points. Above 1,024 unique draws that form is the default,
            with the square root of their number, but at least 64 for each of the first four coordinates.
        length_scale, nugget: as for `ControlFunctional`.
    """

    order: int = 1
    centres: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count("order", self.order, MAX_ORDER)
        if self.centres is not None:
            _require_count("centres", self.centres, MAX_INDUCING_POINT_COUNT)


@dataclass(frozen=True)
class BayesHermite(_KernelOptions):
    """The exact integral of a Gaussian process fitted to the values (O'Hagan 1991). The target must be normal.

    Its mean and covariance are computed from the scores. `length_scale` and `nugget` are as for `ControlFunctional`.
    """


@dataclass(frozen=True)
class RiemannSum:
    """Weights each sorted draw by its density and its distance to the next. The target must be one-dimensional."""


_RefiningMethod: TypeAlias = Auto | ZeroVariance | ControlFunctional | SemiExact | BayesHermite | RiemannSum
Method: TypeAlias = Plain | Polynomial | _RefiningMethod

METHODS_BY_NAME: dict[str, type[Method]] = {
    "auto": Auto,
    "plain": Plain,
    "polynomial": Polynomial,
    "zero_variance": ZeroVariance,
    "control_functional": ControlFunctional,
    "semi_exact": SemiExact,
    "riemann": RiemannSum,
    "bayes_hermite": BayesHermite,
}


def parse_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS_BY_NAME)
    return METHODS_BY_NAME[method]()


def estimate_mean(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    method: Method,
    tail_probes: np.ndarray | None = None,
    missed_mass: float = 0.0,
) -> Estimate:
    """Call `apply_estimator` with the estimator that `method` specifies.

    Without `controls` every method gives the sample mean. Only `Polynomial` can use the innovations of discrete
    variables and mode jumps, so it replaces the other methods if there are any.
    """
    controls = None if isinstance(method, Plain) else controls
    estimator = None
    if isinstance(method, _RefiningMethod) and controls and controls.innovations is None:
        estimator = partial(_dispatch_method, method)
    has_polynomial_baseline = estimator is None or isinstance(method, Auto)
    return apply_estimator(series, controls, estimator, has_polynomial_baseline, tail_probes, missed_mass)


def _dispatch_method(
    method: _RefiningMethod, values: np.ndarray, draws: ScoredDraws, batches: Batches, baseline_estimate: Estimate
) -> Estimate:
    match method:
        case Auto():
            return estimate_averaged_mean(values, draws, batches, baseline_estimate, method.budget)
        case ZeroVariance():
            _require_polynomial_capacity(draws, method.order, is_penalized=method.penalty is not None)
            return estimate_zero_variance_mean(values, draws, batches, method.order, method.penalty)
        case ControlFunctional():
            regression = KernelRegression((0,), method.length_scale, method.nugget)
            if method.form == "simplified":
                return regression.estimate_mean(values, draws.whiten(draws), batches)
            return regression.estimate_split_mean(values, draws, batches, is_averaged=method.form == "averaged")
        case SemiExact():
            _require_polynomial_capacity(draws, method.order, is_penalized=False)
            regression = KernelRegression((method.order,), method.length_scale, method.nugget, method.centres)
            return regression.estimate_mean(values, draws.whiten(draws), batches)
        case BayesHermite():
            standardized = draws.to_standard_normal()
            if standardized is None:
                raise InputError(
                    "Bayes-Hermite quadrature requires a normal target, but the scores are not those of one. "
                    'Use method="control_functional", which supports any smooth target.'
                )
            regression = KernelRegression((0,), method.length_scale, method.nugget, None, compute_hermite_kernel)
            return regression.estimate_mean(values, standardized, batches)
        case RiemannSum():
            if len(draws.position) != 1:
                raise InputError(
                    f'Riemann sums require one dimension, got {len(draws.position)}. Use method="control_functional".'
                )
            return estimate_riemann_sum(values, draws.position[0], draws.score[0])
        case _:
            assert_never(method)


def _require_count(name: str, value: int, maximum: int) -> None:
    require_integer(name, value)
    if value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, got {value:,}.")


def _require_polynomial_capacity(draws: ScoredDraws, order: int, is_penalized: bool) -> None:
    dimension = len(draws.position)
    polynomial_count = count_polynomials(dimension, order)
    description = f"order={order} in {dimension} dimensions has {polynomial_count:,} polynomials"
    if polynomial_count > MAX_POLYNOMIAL_COUNT:
        raise InputError(
            f'{description}, above the maximum of {MAX_POLYNOMIAL_COUNT:,}. Decrease order, or use method="auto".'
        )
    if is_penalized:
        return
    unique_count = draws.count_unique()
    if polynomial_count >= unique_count * (FOLD_COUNT - 1) // FOLD_COUNT:
        raise InputError(
            f"{description}, too many for {unique_count:,} unique draws. "
            f'Decrease order, or use ZeroVariance({order}, penalty="ridge").'
        )
