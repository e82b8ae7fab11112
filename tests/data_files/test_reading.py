import json
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from srmc.cli.model_file import add_model_location
from srmc.data_files import data_arrays, read_data, reading
from srmc.errors import InputError
from srmc.targets import Model, Target

QUICK_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")

    def read_content(suffix, content):
        path = directory / f"data.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path)

    return read_content


def assert_trees_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_trees_equal(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_types_are_converted(read_content, encoding):
    text = """{"N": 3, "σ": 2.0, "name": "a", "on": true, "top": "Inf", "none": [], "g": [[1, 2], [3, 4]],
        "y": [1, 2.5, "Inf", "-Inf", "Infinity", "NaN", -Infinity], "who": ["Nan", "Al"], "mask": [true, false],
        "prior": {"scale": [1.0]}, "tuples": [{"1": 5}, {"1": 6}]}"""
    expected = {
        "N": 3,
        "σ": 2.0,
        "name": "a",
        "on": True,
        "top": np.inf,
        "none": np.array([], np.int64),
        "g": np.array([[1, 2], [3, 4]]),
        "y": np.array([1, 2.5, np.inf, -np.inf, np.inf, np.nan, -np.inf]),
        "who": np.array(["Nan", "Al"]),
        "mask": np.array([True, False]),
        "prior": {"scale": np.array([1.0])},
        "tuples": [{"1": 5}, {"1": 6}],
    }
    assert_trees_equal(read_content("JSON", text.encode(encoding)), expected)


@QUICK_SETTINGS
@given(hnp.arrays(st.sampled_from([np.int64, np.float64, np.bool_]), hnp.array_shapes(max_side=3)))
def test_json_arrays_round_trip(read_content, array):
    assert_trees_equal(read_content("json", json.dumps({"a": array.tolist()})), {"a": array})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"y": [[1, 2], [3, null]]}', "'y[1][1]' is null"),
        ('{"a": {"b": null}}', "'a.b' is null"),
        ('{"y": [[1, 2], [3]]}', "'y[1]' is a list of 1, but 'y[0]' is a list of 2"),
        ('{"y": [1, [2]]}', "'y[1]' is a list of 1, but 'y[0]' is not a list"),
        ('{"a": {"b": 1, "b": 2}}', "'a.b' appears twice"),
        ('{"y": [1, 9223372036854775808]}', "'y[1]' overflows"),
        ('{"n": -9223372036854775809}', "'n' overflows"),
        ('{"y": [1.5, "NA"]}', "'y[1]' is the text 'NA'"),
        ('{"y": [1, {}]}', "'y[1]' is an object"),
        ('{"y": 1\n"z": 2}', "line 2, column 1"),
        ("[1, 2]", "top level"),
        ("", "empty"),
        pytest.param('{"y": ' + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"y": ' + "1" * 5000 + "}", "too long", id="long"),
    ],
)
def test_invalid_json_is_rejected(read_content, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_content("json", text)


def test_reading_json_imports_no_large_library(tmp_path):
    (tmp_path / "a.json").write_text('{"y": [1]}')
    script = """import sys, srmc
before = set(sys.modules)
from srmc import data_files
from srmc.cli import csv_output
from srmc.storage import netcdf
data_files.read_data(sys.argv[1])
assert not {"pandas", "xarray", "h5py", "jax"} & (set(sys.modules) - before)"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.json"], check=True)


@pytest.mark.parametrize(
    "text",
    [
        "n,y,city\n1,0.5,São\n2,-1.125,Rio\n",
        "\ufeffn,y,city\r\n1,0.5,São\r\n2,-1.125,Rio",
        "n,y,city\r1,5e-1,Sa\u0303o\r2,−1.125,Rio\r",
        '\n n , y, "city",\n1, .5 , "São",\n\n  \n2,-1.125,Rio ,\n,,,\n',
        "Cities\nn,y,city\n1,0.5,São\n2,-1.125,Rio\n",
        "Cities,,\nExported:,2024-01-31,\n,,\nn,y,city\n1,0.5,São\n2,-1.125,Rio\n",
        "Cities; Brazil, by size, 2024\nn,y,city\n1,0.5,São\n2,-1.125,Rio\n",
        "Cities, Brazil\nDraft, 2024\n\nn;y;city\n1;0,5;São\n2;-1,125;Rio\n",
        "sep=;\nn;y;city\n1;0.5;São\n2;-1.125;Rio\n",
        "n;y;city\n1;0.5;São\n2;-1.125;Rio\n",
        "n;y;city\n1;0,5;São\n2;-1,125;Rio\n",
        "n\ty\tcity\t\n1\t0.5\tSão\t\n2\t-1.125\tRio\t\n",
        '"","n","y","city"\n"1",1,0.5,"São"\n"2",2,-1.125,"Rio"\n',
    ],
)
def test_csv_dialects_give_the_same_data(read_content, text):
    expected = {"n": np.array([1, 2]), "y": np.array([0.5, -1.125]), "city": np.array(["São", "Rio"])}
    assert_trees_equal(read_content("csv", text), expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("9223372036854775807 -1", [2**63 - 1, -1]),
        ("1.0 2", [1.0, 2.0]),
        ("Inf -inf NaN", [np.inf, -np.inf, np.nan]),
        ("TRUE FALSE", [True, False]),
        ("1_1 1_2", ["1_1", "1_2"]),
        ("a b 3", ["a", "b", "3"]),
        ("31.01.2024 2024-01-31", ["31.01.2024", "2024-01-31"]),
    ],
)
def test_csv_column_types(read_content, cells, expected):
    assert_trees_equal(read_content("csv", "\n".join(['"a;b"', *cells.split(), "", ""])), {"a;b": np.array(expected)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n\n3,\n", "column 'y', line 4 is a missing value"),
        ("y\n1\n\n3\n", "column 'y', line 3 is a missing value"),
        ('x,y\n"a\nb",1\nNA,2\n', "column 'x', line 4 is a missing value"),
        ("y\n1\n2\nabout 3\n", "'about 3' in column 'y', line 4 is not a plain number"),
        ('y\n"1,234"\n"2,345"\n', "thousands separator"),
        ("y\n5%\n7%\n", "'5%'"),
        ("x y\n1 2\n3 4\n", "'1 2'"),
        ("x;y\n1;1.250\n2;34\n", "fraction or thousands"),
        ("x;y\n0,5;1.250\n2;34\n", "'1.250' in column 'y', line 2"),
        ("y\n1\n9223372036854775808\n", "line 3 overflows"),
        ("x,y\n1,2,3\n", "line 2 has 3 cells, but line 1 has 2"),
        ("x,y\nkg,cm\n1,2\n3,4\n", "no units or second header"),
        ("1,2\n3,4\n", "header seems to be missing"),
        ("a,1.5\nb,2.5\n", "line 1 contains values such as '1.5', not names"),
        ("a,1,2\nb,3,4\n", "header seems to be missing"),
        ("2024-01-30,a\n2024-01-31,b\n", "header seems to be missing"),
        ("g\ty\na\t1.250\nb\t980\nc\t2.500\n", "'1.250' in column 'y', line 2 is ambiguous"),
        ("y\n1.250\n980\n2.500\n", "is ambiguous"),
        *[
            (f"g,y\na,1\nb,5\n{label},4\n", "line 4 looks like a row of totals")
            for label in ("Average", "All", "Total (n=3)", "MEAN:", "All groups", "Grand Total")
        ],
        ("g,y\na,12.5\nb,11\nc,14\nGesamt,37.5\n", "line 5 looks like a row of totals"),
        ("g,y\na,12.5\nb,11\nc,14\n,37.5\n", "line 5 looks like a row of totals"),
        ("id,y\n1,2\n2,3\nSumme,5\n", "'Summe' in column 'id', line 4"),
        ("x,x\n1,2\n", "two columns 'x'"),
        ("x,\n1,2\n", "column 2 has no name"),
        ("g,y\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ('x,y\n1,"a\n2,b\n', "line 2 is not valid CSV"),
        ("x,y\n", "at least one line of data"),
        ("x\nSão\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_csv_is_rejected(read_content, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        list(map(np.asarray, read_content("csv", text).values()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Survey, 2024\n\ny\n1\n2\n", {"y": [1, 2]}),
        ("Survey, first wave\nx,y\n1,2\n3,4\n", {"x": [1, 3], "y": [2, 4]}),
        ("Survey results\ny\n1\n2\n", {"y": [1, 2]}),
        ("g\ty\na\t1.250\nb\t2.500\n", {"g": ["a", "b"], "y": [1.25, 2.5]}),
        ("g,2019,2020\na,1,2\nb,3,4\n", {"g": ["a", "b"], "2019": [1, 3], "2020": [2, 4]}),
        ("g,y\nAl,1\nAllen,2\nMax,3\n", {"g": ["Al", "Allen", "Max"], "y": [1, 2, 3]}),
        ("g,y\nall,1\nsome,2\nall,4\n", {"g": ["all", "some", "all"], "y": [1, 2, 4]}),
        ("y,tags\n1,a;b\n2,c;d\n", {"y": [1, 2], "tags": ["a;b", "c;d"]}),
    ],
)
def test_csv_layouts(read_content, text, expected):
    assert_trees_equal(read_content("csv", text), {name: np.array(values) for name, values in expected.items()})


@pytest.mark.parametrize(
    "use_column",
    [lambda z: jnp.exp(z), lambda z: z - 1, lambda z: z.mean(), lambda z: z == "a", lambda z: jnp.ones(3) * z],
)
def test_a_missing_value_is_an_error_only_in_a_column_that_the_model_uses(read_content, tmp_path, use_column):
    data = read_content("csv", "y,z\n1,5\n2,\n4,7\n")

    def build_target(log_density):
        return Target.from_model(Model(log_density, 0.0, data))

    assert build_target(lambda x, data: x * data["y"].sum()).evaluate(np.ones((1, 1)))[0] == 7
    with pytest.raises((InputError, TypeError)) as caught:
        build_target(lambda x, data: x * jnp.sum(use_column(data["z"])))
    assert "column 'z', line 3 is a missing value" in str(add_model_location(caught.value, tmp_path / "model.py", data))


@settings(QUICK_SETTINGS, max_examples=300)
@given(st.sampled_from(["csv", "json", "npz"]), st.text('a1.,;-e" \t\n\0{}[]:', max_size=25))
def test_any_text_is_read_or_raises_input_error(read_content, suffix, text):
    try:
        assert isinstance(read_content(suffix, text), dict)
    except InputError as error:
        assert "data." + suffix in str(error)


def test_npz_types_are_converted(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", N=2, x=np.ones((2, 1), ">f4"), who=["a", "b"])
    expected = {"N": 2, "x": np.ones((2, 1), np.float32), "who": np.array(["a", "b"])}
    assert_trees_equal(read_data(tmp_path / "a.npz"), expected)


def test_invalid_npz_is_rejected(tmp_path, read_content):
    path = tmp_path / "a.npz"
    for array, message in [(np.array([{}]), "'x' contains pickled"), (np.zeros(1, "M8[D]"), "'x' has dtype")]:
        np.savez(path, x=array)
        with pytest.raises(InputError, match=message):
            read_data(path)
    np.savez(path, x=np.full(100, 7, np.uint8))
    for corrupted in (path.read_bytes()[:-30], path.read_bytes().replace(b"\7\7\7", b"\7\6\7")):
        with pytest.raises(InputError, match="corrupted"):
            read_content("npz", corrupted)


def test_size_limits(tmp_path, read_content, monkeypatch):
    with open(tmp_path / "big.csv", "wb") as file:
        file.truncate(reading.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="above the maximum of 100 MB"):
        read_data(tmp_path / "big.csv")
    for module in (data_arrays, reading):
        monkeypatch.setattr(module, "MAX_ARRAY_BYTES", 10**6)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(250_000))
    with pytest.raises(InputError, match=r"unpacked, it takes 2\.0 MB"):
        read_data(tmp_path / "a.npz")
    with pytest.raises(InputError, match=r"'a\[1000\]' is too long"):
        read_content("json", json.dumps({"a": ["x"] * 1000 + ["x" * 1000]}))


def test_missing_and_unknown_files(tmp_path, read_content):
    with pytest.raises(InputError, match="No such file"):
        read_data(tmp_path / "absent.json")
    with pytest.raises(InputError, match=r"must end in one of \.json"):
        read_content("xlsx", "PK")
