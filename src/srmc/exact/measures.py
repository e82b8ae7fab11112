"""Base measures, which give the mass of a cell, proposals within it and its split point.

Cells are hyperrectangles, given as arrays `low` and `high` of shape (cell, d).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.exact.arguments import validate_vector

# In sds, about the square root of float64's ε. Below it, a constant density is more accurate than a difference of CDFs.
MAX_NARROW_WIDTH = 1e-8
MAX_EFFECTIVE_WIDTH = 4  # In sds, of a finite interval. An unbounded one has up to twice that. Empirical.
MIN_UNIFORM = 2.0**-54  # Half the spacing of NumPy's uniform variates. Zero would map to an infinite point.


class Uniform:
    """The Lebesgue measure."""

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.log(high - low).sum(1)

    def draw_points(self, rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.minimum(low + rng.random(low.shape) * (high - low), high)

    def compute_split_points(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return low / 2 + high / 2

    def compute_widths(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return high - low


class _LowerTailInterval(NamedTuple):
    """A standardized interval, reflected into the lower tail, where the normal CDF is accurate."""

    sign: np.ndarray  # -1 if it was reflected.
    log_cdf: np.ndarray  # At its upper endpoint.
    mass_fraction: np.ndarray  # Its mass divided by that CDF.
    is_narrow: np.ndarray


@dataclass(frozen=True, eq=False)
class Gaussian(Uniform):
    """Independent normal coordinates. Masses are computed in log space, so a cell may be far in a tail."""

    mean: np.ndarray
    sd: np.ndarray

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        tail = self._reflect_to_lower_tail(low, high)
        with np.errstate(all="ignore"):
            narrow_log_mass = np.log((high - low) / self.sd) - (self._standardize(low) ** 2 + np.log(2 * np.pi)) / 2
            return np.where(tail.is_narrow, narrow_log_mass, tail.log_cdf + np.log(tail.mass_fraction)).sum(1)

    def draw_points(self, rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri_exp

        tail = self._reflect_to_lower_tail(low, high)
        uniform = np.maximum(rng.random(low.shape), MIN_UNIFORM)
        with np.errstate(invalid="ignore"):
            quantiles = ndtri_exp(tail.log_cdf + np.log1p(-uniform * tail.mass_fraction))
            normal_points = self.mean + tail.sign * self.sd * quantiles
            uniform_points = low + uniform * (high - low)
            return np.clip(np.where(tail.is_narrow, uniform_points, normal_points), low, high)

    def compute_split_points(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Each split of an unbounded interval doubles the distance from the mean."""
        with np.errstate(invalid="ignore"):
            upper_tail_split = np.where(low < self.mean, self.mean, low + np.maximum(low - self.mean, self.sd))
            lower_tail_split = np.where(high > self.mean, self.mean, high - np.maximum(self.mean - high, self.sd))
            midpoints = super().compute_split_points(low, high)
            return np.where(high == np.inf, upper_tail_split, np.where(low == -np.inf, lower_tail_split, midpoints))

    def compute_widths(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return finite effective widths. That of an unbounded interval decreases with its distance from the mean."""
        distance = np.abs(np.clip(self.mean, low, high) - self.mean) / self.sd
        unbounded_widths = self.sd * (MAX_EFFECTIVE_WIDTH + MAX_EFFECTIVE_WIDTH / (1 + distance))
        bounded_widths = np.minimum(high - low, MAX_EFFECTIVE_WIDTH * self.sd)
        return np.where(np.isinf(high - low), unbounded_widths, bounded_widths)

    def _standardize(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean) / self.sd

    def _reflect_to_lower_tail(self, low: np.ndarray, high: np.ndarray) -> _LowerTailInterval:
        from scipy.special import log_ndtr

        z_low, z_high = self._standardize(low), self._standardize(high)
        lower_log_cdf = log_ndtr(np.minimum(z_low, -z_high))
        upper_log_cdf = log_ndtr(np.minimum(z_high, -z_low))
        return _LowerTailInterval(
            sign=np.where(z_low > -z_high, -1, 1),
            log_cdf=upper_log_cdf,
            mass_fraction=-np.expm1(lower_log_cdf - upper_log_cdf),
            is_narrow=(high - low) < MAX_NARROW_WIDTH * self.sd,
        )


def gaussian(mean: ArrayLike = 0.0, sd: ArrayLike = 1.0) -> Gaussian:
    """Return a prior of independent normal coordinates. `mean` and `sd` are scalars, or have the shape (d,)."""
    mean, sd = validate_vector("mean", mean), validate_vector("sd", sd)
    if not np.isfinite(mean).all():
        raise InputError(f"mean must be finite, got {mean.tolist()}.")
    if not (np.isfinite(sd) & (sd > 0)).all():
        raise InputError(f"sd must be finite and positive, got {sd.tolist()}.")
    return Gaussian(mean, sd)


def validate_domain(low: ArrayLike, high: ArrayLike, prior: Gaussian | None) -> tuple[np.ndarray, np.ndarray, Uniform]:
    """Return `low` and `high`, broadcast to the shape (d,), and the base measure."""
    if prior is not None and not isinstance(prior, Gaussian):
        raise InputError(f"prior must be None or srmc.exact.gaussian(mean, sd), got {prior!r}.")
    vectors = {"low": validate_vector("low", low), "high": validate_vector("high", high)}
    if prior:
        vectors |= {"prior.mean": prior.mean, "prior.sd": prior.sd}
    if len({len(vector) for vector in vectors.values()} - {1}) > 1:
        lengths = ", ".join(f"{name} has {len(vector)}" for name, vector in vectors.items())
        raise InputError(f"Each argument must have one element, or one per coordinate, but {lengths}.")
    low, high = (np.array(vector) for vector in np.broadcast_arrays(*vectors.values())[:2])
    if not (low < high).all():
        raise InputError(f"low must be below high in every coordinate, got {low.tolist()} and {high.tolist()}.")
    with np.errstate(over="ignore"):
        if prior is None and not np.isfinite(high - low).all():
            raise InputError("low and high must be finite, unless `prior=srmc.exact.gaussian(mean, sd)` is passed.")
    return low, high, prior or Uniform()
