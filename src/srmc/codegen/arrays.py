"""Arrays of static shape in an LLVM function. An array is computed on demand, so elementwise operations fuse."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir

INDEX, BOOLEAN, BYTE, C_INT, DOUBLE = ir.IntType(64), ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.DoubleType()
WORD_BYTE_COUNT = 8
ENTRY_NAME = "srmc_entry"  # Of the function that a module exports.
MAX_STACK_BYTE_COUNT = 2**16  # Of all arrays of a function. A thread's stack may be small.
MAX_HEAP_BYTE_COUNT = 2**29  # Unlike XLA, no array reuses the memory of another.
_DTYPES = {"i1": np.dtype(bool), "f32": np.dtype(np.float32), "f64": np.dtype(np.float64)}  # By MLIR's name.
_DTYPES |= {f"{sign}i{n}": np.dtype(f"{sign}int{n}") for sign in ("", "u") for n in (8, 16, 32, 64)}

Index = Sequence[ir.Value]
Shape = tuple[int, ...]


class Array(NamedTuple):
    shape: Shape
    dtype: np.dtype
    read: Callable[[Index], ir.Value]  # Emits the code for one element.
    pointer: ir.Value | None = None  # To its elements in row-major order, if they are stored.
    depth: int = 0  # Of the operations that `read` nests. It is 0 if `read` only indexes stored arrays.
    is_exclusive: bool = False  # Whether nothing else reads its memory, which may then be updated in place.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def fill_array(shape: Shape, dtype: np.dtype, element: ir.Value) -> Array:
    return Array(shape, dtype, lambda _: element)


def get_array_type(value: Any) -> tuple[Shape, np.dtype]:
    """Of an MLIR value."""
    if (dtype := _DTYPES.get(str(getattr(value.type, "element_type", None)))) is None:
        raise NotImplementedError(f"The type {value.type} has no translation to LLVM.")
    return tuple(value.type.shape), dtype


def get_element_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return BOOLEAN if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def get_storage_type(dtype: np.dtype) -> ir.Type:
    return BYTE if dtype.kind == "b" else get_element_type(dtype)


class ArrayBuilder(ir.IRBuilder):
    """Emits one function. All memory is allocated in its first block, and an address is an integer."""

    def __init__(self, function: ir.Function) -> None:
        self._prologue = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._first_block, self._heap_pointers = self.block, list[ir.Value]()
        self._stack_byte_count = self._heap_byte_count = 0

    @classmethod
    def create_entry(cls, argument_count: int = 3) -> Self:
        """Start a module. Its function takes integers, by default those of a `NativeFunction`."""
        return cls(ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [INDEX] * argument_count), ENTRY_NAME))

    def finish(self, result: ir.Value | None = None) -> ir.Module:
        self._prologue.branch(self._first_block)
        for pointer in self._heap_pointers:
            self.call_external("free", ir.VoidType(), [pointer])
        self.ret_void() if result is None else self.ret(result)
        return self.module

    def call_external(self, name: str, result_type: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        """Call an intrinsic, or a function of the C library."""
        return self.call(self._declare(name, result_type, [operand.type for operand in operands]), operands)

    def call_address(self, address: ir.Value, result_type: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        return self.call(self.inttoptr(address, function_type.as_pointer()), operands)

    def call_closure(self, closure: ir.Value, vector: ir.Value, output: ir.Value) -> None:
        """Call a `NativeFunction`."""
        self.call_address(self.read_words(closure, 1)[0], ir.VoidType(), [closure, vector, output])

    def read_words(self, address: ir.Value, count: int) -> list[ir.Value]:
        return [self.load(self.locate_element(address, INDEX, INDEX(index)), align=1) for index in range(count)]

    def locate_element(self, address: ir.Value, element_type: ir.Type, index: ir.Value) -> ir.Value:
        return self.gep(self.inttoptr(address, element_type.as_pointer()), [index])

    def fill_floats(self, address: ir.Value, count: ir.Value, value: float) -> None:
        with self.count_to(count) as index:
            self.store(DOUBLE(value), self.locate_element(address, DOUBLE, index))

    def view_address(self, address: ir.Value, shape: Shape, dtype: np.dtype) -> Array:
        return self.view(self.inttoptr(address, BYTE.as_pointer()), shape, dtype)

    def allocate(self, shape: Shape, dtype: np.dtype) -> Array:
        """Each array has its own allocation, from which LLVM knows that none overlap."""
        size = math.prod(shape)
        if size == 1 or self._stack_byte_count + size * dtype.itemsize <= MAX_STACK_BYTE_COUNT:
            self._stack_byte_count += size * dtype.itemsize
            return self.view(self._prologue.alloca(get_storage_type(dtype), size), shape, dtype)
        self._heap_byte_count += size * dtype.itemsize
        if self._heap_byte_count > MAX_HEAP_BYTE_COUNT:
            raise NotImplementedError(f"The arrays of the function take more than {MAX_HEAP_BYTE_COUNT} bytes.")
        malloc = self._declare("malloc", BYTE.as_pointer(), [INDEX])
        self._heap_pointers.append(self._prologue.call(malloc, [INDEX(size * dtype.itemsize)]))
        return self.view(self._heap_pointers[-1], shape, dtype)

    def view(self, pointer: ir.Value, shape: Shape, dtype: np.dtype) -> Array:
        def read(index: Index) -> ir.Value:
            return self.trunc(self.load(self._locate(array, index)), get_element_type(dtype))

        array = Array(shape, dtype, read, pointer)
        return array

    def write(self, target: Array, index: Index, element: ir.Value) -> None:
        self.store(self.zext(element, get_storage_type(target.dtype)), self._locate(target, index))

    def assign(self, target: Array, source: Array, starts: Index | None = None) -> Array:
        """Write all of `source` into `target`, from the index `starts`."""
        with self.iterate(source.shape) as index:
            self.write(target, [*map(self.add, index, starts)] if starts else index, source.read(index))
        return target

    def copy(self, array: Array) -> Array:
        return self.assign(self.allocate(array.shape, array.dtype), array)

    def make_exclusive(self, array: Array) -> Array:
        return array if array.is_exclusive else self.copy(array)._replace(is_exclusive=True)

    def evaluate(self, array: Array) -> Array:
        """Return an array that is cheap to read repeatedly."""
        return self.copy(array) if array.depth else array

    @contextmanager
    def iterate(self, shape: Shape) -> Iterator[list[ir.Value]]:
        with ExitStack() as loops:
            yield [INDEX(0) if length == 1 else loops.enter_context(self.count_to(INDEX(length))) for length in shape]

    @contextmanager
    def repeat_while(self, emit_condition: Callable[[], ir.Value]) -> Iterator[None]:
        header, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(header)
        self.position_at_end(header)
        self.cbranch(emit_condition(), body, end)
        self.position_at_end(body)
        yield
        self.branch(header)
        self.position_at_end(end)

    @contextmanager
    def count_to(self, length: ir.Value) -> Iterator[ir.Value]:
        self.store(INDEX(0), counter := self._prologue.alloca(INDEX))
        with self.repeat_while(lambda: self.icmp_signed("<", self.load(counter), length)):
            yield (index := self.load(counter))
            self.store(self.add(index, INDEX(1)), counter)

    def _locate(self, array: Array, index: Index) -> ir.Value:
        pointer = self.bitcast(array.pointer, get_storage_type(array.dtype).as_pointer())
        for axis, length in enumerate(array.shape):
            if length != 1:
                stride = math.prod(array.shape[axis + 1 :])
                offset = index[axis] if stride == 1 else self.mul(index[axis], INDEX(stride), flags=["nsw"])
                pointer = self.gep(pointer, [offset], inbounds=True)
        return pointer

    def _declare(self, name: str, result_type: ir.Type, operand_types: list[ir.Type]) -> ir.Function:
        declared = self.module.globals.get(name)
        return declared or ir.Function(self.module, ir.FunctionType(result_type, operand_types), name)
