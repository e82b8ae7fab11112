"""The parameters: a named pytree in constrained space, and one flat position for the sampler."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.targets.layout import Layout, build_layout, has_path_prefix
from srmc.targets.supports import Discrete, Support, SupportSpec, as_support, real
from srmc.tracing.user_functions import accepts_argument_count, call_user_function
from srmc.types import Array, PyTree

# Maps a parameter's name, support and unconstrained coordinates to its value and log Jacobian.
ConstrainFunction = Callable[[str, Support, jax.Array], tuple[jax.Array, jax.Array | float]]


def constrain_parameter(name: str, support: Support, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
    """The default `ConstrainFunction`."""
    return support.constrain(unconstrained)


@dataclass(frozen=True)
class Parameters:
    tree_structure: PyTree
    layout: Layout  # Of the values in constrained space.
    unconstrained_layout: Layout  # Of the continuous coordinates.
    discrete_layout: Layout  # Of the one-hot arrays, which follow the continuous coordinates in a flat position.
    discrete: dict[str, Discrete]
    supports: dict[str, SupportSpec]  # In the order of resolution.

    @classmethod
    def from_init(cls, tree_structure: PyTree, init: dict[str, np.ndarray], support: object) -> Self:
        """`support` is the argument of `srmc.sample`."""
        supports = _assign_supports(support, list(init))
        resolved = dict(_resolve_supports(supports, init))
        flat_layout = Layout(
            {name: resolved[name].get_unconstrained_shape(value.shape) for name, value in init.items()}
        )
        discrete = {name: candidate for name in init if isinstance(candidate := resolved[name], Discrete)}
        for name in discrete:
            if callable(supports[name]) or not init[name].size:
                raise InputError(f"The discrete parameter {name} needs a fixed support and at least one element.")
        if flat_layout.size == 0:
            raise InputError("init has no elements, so there is nothing to sample.")
        unconstrained_layout = flat_layout.select(name for name in init if name not in discrete)
        discrete_layout = flat_layout.select(discrete)
        return cls(tree_structure, build_layout(init), unconstrained_layout, discrete_layout, discrete, supports)

    @cached_property
    def flat_layout(self) -> Layout:
        return Layout(self.unconstrained_layout.shapes | self.discrete_layout.shapes)

    @property
    def counts(self) -> dict[str, Discrete]:
        return {name: support for name, support in self.discrete.items() if support.is_count}

    @property
    def enumerable(self) -> dict[str, Discrete]:
        """The discrete parameters that are not counts."""
        return {name: support for name, support in self.discrete.items() if not support.is_count}

    def resolve(self, values: dict[str, np.ndarray]) -> dict[str, Support]:
        """Return each parameter's support at `values`."""
        return dict(_resolve_supports(self.supports, values))

    def constrain(
        self,
        flat_position: jax.Array,
        jacobian_names: Container[str] | None = None,
        constrain_function: ConstrainFunction = constrain_parameter,
    ) -> tuple[dict[str, jax.Array], jax.Array | float]:
        """Return the values that the log density receives, and the log Jacobian of `jacobian_names` or of all."""
        coordinates = self.flat_layout.split(flat_position)
        values: dict[str, jax.Array] = {}
        total: jax.Array | float = 0.0
        for name, support in _resolve_supports(self.supports, values):
            value, log_jacobian = constrain_function(name, support, coordinates[name])
            total = total + (log_jacobian if jacobian_names is None or name in jacobian_names else 0)
            if name in self.discrete:
                values[name] = value.reshape((*self.layout.shapes[name], *value.shape[1:]))
            else:
                values[name] = value.astype(flat_position.dtype)
        return values, total

    def compute_draw(self, flat_position: jax.Array) -> dict[str, jax.Array]:
        """Return the values as a draw reports them, with the discrete ones as integers."""
        coordinates = self.flat_layout.split(flat_position)
        integers = {
            name: support.to_integers(coordinates[name]).reshape(self.layout.shapes[name])
            for name, support in self.discrete.items()
        }
        return self.constrain(flat_position)[0] | integers

    def unconstrain(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Return the flat position of initial `values`. Raise `InputError` if one is outside its support."""
        coordinates = {}
        for name, support in _resolve_supports(self.supports, values):
            if not support.contains(values[name]):
                relation = "in" if name in self.discrete else "strictly inside"
                raise InputError(
                    f"The initial value of {name} is {values[name]}, which is not {relation} its support, {support}."
                )
            coordinates[name] = np.ravel(support.unconstrain(values[name]))
        return np.concatenate([coordinates[name] for name in self.flat_layout.shapes])

    def sample_flat_position(
        self, default_position: jax.Array, fixed_values: dict[str, jax.Array], key: jax.Array
    ) -> jax.Array:
        """Return a flat position with the traced `fixed_values`, which include every discrete parameter.

        The other parameters take their continuous coordinates from `default_position`.
        """
        coordinates = self.unconstrained_layout.split(default_position)
        values: dict[str, jax.Array] = {}
        for name, support in _resolve_supports(self.supports, values):
            if name in fixed_values:
                key, subkey = jax.random.split(key)
                values[name] = fixed_values[name]
                value = jnp.asarray(values[name], default_position.dtype)
                coordinates[name] = support.sample_unconstrained(value, subkey)
            else:
                values[name] = support.constrain(coordinates[name])[0]
        return jnp.concatenate([coordinates[name].ravel() for name in self.flat_layout.shapes])


def to_numeric_array(name: str, leaf: object) -> np.ndarray:
    """Return the initial value of the parameter `name` as finite floats, or raise `InputError`."""
    try:
        array = np.asarray(leaf)
    except ValueError:  # A ragged list.
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The initial value of {name} must be a real number or an array of them, got {leaf!r}.")
    if not np.isfinite(array).all():
        raise InputError(f"The initial value of {name} must be finite, got {leaf!r}.")
    return array.astype(float)


def _assign_supports(support: object, names: list[str]) -> dict[str, SupportSpec]:
    """Return the support of each name: first the fixed ones, then the functions in the user's order."""
    if support is None:
        return dict.fromkeys(names, real)
    entries: Mapping[str, PyTree] = support if isinstance(support, Mapping) else dict.fromkeys(names, support)
    declared: dict[str, SupportSpec] = {}
    for key, value in entries.items():
        matches = [key] if key in names else [name for name in names if has_path_prefix(name, key)]
        if not matches:
            raise InputError(f"support names {key!r}, but the parameters are {', '.join(names)}.")
        is_function = isinstance(support, Mapping) and callable(value) and accepts_argument_count(value, 1)
        if not (as_support(value) or is_function):
            raise InputError(
                f"The support of {key} must be one such as srmc.positive or srmc.interval(0, 1), got {value!r}."
            )
        declared |= dict.fromkeys(matches, as_support(value) or value)
    fixed = {name: declared.get(name, real) for name in names if not callable(declared.get(name))}
    return fixed | declared


def _resolve_supports(supports: dict[str, SupportSpec], values: Mapping[str, Array]) -> Iterator[tuple[str, Support]]:
    """Yield each name with its support. A function receives the values of the preceding names.

    `values` is read lazily, so the caller may fill it during the iteration.
    """
    preceding_names: list[str] = []
    for name, support in supports.items():
        if callable(support):
            try:
                preceding_values = {other: values[other] for other in preceding_names}
                result = call_user_function(f"The support of {name}", support, preceding_values)
            except KeyError as error:
                raise InputError(f"The support of {name} needs {error}, which must be named before it.") from None
            if (resolved := as_support(result)) is None:
                raise InputError(f"The function for the support of {name} returned {result!r}, not a support.")
            yield name, resolved
        else:
            yield name, support
        preceding_names.append(name)
