import struct
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from srmc.errors import InputError
from srmc.storage.netcdf import FORMAT_VERSION, StoredGroups, read, to_datatree, write

QUICK_SETTINGS = settings(max_examples=25, derandomize=True, deadline=None, database=None)

# The contents of format-1.nc. That file must stay readable, so never regenerate it.
RUN = StoredGroups(
    {"σ": np.arange(8.0).reshape(2, 4) / 7, "a/b": np.arange(24).reshape(2, 4, 3)},
    {"diverging": np.eye(2, 4, dtype=bool)},
    {"key": np.array([1, 2], np.uint32), "seed": 2**70, "rest": [None, True, -np.inf, "σ", np.float32(0.1)]},
)
UNUSUAL_NAMES = [
    *["a/b", "a_b", "σ", "chain", "chain_", "draw", "sample", "metric", "summary", "", "_", ".", " a ", "a\0\n"],
    *["v_dim_0", "[0]", "é", "e\u0301", "_nc4_non_coord_v", "x" * 300, "x" * 301, "\ud800"],
]

dtypes = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
)
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | arrays | dtypes.flatmap(hnp.from_dtype)
trees = st.recursive(leaves, lambda tree: st.lists(tree) | st.dictionaries(st.text(), tree), max_leaves=8)


def to_exact_form(node):
    """Return a representation that compares equal only for trees with the same types, order and bytes."""
    if isinstance(node, np.ndarray | np.generic):
        return type(node), node.dtype, node.shape, node.tobytes()
    if isinstance(node, dict):
        return [(key, to_exact_form(child)) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [to_exact_form(child) for child in node]
    return type(node), struct.pack("d", node) if isinstance(node, float) else node


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "run.nc"


def assert_round_trip(path, stored):
    write(path, stored)
    assert to_exact_form(read(path)) == to_exact_form(stored)


def test_format_1_is_still_read():
    assert to_exact_form(read(Path(__file__).with_name("format-1.nc"))) == to_exact_form(RUN._replace(version=1))


@QUICK_SETTINGS
@given(trees)
def test_any_state_round_trips(path, state):
    assert_round_trip(path, StoredGroups({}, {}, state))


def test_edge_case_state_round_trips(path):
    grid = np.arange(12.0).reshape(3, 4)
    state = [-(10**5000), -np.nan, -0.0, np.float64(1), np.array(1.0), grid.T, grid[0, ::2], grid[:0], ["int", "0x1"]]
    assert_round_trip(path, StoredGroups({}, {}, state))
    assert read(path).state[5].flags.writeable


@QUICK_SETTINGS
@given(st.data(), st.integers(1, 2), st.integers(0, 2))
def test_any_draws_round_trip(path, data, chain_count, draw_count):
    shapes = hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2).map(
        lambda shape: (chain_count, draw_count, *shape)
    )
    group = st.dictionaries(st.text(max_size=3), hnp.arrays(dtypes, shapes), max_size=2)
    assert_round_trip(path, StoredGroups(data.draw(group), data.draw(group)))


@pytest.mark.parametrize("state", [(1,), {1: 2}, np.array([None]), object()])
def test_unsupported_state_is_rejected(path, state):
    with pytest.raises(TypeError, match="cannot contain"):
        write(path, StoredGroups({}, {}, state))


@pytest.mark.parametrize("shape", [(2,), (2, 4)])
def test_draws_must_share_chain_and_draw(path, shape):
    with pytest.raises(ValueError, match="'b' has shape"):
        write(path, StoredGroups({"a": np.ones((2, 3)), "b": np.ones(shape)}, {}))


def test_the_datatree_matches_the_file(path):
    assert_round_trip(path, RUN)
    tree = to_datatree(RUN)
    assert tree["posterior/a_b"].dims == ("chain", "draw", "a_b_dim_0")
    with xarray.open_datatree(path, engine="h5netcdf") as opened:
        for group in ("posterior", "sample_stats"):
            xarray.testing.assert_identical(opened[group].to_dataset(), tree[group].to_dataset())
        assert opened["sample_stats/diverging"].dtype == bool


