"""Thread parallelism over the CPU's cores. JAX and NumPy release the GIL while they compute."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from srmc.errors import InputError
from srmc.runtime.devices import get_default_device

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")  # It holds the quota or "max", and the period.


def count_cores() -> int:
    """Those that this process may use, within a container's quota and `SRMC_MAX_CORES`."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        counts.append(math.ceil(quota / period))
    if text := os.environ.get("SRMC_MAX_CORES"):
        if not (text.isdecimal() and int(text)):
            raise InputError(f"SRMC_MAX_CORES must be a positive integer, got {text!r}.")
        counts.append(int(text))
    return min(counts)


CORE_COUNT = count_cores()

Item = TypeVar("Item")
Result = TypeVar("Result")
_thread_pool = ThreadPoolExecutor(CORE_COUNT, "srmc")
_is_in_parallel_map = ContextVar("is_in_parallel_map", default=False)
_get_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_blas_limit = ExitStack()
_blas_limit_depth = 0  # Open `limit_blas_threads` contexts, over all threads.


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` in this thread and the pool's. A nested call runs sequentially."""
    if len(items) <= 1 or _is_in_parallel_map.get():
        return [function(item) for item in items]
    error_settings, device = np.geterr(), get_default_device()
    pending, results = deque(enumerate(items)), dict[int, Result]()

    def process_items() -> None:
        token = _is_in_parallel_map.set(True)
        try:
            with np.errstate(**error_settings), jax.default_device(device):
                while entry := _pop_first(pending):
                    results[entry[0]] = function(entry[1])
        finally:
            pending.clear()  # After an exception, no thread starts another item.
            _is_in_parallel_map.reset(token)

    futures = [_thread_pool.submit(process_items) for _ in range(min(len(items), CORE_COUNT) - 1)]
    try:
        process_items()
    finally:
        # After an exception the caller may free a native function that another item is still running.
        wait(futures := [future for future in futures if not future.cancel()])
    for future in futures:
        future.result()
    return [results[index] for index in range(len(items))]


def _pop_first(queue: deque[Item]) -> Item | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads busy-wait, and would compete with the thread pool for cores."""
    global _blas_limit_depth
    with _lock:
        if not _blas_limit_depth:
            _blas_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _blas_limit_depth += 1
    try:
        yield
    finally:
        with _lock:
            _blas_limit_depth -= 1
            if not _blas_limit_depth:
                _blas_limit.close()
