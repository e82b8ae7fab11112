"""`Fit.save` and `srmc.load`."""

import jax
import models
import numpy as np
import pandas
import pytest
import xarray
from models import assert_bit_identical, assert_same_run, call_without_warnings

import srmc

MODEL_ARGUMENTS = {"target": models.log_density, "data": models.DATA, "derived": models.compute_derived}


class UserKernel(srmc.MALA):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.mark.parametrize(
    "overrides",
    [{}, {"thin": 3, "keep": ["total"]}, {"track": models.compute_derived}, {"dtype": "float32"}, {"draws": 2}],
    ids=["default", "thin and keep", "track", "float32", "with problems"],
)
def test_loaded_fit_equals_original_and_extends(path, overrides):
    fit = models.sample(**overrides)
    fit.save(path)
    loaded = srmc.load(path)
    assert_same_run(loaded, fit)
    pandas.testing.assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    assert loaded.text() == fit.text()

    loaded.save(path)
    loaded = srmc.load(path, **MODEL_ARGUMENTS, track=overrides.get("track"))
    assert_same_run(call_without_warnings(loaded.extend, 200), call_without_warnings(fit.extend, 200))


def test_extend_requires_same_model_and_data(fit, path):
    fit.save(path)
    with pytest.raises(srmc.InputError, match="target="):
        srmc.load(path).extend(10)
    with pytest.raises(srmc.InputError, match="derived"):
        srmc.load(path, target=models.log_density, data=models.DATA)
    with pytest.raises(srmc.InputError, match="another data"):
        srmc.load(path, target=models.log_density, data=models.DATA | {"shape": 6.0}, derived=models.compute_derived)


def test_loaded_fit_supports_tuning_and_estimates(fit, path):
    fit.save(path)
    loaded = srmc.load(path)
    assert_same_run(models.sample(tuning=loaded, draws=50), models.sample(tuning=fit, draws=50))
    assert_bit_identical(loaded.estimate(lambda x: x["total"] ** 2), fit.estimate(lambda x: x["total"] ** 2))


def test_file_and_datatree_follow_arviz_schema(fit, path):
    fit.save(path)
    with xarray.open_datatree(path, engine="h5netcdf") as stored:
        for tree in (stored, fit.to_datatree()):
            assert tree["posterior"]["mu"].dims[:2] == ("chain", "draw")
            np.testing.assert_array_equal(tree["posterior"]["mu"], fit.draws["mu"])
            np.testing.assert_array_equal(tree["sample_stats"]["diverging"], fit.stats["divergent"], strict=True)


def test_missing_file_or_directory_raises(fit, path):
    with pytest.raises(srmc.InputError, match=path.name):
        srmc.load(path)
    with pytest.raises(srmc.InputError, match="Cannot write"):
        fit.save(path / "fit.nc")


def test_fit_with_user_kernel_requires_kernel_to_extend(path):
    fit = models.sample(kernel=UserKernel())
    fit.save(path)
    assert srmc.load(path).text() == fit.text()
    assert models.sample(tuning=srmc.load(path), draws=10).draws["scale"].shape == (4, 10)

    with pytest.raises(srmc.InputError, match="kernel"):
        srmc.load(path, **MODEL_ARGUMENTS)
    assert_same_run(
        call_without_warnings(srmc.load(path, **MODEL_ARGUMENTS, kernel=UserKernel()).extend, 50),
        call_without_warnings(fit.extend, 50),
    )


def test_invalid_path_raises(fit):
    for function in (fit.save, srmc.load):
        with pytest.raises(srmc.InputError, match="path"):
            function(None)


def test_file_omits_draws_excluded_by_keep(path, monkeypatch):
    def log_density(x):
        # `rest[0]` is improper and is not kept, so its problem can only come from the file.
        return -0.5 * (x["a"] ** 2 + x["b"] ** 2 + (x["rest"][1:] ** 2).sum())

    init = {"a": 0.0, "b": 0.0, "rest": np.zeros(40)}
    monkeypatch.setattr("srmc.recording.trace.MIN_OMITTED_BYTES", 0)
    fit = call_without_warnings(
        srmc.sample, log_density, init, keep=["a", "b"], kernel=srmc.MALA(), repellence=None, seed=0
    )
    assert any("rest[0]" in problem.message for problem in fit.problems)
    kept_bytes = fit.result.trace.draw_buffer.filled.nbytes
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((fit._run.sampler.chains, fit.result.preconditioner)))
    loaded = fit
    for _ in range(2):
        loaded.save(path)
        # Both the draw buffer and the diagnostic buffer hold the kept columns. With all columns, the latter would be
        # 10 times their size.
        assert path.stat().st_size < 3 * (kept_bytes + state_bytes)
        loaded = srmc.load(path, target=log_density)
        assert (loaded.problems, loaded.notes) == (fit.problems, fit.notes)
        pandas.testing.assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    extended = call_without_warnings(loaded.extend, 50)
    assert_bit_identical(extended.draws, call_without_warnings(fit.extend, 50).draws)
    assert set(models.get_problem_kinds(extended)) >= set(models.get_problem_kinds(fit))
