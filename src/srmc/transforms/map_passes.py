"""The passes of a `TriangularMap` over one position, as `NativeFunction`s.

Their closure holds the function, the dimension d, the address of each array of the map, of its blocks and of its basis,
a flag, and the number of blocks. The addresses of a missing basis are 0. The forward pass writes a row:
the log determinant, x, the values, and `SAVED_COUNT` numbers for each coordinate. The backward pass reads that row,
with cotangents in its first two parts.
"""

import math

import numpy as np

from srmc.codegen.arrays import WORD_BYTE_COUNT
from srmc.native.intrinsics import (
    allocate_floats,
    call_closure,
    compile_function,
    compile_inline,
    compile_symbol,
    dot,
    fill_floats,
    get_array_address,
    log,
    read_word,
    view_floats,
    view_words,
)
from srmc.transforms.conditionals import (
    MAX_VALUE,
    clip,
    compute_conditionals,
    compute_exponential,
    get_slopes,
    pull_back_forms,
)
from srmc.transforms.tables import FREE_ROW, LOG_SD_ROW, MEAN_ROW, SD_ROW, T_ROW, TABLE_SIZE, Y_ROW, view_table
from srmc.transforms.tails import apply_tails, get_tails, invert_tails
from srmc.transforms.triangular import FORM_COUNT

SAVED_COUNT = 8
TAIL_SLOPE_ROW, LOG_SLOPE_DERIVATIVE_ROW = FREE_ROW, FREE_ROW + 1
# In the closure.
BLOCKS_INDEX, RUNS_INDEX, COEFFICIENTS_INDEX, MATRIX_INDEX, INVERSE_INDEX, LOG_DETERMINANT_INDEX = range(6, 12)
FLAG_INDEX, BLOCK_COUNT_INDEX = 12, 13
BLOCK_SIZE, RUN_SIZE = 3, 5  # In words.
AS_STORED, TRANSPOSED = False, True
NEWTON_TOLERANCE = 1e-8  # The next step would be its square.


def count_row_entries(dimension: int) -> int:
    return 2 + (3 + SAVED_COUNT) * dimension


_count_row_entries = compile_inline(count_row_entries)


@compile_inline
def _view_map(closure: int) -> tuple:
    _, dimension, center, scale, rates, order = view_words(closure, BLOCKS_INDEX)
    vectors = view_floats(center, dimension), view_floats(scale, dimension), view_floats(rates, dimension)
    return dimension, *vectors, view_words(order, dimension)


@compile_inline
def _read_block(closure: int, block: int) -> tuple[int, int, int, int, int]:
    """Return its first node, its number of lanes, its first run, the one after its last, and its lanes with tails."""
    words = view_words(read_word(closure, BLOCKS_INDEX) + WORD_BYTE_COUNT * BLOCK_SIZE * block, 2 * BLOCK_SIZE)
    return words[0], words[BLOCK_SIZE] - words[0], words[1], words[BLOCK_SIZE + 1], words[2]


