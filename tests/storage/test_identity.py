"""A stored run resumes only with the model that created it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_same_run, call_without_warnings

import srmc
from srmc.storage.encoding import decode, encode
from srmc.storage.runs import SavedRun, read_run, write_run

pytestmark = pytest.mark.usefixtures("fast_compilation")

DIGEST_SCRIPT = """
from test_identity import build_arguments
from srmc.storage import identity
from srmc.targets import Model, Target

arguments = build_arguments()
model = Model(arguments["target"], arguments["init"])
target = Target.from_model(model, derived=arguments["derived"], track=arguments["track"], kept=[])
print(identity._compute_model_digest(target).value.hex())
"""


class OriginalRun(NamedTuple):
    fit: srmc.Fit
    saved_run: SavedRun


def build_arguments(threshold=2.0, derived_threshold=2.0, bound=2.0):
    return {
        "target": lambda x: jnp.where(x < bound, -0.5 * x**2, -jnp.inf),
        "derived": lambda x: {"is_low": x < -derived_threshold},
        "track": lambda x: x < -threshold,
        "init": 0.0,
    }


def resume_run(path, **overrides):
    return call_without_warnings(srmc.sample, **build_arguments(**overrides), repellence=None, seed=0, checkpoint=path)


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "run.nc"
    return OriginalRun(resume_run(path), read_run(path))


def write_checkpoint(path, saved_run, **fingerprint_overrides):
    fingerprint = encode(replace(decode(saved_run.resume_document["fingerprint"]), **fingerprint_overrides))
    write_run(path, saved_run._replace(resume_document=saved_run.resume_document | {"fingerprint": fingerprint}))
    return path


MODEL_OVERRIDES = [{"threshold": 2.5}, {"derived_threshold": 2.5}, {"bound": 2.5}, {"bound": 1.9}]
OLD_JAX_FINGERPRINT = {"versions": {"jax": "0.1"}, "model_digest": "digest of the jaxpr from that version"}
FORMAT_1_FINGERPRINT = {"versions": {}, "model_digest": None, "wide_probe_moments": None, "wide_probe_values": None}


@pytest.mark.parametrize(
    ("fingerprint_overrides", "overrides"),
    [
        ({}, {"threshold": 2.0 + 1e-12}),
        ({}, {"derived_threshold": 2.0 + 1e-12}),
        ({}, {"bound": 2.5}),
        *((OLD_JAX_FINGERPRINT, overrides) for overrides in MODEL_OVERRIDES),
        *((FORMAT_1_FINGERPRINT, overrides) for overrides in MODEL_OVERRIDES if overrides != {"bound": 2.5}),
    ],
)
def test_changed_threshold_or_bound_raises(original_run, tmp_path, fingerprint_overrides, overrides):
    path = write_checkpoint(tmp_path / "run.nc", original_run.saved_run, **fingerprint_overrides)
    with pytest.raises(srmc.InputError, match="another model"):
        resume_run(path, **overrides)
    with pytest.raises(srmc.InputError, match="another model"):
        srmc.load(path, **build_arguments(**overrides))


@pytest.mark.parametrize(
    "fingerprint_overrides", [{}, OLD_JAX_FINGERPRINT, FORMAT_1_FINGERPRINT], ids=["same", "old JAX", "format 1"]
)
def test_unchanged_model_resumes(original_run, tmp_path, fingerprint_overrides):
    path = write_checkpoint(tmp_path / "run.nc", original_run.saved_run, **fingerprint_overrides)
    assert_same_run(resume_run(path), original_run.fit)


def test_python_callback_is_identified_by_values(tmp_path):
    def sample_truncated(bound):
        target = srmc.from_callable(lambda x: -0.5 * x**2 if x < bound else -np.inf)
        kernel, path = srmc.RandomWalk(), tmp_path / "run.nc"
        return call_without_warnings(
            srmc.sample, target, 0.0, kernel=kernel, draws=100, warmup=50, seed=0, checkpoint=path
        )

    assert_same_run(sample_truncated(2.0), sample_truncated(2.0))
    with pytest.raises(srmc.InputError, match="another model"):
        sample_truncated(2.5)


def test_model_digest_is_equal_across_processes(original_run):
    search_path = [str(Path(__file__).parent), *sys.path]
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {search_path!r}\n{DIGEST_SCRIPT}"]
    digest = subprocess.check_output(command, text=True).strip()
    assert digest == original_run.saved_run.resume_document["fingerprint"]["model_digest"]
