"""Runs that were stored in any format version must load whole, extend and resume."""

import shutil
from dataclasses import fields
from enum import Enum
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray
from models import assert_bit_identical, call_without_warnings, get_problem_kinds
from stored_runs import CALLS

import srmc
from srmc.storage import netcdf
from srmc.storage.migrations import FORMAT_1_TAGS
from srmc.storage.runs import read_run, write_run
from srmc.storage.schema import RECORD_TYPES

pytestmark = pytest.mark.usefixtures("fast_compilation")

DIRECTORY = Path(__file__).parents[1] / "stored"
# Sorted by name, so that the versions of one run share its compiled program.
PATHS = sorted(DIRECTORY.glob("format_*/*.nc"), key=lambda path: (path.stem, path.parent))
CHECKPOINTS = [path for path in PATHS if path.stem.startswith("checkpoint")]
FINISHED = [path for path in PATHS if path not in CHECKPOINTS]


def format_id(path):
    return f"{path.parent.name}-{path.stem}"


def load_with_model(path):
    arguments = ("target", "init", "data", "support", "kernel", "transform", "derived", "track")
    return srmc.load(path, **{name: value for name, value in CALLS[path.stem].items() if name in arguments})


def collect_tags(node):
    """Of a document in format 1, which has [tag, content], or in a later one, which has {"type": tag, ...}."""
    if isinstance(node, dict):
        return {node.get("type")}.union(*map(collect_tags, node.values()))
    if isinstance(node, list):
        return {child for child in node[:1] if isinstance(child, str)}.union(*map(collect_tags, node))
    return set()


@pytest.mark.parametrize(("version", "tags"), [(1, FORMAT_1_TAGS), (2, {record.tag for record in RECORD_TYPES})])
def test_the_fixtures_contain_every_stored_type(version, tags):
    stored = [netcdf.read(path) for path in (DIRECTORY / f"format_{version}").glob("*.nc")]
    assert {each.version for each in stored} == {version}
    assert tags - set().union(*(collect_tags(each.state) for each in stored)) == set()


def test_the_schema_lists_every_field():
    for _, cls, field_names in RECORD_TYPES:
        if not issubclass(cls, Enum):
            names = cls._fields if issubclass(cls, tuple) else [field.name for field in fields(cls)]
            assert field_names.split() == [name for name in names if name != "axis_labels"]


@pytest.mark.parametrize("path", FINISHED, ids=format_id)
def test_a_stored_run_loads_whole_and_extends(path, tmp_path):
    fit = srmc.load(path)
    loaded = fit.to_datatree()
    with xarray.open_datatree(path, engine="h5netcdf") as stored:
        for group in {"posterior", "sample_stats"} & stored.children.keys():
            xarray.testing.assert_equal(loaded[group].to_dataset(), stored[group].to_dataset())
        # The estimators improve between versions, but they must have been given the same draws and scores.
        for name, estimates in stored["estimates"].items():
            difference = loaded["estimates"][name].sel(statistic="mean") - estimates.sel(statistic="mean")
            assert (abs(difference) <= estimates.sel(statistic="sd")).all()
    fit.save(resaved := tmp_path / path.name)
    longer = call_without_warnings(load_with_model(resaved).extend, 40)
    assert_bit_identical(
        jax.tree.leaves(fit.draws),
        [draws[:, : -40 // fit.result.trace.thin] for draws in jax.tree.leaves(longer.draws)],
    )
    assert longer.result.trace.step_count == fit.result.trace.step_count + 40
    assert np.isfinite(longer.summary()["mean"]).all()


def test_an_extended_run_has_the_exact_means():
    fit = load_with_model(DIRECTORY / "format_1/default.nc")
    np.testing.assert_allclose(fit.unconstrained.scores[..., 1:], 3 - fit.draws["rate"], atol=1e-12)
    # Both means are linear in the scores, so control variates make them exact.
    mean = call_without_warnings(fit.extend, 900).estimate().value
    assert mean["mu"] == pytest.approx(3)
    assert mean["rate"] == pytest.approx([3, 3])


def test_the_findings_of_format_1_are_kept():
    assert "missed_mode" in get_problem_kinds(srmc.load(DIRECTORY / "format_1/missed_mode.nc"))
    assert "wall" in get_problem_kinds(srmc.load(DIRECTORY / "format_1/boundary.nc"))


@pytest.mark.parametrize("source", CHECKPOINTS, ids=format_id)
def test_a_stored_checkpoint_resumes(source, tmp_path):
    path, call = shutil.copy(source, tmp_path), CALLS[source.stem]
    stored = netcdf.read(path).posterior
    fit = call_without_warnings(srmc.sample, **call, checkpoint=path)
    assert fit.stats["log_density"].shape == (2, call["draws"])
    for variable, draws in netcdf.read(path).posterior.items():
        np.testing.assert_array_equal(draws[:, : stored[variable].shape[1]], stored[variable])


def test_results_load_without_a_readable_state_for_resuming(tmp_path):
    source, path = DIRECTORY / "format_1/default.nc", tmp_path / "default.nc"
    write_run(path, read_run(source)._replace(resume_document={"version": 99, "sampler": {"type": "unknown"}}))
    fit = load_with_model(path)
    assert fit.text() == srmc.load(source).text()
    with pytest.raises(srmc.InputError, match=r"version 99 .* version 1"):
        fit.extend(10)
    with pytest.raises(srmc.InputError, match="version 99"):
        srmc.sample(**CALLS["default"], checkpoint=path)
