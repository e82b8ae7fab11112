"""A user's model as traced functions of one flat position."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from srmc.errors import InputError
from srmc.native import NativeFunction
from srmc.runtime.batching import map_in_batches
from srmc.runtime.devices import is_on_cpu, use_cpu
from srmc.runtime.dtypes import use_dtype
from srmc.targets.backend import DensityBackend
from srmc.targets.batch_density import BatchDensity
from srmc.targets.data import Data
from srmc.targets.layout import flatten_with_paths, unflatten_from_paths
from srmc.targets.model import Model
from srmc.targets.model_tracer import ModelTracer, UserFunction, check_signature, expects_data
from srmc.targets.native_program import NativeProgram
from srmc.targets.native_tracer import NativeTracer
from srmc.targets.numpy_functions import COMPARED_DRAW_COUNT
from srmc.targets.parameters import Parameters, to_numeric_array
from srmc.targets.reference import Reference
from srmc.targets.reference_check import build_checked_reference
from srmc.targets.schema import VariableSchema
from srmc.targets.singular_bounds import find_singular_bounds
from srmc.targets.supports import MAX_CATEGORY_COUNT
from srmc.tracing.derivatives import compute_value_and_score
from srmc.tracing.machine_code import bind_function
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.tracing.user_functions import call_user_function
from srmc.transforms import Transform
from srmc.transforms.native_map import NativeMap
from srmc.transforms.traced import TracedTransform
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree

ROUNDING_EXPONENT = 0.7  # Two evaluations of one function agree to this power of the machine epsilon. Empirical.
MAX_EXAMPLE_ELEMENT_COUNT = 2**20  # Of the outputs at which a traced function is compared with NumPy's result.
BLOB_BATCH_SIZE = 512  # Well below the number of calls whose blobs are cached.
MAX_ROUNDING_ULPS = 64  # The error of a difference of log densities, in units of the last place. Empirical.


@dataclass
class EvaluationCounter:
    count: int = 0


@dataclass(frozen=True)
class Target:
    """A flat position holds the continuous unconstrained coordinates, then the one-hot arrays."""

    log_density: TracedFunction  # Jacobian included.
    compute_outputs: TracedFunction  # Returns one row: the parameters, the derived and the tracked quantities.
    schema: VariableSchema
    parameters: Parameters
    data: Data
    dtype: np.dtype
    init: dict[str, np.ndarray]
    initial_position: np.ndarray  # `init` as a flat position.
    model: Model
    backend: DensityBackend
    reference: Reference | None = None  # Set if it is tempered.
    extend_row: TracedFunction | None = None  # Appends the derived and tracked quantities to the outputs of `program`.
    compute_arguments: TracedFunction | None = None  # Of a `BatchDensity`: see `ModelTracer.trace_arguments`.
    # These four are set by `apply_transform`. `base` is the same target without the transform.
    transform: Transform | TriangularMap | None = None
    traced_transform: TracedTransform | None = None
    learned_map: NativeMap | None = None  # Outside the compiled loop it needs no XLA, so it compiles nothing more.
    base: "Target | None" = None
    counter: EvaluationCounter = field(default_factory=EvaluationCounter)  # Of the positions passed to `evaluate`.

    @classmethod
    def from_model(
        cls,
        model: Model,
        *,
        derived: UserFunction | None = None,
        track: UserFunction | None = None,
        dtype: DTypeLike = "float64",
        kept: Iterable[str] | None = None,
    ) -> Self:
        """Trace `model`. `kept` names the outputs that will be stored, or is None for all.

        The parameters of a large, purely discrete target are omitted from the outputs unless one of them is kept.
        """
        dtype = np.dtype(dtype)
        with use_dtype(dtype):
            tracer_type = NativeTracer if isinstance(model.log_density, NativeProgram) else ModelTracer
            tracer = tracer_type.from_model(model, dtype)
            if isinstance(model.log_density, BatchDensity):
                tracer = replace(tracer, model=model.log_density.bind(tracer))
            log_density, backend = tracer.trace_log_density()
            functions = {
                label: tracer.make_traceable(label, function)
                for label, function in {"derived": derived, "track": track}.items()
                if function
            }
            target = cls._from_tracer(tracer, log_density, backend, functions, kept)
            verified = {
                label: tracer.verify_trace(label, function, target.schema, target._evaluate_example_outputs)
                for label, function in functions.items()
            }
            return target if verified == functions else cls._from_tracer(tracer, log_density, backend, verified, kept)

    @classmethod
    def _from_tracer(
        cls,
        tracer: ModelTracer,
        log_density: TracedFunction,
        backend: DensityBackend,
        functions: dict[str, UserFunction],
        kept: Iterable[str] | None,
    ) -> Self:
        derived, track = functions.get("derived"), functions.get("track")
        compute_outputs, schema = tracer.trace_outputs(derived, track, kept)
        target = cls(
            log_density=log_density,
            compute_outputs=compute_outputs,
            schema=schema,
            parameters=tracer.parameters,
            data=tracer.data,
            dtype=tracer.dtype,
            init=tracer.init,
            initial_position=tracer.initial_position,
            model=tracer.model,
            backend=backend,
        )
        if isinstance(tracer, NativeTracer):
            return replace(target, extend_row=tracer.trace_row_extension(derived, track)[0] if functions else None)
        if isinstance(tracer.model.log_density, BatchDensity) and not tracer.parameters.discrete:
            target = replace(target, compute_arguments=tracer.trace_arguments(None))
        if limits := find_singular_bounds(target):
            arguments = target.compute_arguments and tracer.trace_arguments(limits)
            return replace(target, log_density=tracer.trace_for_backend(backend, limits), compute_arguments=arguments)
        return target

    def _evaluate_example_outputs(self) -> np.ndarray:
        count = min(COMPARED_DRAW_COUNT, 1 + MAX_EXAMPLE_ELEMENT_COUNT // (1 + self.schema.output_layout.size))
        positions, dimension = np.tile(self.initial_position, (count, 1)), self.schema.dimension
        positions[1:, :dimension] += np.random.default_rng(0).normal(size=(len(positions) - 1, dimension))
        return self.evaluate_outputs(positions)

    @property
    def program(self) -> NativeProgram | None:
        return self.model.log_density if isinstance(self.model.log_density, NativeProgram) else None

    @property
    def batch_density(self) -> BatchDensity | None:
        return self.model.log_density if isinstance(self.model.log_density, BatchDensity) else None

    @property
    def native_log_density(self) -> NativeFunction | None:
        """The log density and its score in machine code, for a program and for a small JAX model on a CPU."""
        if self.program:
            return None if self.transform else self.program.log_density
        if self.parameters.discrete or not self.backend.has_gradient or not is_on_cpu():
            return None
        return bind_function(_ValueAndScore(self.schema.dimension), self.log_density)

    def without_transform(self) -> "Target":
        """Its evaluations still add to `counter`."""
        return replace(self.base, counter=self.counter) if self.base else self

    def with_reference(self, reference: PyTree, max_mode_count: int) -> Self:
        """Return the target for tempering from the user's `reference`, or from the default if it is None."""
        if counts := ", ".join(self.parameters.counts):
            raise InputError(f"Tempering needs a range of at most {MAX_CATEGORY_COUNT:,} integers for {counts}.")
        with use_dtype(self.dtype):
            checked = build_checked_reference(self.parameters, reference, self.log_density, self.dtype)
        schema = replace(self.schema, mode_jump_count=0 if self.parameters.discrete else max_mode_count)
        return replace(self, reference=checked, schema=schema)

    def trace_user_function(self, label: str, function: UserFunction) -> TracedFunction:
        """Trace a user's `f(x)` or `f(x, data)`, which returns one array, as a function of the flat position."""
        check_signature(label, function, self.data.is_present)

        def call_at_position(data_arrays: list[jax.Array], flat_position: jax.Array) -> jax.Array:
            if self.traced_transform:
                flat_position = self.traced_transform.forward(flat_position)[0]
            values = self.parameters.constrain(flat_position)[0]
            arguments = [unflatten_from_paths(self.schema.tree_structure, values)]
            if self.data.is_present and expects_data(function):
                arguments.append(self.data.rebuild(data_arrays))
            return jnp.asarray(call_user_function(label, function, *arguments), self.dtype)

        template = jax.ShapeDtypeStruct(self.initial_position.shape, self.dtype)
        with use_dtype(self.dtype):
            return trace_function(call_at_position, self.log_density.data, template)

    def unconstrain(self, points: PyTree) -> np.ndarray:
        """Return a flat position for each of `points`. Its leaves have a leading axis, unless it is a single point."""
        leaves = {name: to_numeric_array(name, leaf) for name, leaf in flatten_with_paths(points)[0].items()}
        if leaves.keys() != self.init.keys():
            raise InputError(f"The points must have the parameters {', '.join(self.init)}, got {', '.join(leaves)}.")
        leaves = {name: leaf[None] if leaf.shape == self.init[name].shape else leaf for name, leaf in leaves.items()}
        point_count = max(len(leaf) if leaf.ndim else 0 for leaf in leaves.values())
        for name, leaf in leaves.items():
            if not point_count or leaf.shape != (point_count, *self.init[name].shape):
                raise InputError(f"{name} must have shape {self.init[name].shape} after a leading axis of points.")
        rows = ({name: leaf[index] for name, leaf in leaves.items()} for index in range(point_count))
        with use_dtype(self.dtype):
            return np.stack([self.parameters.unconstrain(values) for values in rows])

    def evaluate(self, positions: np.ndarray, is_counted: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density (n,) and the score (n, d) at n flat positions with d continuous coordinates."""
        if self.learned_map:
            return self.learned_map.evaluate(self.without_transform().evaluate, positions)
        self.counter.count += len(positions) * is_counted
        if self.compute_arguments:
            return self._evaluate_batch(positions), np.zeros(positions.shape)
        if self.native_log_density:
            rows = self.native_log_density.map_rows_in_parallel(positions)
        else:
            function = _ValueAndScore(self.schema.dimension)
            rows = map_in_batches(function, self.log_density, self._cast_positions(positions)).astype(float)
        return rows[:, 0], rows[:, 1:]

    def evaluate_probes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`evaluate` far from the draws, where a callback may raise, as `math.exp` does. Such a row gets NaN."""
        try:
            return self.evaluate(positions)
        except Exception:
            if not self.backend.runs_on_host:
                raise
        if len(positions) == 1:
            return np.full(1, np.nan), np.zeros((1, self.schema.dimension))
        log_densities, scores = zip(*map(self.evaluate_probes, np.array_split(positions, 2)), strict=True)
        return np.concatenate(log_densities), np.concatenate(scores)

    def evaluate_outputs(self, positions: np.ndarray, counters: np.ndarray | int = 0) -> np.ndarray:
        """`counters` give equal positions different random numbers, if a `program` draws any."""
        if self.learned_map and self.base:
            return self.base.evaluate_outputs(self.to_unconstrained(positions), counters)
        if self.compute_arguments and self.batch_density and self.batch_density.has_blobs:
            return np.concatenate(
                [*map(self._evaluate_blob_outputs, np.array_split(positions, 1 + len(positions) // BLOB_BATCH_SIZE))]
            )
        if not self.program:
            if self.native_log_density and (function := bind_function(TracedFunction.__call__, self.compute_outputs)):
                return function.map_rows_in_parallel(positions)
            return map_in_batches(TracedFunction.__call__, self.compute_outputs, self._cast_positions(positions))
        rows = self.program.evaluate_outputs(self.to_unconstrained(positions), counters)
        return map_in_batches(TracedFunction.__call__, self.extend_row, rows) if self.extend_row else rows

    def to_unconstrained(self, positions: np.ndarray) -> np.ndarray:
        """Map flat positions from the coordinates of the transform, if there is one."""
        if self.learned_map:
            return self.learned_map.map_forward(positions)[0]
        return self.traced_transform.map_forward(positions) if self.traced_transform else positions

    def from_unconstrained(self, positions: np.ndarray) -> np.ndarray:
        if self.learned_map:
            return self.learned_map.map_inverse(positions)
        return self.traced_transform.map_inverse(positions) if self.traced_transform else positions

    def describe(self, position: np.ndarray) -> str:
        """Format a flat position in constrained space, for a message."""
        if self.parameters.discrete and not self.schema.discrete_layout.size:
            return "discrete variables that are not recorded"
        return self.parameters.layout.describe(self.evaluate_outputs(position[None])[0])

    def describe_failure(self, position: np.ndarray) -> str:
        """`describe`, with any message of a `program` that fails there."""
        message = self.program and self.program.get_error_message(self.to_unconstrained(position[None])[0])
        return self.describe(position) + (f' (Stan: "{message}")' if message else "")

    def _evaluate_batch(self, positions: np.ndarray) -> np.ndarray:
        assert self.batch_density
        positions = self._cast_positions(positions)
        rows = map_in_batches(TracedFunction.__call__, self.compute_arguments, positions)
        values, is_singular = rows[:, 0].astype(float), rows[:, 1] > 0
        if not is_singular.all():
            with np.errstate(all="ignore"):
                values[~is_singular] += self.batch_density.evaluate(
                    self.parameters.layout.split(rows[~is_singular, 2:])
                )
        if is_singular.any():  # Only the traced function extrapolates.
            values[is_singular] = map_in_batches(TracedFunction.__call__, self.log_density, positions[is_singular])
        return values

    def _evaluate_blob_outputs(self, positions: np.ndarray) -> np.ndarray:
        """The outputs would make any missing calls one at a time, so a batch makes them first."""
        with suppress(ArithmeticError, RuntimeError, ValueError):  # At a probe in the tails, the blobs are then NaN.
            self._evaluate_batch(positions)
        return map_in_batches(TracedFunction.__call__, self.compute_outputs, self._cast_positions(positions))

    def _cast_positions(self, positions: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return positions.astype(self.dtype)


@dataclass(frozen=True)
class _ValueAndScore:
    """Computes one row: the log density, then its gradient in the first `dimension` coordinates."""

    dimension: int

    def __call__(self, log_density: TracedFunction, flat_position: jax.Array) -> jax.Array:
        if not self.dimension:
            return log_density(flat_position)[None]
        position, one_hot = flat_position[: self.dimension], flat_position[self.dimension :]

        def compute_conditional_log_density(position: jax.Array) -> jax.Array:
            return log_density(jnp.concatenate([position, one_hot]))

        value, score = compute_value_and_score(compute_conditional_log_density, position)
        return jnp.concatenate([value[None], score])


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Run on the device that `target` needs, and afterward stop any worker processes that it has started."""
    try:
        with use_cpu(target.backend.runs_on_host):
            yield
    finally:
        if target.batch_density:
            target.batch_density.release_workers()


def compute_relaxed_gradient(log_density: TracedFunction, flat_position: jax.Array) -> jax.Array:
    """Return the gradient with the discrete variables relaxed to real numbers."""
    return compute_value_and_score(log_density, flat_position)[1]
