"""Compile a function through LLVM, keep its object code on disk, and load it."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import llvmlite
import numpy as np
from llvmlite import binding, ir

from srmc.codegen.arrays import ENTRY_NAME
from srmc.runtime.atomic_write import write_atomically
from srmc.runtime.compilation import describe_types, get_cache_directory, get_or_compile, hash_own_source
from srmc.types import PyTree

OPTIMIZATION_LEVEL = 2
CHECKSUM_BYTE_COUNT = 32  # Of the SHA-256 hash that precedes the code in a file.

_functions: dict[Callable[[], ir.Module], "MachineCode"] = {}
_function_lock = threading.Lock()


class MachineCode:
    """A loaded function. Its `address` is valid while this object lives."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY_NAME)


class Program:
    """A translated JAX function. It takes and returns NumPy arrays, and runs without the GIL."""

    def __init__(self, code: MachineCode, results: PyTree) -> None:
        self._code, self._function = code, ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address)
        leaves, self._structure = jax.tree.flatten(results)
        self._result_types = [(leaf.shape, leaf.dtype) for leaf in leaves]

    def __call__(self, *arguments: PyTree) -> PyTree:
        inputs = [*map(np.ascontiguousarray, jax.tree.leaves(arguments))]
        results = [np.empty(*each) for each in self._result_types]
        *others, last_input, last_result = (
            each.ctypes.data for each in [*inputs[:-1], *results[:-1], inputs[-1], results[-1]]
        )
        self._function((ctypes.c_void_p * (1 + len(others)))(None, *others), last_input, last_result)
        return jax.tree.unflatten(self._structure, results)

    def build_closure(self, inputs: Sequence[np.ndarray]) -> list[int]:
        """That of a `NativeFunction`, given all arguments but the last as contiguous arrays. It has one result."""
        return [self._code.address, *(array.ctypes.data for array in inputs)]


def compile_with_llvm(function: Callable[..., PyTree], *arguments: PyTree) -> Program:
    """Return `function`, compiled for arguments like these.

    Raises:
        NotImplementedError: if it has an operation without a translation.
    """
    lowered = _lower_function(function, arguments)
    code = load_machine_code(lowered.as_text(), lambda: _translate_function(lowered))
    return Program(code, lowered.out_info)


def compile_built_in(function: Callable[..., PyTree], results: PyTree, *arguments: PyTree) -> Program:
    """`compile_with_llvm`, if `function` and the static parts of `arguments` are all srmc's code.

    A later process then need not trace it. `results` has the shapes and dtypes of its own.
    """

    def translate() -> ir.Module:
        lowered = _lower_function(function, arguments)
        assert describe_types(lowered.out_info) == describe_types(results)
        return _translate_function(lowered)

    def load_program() -> Program:
        key = repr((function.__module__, function.__qualname__, describe_types(arguments)))
        return Program(load_machine_code(key, translate), results)

    return get_or_compile((compile_built_in, function), arguments, load_program)


def load_function(build_module: Callable[[], ir.Module]) -> MachineCode:
    """Return the code of `build_module()`, which stays loaded for the life of the process."""
    with _function_lock:  # Of two concurrent loads, one would be freed while its address is in use.
        if build_module not in _functions:
            _functions[build_module] = load_machine_code(build_module.__name__, build_module)
        return _functions[build_module]


def load_machine_code(key: str, build_module: Callable[[], ir.Module]) -> MachineCode:
    """`key` must determine the module, given the source of srmc."""
    directory, digest = get_cache_directory(), hashlib.sha256((_describe_environment() + key).encode()).hexdigest()
    if not (object_code := directory and _read_object_code(directory / f"{digest}-cache")):
        object_code = build_object_code(build_module())
        if directory:
            with suppress(OSError), write_atomically(directory / f"{digest}-cache") as path:
                path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
    return MachineCode(object_code)


def build_object_code(source: ir.Module) -> bytes:
    machine, module = _create_target_machine(), binding.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(OPTIMIZATION_LEVEL))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _lower_function(function: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> Any:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        traced = jax.jit(lambda *arguments: function(*arguments), keep_unused=True).trace(*arguments)
        return traced.lower(lowering_platforms=("cpu",))


def _translate_function(lowered: Any) -> ir.Module:
    from srmc.codegen.translation import translate_module

    return translate_module(lowered.compiler_ir())


def _read_object_code(path: Path) -> bytes | None:
    """Return None if the file is missing or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:CHECKSUM_BYTE_COUNT] == hashlib.sha256(content[CHECKSUM_BYTE_COUNT:]).digest():
            return content[CHECKSUM_BYTE_COUNT:]
    return None


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_describe_processor(), OPTIMIZATION_LEVEL, jit=True)


def _describe_processor() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@cache
def _describe_environment() -> str:
    """Everything but the arguments that the code depends on."""
    versions = jax.__version__, llvmlite.__version__
    return repr((hash_own_source(), versions, binding.get_process_triple(), _describe_processor()))
