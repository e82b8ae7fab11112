import csv

import numpy as np
import pytest

from srmc.cli.csv_output import write_csv
from srmc.data_files import read_data


def test_the_output_has_the_expected_bytes(tmp_path):
    columns = {"σ": np.array([0.1, -np.inf]), "z[0,1]": np.array([-1, 2]), "ok": np.array([True, False])}
    write_csv(tmp_path / "t.csv", columns)
    assert (tmp_path / "t.csv").read_bytes() == '\ufeff"σ","z[0,1]","ok"\r\n0.1,-1,1\r\n-inf,2,0\r\n'.encode()


def test_numbers_round_trip_exactly(tmp_path):
    rng = np.random.default_rng(0)
    integers = rng.integers(-(2**63), 2**63, 40_000)
    columns = {"int": integers, "double": integers.view(np.float64), "single": rng.standard_normal(40_000, np.float32)}
    write_csv(tmp_path / "t.csv", columns)
    for name, column in read_data(tmp_path / "t.csv").items():
        np.testing.assert_array_equal(column, columns[name])


@pytest.mark.parametrize("name", ["=cmd()", "+a", "-a", "@a", "\t=a", "'=a"])
def test_formulas_are_escaped(tmp_path, name):
    write_csv(tmp_path / "t.csv", {name: np.array([name])})
    with open(tmp_path / "t.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["'" + name]] * 2


@pytest.mark.parametrize("columns", [{}, {"a": np.ones(2), "b": np.ones(3)}, {"a": np.ones((2, 2))}])
def test_invalid_shapes_are_rejected(tmp_path, columns):
    with pytest.raises(ValueError, match="1-D columns"):
        write_csv(tmp_path / "t.csv", columns)


def test_a_full_disk_leaves_no_file(tmp_path, limit_file_size):
    with pytest.raises(OSError, match="Cannot write"), limit_file_size(100):
        write_csv(tmp_path / "t.csv", {"a": np.ones(1000)})
    assert not list(tmp_path.iterdir())
