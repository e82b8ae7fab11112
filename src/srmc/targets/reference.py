"""The normalized distribution from which tempering starts, as a function of the flat position.

A parameter for which the user gives no reference gets the default: uniform if it is discrete, and a wide logistic
distribution in unconstrained space if it is continuous.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import flatten_with_paths, unflatten_from_paths
from srmc.targets.parameters import Parameters
from srmc.targets.scipy_distributions import convert_reference, is_scipy_distribution
from srmc.targets.supports import Discrete
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.tracing.user_functions import call_user_function
from srmc.transforms.traced import TracedTransform
from srmc.types import Array, PyTree

KEY_DATA_SHAPE = (2,)  # The uint32 words of a Threefry key.


class Distribution(Protocol):
    def log_prob(self, value: PyTree, /) -> PyTree: ...

    def sample(self, key: jax.Array, /) -> PyTree: ...


class Prior(NamedTuple):
    """A reference that takes and returns all the parameters by name, even if there is only one."""

    log_prob: Callable[[PyTree], PyTree]
    sample: Callable[[jax.Array], PyTree]


class Reference(NamedTuple):
    # Of the parameters that have a user's reference, Jacobian included, and of the uniform discrete ones.
    declared_log_prob: TracedFunction
    # Takes a draw of the default and key data, and replaces the coordinates of those parameters.
    declared_draw: TracedFunction
    is_default: Array  # One flag per continuous coordinate.
    is_uniform: Array | np.bool  # Whether every discrete parameter has the default.
    center: Array  # This and the next are of the logistic distribution. Warm-up fits them to the target.
    scale: Array
    transform: TracedTransform | None = None  # `log_prob` and `draw` are in its coordinates, and the fields are not.

    @classmethod
    def from_argument(cls, parameters: Parameters, reference: PyTree, dtype: np.dtype) -> Self:
        """`reference` is None, one distribution of all the parameters, or a mapping from names to distributions."""
        declared = _DeclaredReference.from_argument(parameters, reference)
        dimension = parameters.unconstrained_layout.size
        log_prob = trace_function(
            lambda _, flat_position: jnp.asarray(declared.compute_log_prob(flat_position), dtype),
            [],
            jax.ShapeDtypeStruct((parameters.flat_layout.size,), dtype),
        )
        draw = trace_function(
            lambda _, arguments: declared.sample_flat_position(*arguments),
            [],
            (jax.ShapeDtypeStruct((dimension,), dtype), jax.ShapeDtypeStruct(KEY_DATA_SHAPE, np.uint32)),
        )
        continuous_names = [name for name in declared.distributions if name not in parameters.discrete]
        is_default = np.ones(dimension, bool)
        is_default[parameters.unconstrained_layout.get_columns(continuous_names)] = False
        is_uniform = np.bool(len(declared.uniform_supports) == len(parameters.discrete))
        return cls(log_prob, draw, is_default, is_uniform, np.zeros(dimension, dtype), np.ones(dimension, dtype))

    def log_prob(self, flat_position: jax.Array) -> jax.Array:
        image, log_determinant = self.transform.forward(flat_position) if self.transform else (flat_position, 0)
        distances = jnp.abs(image[: len(self.center)] - self.center) / self.scale
        logistic_log_probs = -distances - 2 * jnp.log1p(jnp.exp(-distances)) - jnp.log(self.scale)
        return self.declared_log_prob(image) + jnp.where(self.is_default, logistic_log_probs, 0).sum() + log_determinant

    def draw(self, key: jax.Array) -> jax.Array:
        """Return a flat position. It has a NaN if the user's reference draws a value outside a support."""
        default_key, user_key = jax.random.split(key)
        noise = jax.random.logistic(default_key, self.center.shape, self.center.dtype)
        default_position = self.center + self.scale * noise
        flat_position = self.declared_draw((default_position, jax.random.bits(user_key, KEY_DATA_SHAPE, jnp.uint32)))
        return self.transform.inverse_function(flat_position) if self.transform else flat_position


