"""Maps one function over batches of arguments, in this process or in a pool. The pool does the scheduling."""

import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor
from functools import cached_property
from itertools import count, pairwise
from typing import Any, Protocol

import cloudpickle
import numpy as np

from srmc.errors import InputError, WorkerError
from srmc.runtime import worker_tasks

MAX_WORKER_COUNT = 512  # Each is a process on this machine.
TASKS_PER_WORKER = 2  # In one batch. Fewer cost less to send, and more balance calls of unequal length.
ASSUMED_WORKER_COUNT = 32  # Of a user's pool, whose size is unknown.
IDLE_TIMEOUT_SECONDS = 60
THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


class Pool(Protocol):
    def map(self, function: Callable[[Any], Any], arguments: Iterable[Any], /) -> Iterable[Any]: ...


class Workers:
    """`pool` is None, a number of processes to start on first use, or the user's pool."""

    def __init__(self, function: Callable[[Any], Any], pool: Pool | int | None) -> None:
        self._function, self._pool, self._token = function, pool, uuid.uuid4().hex
        self._executor: Any = None

    @property
    def count(self) -> int:
        return 1 if self._pool is None else self._pool if isinstance(self._pool, int) else ASSUMED_WORKER_COUNT

    def call_locally(self, argument: Any) -> Any:
        return worker_tasks.apply_function(self._function, [argument])[0]

    def map(self, arguments: list[Any]) -> list[Any]:
        if self._pool is None or not arguments:
            return worker_tasks.apply_function(self._function, arguments)
        chunks = [arguments[part] for part in split_range(len(arguments), TASKS_PER_WORKER * self.count)]
        try:
            results = self._map_chunks(
                self._start_processes(self._pool) if isinstance(self._pool, int) else self._pool, chunks
            )
        except BaseException as error:
            self.release()
            if isinstance(error, BrokenExecutor):
                raise WorkerError(
                    "A worker process died during a call of the function, as after a crash in compiled code, a call "
                    "of `exit` or running out of memory."
                ) from error
            raise
        return [result for chunk in results for result in chunk]

    def release(self) -> None:
        """Stop the processes that were started here. A later `map` starts new ones."""
        worker_tasks.get_functions().pop(self._token, None)
        if self._executor:
            self._executor.shutdown(kill_workers=True)
            self._executor = None

    @cached_property
    def _payload(self) -> bytes:
        try:
            return cloudpickle.dumps(self._function)
        except Exception as error:
            raise InputError(
                f"With `pool`, the function and its data must be picklable, but: {error}. Open any file, lock or "
                "library inside the function, or put it in a module that the workers can import."
            ) from error

    def _start_processes(self, process_count: int) -> Pool:
        import loky

        if not self._executor:
            cloudpickle.register_pickle_by_value(worker_tasks)
            self._executor = loky.ProcessPoolExecutor(
                process_count,
                timeout=IDLE_TIMEOUT_SECONDS,
                initializer=worker_tasks.initialize_worker,
                initargs=(self._token, self._payload),
                env={name: os.environ.get(name, "1") for name in THREAD_VARIABLES},
            )
        return self._executor

    def _map_chunks(self, pool: Pool, chunks: list[list[Any]]) -> list[list[Any]]:
        """`map` cannot address a worker. So the function goes with ever more of the tasks that came back undone."""
        worker_tasks.store_function(self._token, self._function)  # For a pool of threads.
        results: dict[int, list[Any]] = {}
        for attempt in count():
            if not (pending := [index for index in range(len(chunks)) if index not in results]):
                break
            tasks = [
                (self._token, self._payload if rank < 2**attempt // 2 else None, chunks[index], attempt)
                for rank, index in enumerate(pending)
            ]
            for index, result in zip(pending, pool.map(worker_tasks.run_task, tasks), strict=True):
                # Dask's client returns futures.
                if (result := result.result() if hasattr(result, "result") else result) is not None:
                    results[index] = result
        return [results[index] for index in range(len(chunks))]


def split_range(length: int, max_part_count: int) -> list[slice]:
    """Parts of nearly equal length, none of them empty."""
    edges = np.linspace(0, length, min(length, max_part_count) + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def require_pool(pool: object) -> None:
    is_count = isinstance(pool, int) and not isinstance(pool, bool) and 1 <= pool <= MAX_WORKER_COUNT
    if not (pool is None or is_count or callable(getattr(pool, "map", None))):
        raise InputError(
            f"pool must be a number of processes from 1 to {MAX_WORKER_COUNT}, or an object with a `map` method, "
            f"got {pool!r}."
        )
