"""The code that runs in a worker. It imports nothing of srmc, so a worker that receives it by value needs no JAX."""

import signal
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

MAX_STORED_FUNCTION_COUNT = 8  # In a worker of a pool that outlives its runs.


def get_functions() -> dict[str, Callable[[Any], Any]]:
    """This process's functions by token. A copy of this module that was sent by value has no globals of its own."""
    name = "_srmc_worker_functions"
    return vars(sys.modules.setdefault(name, ModuleType(name))).setdefault("functions", {})


def store_function(token: str, function: Callable[[Any], Any]) -> None:
    functions = get_functions()
    functions[token] = function
    for old_token in list(functions)[:-MAX_STORED_FUNCTION_COUNT]:
        functions.pop(old_token, None)


def initialize_worker(token: str, payload: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent decides when to stop.
    store_function(token, cloudpickle.loads(payload))


def run_task(task: tuple[str, bytes | None, list[Any], int]) -> list[Any] | None:
    """Return None if this worker lacks the function. The last entry keeps a pool from caching that result."""
    token, payload, arguments, _ = task
    if token not in get_functions() and payload is not None:
        store_function(token, cloudpickle.loads(payload))
    function = get_functions().get(token)
    return None if function is None else apply_function(function, arguments)


def apply_function(function: Callable[[Any], Any], arguments: list[Any]) -> list[Any]:
    import numpy as np

    results = []
    with np.errstate(all="ignore"):
        for argument in arguments:
            try:
                results.append(function(argument))
            except Exception as error:
                error.add_note(f"The function raised this at {argument!r:.500}")
                raise
    return results
