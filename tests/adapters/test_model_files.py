import sys
from pathlib import Path

import numpy as np
import pytest

import srmc
from srmc.cli.main import main
from srmc.cli.model_file import ModelFile
from srmc.targets import Target

NUMPYRO_SOURCE = """
import numpyro, numpyro.distributions as dist
def model(scale, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), scale), obs=y)
"""
PYMC_SOURCE = """
import pymc as pm
def model(data):
    with pm.Model() as pymc_model:
        pm.Normal("y", pm.Normal("mu"), data["scale"], observed=data["y"])
    return pymc_model
"""
DATA = {"y": np.array([1.0, 2.0]), "scale": 1.0, "other": 0}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Path("model.py")


def test_the_command_runs_a_numpyro_model(path):
    path.write_text(NUMPYRO_SOURCE)
    Path("data.csv").write_text("y,scale,other\n1,1,a\n2,1,b\n")
    assert main(["sample", "model.py", "--data", "data.csv", "--seed", "0", "--out", "run.nc"]) == 0
    assert srmc.load("run.nc").estimate().value["mu"] == pytest.approx(1)


@pytest.mark.parametrize(("suffix", "data"), [("", DATA), ("model = model({'y': [1, 2], 'scale': 1})", None)])
def test_a_pymc_model_or_a_function_that_builds_one(path, suffix, data):
    pytest.importorskip("pymc")
    path.write_text(PYMC_SOURCE + suffix)
    assert Target.from_model(ModelFile(path).build_model(data)).evaluate(np.zeros((1, 1)))[1].item() == 3


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        (NUMPYRO_SOURCE, None, "needs scale. Pass it with --data"),
        (NUMPYRO_SOURCE, {"scale": 1.0, "Y": np.ones(2)}, "takes y, and the data has Y"),
        ("model = 3", None, "must be a NumPyro function"),
        ("def model(): pass", None, "neither calls"),
        ("import srmc; model = srmc.Model(sum)", DATA, "already contains its data"),
    ],
)
def test_invalid_model_files_are_rejected(path, source, data, message):
    path.write_text(source)
    with pytest.raises(srmc.InputError, match=message):
        ModelFile(path).build_model(data)
