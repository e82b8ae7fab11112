"""The mean and sd of one coordinate of a `TriangularMap`, from its forms. With weight = sigmoid(SWITCH),

    log sd = LOG_SD + EXPONENT · softplus(SWITCH)
    mean = MEAN + weight · CONTRAST + sqrt(weight · (1 - weight)) · exp(LOG_GAIN) · BUMP

An exponent of -1/2 adds two precisions, as for an effect with a prior and data, and +1/2 adds two variances, as for a
population mean. The contrast then shrinks a centered effect exactly, and the bump a non-centered one.
"""

import math

from srmc.native.intrinsics import compile_inline, compile_symbol, exp, log
from srmc.transforms.tables import LOG_SD_ROW, MEAN_ROW, SD_ROW, SLOPE_ROW, SOFTPLUS_ROW, view_table
from srmc.transforms.triangular import BUMP, CONTRAST, EXPONENT, LOG_GAIN, LOG_SD, MEAN, SWITCH

MAX_LOG_FACTOR, MAX_VALUE = 60.0, 1e30  # They keep the map finite far from the draws. It remains a bijection.
DECAY_ROW, GAIN_ROW = MEAN_ROW, SD_ROW  # Intermediate results, which the mean and the sd then replace.

# The derivatives of the mean with respect to SWITCH, LOG_GAIN, CONTRAST and BUMP, and of the log sd to SWITCH.
Slopes = tuple[float, float, float, float, float]


@compile_inline
def clip(value: float, bound: float) -> float:
    return bound if value > bound else -bound if value < -bound else value


@compile_inline
def compute_exponential(value: float, rate: float) -> float:
    return (math.exp(clip(rate * value, MAX_LOG_FACTOR)) - 1) / rate


@compile_symbol("void(int64, int64)")
def compute_conditionals(address: int, lane_count: int) -> None:
    """From the forms in a table, write the mean, the sd, its log, the softplus and the slopes."""
    table, has_switch = view_table(address), False
    for lane in range(lane_count):
        has_switch |= (table[SWITCH, lane] != 0) | (table[LOG_GAIN, lane] != 0)
        table[DECAY_ROW, lane], table[GAIN_ROW, lane], table[SOFTPLUS_ROW, lane] = 1.0, 1.0, math.log(2)
    # The processor overlaps the iterations only of a short loop.
    for lane in range(lane_count * has_switch):
        table[DECAY_ROW, lane] = exp(-abs(table[SWITCH, lane]) / 2)
        table[GAIN_ROW, lane] = exp(clip(table[LOG_GAIN, lane], MAX_LOG_FACTOR))
    for lane in range(lane_count * has_switch):
        switch = table[SWITCH, lane]
        table[SOFTPLUS_ROW, lane] = (switch if switch > 0 else 0.0) + log(1 + table[DECAY_ROW, lane] ** 2)
    for lane in range(lane_count):
        decay, contrast, exponent = table[DECAY_ROW, lane], table[CONTRAST, lane], table[EXPONENT, lane]
        larger_weight = 1 / (1 + decay * decay)
        root = decay * larger_weight
        weight, gate = larger_weight if table[SWITCH, lane] > 0 else decay * root, root * table[GAIN_ROW, lane]
        bump, log_sd = gate * table[BUMP, lane], table[LOG_SD, lane] + exponent * table[SOFTPLUS_ROW, lane]
        table[LOG_SD_ROW, lane] = clip(log_sd, MAX_LOG_FACTOR)
        table[MEAN_ROW, lane] = table[MEAN, lane] + weight * contrast + bump
        table[SD_ROW, lane] = exp(table[LOG_SD_ROW, lane])
        table[SLOPE_ROW, lane], table[SLOPE_ROW + 1, lane] = root * root * contrast + (0.5 - weight) * bump, bump
        table[SLOPE_ROW + 2, lane], table[SLOPE_ROW + 3, lane] = weight, gate
        table[SLOPE_ROW + 4, lane] = exponent * weight


@compile_inline
def get_slopes(address: int, lane: int) -> Slopes:
    table, row = view_table(address), SLOPE_ROW
    return table[row, lane], table[row + 1, lane], table[row + 2, lane], table[row + 3, lane], table[row + 4, lane]


@compile_inline
def pull_back_forms(slopes: Slopes, mean_cotangent: float, log_sd_cotangent: float, address: int, lane: int) -> None:
    """In a table, replace each form that may depend on a parent by its cotangent."""
    table = view_table(address)
    table[LOG_SD, lane], table[MEAN, lane] = log_sd_cotangent, mean_cotangent
    table[SWITCH, lane] = mean_cotangent * slopes[0] + log_sd_cotangent * slopes[4]
    table[LOG_GAIN, lane] = mean_cotangent * slopes[1]
    table[CONTRAST, lane], table[BUMP, lane] = mean_cotangent * slopes[2], mean_cotangent * slopes[3]
