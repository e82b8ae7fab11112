"""A StableHLO module (https://openxla.org/stablehlo/spec) as an LLVM function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir as mlir
from jax.extend.mlir.dialects import chlo, stablehlo
from jax.extend.mlir.passmanager import PassManager
from llvmlite import ir

from srmc.codegen import indexing, reductions
from srmc.codegen.arrays import (
    INDEX,
    Array,
    ArrayBuilder,
    Index,
    fill_array,
    get_array_type,
    get_element_type,
    get_storage_type,
)
from srmc.codegen.elementwise import emit_element
from srmc.runtime.native_calls import FFI_TARGET

MAX_CONSTANT_SIZE, MAX_OPERATION_COUNT = 10_000, 10_000  # Empirical: beyond them, XLA compiles faster.
MAX_FUSED_DEPTH = 48  # It bounds the recursion.
_LIBRARY_CALLS = {"cpu_lgamma_ffi": chlo.lgamma, "cpu_digamma_ffi": chlo.digamma}  # From JAX 0.12.

Values = dict[Any, Array]  # By MLIR value.


def translate_module(source: Any) -> ir.Module:
    """The function has the signature of a `NativeFunction`. It modifies `source`.

    Its input is the last argument and its output the last result. Its closure has the addresses of the others.

    Raises:
        NotImplementedError: if an operation has no translation, or the module is too large.
    """
    _expand_special_functions(source)
    if any(operation.operation.name != "func.func" for operation in source.body.operations):
        raise NotImplementedError("A module with a mesh of devices has no translation to LLVM.")
    blocks = {function.name.value: function.entry_block for function in source.body.operations}
    builder, main = ArrayBuilder.create_entry(), blocks["main"]
    (closure, vector, output), count = builder.function.args, len(main.arguments)
    values = [*main.arguments, *_get_results(main)]
    addresses = [*builder.read_words(closure, len(values) - 1)[1:], output]
    addresses.insert(count - 1, vector)
    buffers = [
        builder.view_address(each, *get_array_type(value)) for each, value in zip(addresses, values, strict=True)
    ]
    results = _Translator(builder, blocks).emit_block(main, buffers[:count], {})
    for buffer, result in zip(buffers[count:], results, strict=True):
        builder.assign(buffer, result)
    return builder.finish()


def _expand_special_functions(source: Any) -> None:
    """Rewrite functions such as lgamma with elementary operations."""
    calls = []

    def collect_call(operation: Any) -> Any:
        if (
            operation.name == "stablehlo.custom_call"
            and operation.attributes["call_target_name"].value in _LIBRARY_CALLS
        ):
            calls.append(operation)
        return mlir.WalkResult.ADVANCE

    stablehlo.register_stablehlo_passes()
    source.operation.walk(collect_call)
    with source.context:
        for call in calls:
            with mlir.InsertionPoint(call), call.location:
                function = _LIBRARY_CALLS[call.attributes["call_target_name"].value]
                call.result.replace_all_uses_with(function(*call.operands))
            call.erase()
        try:
            PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo),cse)").run(source.operation)
        except mlir.MLIRError as error:
            raise NotImplementedError(f"A special function has no expansion: {error}") from error


class _Translator:
    def __init__(self, builder: ArrayBuilder, functions: dict[str, Any]) -> None:
        self._builder, self._functions, self._operation_count = builder, functions, 0

    def emit_block(self, block: Any, arguments: Sequence[Array], captured: Values) -> list[Array]:
        values = {value: array._replace(is_exclusive=False) for value, array in captured.items()}
        self._bind(values, block.arguments, arguments)
        for operation in [each.operation for each in block.operations][:-1]:
            self._operation_count += 1
            if self._operation_count > MAX_OPERATION_COUNT:
                raise NotImplementedError(f"The function has more than {MAX_OPERATION_COUNT} operations.")
            results = self._emit_operation(operation, [values[operand] for operand in operation.operands], values)
            self._bind(values, operation.results, results)
        return [values[value] for value in _get_results(block)]

    def _emit_operation(self, operation: Any, operands: list[Array], values: Values) -> list[Array]:
        name = operation.name.partition(".")[2]
        if name == "call":
            return self.emit_block(self._functions[operation.attributes["callee"].value], operands, {})
        if name == "while":
            return self._emit_loop(operation, operands, values)
        if name == "case":
            return self._emit_branches(operation, operands[0].read([]), values)
        if len(operation.results) != 1:
            raise NotImplementedError(f"{operation.name} with several results has no translation to LLVM.")
        if emit := getattr(indexing, f"emit_{name}", None) or getattr(reductions, f"emit_{name}", None):
            return [emit(self._builder, operation, *operands)]
        match name:
            case "constant":
                return [self._emit_constant(operation)]
            case "iota":
                return [self._emit_iota(operation)]
            case "custom_call":
                return [self._emit_native_call(operation, operands)]
            case "scatter":
                return [self._emit_scatter(operation, operands, values)]
        return [self._emit_elementwise(operation, operands)]

    def _bind(self, values: Values, names: Sequence[Any], arrays: Sequence[Array]) -> None:
        """A single element is computed at once, and an array is stored if it has several uses."""
        for name, array in zip(names, arrays, strict=True):
            if array.size == 1:
                array = fill_array(array.shape, array.dtype, array.read([INDEX(0)] * len(array.shape)))
            elif len([*name.uses]) > 1 or array.depth > MAX_FUSED_DEPTH:
                array = self._builder.evaluate(array)._replace(is_exclusive=False)
            values[name] = array

    def _emit_loop(self, operation: Any, operands: list[Array], captured: Values) -> list[Array]:
        builder, (condition, body) = self._builder, (region.blocks[0] for region in operation.regions)
        varying = [index for index, value in enumerate(_get_results(body)) if value != body.arguments[index]]
        carry = [
            (builder.copy if index in varying else builder.evaluate)(array)._replace(is_exclusive=index in varying)
            for index, array in enumerate(operands)
        ]
        shared, pointers = [array._replace(is_exclusive=False) for array in carry], [carry[i].pointer for i in varying]
        with builder.repeat_while(lambda: self.emit_block(condition, shared, captured)[0].read([])):
            results = self.emit_block(body, carry, captured)
            changed = {index: results[index] for index in varying if results[index].pointer is not carry[index].pointer}
            # Any result may read the carry, so all are stored before it is overwritten.
            for index, array in changed.items():
                if array.pointer is None or any(array.pointer is pointer for pointer in pointers):
                    changed[index] = builder.copy(array)
            for index, array in changed.items():
                builder.assign(carry[index], array)
        return carry

    def _emit_branches(self, operation: Any, index: ir.Value, captured: Values) -> list[Array]:
        """An index out of range selects the last one."""
        builder, count = self._builder, len(operation.regions)
        results = [builder.allocate(*get_array_type(result)) for result in operation.results]
        for number, region in enumerate(operation.regions):
            with builder.if_then(
                builder.icmp_unsigned(">=" if number == count - 1 else "==", index, index.type(number))
            ):
                for target, source in zip(results, self.emit_block(region.blocks[0], [], captured), strict=True):
                    builder.assign(target, source)
        return results

    def _emit_elementwise(self, operation: Any, operands: list[Array]) -> Array:
        name, (shape, dtype) = operation.name.partition(".")[2], get_array_type(operation.results[0])
        if not operands or operation.regions or any(operand.shape not in (shape, ()) for operand in operands):
            raise NotImplementedError(f"{operation.name} has no translation to LLVM.")
        if name == "compare":
            if "TOTALORDER" in str(dict(operation.attributes).get("compare_type")):
                raise NotImplementedError("A total order of floats has no translation to LLVM.")
            name = stablehlo.ComparisonDirectionAttr(operation.attributes["comparison_direction"]).value

        def read(index: Index) -> ir.Value:
            elements = [operand.read(index) for operand in operands]
            return emit_element(self._builder, name, (operands[-1].dtype, dtype), elements)

        return Array(shape, dtype, read, depth=1 + max(operand.depth for operand in operands))

    def _emit_constant(self, operation: Any) -> Array:
        (shape, dtype), value = get_array_type(operation.result), operation.attributes["value"]
        if value.is_splat:
            return fill_array(shape, dtype, get_element_type(dtype)(value[0]))
        if len(value) > MAX_CONSTANT_SIZE:
            raise NotImplementedError(f"A constant has more than {MAX_CONSTANT_SIZE} elements.")
        module, elements = self._builder.module, [get_storage_type(dtype)(element * 1) for element in value]
        constant = ir.Constant(ir.ArrayType(get_storage_type(dtype), len(elements)), elements)
        variable = ir.GlobalVariable(module, constant.type, module.get_unique_name("constant"))
        variable.initializer, variable.global_constant, variable.linkage = constant, True, "private"
        return self._builder.view(variable, shape, dtype)

    def _emit_iota(self, operation: Any) -> Array:
        (shape, dtype), axis = get_array_type(operation.result), operation.attributes["iota_dimension"].value
        dtypes = np.dtype(np.int64), dtype
        return Array(shape, dtype, lambda index: emit_element(self._builder, "convert", dtypes, [index[axis]]))

    def _emit_scatter(self, operation: Any, operands: list[Array], captured: Values) -> Array:
        def combine(*elements: ir.Value) -> ir.Value:
            arguments = [fill_array((), operands[0].dtype, element) for element in elements]
            return self.emit_block(operation.regions[0].blocks[0], arguments, captured)[0].read([])

        return indexing.scatter_updates(self._builder, operation, operands, combine)

    def _emit_native_call(self, operation: Any, operands: list[Array]) -> Array:
        """Call a `NativeFunction`, as `srmc.native.callers` does for XLA."""
        builder, (shape, dtype) = self._builder, get_array_type(operation.result)
        if operation.attributes["call_target_name"].value != FFI_TARGET or dtype != np.float64:
            raise NotImplementedError("A call of a library has no translation to LLVM.")
        buffers = [builder.copy(array) for array in (*operands, fill_array(shape, dtype, get_element_type(dtype)(0)))]
        address, vector, output = (builder.ptrtoint(buffer.pointer, INDEX) for buffer in buffers)
        builder.call_closure(builder.read_words(address, 1)[0], vector, output)
        return buffers[-1]


def _get_results(block: Any) -> list[Any]:
    return [*[*block.operations][-1].operands]
