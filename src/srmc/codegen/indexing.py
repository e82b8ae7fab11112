"""StableHLO's operations that only move elements. Each `emit_name` translates the operation of that name."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from llvmlite import ir

from srmc.codegen.arrays import INDEX, Array, ArrayBuilder, Index, fill_array, get_array_type
from srmc.codegen.elementwise import emit_element

_INDEX_DTYPE = np.dtype(np.int64)


def emit_broadcast_in_dim(builder: ArrayBuilder, operation: Any, operand: Array) -> Array:
    axes = [*operation.attributes["broadcast_dimensions"]]
    return _reindex(builder, operation, operand, lambda index: [index[axis] for axis in axes])


def emit_transpose(builder: ArrayBuilder, operation: Any, operand: Array) -> Array:
    axes = np.argsort([*operation.attributes["permutation"]])
    return _reindex(builder, operation, operand, lambda index: [index[axis] for axis in axes])


def emit_reverse(builder: ArrayBuilder, operation: Any, operand: Array) -> Array:
    ends = {axis: INDEX(operand.shape[axis] - 1) for axis in operation.attributes["dimensions"]}

    def reverse(index: Index) -> Index:
        return [builder.sub(ends[axis], entry) if axis in ends else entry for axis, entry in enumerate(index)]

    return _reindex(builder, operation, operand, reverse)


def emit_reshape(builder: ArrayBuilder, operation: Any, operand: Array) -> Array:
    stored = builder.copy(operand) if operand.pointer is None else operand
    return builder.view(stored.pointer, *get_array_type(operation.result))


def emit_slice(builder: ArrayBuilder, operation: Any, operand: Array) -> Array:
    starts, strides = ([*map(INDEX, operation.attributes[name])] for name in ("start_indices", "strides"))
    return _reindex(
        builder, operation, operand, lambda index: _offset(builder, starts, map(builder.mul, strides, index))
    )


def emit_dynamic_slice(builder: ArrayBuilder, operation: Any, operand: Array, *starts: Array) -> Array:
    clamped = _clamp_starts(
        builder, [_read_start(builder, each, []) for each in starts], operand, operation.result.type.shape
    )
    return _reindex(builder, operation, operand, lambda index: _offset(builder, clamped, index))


def emit_dynamic_update_slice(
    builder: ArrayBuilder, operation: Any, operand: Array, update: Array, *starts: Array
) -> Array:
    clamped = _clamp_starts(builder, [_read_start(builder, each, []) for each in starts], operand, update.shape)
    return builder.assign(builder.make_exclusive(operand), update, clamped)


def emit_concatenate(builder: ArrayBuilder, operation: Any, *operands: Array) -> Array:
    result, axis = builder.allocate(*get_array_type(operation.result)), operation.attributes["dimension"].value
    starts = [0] * len(result.shape)
    for operand in operands:
        builder.assign(result, operand, [*map(INDEX, starts)])
        starts[axis] += operand.shape[axis]
    return result


def emit_pad(builder: ArrayBuilder, operation: Any, operand: Array, padding: Array) -> Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    lows, highs, gaps = ([*operation.attributes[name]] for name in names)
    if min(lows + highs, default=0) < 0:
        raise NotImplementedError("Negative padding has no translation to LLVM.")
    result = builder.copy(fill_array(*get_array_type(operation.result), padding.read([])))
    with builder.iterate(operand.shape) as index:
        spaced = (builder.mul(entry, INDEX(1 + gap)) for entry, gap in zip(index, gaps, strict=True))
        builder.write(result, _offset(builder, [*map(INDEX, lows)], spaced), operand.read(index))
    return result


def emit_gather(builder: ArrayBuilder, operation: Any, operand: Array, indices: Array) -> Array:
    numbers = stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"])
    operand, indices = builder.evaluate(operand), builder.evaluate(indices)
    windows = _Windows(
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        numbers.index_vector_dim,
        dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
    )

    def read(index: Index) -> ir.Value:
        starts, offsets = windows.locate(builder, indices, len(operand.shape), index)
        starts = _clamp_starts(builder, starts, operand, [*operation.attributes["slice_sizes"]])
        return operand.read(_offset(builder, starts, offsets))

    # It is stored at once, since it would keep a loop that it were fused into from being vectorized.
    return builder.copy(Array(*get_array_type(operation.result), read))


def scatter_updates(
    builder: ArrayBuilder,
    operation: Any,
    operands: Sequence[Array],
    combine: Callable[[ir.Value, ir.Value], ir.Value],
) -> Array:
    """As in XLA, a window that is partly out of bounds is dropped."""
    numbers = stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
    indices, updates = map(builder.evaluate, operands[1:])
    result = builder.make_exclusive(operands[0])
    windows = _Windows(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scattered_dims_to_operand_dims,
        numbers.index_vector_dim,
        dict(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)),
    )
    with builder.iterate(updates.shape) as index:
        starts, offsets = windows.locate(builder, indices, len(result.shape), index)
        is_inside = ir.IntType(1)(True)
        sizes = windows.spread(len(result.shape), updates.shape, 1)
        for start, length, size in zip(starts, result.shape, sizes, strict=True):
            is_inside = builder.and_(is_inside, builder.icmp_unsigned("<=", start, INDEX(length - size)))
        with builder.if_then(is_inside):
            target = _offset(builder, starts, offsets)
            builder.write(result, target, combine(result.read(target), updates.read(index)))
    return result


class _Windows(NamedTuple):
    """The dimension numbers of a gather or a scatter. The windowed array is its result or its updates."""

    window_axes: list[int]  # Of the windowed array. The others are those of the indices.
    collapsed_axes: list[int]  # This and the next are of the operand.
    indexed_axes: list[int]
    vector_axis: int  # Of the indices.
    batch_axes: dict[int, int]  # From an axis of the operand to that of the indices.

    def spread(self, rank: int, entries: Sequence[Any], default: Any) -> list[Any]:
        """Given an entry for each axis of the windowed array, return one for each axis of the operand."""
        remaining = (entries[axis] for axis in self.window_axes)
        return [
            default if axis in [*self.collapsed_axes, *self.batch_axes] else next(remaining) for axis in range(rank)
        ]

    def locate(self, builder: ArrayBuilder, indices: Array, rank: int, index: Index) -> tuple[Index, Index]:
        """Return the start of the window in the operand, and the offset in it, for an index of the windowed array."""
        position = [entry for axis, entry in enumerate(index) if axis not in self.window_axes]
        position.insert(self.vector_axis, None)
        starts = [position[self.batch_axes[axis]] if axis in self.batch_axes else INDEX(0) for axis in range(rank)]
        for component, axis in enumerate(self.indexed_axes):
            position[self.vector_axis] = INDEX(component)
            starts[axis] = _read_start(builder, indices, position[: len(indices.shape)])
        return starts, self.spread(rank, index, INDEX(0))


def _reindex(builder: ArrayBuilder, operation: Any, operand: Array, get_index: Callable[[Index], Index]) -> Array:
    source = builder.evaluate(operand)

    def read(index: Index) -> ir.Value:
        return source.read([INDEX(0) if n == 1 else i for i, n in zip(get_index(index), source.shape, strict=True)])

    return Array(*get_array_type(operation.result), read)


def _offset(builder: ArrayBuilder, starts: Index, offsets: Iterable[ir.Value]) -> Index:
    return [*map(builder.add, starts, offsets)]


def _read_start(builder: ArrayBuilder, array: Array, index: Index) -> ir.Value:
    if array.dtype == np.uint64:
        raise NotImplementedError("An index of type uint64 has no translation to LLVM.")
    return emit_element(builder, "convert", (array.dtype, _INDEX_DTYPE), [array.read(index)])


def _clamp_starts(builder: ArrayBuilder, starts: Index, operand: Array, sizes: Sequence[int]) -> Index:
    return [
        emit_element(builder, "clamp", (_INDEX_DTYPE, _INDEX_DTYPE), [INDEX(0), start, INDEX(length - size)])
        for start, length, size in zip(starts, operand.shape, sizes, strict=True)
    ]
