"""SciPy's frozen distributions: as the prior of a Python function, and as a reference that JAX can trace."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import ROOT_NAME
from srmc.targets.mixed_interval import MixedInterval
from srmc.targets.supports import Support, interval
from srmc.types import Array, PyTree

# The quantiles of a tabulated distribution, as normal scores. Its log density is then accurate to about 1e-4.
TABLE_SCORES = np.linspace(-8, 8, 2049)
MIN_GAP = 1e-300  # From a bound. XLA flushes subnormal numbers to zero.


def is_scipy_distribution(candidate: object) -> bool:
    """Whether it is a frozen distribution or a list that has one."""
    if isinstance(candidate, list | tuple):
        return any(map(is_scipy_distribution, candidate))
    return "scipy.stats" in sys.modules and callable(getattr(candidate, "rvs", None))


@dataclass(frozen=True)
class Marginals:
    """Independent distributions of the elements of one array."""

    distributions: tuple[PyTree, ...]
    is_list: bool  # If so, they are stacked along the first axis.

    @classmethod
    def from_argument(cls, label: str, argument: PyTree) -> Self:
        from scipy import stats

        is_list = isinstance(argument, list | tuple)
        marginals = cls(tuple(argument) if isinstance(argument, list | tuple) else (argument,), is_list)
        for distribution in marginals.distributions or [argument]:
            if not isinstance(getattr(distribution, "dist", None), stats.rv_continuous):
                raise InputError(
                    f"{label} must consist of frozen, continuous, univariate distributions such as "
                    f"`scipy.stats.norm(0, 1)`, got {distribution!r}."
                )
            if distribution.dist.name == "vonmises":
                raise InputError(f"SciPy's vonmises repeats along the real line. For {label}, use vonmises_line.")
            if np.isnan(distribution.support()).any():
                raise InputError(f"{label} has a {distribution.dist.name} distribution with invalid parameters.")
        if len({np.shape(distribution.median()) for distribution in marginals.distributions}) > 1:
            raise InputError(f"The distributions in a list of {label} must have parameters of the same shape.")
        return marginals

    def apply_method(self, method: str, values: np.ndarray) -> np.ndarray:
        """`values` has one leading axis, which the result shares. The rest broadcasts to the array's shape."""
        if not self.is_list:
            return getattr(self.distributions[0], method)(values)
        values = np.broadcast_to(values, (len(values), *self.shape))
        results = np.empty(values.shape)
        for indices, distribution in self._groups:
            results[:, indices] = getattr(distribution, method)(values[:, indices])
        return results

    def compute_median(self) -> np.ndarray:
        return self.apply_method("ppf", np.full((1, *self.shape), 0.5))[0]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (len(self.distributions),) * self.is_list + np.shape(self.distributions[0].median())

    @cached_property
    def _groups(self) -> list[tuple[list[int], PyTree]]:
        """One distribution for all entries of a family, since each call of SciPy's takes 0.1 ms."""
        from scipy import stats

        families: dict[object, list[int]] = {}
        for index, each in enumerate(self.distributions):
            is_standard = type(getattr(stats, each.dist.name, None)) is type(each.dist) and len(self.shape) == 1
            families.setdefault((each.dist.name, len(each.args), *each.kwds) if is_standard else index, []).append(
                index
            )

        def merge(first: PyTree, *others: PyTree) -> PyTree:
            members = first, *others
            keywords = {name: [each.kwds[name] for each in members] for name in first.kwds}
            return first.dist(*np.transpose([each.args for each in members]), **keywords) if others else first

        return [(indices, merge(*(self.distributions[index] for index in indices))) for indices in families.values()]

    def get_bounds(self) -> np.ndarray:
        shape = np.shape(self.distributions[0].median())
        bounds = np.array([[np.broadcast_to(bound, shape) for bound in each.support()] for each in self.distributions])
        return bounds.swapaxes(0, 1) if self.is_list else bounds[0]

    def get_support(self) -> Support:
        low, high = self.get_bounds().astype(float)
        is_mixed = any(np.isfinite(bound).any() != np.isfinite(bound).all() for bound in (low, high))
        return MixedInterval(low, high) if is_mixed else interval(low, high)


