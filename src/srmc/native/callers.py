"""Callers of a `NativeFunction`, written in LLVM: a handler of XLA's foreign function interface, a lock and a loop."""

import ctypes
from functools import cache

import jax
import numpy as np
from llvmlite import ir

from srmc.codegen.arrays import BYTE, C_INT, DOUBLE, ENTRY_NAME, INDEX, WORD_BYTE_COUNT, ArrayBuilder
from srmc.codegen.program import load_function
from srmc.runtime.native_calls import FFI_TARGET

# Word indices of fields in jaxlib's xla/ffi/api/c_api.h. A test derives them from the installed header.
FRAME_EXTENSION, FRAME_ARGUMENTS, FRAME_RESULTS = 1, 9, 14
BUFFER_DTYPE, BUFFER_DATA, BUFFER_DIMENSIONS = 2, 3, 5
EXTENSION_METADATA, METADATA_VERSION, METADATA_TRAITS = 3, 3, 4
API_VERSION = 3 << 32  # 0.3, as two little-endian int32. XLA accepts a handler of an older version.
FLOAT32 = 11  # In the enum XLA_FFI_DataType.


@cache
def register_handler() -> None:
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(load_function(_build_handler).address)
    jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(function), platform="cpu")


def build_locked_call() -> ir.Module:
    """Its closure has a lock and the functions that acquire and release it, followed by the closure to call."""
    builder = ArrayBuilder.create_entry()
    closure, vector, output = builder.function.args
    _, lock, acquire, release = words = builder.read_words(closure, 4)
    builder.call_address(acquire, C_INT, (lock, C_INT(1)))
    builder.call_closure(builder.add(closure, INDEX(len(words) * WORD_BYTE_COUNT)), vector, output)
    builder.call_address(release, ir.VoidType(), [lock])
    return builder.finish()


def build_row_loop() -> ir.Module:
    """`input_size` and `output_size` are those of a row, in bytes."""
    builder = ArrayBuilder.create_entry(6)
    closure, row_count, inputs, outputs, input_size, output_size = builder.function.args
    with builder.count_to(row_count) as row:
        offsets = builder.mul(row, input_size), builder.mul(row, output_size)
        builder.call_closure(closure, *map(builder.add, (inputs, outputs), offsets))
    return builder.finish()


def _build_handler() -> ir.Module:
    builder = ArrayBuilder(ir.Function(ir.Module(), ir.FunctionType(INDEX, [INDEX]), ENTRY_NAME))
    extension = _follow_words(builder, *builder.function.args, FRAME_EXTENSION)
    with builder.if_else(builder.icmp_unsigned("==", extension, INDEX(0))) as (if_called, if_metadata_query):
        with if_called:
            _emit_call(builder, *builder.function.args)
        with if_metadata_query:
            metadata = _follow_words(builder, extension, EXTENSION_METADATA)
            words = builder.view_address(metadata, (METADATA_TRAITS + 1,), np.dtype(np.int64))
            builder.write(words, [INDEX(METADATA_VERSION)], INDEX(API_VERSION))
            builder.write(words, [INDEX(METADATA_TRAITS)], INDEX(0))
    return builder.finish(INDEX(0))  # No error.


def _emit_call(builder: ArrayBuilder, frame: ir.Value) -> None:
    """The operands are a closure's address and an input vector. Output entries that it does not write are zero."""
    closure = _follow_words(builder, frame, FRAME_ARGUMENTS, 0, BUFFER_DATA, 0)
    buffers = _follow_words(builder, frame, FRAME_ARGUMENTS, 1), _follow_words(builder, frame, FRAME_RESULTS, 0)
    vector, output = (_follow_words(builder, buffer, BUFFER_DATA) for buffer in buffers)
    input_size, output_size = (_follow_words(builder, buffer, BUFFER_DIMENSIONS, 0) for buffer in buffers)
    dtype = builder.trunc(_follow_words(builder, buffers[1], BUFFER_DTYPE), C_INT)
    with builder.if_else(builder.icmp_signed("==", dtype, C_INT(FLOAT32))) as (if_float32, otherwise):
        with if_float32:
            sizes = builder.add(input_size, output_size), INDEX(WORD_BYTE_COUNT)
            doubles = builder.ptrtoint(pointer := builder.call_external("calloc", BYTE.as_pointer(), sizes), INDEX)
            results = builder.add(doubles, builder.mul(input_size, INDEX(WORD_BYTE_COUNT)))
            with builder.count_to(input_size) as index:
                value = builder.fpext(builder.load(builder.locate_element(vector, ir.FloatType(), index)), DOUBLE)
                builder.store(value, builder.locate_element(doubles, DOUBLE, index))
            builder.call_closure(closure, doubles, results)
            with builder.count_to(output_size) as index:
                value = builder.fptrunc(builder.load(builder.locate_element(results, DOUBLE, index)), ir.FloatType())
                builder.store(value, builder.locate_element(output, ir.FloatType(), index))
            builder.call_external("free", ir.VoidType(), [pointer])
        with otherwise:
            builder.fill_floats(output, output_size, 0.0)
            builder.call_closure(closure, vector, output)


def _follow_words(builder: ArrayBuilder, address: ir.Value, *indices: int) -> ir.Value:
    """Dereference `address` at each of `indices` in turn, which count words."""
    for index in indices:
        address = builder.load(builder.locate_element(address, INDEX, INDEX(index)), align=1)
    return address
