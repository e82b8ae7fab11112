"""Times a sampler in a subprocess, which is killed at a timeout.

A sampler is a function `prepare()` that imports its library and returns `run(*arguments)`. That call is timed. It
returns a function `collect()`, which is not. A cold time includes importing this module, so it has few imports.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import SPAWN_CONTEXT

Collect = Callable[[], dict]
Prepare = Callable[[], Callable[..., Collect]]

FINISHED, TIMEOUT, CRASHED = "finished", "timeout", "crashed"
UNTIMED_STEP_TIMEOUT = 120  # Seconds, for `prepare` and for `collect`.
COLD_SEED = 1000
_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"  # Also reported for a load from the disk cache.


def _count_cached_programs() -> int:
    """Of srmc and of Numba, which write a file for each program that they compile."""
    return sum(len(files) for name in ("SRMC_CACHE_DIR", "NUMBA_CACHE_DIR") for *_, files in os.walk(os.environ[name]))


def build_cache_environment(directory: str) -> dict[str, str]:
    """Return this process's environment, with every library's compilation cache redirected to `directory`."""
    inherited = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | {
        "SRMC_CACHE_DIR": f"{directory}/srmc",
        "NUMBA_CACHE_DIR": f"{directory}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={directory}/pytensor",
    }


def _serve_requests(connection: Connection, prepare: Prepare, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):  # Native code prints rejections and warnings.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        run, events = prepare(), []
        if jax := sys.modules.get("jax"):
            jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
        connection.send(None)
        while True:
            arguments = connection.recv()
            events.clear()
            program_count = _count_cached_programs()
            start_time = time.perf_counter()
            collect = run(*arguments)
            connection.send(time.perf_counter() - start_time)
            connection.send(
                collect() | {"has_compiled": _COMPILATION_EVENT in events or _count_cached_programs() > program_count}
            )
            del collect  # Free the result before the next run's clock starts.
    except Exception as error:
        connection.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Worker:
    """A subprocess that starts on demand, and again after a failure. Its caches are empty at first."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._process = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_process()
        self._cache_directory.cleanup()

    def run(self, *arguments: Any, timeout: float) -> dict:
        """Return the `status`, and for a finished run the result of `collect` and two times.

        `seconds` covers the call, which `timeout` limits. `wall_seconds` adds the start of the process, if it was new.
        """
        start_time = time.perf_counter()
        try:
            if self._process is None:
                self._start_process()
            self._connection.send(arguments)
            times = {"seconds": self._receive(timeout), "wall_seconds": time.perf_counter() - start_time}
            return {"status": FINISHED} | times | self._receive(UNTIMED_STEP_TIMEOUT)
        except TimeoutError:
            failure = {"status": TIMEOUT, "timeout": timeout}
        except RuntimeError as error:
            failure = {"status": CRASHED, "message": str(error)}
        except (EOFError, ConnectionError):
            self._process.join()
            failure = {"status": CRASHED, "message": f"The process exited with code {self._process.exitcode}."}
        self._stop_process()
        return failure

    def _start_process(self) -> None:
        self._connection, child_connection = SPAWN_CONTEXT.Pipe()
        arguments = child_connection, self._prepare, build_cache_environment(self._cache_directory.name)
        self._process = SPAWN_CONTEXT.Process(target=_serve_requests, args=arguments)
        self._process.start()
        child_connection.close()  # Otherwise a crash would not end the pipe.
        self._receive(UNTIMED_STEP_TIMEOUT)

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            raise TimeoutError
        if isinstance(message := self._connection.recv(), RuntimeError):
            raise message
        return message

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def run_seeds(
    prepare: Prepare, arguments: tuple, seeds: Iterable[int], timeout: float, max_seconds: float | None = None
) -> Iterator[dict]:
    """Yield a cold run and then a compiled run for each of `seeds`, and stop after the first failure.

    The seed is the last argument of `run`. A call that exceeds `timeout` may finish within `max_seconds`. It is then
    the last one, unless it compiled.
    """
    with Worker(prepare) as worker:

        def run_seed(seed: int) -> dict:
            return worker.run(*arguments, seed, timeout=max_seconds or timeout)

        yield (run := run_seed(COLD_SEED))
        for seed in seeds:
            if run["status"] != FINISHED or (run["seconds"] > timeout and not run["has_compiled"]):
                return
            run = run_seed(seed)
            if run.get("has_compiled"):  # This seed selected a program that no earlier one needed.
                run = run_seed(seed) | {"is_repeated": True}
            yield run
