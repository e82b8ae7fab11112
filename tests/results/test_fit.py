import jax.numpy as jnp
import models
import numpy as np
import pytest
from scipy import stats
from statistical_assertions import assert_within_mcse

import srmc


def test_the_summary_matches_the_true_values_within_mcse(fit):
    table = fit.summary()
    assert table.index.tolist() == models.LABELS
    assert_within_mcse(table["mean"], table["mean_error"], models.MEANS)
    assert_within_mcse(table["sd"], table["sd_error"], models.SDS)
    for name, level in {"q5": 0.05, "q50": 0.5, "q95": 0.95}.items():
        expected = [*stats.norm.ppf(level, models.MEANS[:2], models.SDS[:2]), stats.gamma.ppf(level, 5)]
        assert_within_mcse(table[name][:3], table[f"{name}_error"][:3], expected)
    assert table["r_hat"].max() < 1.05
    assert table["effective_draws"].min() > 400


def test_draws_are_in_constrained_space_and_include_derived_quantities(fit):
    assert {name: array.shape for name, array in fit.draws.items()} == {
        "mu": (4, 1000, 2),
        "scale": (4, 1000),
        "total": (4, 1000),
    }
    np.testing.assert_allclose(fit.derived["total"], fit.draws["mu"].sum(-1) + fit.draws["scale"], atol=1e-12)


def test_scores_and_the_log_density_are_untilted_and_include_the_jacobian(fit):
    z, scale = (fit.draws["mu"] - models.MEANS[:2]) / models.SDS[:2], fit.draws["scale"]
    np.testing.assert_allclose(fit.unconstrained.draws, np.dstack([fit.draws["mu"], np.log(scale)]), atol=1e-12)
    np.testing.assert_allclose(fit.unconstrained.scores, np.dstack([-z / models.SDS[:2], 5 - scale]), atol=1e-10)
    np.testing.assert_allclose(fit.stats["log_density"], 5 * np.log(scale) - scale - (z**2).sum(-1) / 2, atol=1e-10)


def test_stats_describe_each_draw(fit):
    assert {array.shape for array in fit.stats.values()} == {(4, 1000)}
    assert fit.stats["divergent"].dtype == bool
    assert np.all((fit.stats["acceptance"] >= 0) & (fit.stats["acceptance"] <= 1))
    assert np.ptp(fit.stats["step_size"]) == 0, "tuning must end with warm-up"
    assert fit.gradients > fit.stats["gradients"].sum() >= 4000


def test_an_estimate_is_shaped_like_its_function(fit):
    value, mcse = fit.estimate(lambda x: {"outer": jnp.outer(x["mu"], x["mu"]), "pair": (x["total"], x["scale"] > 5)})
    assert value["outer"].shape == mcse["outer"].shape == (2, 2)
    assert_within_mcse(value["outer"], mcse["outer"], [[2, -2], [-2, 4.25]])
    assert_within_mcse(value["pair"], mcse["pair"], [4, stats.gamma.sf(5, 5)])


def test_the_default_estimate_is_that_of_the_draw_and_of_the_summary(fit):
    assert fit.estimate().value.keys() == fit.draws.keys()
    models.assert_bit_identical(fit.estimate(), fit.estimate(lambda x: x))
    np.testing.assert_allclose(np.hstack([*fit.estimate().value.values()]), fit.summary()["mean"])


def test_a_constant_has_zero_mcse(fit):
    assert fit.estimate(lambda x: 2.5) == (2.5, 0)


def test_srmc_estimate_accepts_the_unconstrained_draws(fit):
    assert_within_mcse(*srmc.estimate(fit.draws["scale"], *fit.unconstrained), 5)


@pytest.mark.parametrize("f", ["mu", lambda x: None, lambda x: "a", lambda x: 1j * x["mu"]])
def test_an_invalid_function_raises_input_error(fit, f):
    with pytest.raises(srmc.InputError):
        fit.estimate(f)


def test_mutating_returned_arrays_changes_no_estimate():
    fit, expected = models.sample(), models.sample()
    for array in (*fit.draws.values(), *fit.derived.values(), *fit.stats.values(), *fit.unconstrained):
        array[...] = 0
    fit.to_datatree()["posterior"]["mu"].values[...] = 0
    assert fit.summary().equals(expected.summary())


def test_the_text_ends_with_the_diagnostic_summary():
    converged, short = models.sample(), models.sample(draws=2)
    assert repr(converged).endswith("Diagnostics: no problems found.")
    assert repr(short).endswith(short.problems[-1].message)
    assert short.summary().attrs["verdict"] == short.verdict
