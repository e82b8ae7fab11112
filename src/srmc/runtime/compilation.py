"""Compile each program once, with an LRU cache in memory over JAX's persistent cache. The constants are empirical."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from srmc.runtime.callbacks import wrap_callback_errors
from srmc.runtime.devices import get_default_device, is_on_cpu, use_highest_matmul_precision
from srmc.runtime.native_calls import wrap_native_errors
from srmc.runtime.threads import CORE_COUNT
from srmc.types import PyTree

MAX_PROGRAMS_IN_MEMORY = 48  # Compiled programs.
MAX_PROGRAMS_ON_DISK = 500  # Files in the cache directory.
CPU_VECTOR_WIDTH = 512  # Bits, as in AVX-512.

Compiled = TypeVar("Compiled")
_programs: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


def compile_cached(
    function: Callable[..., Any], static: tuple[Hashable, ...], *arguments: PyTree
) -> Callable[..., Any]:
    """Return `function(*static, *arguments)`, compiled for arguments of this structure and these shapes."""
    return get_or_compile((function, static), arguments, lambda: _compile_program(function, static, arguments))


def get_or_compile(identity: Hashable, arguments: PyTree, compile_program: Callable[[], Compiled]) -> Compiled:
    """Return the program in memory for `identity` and arguments like these, after adding it if it is missing."""
    key = identity, describe_types(arguments), get_default_device()
    with _lock:
        program = _programs[key] = _programs.pop(key) if key in _programs else compile_program()
        if len(_programs) > MAX_PROGRAMS_IN_MEMORY:
            _programs.popitem(last=False)
        return program


def describe_types(tree: PyTree) -> Hashable:
    """The structure of `tree`, and the shape and dtype of each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


@cache
def hash_own_source() -> str:
    """Stands for srmc's version, since its graphs can also change between two revisions of one version."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def get_cache_directory() -> Path | None:
    """Return None if the cache on disk is disabled or not writable."""
    return _prepare_cache_directory(os.environ.get("SRMC_CACHE_DIR", platformdirs.user_cache_dir("srmc")))


def _compile_program(
    function: Callable[..., Any], static: tuple[Hashable, ...], arguments: PyTree
) -> Callable[..., Any]:
    nodes = jax.tree.leaves(arguments, is_leaf=lambda node: hasattr(node, "graph"))
    graphs = [node.graph for node in nodes if hasattr(node, "graph")]
    host_callbacks = [callback for graph in graphs for callback in graph.host_callbacks]
    has_native_calls = any(graph.native_calls for graph in graphs)
    # A program that calls the host at every step runs on the CPU, which avoids a device transfer per call.
    device_context = jax.default_device("cpu") if host_callbacks or has_native_calls else nullcontext()
    with (
        device_context,
        use_highest_matmul_precision(),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # Create a new function each time, so that JAX's caches release an evicted program.
        lowered = jax.jit(lambda *arguments: function(*static, *arguments)).lower(*arguments)
        with _use_disk_cache():
            program = wrap_callback_errors(lowered.compile(get_compiler_options()), host_callbacks, arguments)
    return wrap_native_errors(program) if has_native_calls else program


def get_compiler_options() -> dict[str, Any]:
    """Return XLA's compiler options. An unknown option is an error, so untested JAX versions get none."""
    if jax.__version_info__ >= (0, 13) or not is_on_cpu():
        return {}
    # XLA's defaults on a CPU suit large arrays, but a sampler's loop has thousands of small operations.
    options: dict[str, Any] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # Fewer switches between threads.
        "xla_backend_optimization_level": 1,
        "xla_cpu_parallel_codegen_split_count": CORE_COUNT,
        "xla_cpu_prefer_vector_width": CPU_VECTOR_WIDTH,
        "xla_cpu_experimental_ynn_fusion_type": "",  # The library call's overhead exceeds its gain.
    }
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # The older code generator compiles twice as fast.
    return options


@contextmanager
def _use_disk_cache() -> Iterator[None]:
    """Use srmc's directory as JAX's persistent cache for one compilation, unless the user has configured one."""
    directory = get_cache_directory()
    if directory is None or jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    settings = {"jax_compilation_cache_dir": str(directory), "jax_persistent_cache_min_compile_time_secs": 0.0}
    previous_settings = {name: jax.config.values[name] for name in settings}
    _configure_cache(settings)
    try:
        yield
    finally:
        _configure_cache(previous_settings)


def _configure_cache(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@cache
def _prepare_cache_directory(root: str) -> Path | None:
    """Create the cache directory under `root` and evict its oldest files."""
    if not root:
        return None
    directory = Path(root) / "programs"
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in sorted(directory.glob("*-cache"), key=os.path.getmtime)[:-MAX_PROGRAMS_ON_DISK]:
            path.unlink()
    return directory if os.access(directory, os.W_OK) else None
