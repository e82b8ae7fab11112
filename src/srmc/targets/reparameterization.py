"""A target in the coordinates w of a `Transform`. To the rest of the library, w is then the unconstrained position."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from srmc.errors import InputError
from srmc.runtime.batching import map_in_batches
from srmc.runtime.dtypes import use_dtype
from srmc.targets.reference import Reference
from srmc.targets.target import Target
from srmc.tracing.derivatives import call_with_score
from srmc.tracing.traced_function import TracedFunction
from srmc.transforms import Transform
from srmc.transforms.native_map import MapAddresses, NativeMap
from srmc.transforms.traced import TracedTransform, trace_with_leaves
from srmc.transforms.triangular import TriangularMap

CHECKED_POSITION_COUNT = 4
MAX_JACOBIAN_CHECK_DIMENSION = 2000  # The check factorizes a d × d matrix at each position: about 0.1 s at this size.
CHECK_OFFSET = 2.0  # In unconstrained units. It is the half-width of Stan's initialization range.
CHECK_TOLERANCE_EXPONENT = 0.25  # Of the machine epsilon, which allows for an iterative inverse: 1e-4 in float64.
EXTRAPOLATION_FACTORS = 0.1, 0.5, 2  # Of a draw's offset from the median. Empirical.
MAX_LOG_DENSITY_GAP = 2.0  # Below the lowest draw. Empirical: further down, the MCSE's allowance covers the mass.


def apply_transform(target: Target, transform: Transform | TriangularMap | None) -> Target:
    """Return the target in the coordinates of `transform`, which replaces any that it had."""
    if transform is target.transform:
        return target
    base = target.without_transform()
    if transform is None:
        return base
    if not base.schema.dimension:
        raise InputError("transform acts on the continuous parameters, and this target has none.")

    template, data_count = base.initial_position.astype(base.dtype), len(base.log_density.data)
    functions: Transform | MapAddresses
    if isinstance(transform, TriangularMap):
        functions = (learned_map := NativeMap(transform)).addresses
    else:
        learned_map, functions = None, transform
    trace = partial(trace_with_leaves, template=template, data_count=data_count, is_pure=bool(learned_map))
    with use_dtype(base.dtype):
        traced = TracedTransform.from_transform(functions, base.schema.dimension, template)
        target = replace(
            base,
            log_density=trace(_compute_log_density, (traced, base.log_density)),
            compute_outputs=trace(_compute_outputs, (traced, base.compute_outputs)),
            compute_arguments=base.compute_arguments and trace(_compute_arguments, (traced, base.compute_arguments)),
            reference=base.reference and _transform_reference(base.reference, traced),
            transform=transform,
            traced_transform=traced,
            learned_map=learned_map,
            base=base,
        )
    return replace(target, initial_position=target.from_unconstrained(template[None])[0])


def _compute_log_density(functions: tuple[TracedTransform, TracedFunction], flat_position: jax.Array) -> jax.Array:
    image, log_determinant = functions[0].forward(flat_position)
    # The learned map has only a reverse-mode derivative, which a `while_loop` lacks.
    has_both = functions[0].forward_function.graph.native_calls and functions[1].graph.uses_primitive("while")
    return (call_with_score if has_both else TracedFunction.__call__)(functions[1], image) + log_determinant


def _compute_arguments(functions: tuple[TracedTransform, TracedFunction], flat_position: jax.Array) -> jax.Array:
    image, log_determinant = functions[0].forward(flat_position)
    return functions[1](image).at[0].add(log_determinant)


def _compute_outputs(functions: tuple[TracedTransform, TracedFunction], flat_position: jax.Array) -> jax.Array:
    return functions[1](functions[0].forward(flat_position)[0])


def _transform_reference(reference: Reference, transform: TracedTransform) -> Reference:
    """The default reference is defined directly in w, where the kernels can sample it. A user's is defined in x."""
    return reference if reference.is_default.all() else reference._replace(transform=transform)


