"""The options of the summary, its labels, and functions of a draw that JAX cannot trace."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from statistical_assertions import assert_mean, assert_within_mcse

import srmc
from srmc.estimators.hdi import compute_hdi

pytestmark = pytest.mark.usefixtures("fast_compilation")

COUNTIES = ["Aitkin", "Anoka, East", *(f"county {index}" for index in range(68))]


def log_density(x):
    return -0.5 * (jnp.sum(x["a"] ** 2) + x["middle"] ** 2 + jnp.sum(x["b"] ** 2)) + 2 * jnp.log(x["rate"]) - x["rate"]


@pytest.fixture(scope="module")
def fit():
    init = {"a": np.zeros(70), "middle": 0.0, "b": np.zeros((2, 2)), "rate": 1.0}
    coords = {"county": COUNTIES, "day": np.array(["2024-01-31", "2024-02-01"], "M8[ns]"), "repeated": ["x", "x"]}
    dims = {"a": ["county"], "b": ["day", "repeated"]}
    return srmc.sample(srmc.Model(log_density, init, support={"rate": srmc.positive}, dims=dims, coords=coords), seed=0)


def test_rows_have_coordinate_labels_also_after_loading(fit, tmp_path):
    fit.save(tmp_path / "run.nc")
    for each in fit, srmc.load(tmp_path / "run.nc"):
        rows = each.summary(["rate", "a[Anoka, East]", "a[0]", "b"]).index.tolist()
        assert rows[:5] == ["rate", "a[Anoka, East]", "a[Aitkin]", "b[2024-01-31,0]", "b[2024-01-31,1]"]
    assert fit.summary("a[Aitkin]").equals(fit.summary().iloc[:1])


def test_a_long_summary_shows_every_scalar(fit):
    for text in repr(fit), repr(fit.summary()), fit._repr_html_(), fit.summary()._repr_html_(), fit.text(1):
        assert all(label in text for label in ("a[Aitkin]", "middle", "rate", "more, of a"))
        assert "county 67" not in text
    assert "county 67" in fit.text()


def test_other_quantiles_match_a_gamma(fit):
    row = fit.summary("rate", quantiles=[0.025, 0.975]).loc["rate"]
    assert "q50" not in row
    assert_within_mcse(
        row[["q2.5", "q97.5"]], row[["q2.5_error", "q97.5_error"]].values, stats.gamma(3).ppf([0.025, 0.975])
    )
    assert fit.text(quantiles=[0.025], hdi_prob=0.9).split()[:6] == [
        "mean",
        "MCSE",
        "sd",
        "2.5%",
        "hdi_low",
        "hdi_high",
    ]


def test_the_hdi_matches_arviz(fit):
    import arviz

    expected = arviz.hdi(fit.draws["rate"].ravel(), 0.9)
    np.testing.assert_allclose(fit.summary("rate", 0.9).loc["rate", ["hdi_low", "hdi_high"]], expected)


@given(st.lists(st.integers(-20, 20), min_size=1, max_size=30), st.floats(0.01, 0.99))
def test_no_narrower_interval_holds_as_many_draws(values, probability):
    draws = np.array(values, float)
    (low,), (high,) = compute_hdi(draws[None, None], probability)
    assert np.mean((draws >= low) & (draws <= high)) >= probability
    assert all(np.mean((draws >= start) & (draws < start + high - low)) <= probability for start in draws)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"var_names": "c"}, "var_names must be among a"),
        ({"hdi_prob": 94}, "hdi_prob"),
        ({"quantiles": [5]}, "quantiles"),
    ],
)
def test_invalid_options_are_refused(fit, options, message):
    with pytest.raises(srmc.InputError, match=message):
        fit.summary(**options)


def test_estimate_takes_a_numpy_function(fit):
    value, error = fit.estimate(lambda x: {"cdf": stats.norm.cdf(x["a"][:2]), "cut": 0 if x["rate"] < 3 else 0.5})
    assert_within_mcse(value["cdf"], error["cdf"], 0.5)
    assert_within_mcse(value["cut"], error["cut"], stats.gamma(3).sf(3) / 2)


def test_numpy_random_numbers_differ_between_draws(fit, rng):
    assert_within_mcse(*fit.estimate(lambda x: (x["middle"] + rng.normal()) ** 2), 2)


def test_functions_whose_trace_differs_run_in_numpy(fit, rng, seed):
    def compute_minimum(x):
        values = x["b"][0].copy()
        values.sort()  # In JAX this returns a sorted copy.
        return {"minimum": values[0]}

    assert_within_mcse(*fit.estimate(lambda x: compute_minimum(x)["minimum"]), -1 / np.sqrt(np.pi))
    assert_within_mcse(*fit.estimate(lambda x: rng.binomial(1, 0.1) + 0 * x["rate"]), 0.1)
    draws = srmc.sample(
        lambda x: -jnp.sum(x["b"] ** 2), {"b": np.zeros((1, 2))}, derived=compute_minimum, seed=seed
    ).draws
    np.testing.assert_allclose(draws["minimum"], draws["b"].min((2, 3)))


def test_derived_may_mix_jax_with_control_flow(seed):
    def derived(x):
        return {"y": jnp.exp(x["v"]) if x["is_on"] else 0.0}

    init, support = {"v": 0.0, "is_on": 0}, {"is_on": srmc.binary}
    draws = srmc.sample(lambda x: x["is_on"] - x["v"] ** 2, init, support=support, derived=derived, seed=seed).draws
    np.testing.assert_allclose(draws["y"], draws["is_on"] * np.exp(draws["v"]), rtol=1e-12)


def test_derived_takes_a_numpy_function(tmp_path, seed):
    def derived(x, data):
        values = x["v"]
        values[0] = 0  # This must not change the draw.
        return {"erf": special.erf(values) * data["scale"], "power": math.exp(x["v"][1]) if x["v"][1] > 0 else 1}

    arguments = {"target": lambda x, data: -0.5 * x["v"] @ x["v"], "data": {"scale": 2.0}, "derived": derived}
    fit = srmc.sample(init={"v": np.zeros(2)}, chains=8, seed=seed, **arguments)
    v = fit.draws["v"]
    np.testing.assert_allclose(fit.draws["erf"], 2 * special.erf(v * [0, 1]))
    np.testing.assert_allclose(fit.draws["power"], np.exp(np.maximum(v[..., 1], 0)))
    assert_mean((v**2).mean(1), 1)
    fit.save(tmp_path / "run.nc")
    np.testing.assert_array_equal(
        srmc.load(tmp_path / "run.nc", **arguments).extend(5).draws["erf"][:, :-5], fit.draws["erf"]
    )
