"""The one compiled loop, and the driver that calls it. MCMC, annealing and GAN refinement all run through it."""

import operator
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.placement import Placement
from srmc.runtime.compilation import compile_cached
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.dtypes import cast_floats
from srmc.tracing.fusion import call_fused
from srmc.types import Array, PyTree

MAX_CHUNK_LENGTH = 256  # Steps in one call. With the next two, it bounds the memory of a call's records.
CPU_CHUNK_MAX_ELEMENTS, ACCELERATOR_CHUNK_MAX_ELEMENTS = 2**20, 2**22
TARGET_SECONDS_PER_CHUNK = 0.2  # So that Ctrl-C and the progress bar respond. The draws do not depend on it.
FIRST_CHUNK_FRACTION = 0.25  # The assumed duration of a step, as a fraction of that time, until one is measured.

ChainTree = TypeVar("ChainTree")
RateSchedule = Callable[[np.ndarray], np.ndarray]  # The rate of adaptation at steps 0, 1, ...


class StepFunction(Protocol[ChainTree]):
    """One step of a batch of chains. It is a pytree and an argument of the loop, so new values compile nothing."""

    def __call__(self, chains: ChainTree, index: jax.Array, rate: jax.Array) -> tuple[ChainTree, jax.Array | None]:
        """Return the next state, whose arrays have a leading chain axis, and any record (chain, column)."""


class ChunkSchedule(NamedTuple):
    first_index: np.uint32
    step_count: np.int32
    rates: np.ndarray  # Their number is the capacity of a call.
    record_template: Array  # Shaped (0, column).


def derive_keys(prng_seeds: Array, stream: int, index: jax.Array) -> jax.Array:
    """A key for each chain. Philox accepts any distinct keys, so counting through them saves a hash per step."""
    return jax.random.wrap_key_data(jnp.stack([jnp.uint32(stream), index]) + prng_seeds, impl="philox4x32")


def compile_loop(step: StepFunction[ChainTree], schedule: ChunkSchedule, chains: ChainTree) -> Callable[..., PyTree]:
    """Compile `run_steps` with XLA."""
    return compile_cached(call_fused if is_on_cpu() else operator.call, (run_steps,), step, schedule, chains)


def get_record_type(schedule: ChunkSchedule, chains: PyTree) -> jax.ShapeDtypeStruct:
    shape = len(schedule.rates), len(jax.tree.leaves(chains)[0]), schedule.record_template.shape[1]
    return jax.ShapeDtypeStruct(shape, schedule.rates.dtype)


def run_steps(step: StepFunction[ChainTree], schedule: ChunkSchedule, chains: ChainTree) -> tuple[ChainTree, jax.Array]:
    """Return the final state and the records (step, chain, column)."""

    def run_step(offset: jax.Array, carry: tuple[ChainTree, jax.Array]) -> tuple[ChainTree, jax.Array]:
        chains, records = carry
        chains, record = step(chains, offset.astype(jnp.uint32) + schedule.first_index, schedule.rates[offset])
        return chains, records if record is None else jax.lax.dynamic_update_index_in_dim(records, record, offset, 0)

    records = jnp.zeros_like(get_record_type(schedule, chains))  # type: ignore[arg-type]
    return jax.lax.fori_loop(0, schedule.step_count, run_step, (chains, records))


class ChainDriver:
    """Splits a run of steps into chunks, whose length follows the measured time per step."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._seconds_per_step = FIRST_CHUNK_FRACTION * TARGET_SECONDS_PER_CHUNK

    def run_to_end(self, step: StepFunction[ChainTree], chains: ChainTree, indices: range) -> ChainTree:
        """For a step without records."""
        for chains, _ in self.run(step, chains, indices):  # noqa: B007, B020
            pass
        return chains

    def run(
        self,
        step: StepFunction[ChainTree],
        chains: ChainTree,
        indices: range,
        column_count: int = 0,
        compute_rates: RateSchedule = np.zeros_like,
        max_length: int = MAX_CHUNK_LENGTH,
        compile_program: Callable[..., Callable[..., PyTree]] = compile_loop,
    ) -> Iterator[tuple[ChainTree, np.ndarray]]:
        """Yield the state after each chunk, with the chunk's records (column, chain, step)."""
        chain_count, dtype = len(jax.tree.leaves(chains)[0]), self.placement.dtype
        max_elements = CPU_CHUNK_MAX_ELEMENTS if is_on_cpu() else ACCELERATOR_CHUNK_MAX_ELEMENTS
        capacity = min(max(max_elements // max(column_count * chain_count, 1), 1), MAX_CHUNK_LENGTH)
        chains, offset = cast_floats(chains, dtype), 0
        while offset < len(indices):
            timed_length = 1 + int(TARGET_SECONDS_PER_CHUNK / self._seconds_per_step)
            length = min(len(indices) - offset, capacity, max_length, timed_length)
            rates = compute_rates(np.arange(offset, offset + capacity, dtype=float)).astype(dtype)
            first_index, template = np.uint32(indices[offset] % 2**32), np.zeros((0, column_count), dtype)
            schedule = ChunkSchedule(first_index, np.int32(length), rates, template)
            records = np.empty((column_count, chain_count, length), dtype)
            run_chunk = self.placement.compile_batches(compile_program, (step, schedule), chains, records)
            start_time = time.perf_counter()
            chains = run_chunk()
            self._seconds_per_step = self.placement.agree_on_minimum(time.perf_counter() - start_time) / length
            offset += length
            yield chains, records
