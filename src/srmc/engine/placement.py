"""Where chains run. A batch of them takes one core or one device of one process."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import jax
import numpy as np

from srmc.errors import InputError
from srmc.runtime import distributed, threads
from srmc.runtime.devices import get_default_device, is_on_cpu
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.threads import parallel_map
from srmc.types import PyTree

DEFAULT_CHAIN_COUNT = 4  # As Vehtari et al. (2021) recommend for R-hat.
MAX_DEFAULT_CHAIN_COUNT = 16  # Empirical: with more, the checks on one core take longer than the draws.
MIN_CHAINS_PER_DEVICE = 2  # Where possible. The chains of a batch share a history, which reduces the tilt's bias.


def choose_chain_count(can_fill_cores: bool) -> int:
    """The default. With `can_fill_cores`, each core of a CPU gets a chain."""
    if can_fill_cores and jax.process_count() == 1 and is_on_cpu():
        return min(max(DEFAULT_CHAIN_COUNT, threads.CORE_COUNT), MAX_DEFAULT_CHAIN_COUNT)
    return max(DEFAULT_CHAIN_COUNT, MIN_CHAINS_PER_DEVICE * jax.process_count())


def choose_chain_batch_count(chain_count: int, is_thread_safe: bool) -> int:
    """As many batches as can run at once."""
    process_count = jax.process_count()
    if chain_count % process_count:
        raise InputError(f"chains must be a multiple of the {process_count} processes, got {chain_count}.")
    if not is_thread_safe:
        return process_count
    worker_count = len(_get_devices()) or max(threads.CORE_COUNT, jax.local_device_count())
    if process_count == 1 and is_on_cpu():
        return min(worker_count, chain_count)
    min_count = 2 if process_count == 1 < chain_count else 1
    local_count = min(worker_count, max(chain_count // process_count // MIN_CHAINS_PER_DEVICE, min_count))
    return process_count * int(distributed.all_gather([local_count])[0].min())


class _Job(NamedTuple):
    program: Callable[..., PyTree]
    batch: PyTree
    chain_slice: slice


@dataclass(frozen=True)
class Placement:
    batch_count: int
    dtype: np.dtype
    is_distributed: bool = True  # Whether the processes of a job share the batches. If not, each runs all of its own.

    def agree_on_minimum(self, value: float) -> float:
        return distributed.all_gather([value])[0].min() if self.is_distributed else value

    def compile_batches(
        self,
        compile_program: Callable[..., Callable[..., PyTree]],
        shared: tuple[PyTree, ...],
        chains: PyTree,
        records: np.ndarray,
    ) -> Callable[[], PyTree]:
        """Compile a program of `(*shared, batch)` that returns a batch's state and its records (step, chain, column).

        The returned function runs it on all batches, fills `records` (column, chain, step), and returns the new state.
        """
        process_count, process_index = (jax.process_count(), jax.process_index()) if self.is_distributed else (1, 0)
        chain_count = records.shape[1]
        if self.batch_count % process_count or chain_count % process_count:
            raise InputError(
                f"{process_count} processes cannot share this run's {self.batch_count} batches of chains evenly."
            )
        local_count = self.batch_count // process_count
        edges = chain_count * (local_count * process_index + np.arange(local_count + 1)) // self.batch_count
        leaves, structure = jax.tree.flatten(chains)
        jobs, uses_cpu, devices = [], is_on_cpu(), cycle(_get_devices() or [get_default_device()])
        programs: dict[object, Callable[..., PyTree]] = {}
        for chain_slice, device in zip(map(slice, edges[:-1], edges[1:]), devices, strict=False):
            batch = jax.tree.unflatten(structure, [leaf[chain_slice] for leaf in leaves])
            if (key := (device, chain_slice.stop - chain_slice.start)) not in programs:
                with use_dtype(self.dtype), jax.default_device(device):
                    programs[key] = compile_program(*shared, batch)
            jobs.append(_Job(programs[key], batch, chain_slice))

        def run_job(job: _Job) -> list[np.ndarray]:
            with use_dtype(self.dtype):
                batch, batch_records = job.program(*shared, job.batch)
                # An accelerator transposes the records of thousands of chains far faster than NumPy does.
                transposed = np.asarray(batch_records).T if uses_cpu else np.asarray(batch_records.T)
                records[:, job.chain_slice] = transposed[..., : records.shape[2]]
                leaves = jax.tree.leaves(batch)
                return list(map(np.asarray, leaves)) if uses_cpu else jax.device_get(leaves)

        def run_batches() -> PyTree:
            leaves = list(map(np.concatenate, zip(*parallel_map(run_job, jobs), strict=True)))
            if process_count > 1:
                gathered, *leaves = distributed.all_gather([records[:, edges[0] : edges[-1]], *leaves])
                records[...], leaves = np.concatenate(gathered, 1), list(map(np.concatenate, leaves))
            return jax.tree.unflatten(structure, leaves)

        return run_batches


def _get_devices() -> list[PyTree]:
    """The devices to spread over. Threads use the cores of a CPU, unless a distributed job has divided it."""
    is_divided = jax.process_count() > 1 and jax.local_device_count() > 1
    if not is_divided and is_on_cpu():
        return []
    return [device] if (device := get_default_device()) else jax.local_devices()