@np.errstate(all="ignore")
def check_transform(target: Target, unconstrained_positions: np.ndarray) -> None:
    """Raise `InputError` unless the transform is a bijection with the log determinant that it states.

    No later check could detect either error, since the chains would sample another density correctly.
    """
    transform, dimension = target.traced_transform, target.schema.dimension
    if transform is None or target.learned_map:
        return
    positions = np.resize(unconstrained_positions, (CHECKED_POSITION_COUNT, unconstrained_positions.shape[1]))
    offsets = np.random.default_rng(0).uniform(-CHECK_OFFSET, CHECK_OFFSET, (len(positions), dimension))
    shifts = np.pad(offsets, ((0, 0), (0, positions.shape[1] - dimension)))
    positions = np.concatenate([positions, positions + shifts, positions - shifts])
    tolerance = np.finfo(target.dtype).eps ** CHECK_TOLERANCE_EXPONENT
    preimages, errors = _compute_round_trip(transform, positions)
    if errors.max() > tolerance:
        row, column = np.unravel_index(errors.argmax(), errors.shape)
        raise InputError(
            f"transform.forward(transform.inverse(x)) differs from x where the unconstrained coordinate of "
            f"{target.schema.unconstrained_layout.get_label(int(column))} is {positions[row, column]:.4g}. "
            "A transform must be a bijection of all real vectors."
        )
    if dimension <= MAX_JACOBIAN_CHECK_DIMENSION:
        rows = preimages[:: len(preimages) // CHECKED_POSITION_COUNT].astype(target.dtype)
        stated, actual = map_in_batches(_LogDeterminants(dimension), transform, rows).T
        if (is_wrong := ~(np.abs(stated - actual) < tolerance * (1 + np.abs(actual)))).any():
            raise InputError(
                f"transform.forward gives the log determinant {stated[is_wrong][0]:.6g} where that of its Jacobian "
                f"is {actual[is_wrong][0]:.6g}. It must be log |det dx/dw|, constant terms included."
            )


@np.errstate(all="ignore")
def find_unreachable_location(target: Target, unconstrained_draws: np.ndarray) -> str | None:
    """Describe a point beyond the draws that has a comparable density but no preimage under the transform."""
    assert target.traced_transform
    base, dimension = target.without_transform(), target.schema.dimension
    offsets = unconstrained_draws - np.median(unconstrained_draws, 0)
    offsets[:, dimension:] = 0
    probes = np.concatenate([unconstrained_draws + factor * offsets for factor in EXTRAPOLATION_FACTORS])
    errors = _compute_round_trip(target.traced_transform, probes)[1].max(1)
    if not len(probes := probes[errors > np.finfo(target.dtype).eps ** CHECK_TOLERANCE_EXPONENT]):
        return None
    log_densities = np.fmax(base.evaluate(probes)[0], -np.inf)
    is_comparable = log_densities.max() > base.evaluate(unconstrained_draws)[0].min() - MAX_LOG_DENSITY_GAP
    return base.describe(probes[log_densities.argmax()]) if is_comparable else None


def _compute_round_trip(transform: TracedTransform, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the preimages, and the relative error of each coordinate of their images."""
    preimages = transform.map_inverse(positions)
    errors = np.abs(transform.map_forward(preimages) - positions) / (1 + np.abs(positions))
    return preimages, np.nan_to_num(errors, nan=np.inf)


@dataclass(frozen=True)
class _LogDeterminants:
    """Computes the log determinant that a transform states, and that of its Jacobian."""

    dimension: int

    def __call__(self, transform: TracedTransform, flat_position: jax.Array) -> jax.Array:
        def forward(position: jax.Array) -> tuple[jax.Array, jax.Array]:
            image, log_determinant = transform.forward(flat_position.at[: self.dimension].set(position))
            return image[: self.dimension], log_determinant

        jacobian, stated = jax.jacrev(forward, has_aux=True)(flat_position[: self.dimension])
        return jnp.stack([stated, jnp.linalg.slogdet(jacobian)[1]])
