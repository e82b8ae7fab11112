import math
import sys

import numpy as np
import pytest
from models import call_without_warnings
from statistical_assertions import assert_within_mcse

import srmc
from srmc.targets import Target

CENTER = np.array([1000.0, -3.0])
PRECISION = np.linalg.inv([[100, 0.999], [0.999, 0.01]])
INIT, SUPPORT = {"rate": 1.0, "mu": np.zeros(2)}, {"rate": srmc.positive}
DATA = {"center": CENTER, "shape": 3}


def log_density(x, data):
    """A strongly correlated normal far from the initial position, and a gamma."""
    offset = x["mu"] - data["center"]
    return -0.5 * offset @ PRECISION @ offset + (data["shape"] - 1) * math.log(x["rate"]) - x["rate"]


def gradient(x, data):
    return {"mu": PRECISION @ (data["center"] - x["mu"]), "rate": (data["shape"] - 1) / x["rate"] - 1}


def assert_moments_match(fit):
    summary = fit.summary()
    assert_within_mcse(summary["mean"], summary["mean_error"] + 1e-9, [3, *CENTER])
    assert_within_mcse(summary["sd"], summary["sd_error"] + 1e-9, [3**0.5, 10, 0.1])


def test_a_supplied_gradient_enables_control_variates(seed):
    fit = srmc.sample(srmc.from_callable(log_density, gradient), INIT, support=SUPPORT, data=DATA, draws=300, seed=seed)
    assert_moments_match(fit)
    assert list(fit.summary()["mean"]) == pytest.approx([3, *CENTER], abs=1e-6), "control variates are exact here"


def test_without_a_gradient_no_estimate_uses_scores(seed, tmp_path):
    def bounded_log_density(x, data):
        return log_density(x, data) if x["rate"] > 0 else -np.inf

    target = srmc.from_callable(bounded_log_density)
    fit = srmc.sample(target, INIT, data=DATA, draws=500, seed=seed)
    assert_moments_match(fit)
    assert fit.summary()["effective_draws"].min() > 500
    assert np.isnan(fit.unconstrained.scores).all()
    assert "no gradient" in fit.verdict
    fit.save(tmp_path / "run.nc")
    assert srmc.load(tmp_path / "run.nc").verdict == fit.verdict


def test_a_nan_log_density_is_reported(seed):
    target = srmc.from_callable(lambda x: np.log(x) - x)
    fit = call_without_warnings(srmc.sample, target, 1.0, chains=2, draws=100, warmup=100, seed=seed)
    assert "NaN or infinite at x = -" in fit.verdict
    with pytest.warns(srmc.SamplingWarning, match="wall"):
        srmc.sample(target, 1.0, kernel=srmc.Slice(), chains=2, draws=100, warmup=100, seed=seed)


class UserError(Exception):
    pass


@pytest.mark.parametrize("successful_call_count", [0, 1000])
def test_an_exception_propagates_unchanged_and_stops_further_calls(successful_call_count, capfd):
    error, arguments = UserError("raised by the model"), []

    def failing_log_density(x):
        arguments.append(x)
        if len(arguments) > successful_call_count:
            raise error
        return -0.5 * x @ x, -x

    with pytest.raises(UserError) as caught:
        srmc.sample(srmc.from_callable(failing_log_density, gradient=True), np.zeros(2), seed=0)
    assert caught.value is error
    assert caught.traceback[-1].name == "failing_log_density"
    assert len(arguments) == successful_call_count + 1
    assert capfd.readouterr() == ("", "")


def test_a_value_rounded_onto_its_bound_never_reaches_the_function():
    target = Target.from_model(srmc.Model(srmc.from_callable(math.log), 1.0, support=srmc.positive))
    expected = [math.log(np.finfo(float).tiny) - 800, np.nan, 2]
    np.testing.assert_allclose(target.evaluate(np.array([[-800.0], [800], [1]]))[0], expected)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3,), {}, "must be a function"),
        ((sum, "yes"), {}, "gradient must be"),
        ((lambda x: x,), {}, "one real number"),
        ((lambda x: 0.0, True), {}, "value, gradient"),
        ((lambda x: 0.0, lambda x: x[:1]), {}, "shapes of x"),
        ((lambda x: 0.0,), {"kernel": srmc.NUTS()}, "NUTS needs a gradient"),
        ((lambda x: 0.0,), {"repellence": srmc.Repellence.published(1)}, "needs a gradient"),
        ((lambda x: (-x @ x, -2 * x), True), {"kernel": srmc.ManifoldMALA()}, "no derivative"),
    ],
)
def test_invalid_input_is_rejected(arguments, options, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(srmc.from_callable(*arguments), np.zeros(2), **options)


@pytest.mark.parametrize(("adapter", "package"), [(srmc.from_pymc, "pymc"), (srmc.from_torch, "torch")])
def test_a_missing_library_error_names_the_install_command(adapter, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(srmc.InputError, match=f"pip install {package}"):
        adapter(None)
