"""The scratch memory of a map's machine code. Its columns, or lanes, are coordinates in a pass and points in a fit.

Its shape is a constant and it is passed by address, so LLVM can prove that its rows are disjoint, and vectorize a loop
over the lanes. The first rows are the forms.
"""

import numpy as np

from srmc.native.intrinsics import compile_inline, view_matrix
from srmc.transforms.triangular import FORM_COUNT, LANE_COUNT

# `conditionals` writes the first nine, and `tails` the last three.
MEAN_ROW, LOG_SD_ROW, SD_ROW, SOFTPLUS_ROW = range(FORM_COUNT, SLOPE_ROW := FORM_COUNT + 4)
Y_ROW, T_ROW, LEFT_TERM_ROW, RIGHT_TERM_ROW = range(SLOPE_ROW + 5, FREE_ROW := SLOPE_ROW + 9)
ROW_COUNT = FREE_ROW + 7  # Each user of a table names those from `FREE_ROW` on.
TABLE_SIZE = ROW_COUNT * LANE_COUNT


@compile_inline
def view_table(address: int) -> np.ndarray:
    return view_matrix(address, ROW_COUNT, LANE_COUNT)
