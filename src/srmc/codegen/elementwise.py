"""StableHLO's elementwise operations on one element."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from srmc.codegen.arrays import ArrayBuilder, get_element_type
from srmc.codegen.transcendental import DEFINITIONS, emit_transcendental

# Methods of the builder, by the kind of the operands' dtype. A boolean counts as unsigned.
_INTEGER_METHODS = {"add": "add", "subtract": "sub", "multiply": "mul", "negate": "neg"}
_INTEGER_METHODS |= {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_FLOAT_METHODS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "negate": "fneg"}
_FLOAT_METHODS |= {"divide": "fdiv", "remainder": "frem"}
_FLOAT_INTRINSICS = {"abs": "fabs", "exponential": "exp", "power": "pow", "sine": "sin", "fma": "fmuladd"}
_FLOAT_INTRINSICS |= {"cosine": "cos", "round_nearest_even": "rint", "round_nearest_afz": "round"}
_FLOAT_INTRINSICS |= {name: name for name in ("ceil", "exp2", "floor", "log", "sqrt")}
_C_FUNCTIONS = {"log_plus_one": "log1p", "exponential_minus_one": "expm1"}
_C_FUNCTIONS |= {name: name for name in ("atan2", "cbrt", "tan", "tanh")}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def emit_element(
    builder: ArrayBuilder, name: str, dtypes: tuple[np.dtype, np.dtype], operands: Sequence[ir.Value]
) -> ir.Value:
    """`name` is an operation's, or the direction of a comparison. `dtypes` are its last operand's and its result's."""
    dtype, result_dtype = dtypes
    if name in _COMPARISONS:
        return _compare(builder, _COMPARISONS[name], dtype, *operands)
    match name:
        case "select":
            return builder.select(*operands)
        case "convert":
            return _convert(builder, dtype, result_dtype, *operands)
        case "bitcast_convert" if dtype.itemsize == result_dtype.itemsize:
            return builder.bitcast(*operands, get_element_type(result_dtype))
        case "clamp":
            return emit_element(
                builder, "minimum", dtypes, [emit_element(builder, "maximum", dtypes, operands[:2]), operands[2]]
            )
        case "sign":  # Zero and NaN are unchanged.
            result, zero = operands[0], operands[0].type(0)
            for operator, sign in ("<", -1), (">", 1):
                result = builder.select(_compare(builder, operator, dtype, operands[0], zero), zero.type(sign), result)
            return result
        case "maximum" | "minimum":  # Either NaN propagates.
            is_first = _compare(builder, ">" if name == "maximum" else "<", dtype, *operands)
            is_nan = _compare(builder, "!=", dtype, operands[0], operands[0])
            return builder.select(builder.or_(is_first, is_nan), *operands)
    emit = _emit_float_operation if dtype.kind == "f" else _emit_integer_operation
    if (result := emit(builder, name, dtype, operands)) is None:
        raise NotImplementedError(f"stablehlo.{name} of {dtype} has no translation to LLVM.")
    return result


def _emit_float_operation(
    builder: ArrayBuilder, name: str, dtype: np.dtype, operands: Sequence[ir.Value]
) -> ir.Value | None:
    float_type, emit = operands[0].type, partial(_emit_float_operation, builder, dtype=dtype, operands=operands)
    if name in _FLOAT_METHODS:
        return getattr(builder, _FLOAT_METHODS[name])(*operands, flags=["contract"])
    if f"{name}.{dtype}" in DEFINITIONS:
        return emit_transcendental(builder, f"{name}.{dtype}", *operands)
    if name in _FLOAT_INTRINSICS:
        return builder.call_external(
            f"llvm.{_FLOAT_INTRINSICS[name]}.{float_type.intrinsic_name}", float_type, operands
        )
    if name in _C_FUNCTIONS:
        return builder.call_external(_C_FUNCTIONS[name] + "f" * (dtype == np.float32), float_type, operands)
    if name == "rsqrt":
        return builder.fdiv(float_type(1), emit("sqrt"))
    return builder.fcmp_ordered("<", emit("abs"), float_type(np.inf)) if name == "is_finite" else None


def _emit_integer_operation(
    builder: ArrayBuilder, name: str, dtype: np.dtype, operands: Sequence[ir.Value]
) -> ir.Value | None:
    """Where LLVM leaves a result undefined, it is XLA's."""
    if name in _INTEGER_METHODS and not (name == "add" and dtype.kind == "b"):
        return getattr(builder, _INTEGER_METHODS[name])(*operands)
    first, last, integer = operands[0], operands[-1], operands[0].type
    if name == "abs":
        return builder.select(_compare(builder, "<", dtype, first, integer(0)), builder.neg(first), first)
    if name in ("divide", "remainder"):  # The processor traps on a divisor of 0, and may on -1.
        is_zero, is_minus_one = (builder.icmp_signed("==", last, integer(value)) for value in (0, -1))
        divisor = builder.select(builder.or_(is_zero, is_minus_one) if dtype.kind == "i" else is_zero, integer(1), last)
        quotient = (builder.sdiv if dtype.kind == "i" else builder.udiv)(first, divisor)
        quotient = builder.select(is_minus_one, builder.neg(first), quotient) if dtype.kind == "i" else quotient
        quotient = builder.select(is_zero, integer(-1), quotient)
        return quotient if name == "divide" else builder.sub(first, builder.mul(quotient, last))
    if not name.startswith("shift"):
        return None
    is_in_range = builder.icmp_unsigned("<", last, integer(integer.width))
    if name == "shift_right_arithmetic":
        return builder.ashr(first, builder.select(is_in_range, last, integer(integer.width - 1)))
    return builder.select(is_in_range, (builder.shl if name == "shift_left" else builder.lshr)(first, last), integer(0))


def _compare(builder: ArrayBuilder, operator: str, dtype: np.dtype, first: ir.Value, second: ir.Value) -> ir.Value:
    if dtype.kind == "f":
        return (builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered)(operator, first, second)
    return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(operator, first, second)


def _convert(builder: ArrayBuilder, source: np.dtype, target: np.dtype, operand: ir.Value) -> ir.Value:
    result_type, is_wider = get_element_type(target), target.itemsize > source.itemsize or source.kind == "b"
    if target.kind == "b":
        return _compare(builder, "!=", source, operand, operand.type(0))
    if source.kind == "f" and target.kind != "f":  # It saturates, and NaN gives 0.
        name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.{result_type}.{operand.type.intrinsic_name}"
        return builder.call_external(name, result_type, [operand])
    if source.kind == "f":
        return (builder.fpext if is_wider else builder.fptrunc)(operand, result_type)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(operand, result_type)
    extend = builder.sext if source.kind == "i" else builder.zext
    return (extend if is_wider else builder.trunc)(operand, result_type)
