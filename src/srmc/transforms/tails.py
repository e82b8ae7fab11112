"""A map of one coordinate that gives each tail its own power.

    y = (exp(skew) · expm1(right · t) / right - exp(-skew) · expm1(-left · t) / left) / 2, where t = asinh(z)

A power of 2 turns a normal tail into an exponential one, as the log of a scale has. The skew sets where it begins.
"""

import math

from srmc.native.intrinsics import compile_inline, compile_symbol, exp, log
from srmc.transforms.conditionals import clip
from srmc.transforms.tables import LEFT_TERM_ROW, RIGHT_TERM_ROW, T_ROW, Y_ROW, view_table
from srmc.transforms.triangular import LEFT_POWER, RIGHT_POWER, SKEW

MIN_POWER, MAX_POWER = 0.6, 4.0  # Empirical: a lower power leaves a heavy tail in z, in which a chain can get lost.
MAX_NEWTON_STEP_COUNT, MAX_NEWTON_STEP = 50, 0.7  # A longer step could overshoot far up an exponential.

Tails = tuple[float, float, float]  # The powers, and exp(skew).


@compile_inline
def get_tails(address: int, lane: int) -> Tails:
    """From the forms in a table, which hold the excess of each power over 1."""
    table = view_table(address)
    return _to_power(table[LEFT_POWER, lane]), _to_power(table[RIGHT_POWER, lane]), exp(table[SKEW, lane])


@compile_inline
def _to_power(excess: float) -> float:
    return MIN_POWER if 1 + excess < MIN_POWER else MAX_POWER if 1 + excess > MAX_POWER else 1 + excess


@compile_inline
def has_tails(tails: Tails) -> bool:
    return tails[0] != 1 or tails[1] != 1 or tails[2] != 1


@compile_inline
def _compute_asinh(z: float) -> float:
    """It is faster than the library's, and as accurate in absolute terms."""
    return math.copysign(log(abs(z) + math.sqrt(1 + z * z)), z)


@compile_inline
def _expand_tails(t: float, tails: Tails) -> tuple[float, float, float]:
    """Return y, and the left and the right term of its derivative with respect to t."""
    left, right, ratio = tails
    left_term, right_term = exp(-left * t) / (2 * ratio), exp(right * t) * ratio / 2
    return (right_term - ratio / 2) / right - (left_term - 0.5 / ratio) / left, left_term, right_term


@compile_inline
def apply_tails(z: float, tails: Tails) -> tuple[float, float, float]:
    """Return y, its derivative, and the derivative of the log of that."""
    y, left_term, right_term = _expand_tails(_compute_asinh(z), tails)
    first, sech = left_term + right_term, 1 / math.sqrt(1 + z * z)
    return y, first * sech, ((tails[1] * right_term - tails[0] * left_term) / first - z * sech) * sech


@compile_symbol("void(int64, int64, float64)")
def invert_tails(address: int, lane_count: int, tolerance: float) -> None:
    """From y in a table, write t and both terms there. Newton's method stops after a step below `tolerance`."""
    table = view_table(address)
    for lane in range(lane_count):
        y, (left, right, ratio) = table[Y_ROW, lane], get_tails(address, lane)
        power, factor = (right, ratio) if y > 0 else (left, 1 / ratio)
        table[T_ROW, lane] = _compute_asinh(power * y / factor) / power  # It is exact far in either tail.
    for _ in range(MAX_NEWTON_STEP_COUNT):
        long_step_count = 0
        for lane in range(lane_count):
            tails = get_tails(address, lane)
            value, left_term, right_term = _expand_tails(table[T_ROW, lane], tails)
            step = clip((table[Y_ROW, lane] - value) / (left_term + right_term), MAX_NEWTON_STEP)
            table[T_ROW, lane] += step
            table[LEFT_TERM_ROW, lane] = left_term * (1 - tails[0] * step)
            table[RIGHT_TERM_ROW, lane] = right_term * (1 + tails[1] * step)
            long_step_count += abs(step) > tolerance
        if not long_step_count:
            break
