"""exp, log and log1p in float64, to about 2 ulps. LLVM can vectorize a loop over these, but not over calls to C."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from srmc.codegen.arrays import DOUBLE, INDEX, ArrayBuilder

MANTISSA_BIT_COUNT, EXPONENT_BIAS = 52, 1023
ROUNDING_OFFSET = 1.5 * 2.0**MANTISSA_BIT_COUNT  # Adding it rounds to an integer, which the low bits then hold.
LOG_TWO_HIGH, LOG_TWO_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first times an exponent is exact.
MAX_EXPONENT = 750.0  # Beyond it, exp is 0 or inf.
SUBNORMAL_SHIFT = 54
# Taylor coefficients, the highest first: of exp(r) for |r| < log(2) / 2, and of atanh(s) / s in s² for |s| < 0.172.
EXP_SERIES = [1 / math.factorial(degree) for degree in range(13, -1, -1)]
ATANH_SERIES = [1 / degree for degree in range(21, 0, -2)]


def emit_transcendental(builder: ir.IRBuilder, name: str, x: ir.Value) -> ir.Value:
    """Call the function of this name in `DEFINITIONS`, which the module gains on first use."""
    if (function := builder.module.globals.get(name)) is None:
        function = ir.Function(builder.module, ir.FunctionType(DOUBLE, [DOUBLE]), name)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        body = ArrayBuilder(function)
        body.finish(DEFINITIONS[name](body, *function.args))
    return builder.call(function, [x])


def _emit_exp(builder: ArrayBuilder, x: ir.Value) -> ir.Value:
    """exp(r) 2^n. The power is applied in two halves, so that a result may overflow or be subnormal."""
    multiply_add = partial(_multiply_add, builder)
    for operator, bound in (">", MAX_EXPONENT), ("<", -MAX_EXPONENT):
        x = builder.select(builder.fcmp_ordered(operator, x, DOUBLE(bound)), DOUBLE(bound), x)
    n = builder.fsub(multiply_add(x, 1 / math.log(2), ROUNDING_OFFSET), DOUBLE(ROUNDING_OFFSET))
    result = _evaluate_polynomial(builder, EXP_SERIES, multiply_add(n, -LOG_TWO_LOW, multiply_add(n, -LOG_TWO_HIGH, x)))
    first = multiply_add(n, 0.5, ROUNDING_OFFSET)
    for half in (
        first,
        builder.fadd(builder.fsub(n, builder.fsub(first, DOUBLE(ROUNDING_OFFSET))), DOUBLE(ROUNDING_OFFSET)),
    ):
        exponent = builder.add(builder.bitcast(half, INDEX), INDEX(EXPONENT_BIAS))
        result = builder.fmul(result, builder.bitcast(builder.shl(exponent, INDEX(MANTISSA_BIT_COUNT)), DOUBLE))
    return result


def _emit_log(builder: ArrayBuilder, x: ir.Value) -> ir.Value:
    """For x = m 2^n with m between √½ and √2, log(m) = 2 atanh((m - 1) / (m + 1))."""
    is_subnormal = builder.fcmp_ordered("<", x, DOUBLE(float(np.finfo(float).tiny)))
    bits = builder.bitcast(builder.select(is_subnormal, builder.fmul(x, DOUBLE(2.0**SUBNORMAL_SHIFT)), x), INDEX)
    offset = builder.sub(bits, builder.bitcast(DOUBLE(math.sqrt(0.5)), INDEX))
    m = builder.bitcast(builder.sub(bits, builder.and_(offset, INDEX(-(2**MANTISSA_BIT_COUNT)))), DOUBLE)
    n = builder.sitofp(builder.trunc(builder.ashr(offset, INDEX(MANTISSA_BIT_COUNT)), ir.IntType(32)), DOUBLE)
    n = builder.fsub(n, builder.select(is_subnormal, DOUBLE(SUBNORMAL_SHIFT), DOUBLE(0)))
    s = builder.fdiv(builder.fsub(m, DOUBLE(1)), builder.fadd(m, DOUBLE(1)))
    result = builder.fmul(builder.fadd(s, s), _evaluate_polynomial(builder, ATANH_SERIES, builder.fmul(s, s)))
    result = _multiply_add(builder, n, LOG_TWO_HIGH, _multiply_add(builder, n, LOG_TWO_LOW, result))
    result = builder.select(builder.fcmp_ordered("<", x, DOUBLE(math.inf)), result, x)
    at_most_zero = builder.select(builder.fcmp_ordered("==", x, DOUBLE(0)), DOUBLE(-math.inf), DOUBLE(math.nan))
    return builder.select(builder.fcmp_ordered("<=", x, DOUBLE(0)), at_most_zero, result)


def _emit_log1p(builder: ArrayBuilder, x: ir.Value) -> ir.Value:
    """A first-order term corrects the rounding of 1 + x."""
    total = builder.fadd(x, DOUBLE(1))
    correction = builder.fdiv(builder.fsub(x, builder.fsub(total, DOUBLE(1))), total)
    correction = builder.select(builder.fcmp_ordered("ord", correction, correction), correction, DOUBLE(0))
    return builder.fadd(emit_transcendental(builder, "log.float64", total), correction)


def _multiply_add(builder: ArrayBuilder, *operands: ir.Value | float) -> ir.Value:
    values = [DOUBLE(operand) if isinstance(operand, float) else operand for operand in operands]
    return builder.call_external("llvm.fmuladd.f64", DOUBLE, values)


def _evaluate_polynomial(builder: ArrayBuilder, coefficients: list[float], x: ir.Value) -> ir.Value:
    """Horner's rule in x², with a dependency chain for each parity, which halves the latency."""
    square, (*higher, constant) = builder.fmul(x, x), coefficients
    even, odd = (
        reduce(lambda total, each: _multiply_add(builder, total, square, each), higher[::-1][parity::2][::-1])
        for parity in (0, 1)
    )
    return _multiply_add(builder, _multiply_add(builder, odd, x, even), x, constant)


DEFINITIONS: dict[str, Callable[[ArrayBuilder, ir.Value], ir.Value]] = {
    "exponential.float64": _emit_exp,
    "log.float64": _emit_log,
    "log_plus_one.float64": _emit_log1p,
}