@dataclass(frozen=True)
class _DeclaredReference:
    """The user's distributions, and uniform ones for the other discrete parameters."""

    parameters: Parameters
    distributions: Mapping[str, Distribution]
    joint_distribution: Distribution | None  # Set if one distribution takes the whole pytree of parameters.

    @classmethod
    def from_argument(cls, parameters: Parameters, reference: PyTree) -> Self:
        if reference is None:
            return cls(parameters, {}, None)
        names = list(parameters.layout.shapes)
        is_mapping = isinstance(reference, Mapping)
        if not is_mapping and len(names) > 1 and is_scipy_distribution(reference):
            raise InputError(
                f"For the parameters {', '.join(names)}, reference must be a dict of SciPy's distributions."
            )
        entries = reference if is_mapping else dict.fromkeys(names, reference)
        distributions = {name: convert_reference(entry) for name, entry in entries.items()}
        for name, distribution in distributions.items():
            if name not in names:
                raise InputError(f"reference names {name!r}, but the parameters are {', '.join(names)}.")
            if not all(callable(getattr(distribution, method, None)) for method in ("log_prob", "sample")):
                raise InputError(
                    f"reference must have the methods `log_prob(x)` and `sample(key)`, got {distribution!r}."
                )
        is_joint = isinstance(reference, Prior) or (len(names) > 1 and not is_mapping)
        return cls(parameters, distributions, reference if is_joint else None)

    @property
    def uniform_supports(self) -> dict[str, Discrete]:
        return {name: support for name, support in self.parameters.discrete.items() if name not in self.distributions}

    def compute_log_prob(self, flat_position: jax.Array) -> jax.Array | float:
        parameters = self.parameters
        uniform_log_prob = -sum(
            parameters.discrete_layout.shapes[name][1] * math.log(support.level_count)
            for name, support in self.uniform_supports.items()
        )
        if not self.distributions:
            return jnp.asarray(uniform_log_prob, flat_position.dtype)
        values = parameters.compute_draw(flat_position)
        total = parameters.constrain(flat_position, self.distributions)[1] + uniform_log_prob
        if self.joint_distribution is None:
            terms = [(distribution, values[name]) for name, distribution in self.distributions.items()]
        else:
            terms = [(self.joint_distribution, unflatten_from_paths(parameters.tree_structure, values))]
        return total + sum(_compute_log_prob(distribution, value) for distribution, value in terms)

    def sample_flat_position(self, default_position: jax.Array, key_data: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        values = self._sample_values(key)
        flat_position = self.parameters.sample_flat_position(default_position, values, key)
        flat_position = flat_position.astype(default_position.dtype)
        for name in self.distributions:
            if support := self.parameters.discrete.get(name):
                levels = jnp.asarray(values[name]) - support.low
                is_inside = ((levels >= 0) & (levels < support.level_count)).all()
                flat_position = jnp.where(is_inside, flat_position, jnp.nan)
        return flat_position

    def _sample_values(self, key: jax.Array) -> dict[str, jax.Array]:
        shapes = self.parameters.layout.shapes
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        if self.joint_distribution is None:
            values = {
                name: _sample_with_shape(distribution, keys[name], shapes[name])
                for name, distribution in self.distributions.items()
            }
        else:
            values = flatten_with_paths(self.joint_distribution.sample(key))[0]
        for name in self.distributions:
            if name not in values or jnp.shape(values[name]) != shapes[name]:
                raise InputError(f"The reference must draw {name} with shape {shapes[name]}.")
        for name, support in self.uniform_supports.items():
            values[name] = support.low + jax.random.randint(keys[name], shapes[name], 0, support.level_count)
        return values


def _compute_log_prob(distribution: Distribution, value: PyTree) -> jax.Array:
    log_prob = jnp.sum(call_user_function("The reference", distribution.log_prob, value))
    # Unless it validates its arguments, a NumPyro distribution extends its formula beyond its support.
    constraint = getattr(distribution, "support", None)
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint is None or getattr(constraint, "event_dim", 1) != 0:
        return log_prob
    return jnp.where(jnp.all(constraint(value)), log_prob, -jnp.inf)


def _sample_with_shape(distribution: Distribution, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """If `distribution` has fewer axes than `shape`, draw independently along the leading axes."""
    event_shape = np.shape(jax.eval_shape(distribution.sample, key))
    batch_shape = shape[: max(0, len(shape) - len(event_shape))]
    if not batch_shape:
        return jnp.asarray(distribution.sample(key))
    keys = jax.random.split(key, math.prod(batch_shape))
    return jax.vmap(distribution.sample)(keys).reshape(*batch_shape, *event_shape)
