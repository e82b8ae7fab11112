"""The compiled loop for a log density in machine code, which is the same for all models of a similar dimension.

The function's address is an argument, positions are padded with zeros, and outputs are computed after each chunk.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from srmc.codegen.program import compile_built_in
from srmc.engine.loop import ChainDriver, ChunkSchedule, RateSchedule, compile_loop, get_record_type, run_steps
from srmc.engine.sampler_step import SamplerStep
from srmc.engine.state import ChainState
from srmc.kernels.base import is_built_in
from srmc.native import NativeFunction, call_log_density
from srmc.recording.records import SCALAR_COLUMNS, RecordBatch, build_full_layout, build_record_layout
from srmc.repellence import BatchState
from srmc.repellence.default import DefaultRule
from srmc.repellence.tails import TailRule
from srmc.runtime.native_calls import NativeCall
from srmc.targets import Target
from srmc.transforms.preconditioner import DenseMap, Preconditioner
from srmc.transforms.traced import TracedTransform
from srmc.types import PyTree

MIN_PADDED_DIMENSION = 16  # Empirical: up to it, a step costs about the same in any dimension.
MAX_PADDED_DIMENSION = 2**14  # Beyond it, XLA's loop takes less memory and no more time.
MAX_CHUNK_OUTPUT_COUNT = 2**22  # It bounds the memory of the outputs of a chunk.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LogDensity:
    address: np.ndarray

    def __call__(self, position: jax.Array) -> jax.Array:
        return call_log_density(self.address, position, NativeCall())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Image:
    """The loop's outputs: the log determinant and the image of the position. NumPy's rounding would vary by chunk."""

    transform: TracedTransform | None

    def __call__(self, position: jax.Array) -> jax.Array:
        image, log_determinant = self.transform.forward(position) if self.transform else (position, jnp.zeros(()))
        return jnp.concatenate([log_determinant[None], image])


@dataclass(frozen=True)
class NativeLoop:
    driver: ChainDriver
    target: Target
    requires_outputs: bool

    def run(
        self, step: SamplerStep, chains: ChainState, indices: range, compute_rates: RateSchedule
    ) -> Iterator[tuple[ChainState, RecordBatch]]:
        """Yield the state after each chunk, with its records."""
        size = dimension = (schema := self.target.schema).dimension
        rule, learned_map = step.rules[0], self.target.learned_map
        function = _get_padded_function(self.target, step)
        step = replace(step, compute_outputs=_Image(None if learned_map else step.transform), transform=None)
        if function:
            size, function = round_up_dimension(dimension), learned_map.compose(function) if learned_map else function
            step = _pad_step(replace(step, log_density=_LogDensity(function.address)), size)
        output_count = (schema.output_layout.size + schema.tracked_layout.size) * self.requires_outputs
        max_length = 1 + MAX_CHUNK_OUTPUT_COUNT // (1 + output_count * len(chains.prng_seed))
        layout, first_index = build_record_layout(size, 0, 1 + size, 0), indices.start
        padded = _resize_chains(chains, rule, size)
        compile_program = _compile_padded_loop if function else compile_loop
        chunks = self.driver.run(step, padded, indices, layout.size, compute_rates, max_length, compile_program)
        for padded, array in chunks:
            yield _resize_chains(padded, rule, dimension), self._build_records(RecordBatch(array, layout), first_index)
            first_index += array.shape[2]

    def _build_records(self, padded: RecordBatch, first_index: int) -> RecordBatch:
        schema, shape = self.target.schema, padded.array.shape[1:]
        position, score = (padded[name][: schema.dimension] for name in ("position", "score"))
        padded["log_determinant"][...] = padded["outputs"][0]
        unconstrained = padded["outputs"][1 : 1 + schema.dimension].reshape(schema.dimension, -1).T
        scalars = padded.array[-len(SCALAR_COLUMNS) :]
        if not self.requires_outputs:
            return RecordBatch(
                np.concatenate([position, score, scalars]), build_record_layout(schema.dimension, 0, 0, 0)
            )
        if self.target.learned_map:
            unconstrained, log_determinants = self.target.learned_map.map_forward(unconstrained)
            padded["log_determinant"][...] = log_determinants.reshape(shape)
        # A rejection repeats a position, but the step's index gives it new random numbers.
        counters = np.tile(first_index + np.arange(len(padded)), shape[0])
        outputs = (self.target.base or self.target).evaluate_outputs(unconstrained, counters)
        array = np.concatenate([position, score, outputs.T.reshape(-1, *shape), scalars])
        return RecordBatch(array, build_full_layout(schema))


def round_up_dimension(dimension: int) -> int:
    """Return the next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    increment = max(MIN_PADDED_DIMENSION, 2 ** (dimension - 1).bit_length() // 4)
    return -(-dimension // increment) * increment


def _compile_padded_loop(step: SamplerStep, schedule: ChunkSchedule, chains: ChainState) -> Callable[..., PyTree]:
    return compile_built_in(run_steps, (chains, get_record_type(schedule, chains)), step, schedule, chains)


def supports_native_loop(target: Target, step: SamplerStep) -> bool:
    return not target.reference and bool(target.program or _get_padded_function(target, step))


def _get_padded_function(target: Target, step: SamplerStep) -> NativeFunction | None:
    """The log density before any learned map, if the loop is the one that all models share."""
    kernel, rule = step.kernel_key.kernels[0], step.rules[0]
    has_known_rule = rule is None or type(rule) in (DefaultRule, TailRule)
    is_small = target.schema.dimension <= MAX_PADDED_DIMENSION
    if not (is_built_in(kernel) and kernel.supports_padding and has_known_rule and is_small):
        return None
    return None if target.transform and not target.learned_map else target.without_transform().native_log_density


def _pad_step(step: SamplerStep, size: int) -> SamplerStep:
    """Zero scales and weights keep the score and the tilt at zero in the padding."""
    (center, scale, linear_map), rule = step.preconditioner, step.rules[0]
    if isinstance(linear_map, DenseMap):
        linear_map = DenseMap(*(_resize(matrix, (size, size)) for matrix in linear_map))
    else:
        linear_map = linear_map._replace(directions=_resize_rows(linear_map.directions, size))
    return replace(
        step,
        preconditioner=Preconditioner(_resize_rows(center, size), _resize_rows(scale, size), linear_map),
        rules=[_resize_like(rule, rule.create_disabled(size)) if isinstance(rule, DefaultRule) else None],
        mask=_resize_rows(np.ones(len(center)), size),  # type: ignore[arg-type]
    )


def _resize_chains(chains: ChainState, rule: PyTree, size: int) -> ChainState:
    (states, history), proposal = chains.continuous, chains.worst_proposal
    if states.point.position.shape[1] == size:
        return chains
    assert proposal
    position, score = (_resize_rows(rows, size) for rows in (states.point.position, states.point.score))
    states = states._replace(point=states.point._replace(position=position, score=score))
    history = rule and _resize_like(history, rule.init_history(len(position), size))
    proposal = proposal._replace(position=_resize_rows(proposal.position, size))
    return chains._replace(continuous=BatchState(states, history), worst_proposal=proposal)


def _resize_like(tree: PyTree, template: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, other: _resize(leaf, other.shape), tree, template)


def _resize_rows(rows: PyTree, size: int) -> PyTree:
    return _resize(rows, (*rows.shape[:-1], size))


def _resize(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop `array`, or pad it with zeros."""
    if array.shape == shape:
        return array
    result, overlap = np.zeros(shape, array.dtype), tuple(map(slice, map(min, array.shape, shape)))
    result[overlap] = array[overlap]
    return result
