import numpy as np
import pandas
import pytest

import srmc
from srmc.targets.data import Data


def build_data(data, dtype="float64"):
    return Data.from_tree(data, np.dtype(dtype))


def test_arrays_and_floats_are_traced_and_other_leaves_are_static():
    data = build_data({"n": 3, "name": "a", "on": True, "sd": 2.0, "y": [1.0, 2.0], "nested": {"g": np.arange(2)}})
    assert list(data.traced) == ["sd", "y", "nested.g"]
    rebuilt = data.rebuild(["first", "second", "third"])
    assert rebuilt == {"n": 3, "name": "a", "on": True, "sd": "first", "y": "second", "nested": {"g": "third"}}


@pytest.mark.parametrize("bit_count", [32, 64])
def test_numeric_arrays_get_the_bit_width_of_the_dtype(bit_count):
    data = build_data(
        {"f": np.ones(2, "float16"), "u": np.ones(2, "uint8"), "b": np.ones(2, bool)}, f"float{bit_count}"
    )
    assert [array.dtype.name for array in data.traced.values()] == [f"float{bit_count}", f"int{bit_count}", "bool"]


def test_a_data_frame_becomes_a_dict_of_columns():
    data = build_data(pandas.DataFrame({"y": [1.5, 2.5], "label": ["a", "b"]}))
    assert data.traced["y"].tolist() == [1.5, 2.5]
    assert list(data.static) == ["label"]


def test_the_first_nan_is_located():
    assert "y[1, 0]" in build_data({"x": [1.0], "y": [[1.0], [np.nan]]}).describe_nan_data()
    assert build_data({"x": [1.0]}).describe_nan_data() == ""


@pytest.mark.parametrize(
    ("y", "dtype", "message"),
    [
        (np.ma.masked_equal([1.0, 9.0], 9), "float64", r"masked at y\[1\]"),
        ([[1.0], [1.0, 2.0]], "float64", "rows of y"),
        ([1, 2**70], "float64", r"y\[1\] overflows"),
        (np.array([2**40]), "float32", r"y\[0\] overflows"),
    ],
)
def test_invalid_data_raises_input_error(y, dtype, message):
    with pytest.raises(srmc.InputError, match=message):
        build_data({"y": y}, dtype)