@dataclass(frozen=True)
class ScipyPrior:
    marginals: dict[str, Marginals]  # By parameter.
    is_mapping: bool

    @classmethod
    def from_argument(cls, prior: object) -> Self:
        entries = prior if isinstance(prior, Mapping) else {ROOT_NAME: prior}
        marginals = {name: Marginals.from_argument("prior", entry) for name, entry in entries.items()}
        return cls(marginals, isinstance(prior, Mapping))

    def build_tree(self, values: dict[str, PyTree]) -> PyTree:
        return values if self.is_mapping else values[ROOT_NAME]

    def compute_log_density(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The arrays have a leading axis of points."""
        terms = [marginals.apply_method("logpdf", values[name]) for name, marginals in self.marginals.items()]
        return np.sum([term.sum(tuple(range(1, term.ndim))) for term in terms], 0)

    def draw(
        self, rng: np.random.Generator, count: int, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, np.ndarray]:
        return {
            name: each.apply_method("ppf", rng.random((count, *shapes[name]))) for name, each in self.marginals.items()
        }


class TabulatedDistribution:
    """Interpolates a distribution's quantiles and log density, in the unconstrained coordinates of its support."""

    def __init__(self, marginals: Marginals) -> None:
        from scipy import special

        self._support, self._shape = marginals.get_support(), marginals.shape
        scores, bounds = TABLE_SCORES.reshape(-1, *[1] * len(self._shape)), marginals.get_bounds().astype(float)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            lower, upper = (marginals.apply_method(name, special.ndtr(-np.abs(scores))) for name in ("ppf", "isf"))
            # The outermost quantiles may have been rounded onto a bound, where the density is 0 or infinite.
            low, high = np.nextafter(bounds, bounds[::-1]) + np.reshape([MIN_GAP, -MIN_GAP], (2, *scores.shape[1:]))
            quantiles = np.clip(np.where(scores < 0, lower, upper), low, high)
            log_densities = np.fmax(marginals.apply_method("logpdf", quantiles), np.log(MIN_GAP))
        coordinates = np.array([self._support.unconstrain(row) for row in quantiles])
        self._coordinates, self._log_densities = (
            each.reshape(len(scores), -1).T for each in (coordinates, log_densities)
        )

    def log_prob(self, value: jax.Array) -> jax.Array:
        def interpolate(x: jax.Array, knots: Array, log_densities: Array) -> jax.Array:
            beyond = (x - jnp.clip(x, knots.min(), knots.max())) / (knots[-1] - knots[0])
            sign = jnp.sign(knots[-1] - knots[0])  # The log of the distance to an upper bound decreases.
            return jnp.interp(sign * x, sign * knots, log_densities) - jnp.square(2 * TABLE_SCORES[-1] * beyond) / 2

        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self._shape))
        rows = jax.vmap(self._support.unconstrain)(value.reshape(-1, *self._shape))  # type: ignore[arg-type]
        columns = rows.reshape(len(rows), -1).T
        log_probs = jax.vmap(interpolate)(columns, self._coordinates, self._log_densities)  # type: ignore[arg-type]
        return jnp.where(jnp.isfinite(columns), log_probs, -jnp.inf).T.reshape(value.shape)

    def sample(self, key: jax.Array) -> jax.Array:
        scores = jax.random.normal(key, (len(self._coordinates),))
        coordinates = jax.vmap(jnp.interp, (0, None, 0))(scores, TABLE_SCORES, self._coordinates)
        return self._support.constrain(coordinates.reshape(self._shape))[0]


def convert_reference(distribution: PyTree) -> PyTree:
    """Return an object with `log_prob` and `sample` for SciPy's distributions, and anything else unchanged."""
    if not is_scipy_distribution(distribution):
        return distribution
    if hasattr(distribution, "cov_object") and hasattr(distribution, "mean"):
        from numpyro.distributions import MultivariateNormal

        return MultivariateNormal(distribution.mean, distribution.cov)
    return TabulatedDistribution(Marginals.from_argument("reference", distribution))
