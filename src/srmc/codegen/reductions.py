"""StableHLO's operations that combine elements. Each `emit_name` translates the operation of that name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from llvmlite import ir

from srmc.codegen.arrays import INDEX, Array, ArrayBuilder, Index, fill_array, get_array_type, get_element_type
from srmc.codegen.elementwise import emit_element


def emit_reduce(builder: ArrayBuilder, operation: Any, operand: Array, initial: Array) -> Array:
    kept = [axis for axis in range(len(operand.shape)) if axis not in operation.attributes["dimensions"]]
    return _reduce(builder, operation, operand, kept, _get_reducer(operation), initial.read([]))


def emit_dot_general(builder: ArrayBuilder, operation: Any, left: Array, right: Array) -> Array:
    """The loops are over the axes of the larger operand, and then over those that only the other one has."""
    numbers = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
    if not left.dtype == right.dtype == get_array_type(operation.result)[1]:
        raise NotImplementedError("A product of mixed types has no translation to LLVM.")
    # Each axis gets a label: the batch axes, the free ones of each operand, and the contracted ones.
    left_labels = _label_axes(left, "left", numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
    right_labels = _label_axes(right, "right", numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions)
    factors = [(builder.evaluate(left), left_labels), (builder.evaluate(right), right_labels)]
    factors.sort(key=lambda factor: -factor[0].size)
    lengths = {label: n for array, labels in factors for label, n in zip(labels, array.shape, strict=True)}
    loops = [*lengths]

    def multiply(index: Index) -> ir.Value:
        elements = [array.read([index[loops.index(label)] for label in labels]) for array, labels in factors]
        return emit_element(builder, "multiply", (left.dtype, left.dtype), elements)

    kept = [loops.index(label) for label in sorted(loops) if label[0] != "summed"]
    products = Array(tuple(lengths.values()), left.dtype, multiply)
    return _reduce(builder, operation, products, kept, "add", get_element_type(left.dtype)(0))


def emit_reduce_window(builder: ArrayBuilder, operation: Any, operand: Array, initial: Array) -> Array:
    """Only the windows of a cumulative operation, such as `cumsum`."""
    attributes, (shape, dtype) = dict(operation.attributes), get_array_type(operation.results[0])
    if not shape:
        raise NotImplementedError("A window of a scalar has no translation to LLVM.")
    sizes = [*attributes["window_dimensions"]]
    axis, padding = (
        max(range(len(shape)), key=lambda axis: (sizes[axis], -shape[axis])),
        [*attributes.get("padding", [0] * 2 * len(sizes))],
    )
    steps = [
        step for name in ("window_strides", "base_dilations", "window_dilations") for step in attributes.get(name, ())
    ]
    is_reversed = padding[2 * axis] == 0
    is_whole_axis = np.prod(sizes) == shape[axis] == 1 + padding[2 * axis + is_reversed] == 1 + np.abs(padding).sum()
    if not (is_whole_axis and shape == operand.shape and set(steps) <= {1}):
        raise NotImplementedError("A window that is not cumulative has no translation to LLVM.")
    result, name = builder.allocate(shape, dtype), _get_reducer(operation)
    totals = builder.copy(fill_array((*shape[:axis], 1, *shape[axis + 1 :]), dtype, initial.read([])))
    with builder.iterate(shape) as index:
        index[axis] = builder.sub(INDEX(shape[axis] - 1), index[axis]) if is_reversed else index[axis]
        total = emit_element(builder, name, (dtype, dtype), [totals.read(index), operand.read(index)])
        builder.write(totals, index, total)
        builder.write(result, index, total)
    return result


def _label_axes(array: Array, side: str, batch_axes: list[int], summed_axes: list[int]) -> list[tuple[str, int]]:
    """Sorting the labels gives the order of the result's axes."""
    labels = {axis: ("batch", index) for index, axis in enumerate(batch_axes)}
    labels |= {axis: ("summed", index) for index, axis in enumerate(summed_axes)}
    return [labels.get(axis, (side, axis)) for axis in range(len(array.shape))]


def _get_reducer(operation: Any) -> str:
    block = operation.regions[0].blocks[0]
    reducer, *others = (each.operation for each in block.operations)
    if len(others) != 1 or [*reducer.operands] != [*block.arguments]:
        raise NotImplementedError("A reduction by several operations has no translation to LLVM.")
    return str(reducer.name.partition(".")[2])


def _reduce(
    builder: ArrayBuilder, operation: Any, operand: Array, kept_axes: Sequence[int], name: str, initial: ir.Value
) -> Array:
    shape, dtype = get_array_type(operation.results[0])
    result = builder.copy(fill_array(shape, dtype, initial))
    with builder.iterate(operand.shape) as index:
        kept = [index[axis] for axis in kept_axes]
        total = emit_element(builder, name, (dtype, dtype), [result.read(kept), operand.read(index)])
        if total.opname == "fadd":  # Only a sum in any order can be vectorized.
            total.flags.append("reassoc")
        builder.write(result, kept, total)
    return result