@compile_inline
def _read_run(closure: int, run: int, address: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return its entries in the table at `address`, its coefficients, and the indices of its two values."""
    words = view_words(read_word(closure, RUNS_INDEX) + WORD_BYTE_COUNT * RUN_SIZE * run, RUN_SIZE)
    coefficients = view_floats(read_word(closure, COEFFICIENTS_INDEX) + WORD_BYTE_COUNT * words[1], words[2])
    return view_floats(address + WORD_BYTE_COUNT * words[0], words[2]), coefficients, words[3], words[4]


@compile_symbol("void(int64, int64, int64, int64)")
def _evaluate_block(closure: int, block: int, values_address: int, address: int) -> None:
    """Write its forms and its conditionals to the table at `address`."""
    table, (_, lane_count, first_run, stop_run, _) = view_table(address), _read_block(closure, block)
    values = view_floats(values_address, 1 + 2 * read_word(closure, 1))
    for lane in range(lane_count):
        for form in range(FORM_COUNT):
            table[form, lane] = 0
    for run in range(first_run, stop_run):
        forms, coefficients, left, right = _read_run(closure, run, address)
        product = values[left] * values[right]
        for lane in range(len(forms)):
            forms[lane] += coefficients[lane] * product
    compute_conditionals(address, lane_count)


@compile_inline
def _store_value(values: np.ndarray, rates: np.ndarray, index: int, value: float) -> None:
    values[1 + index] = clip(value, MAX_VALUE)
    values[1 + len(rates) + index] = compute_exponential(value, rates[index]) if rates[index] else 0.0


@compile_symbol("void(int64, int64, int64, boolean)")
def _apply_basis(address: int, vector_address: int, size: int, is_transposed: bool) -> None:
    """Multiply in place by the matrix at `address`, if there is one. Both products read it by rows."""
    if not address:
        return
    vector, product = view_floats(vector_address, size), np.empty(size)
    fill_floats(get_array_address(product), size, 0.0)
    for index in range(size):
        row, total, factor = view_floats(address + WORD_BYTE_COUNT * size * index, size), 0.0, vector[index]
        if is_transposed:
            for column in range(size):
                product[column] += factor * row[column]
        else:
            for column in range(size):
                total += row[column] * vector[column]
            product[index] = total
    for index in range(size):
        vector[index] = product[index]


@compile_function()
def run_forward(closure: int, position: int, output: int) -> None:
    dimension, center, scale, rates, order = _view_map(closure)
    w, row = view_floats(position, dimension), view_floats(output, _count_row_entries(dimension))
    values, saved = row[1 + dimension :], row[2 + 3 * dimension :]
    address = allocate_floats(TABLE_SIZE)
    values[0], log_determinant, table = 1.0, 0.0, view_table(address)
    for block in range(read_word(closure, BLOCK_COUNT_INDEX)):
        first_node, lane_count, _, _, tail_count = _read_block(closure, block)
        _evaluate_block(closure, block, get_array_address(values), address)
        for lane in range(lane_count):
            index = order[first_node + lane]
            table[Y_ROW, lane] = (w[index] - center[index]) / scale[index]
            table[TAIL_SLOPE_ROW, lane], table[LOG_SLOPE_DERIVATIVE_ROW, lane] = 1, 0
        for lane in range(tail_count):
            y, slope, derivative = apply_tails(table[Y_ROW, lane], get_tails(address, lane))
            table[Y_ROW, lane], table[TAIL_SLOPE_ROW, lane], table[LOG_SLOPE_DERIVATIVE_ROW, lane] = (
                y,
                slope,
                derivative,
            )
        for lane in range(tail_count):
            table[LOG_SD_ROW, lane] += log(table[TAIL_SLOPE_ROW, lane])
        for lane in range(lane_count):
            index, first, sd = order[first_node + lane], SAVED_COUNT * (first_node + lane), table[SD_ROW, lane]
            offset, slopes = sd * table[Y_ROW, lane], get_slopes(address, lane)
            log_determinant += table[LOG_SD_ROW, lane]
            row[1 + index] = value = table[MEAN_ROW, lane] + offset
            _store_value(values, rates, index, value)
            saved[first], saved[first + 1] = offset, sd * table[TAIL_SLOPE_ROW, lane]
            saved[first + 2] = table[LOG_SLOPE_DERIVATIVE_ROW, lane]
            saved[first + 3], saved[first + 4], saved[first + 5], saved[first + 6], saved[first + 7] = slopes
    _apply_basis(read_word(closure, MATRIX_INDEX), output + WORD_BYTE_COUNT, dimension, AS_STORED)
    for index in range(dimension):
        row[1 + index] = center[index] + scale[index] * row[1 + index]
    basis_term = read_word(closure, LOG_DETERMINANT_INDEX)
    row[0] = log_determinant + (view_floats(basis_term, 1)[0] if basis_term else 0.0)


@compile_function()
def run_backward(closure: int, cotangent_row: int, output: int) -> None:
    """Pull the score in x back to w. If the flag is set, push the score in w forward to x."""
    dimension, _, scale, rates, order = _view_map(closure)
    row, result = view_floats(cotangent_row, _count_row_entries(dimension)), view_floats(output, dimension)
    weight, values, saved = row[0], row[1 + dimension :], row[2 + 3 * dimension :]
    is_inverse = read_word(closure, FLAG_INDEX)
    for index in range(dimension):
        result[index] = row[1 + index] * scale[index]
    if not is_inverse:
        _apply_basis(read_word(closure, MATRIX_INDEX), output, dimension, TRANSPOSED)
    cotangents, address = np.empty(1 + 2 * dimension), allocate_floats(TABLE_SIZE)
    fill_floats(get_array_address(cotangents), len(cotangents), 0.0)
    for block in range(read_word(closure, BLOCK_COUNT_INDEX) - 1, -1, -1):
        first_node, lane_count, first_run, stop_run, _ = _read_block(closure, block)
        for lane in range(lane_count):
            index, first = order[first_node + lane], SAVED_COUNT * (first_node + lane)
            offset, slope, log_slope_term = saved[first], saved[first + 1], weight * saved[first + 2]
            exponential, given = 1 + dimension + index, result[index]
            of_children = cotangents[1 + index] + cotangents[exponential] * (1 + rates[index] * values[exponential])
            total = (given - log_slope_term) / slope if is_inverse else given + of_children
            result[index] = total - of_children if is_inverse else total * slope + log_slope_term
            slopes = saved[first + 3], saved[first + 4], saved[first + 5], saved[first + 6], saved[first + 7]
            pull_back_forms(slopes, total, total * offset + weight, address, lane)
        for run in range(first_run, stop_run):
            forms, coefficients, left, right = _read_run(closure, run, address)
            if left or right:
                factor = dot(forms, coefficients)
                cotangents[left] += factor * values[right]
                cotangents[right] += factor * values[left]
    if is_inverse:
        _apply_basis(read_word(closure, INVERSE_INDEX), output, dimension, TRANSPOSED)
    for index in range(dimension):
        result[index] /= scale[index]


@compile_function()
def run_inverse(closure: int, position: int, output: int) -> None:
    dimension, center, scale, rates, order = _view_map(closure)
    x, w = view_floats(position, dimension), view_floats(output, dimension)
    address = allocate_floats(TABLE_SIZE)
    values, table = np.empty(1 + 2 * dimension), view_table(address)
    values[0] = 1.0
    for index in range(dimension):
        w[index] = (x[index] - center[index]) / scale[index]
    _apply_basis(read_word(closure, INVERSE_INDEX), output, dimension, AS_STORED)
    for block in range(read_word(closure, BLOCK_COUNT_INDEX)):
        first_node, lane_count, _, _, tail_count = _read_block(closure, block)
        _evaluate_block(closure, block, get_array_address(values), address)
        for lane in range(lane_count):
            index = order[first_node + lane]
            _store_value(values, rates, index, w[index])
            table[Y_ROW, lane] = (w[index] - table[MEAN_ROW, lane]) / table[SD_ROW, lane]
        invert_tails(address, tail_count, NEWTON_TOLERANCE)
        for lane in range(lane_count):
            index, z = (
                order[first_node + lane],
                math.sinh(table[T_ROW, lane]) if lane < tail_count else table[Y_ROW, lane],
            )
            w[index] = center[index] + scale[index] * z


@compile_function()
def run_log_density(closure: int, position: int, output: int) -> None:
    """A native log density in w. This closure holds d and the closures of both passes and of the density in x."""
    _, dimension, forward, backward, log_density = view_words(closure, 5)
    row, result = np.empty(_count_row_entries(dimension)), view_floats(output, 1 + dimension)
    address = get_array_address(row)
    call_closure(forward, position, address)
    call_closure(log_density, address + WORD_BYTE_COUNT, output)
    if math.isfinite(result[0]):
        log_determinant, row[0] = row[0], 1.0
        for index in range(1, 1 + dimension):
            row[index] = result[index]
        call_closure(backward, address, output + WORD_BYTE_COUNT)
        result[0] += log_determinant * row[0]  # The last use of `row`, after which Numba frees it.