@pytest.fixture
def run_with_unusual_names():
    rng = np.random.default_rng(0)
    posterior = {"v": rng.normal(size=(2, 20, 2))} | {name: rng.normal(size=(2, 20)) for name in UNUSUAL_NAMES}
    return StoredGroups(posterior, {"diverging": np.zeros((2, 20), bool)}, RUN.state)


def test_unusual_names_round_trip_and_valid_labels_are_unchanged(path, run_with_unusual_names):
    assert_round_trip(path, run_with_unusual_names)
    posterior = to_datatree(run_with_unusual_names)["posterior"]
    for name in ("a_b", "σ", "chain_", "v_dim_0", "é"):
        np.testing.assert_array_equal(posterior[name], run_with_unusual_names.posterior[name])


def test_arviz_opens_the_file(tmp_path, run_with_unusual_names):
    arviz = pytest.importorskip("arviz")
    write(tmp_path / "run.nc", run_with_unusual_names)
    summary = arviz.summary(arviz.from_netcdf(tmp_path / "run.nc"), round_to="none")
    means = np.concatenate([values.mean((0, 1)).ravel() for values in run_with_unusual_names.posterior.values()])
    np.testing.assert_allclose(summary["mean"], means)
    write(tmp_path / "empty.nc", StoredGroups({"a": np.ones((2, 0))}, {}))
    assert arviz.from_netcdf(tmp_path / "empty.nc").posterior["a"].shape == (2, 0)


def test_truncated_files_are_detected(path):
    write(path, RUN)
    file_bytes = path.read_bytes()
    for size in (0, 5, 20, 47, 48, 500, len(file_bytes) // 2, len(file_bytes) - 1):
        path.write_bytes(file_bytes[:size])
        with pytest.raises(InputError, match="truncated"):
            read(path)


def test_a_flipped_bit_is_detected_or_has_no_effect(path):
    write(path, RUN)
    file_bytes = path.read_bytes()
    data_offsets = [
        file_bytes.index(part) for part in (RUN.posterior["σ"].tobytes(), RUN.state["key"].tobytes(), b'"seed"')
    ]
    for offset in [*data_offsets, *range(8, len(file_bytes), 97)]:
        corrupted = bytearray(file_bytes)
        corrupted[offset] ^= 4
        path.write_bytes(corrupted)
        try:
            assert to_exact_form(read(path)) == to_exact_form(RUN)
            assert offset not in data_offsets
        except InputError as error:
            assert "corrupted" in str(error)


def test_unrelated_newer_and_missing_files_are_rejected(tmp_path):
    path = tmp_path / "run.nc"
    with pytest.raises(InputError, match="No such file"):
        read(path)
    for create_file in (
        lambda: path.write_text("x,y\n1,2\n"),
        lambda: to_datatree(RUN).to_netcdf(path, engine="h5netcdf"),
    ):
        create_file()
        with pytest.raises(InputError, match="not a run saved by srmc"):
            read(path)
    write(path, RUN)
    with h5py.File(path, "r+") as file:
        file.attrs["srmc_format"] = FORMAT_VERSION + 1
    with pytest.raises(InputError, match="newer srmc"):
        read(path)


def test_a_full_disk_preserves_the_existing_run(tmp_path, limit_file_size):
    path = tmp_path / "run.nc"
    write(path, RUN)
    with pytest.raises(OSError, match=r"Cannot write .*run\.nc: File too large"), limit_file_size(20_000):
        write(path, StoredGroups({"a": np.ones((4, 5000))}, {}))
    assert list(tmp_path.iterdir()) == [path]
    assert to_exact_form(read(path)) == to_exact_form(RUN)


def test_a_large_view_is_copied_about_once(path):
    draws = np.random.default_rng(0).random((2, 50, 40_000)).swapaxes(1, 2)
    tracemalloc.start()
    try:
        write(path, StoredGroups({"x": draws}, {}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * draws.nbytes
    np.testing.assert_array_equal(read(path).posterior["x"], draws)
