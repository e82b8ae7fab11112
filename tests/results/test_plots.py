import sys

import jax.numpy as jnp
import models
import numpy as np
import pytest
from matplotlib import pyplot
from statistical_assertions import assert_within_mcse

import srmc
from srmc.results.plot_data import compute_plot_range, compute_running_estimates
from srmc.results.plot_selection import select_quantities


@pytest.fixture(autouse=True)
def use_headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def get_row_labels(figure):
    return [axes.get_ylabel() for axes in figure.axes if axes.get_ylabel()]


def assert_running_estimates_end_at_the_summary(fit):
    table, figure = fit.summary(), fit.plot(kinds="running")
    assert get_row_labels(figure) == table.index.tolist()
    for axes, mean, mcse in zip(figure.axes, table["mean"], table["mean_error"], strict=True):
        steps, values = axes.lines[1].get_data()
        corners = axes.collections[0].get_paths()[0].vertices
        band = corners[corners[:, 0] == steps[-1], 1]
        np.testing.assert_allclose([values[-1], band.min(), band.max()], mean + mcse * np.array([0, -2, 2]), 1e-7)


def test_the_default_figure_has_three_panels_per_quantity_and_one_per_pair(fit):
    figure = fit.plot()
    assert len(figure.axes) == 4 * 3 + 6
    assert get_row_labels(figure) == models.LABELS + models.LABELS[1:]
    np.testing.assert_array_equal(figure.axes[1].lines[2].get_ydata(), fit.draws["mu"][2, :, 0])


def test_running_estimates_of_a_loaded_fit_end_at_its_summary(fit, tmp_path):
    fit.save(tmp_path / "run.nc")
    assert_running_estimates_end_at_the_summary(srmc.load(tmp_path / "run.nc"))


def test_a_running_estimate_matches_a_shorter_run_and_covers_the_truth(fit, seed):
    running_estimates = compute_running_estimates(select_quantities(fit.diagnosis))
    for running, truth in zip(running_estimates, models.MEANS, strict=True):
        assert_within_mcse(*running.estimate, truth, degrees_of_freedom=10)
    shorter = models.sample(seed=seed, draws=int(running_estimates[0].steps[8])).summary()
    np.testing.assert_allclose([running.estimate.value[8] for running in running_estimates], shorter["mean"], 1e-7)


def test_tracked_and_thinned_fits_are_plotted_against_the_step_count():
    fit = models.sample(track=lambda x: {"far": x["scale"] > 6}, keep=["mu"], thin=7, draws=2100)
    assert_running_estimates_end_at_the_summary(fit)
    traces = fit.plot(kinds=["traces", "pairs"]).axes
    assert traces[0].lines[0].get_xdata()[-1] == traces[2].images[0].get_extent()[1] == 2100


@pytest.fixture(scope="module")
def tempered_discrete_fit():
    def log_density(x):
        return x["$a_$"] @ jnp.array([0.5, -0.5])

    return models.call_without_warnings(
        srmc.sample,
        log_density,
        {"$a_$": np.zeros(2, int)},
        support={"$a_$": srmc.categorical(3)},
        derived=lambda x: {"year": 1900 + (x["$a_$"][0] > 1)},
        tempering=srmc.ParallelTempering(rungs=2, jumps=False),
        draws=200,
        seed=0,
    )


def test_a_tempered_discrete_fit_shows_level_fractions_and_literal_dollar_signs(tempered_discrete_fit):
    fit = tempered_discrete_fit
    assert_running_estimates_end_at_the_summary(fit)
    figure = fit.plot(["$a_$[1]", "year"], ["marginals", "pairs"])
    figure.canvas.draw()  # As mathtext, $a_$ would not parse.
    fractions = np.bincount(fit.draws["$a_$"][..., 1].ravel()) / 800
    np.testing.assert_allclose([bar.get_height() for bar in figure.axes[0].patches], fractions)


def test_the_trace_of_large_integers_spans_the_color_map(tempered_discrete_fit):
    assert tempered_discrete_fit.plot("year", "traces").axes[0].images[0].get_clim() == (1900, 1901)


def test_pairs_mark_the_divergent_draws():
    fit = models.sample(draws=100)
    fit.result.trace.get_stored_records()["divergent"][1, 5] = 1
    (axes,) = fit.plot("mu", "pairs").axes
    np.testing.assert_array_equal(axes.lines[1].get_xydata(), [fit.draws["mu"][1, 5]])


def test_selection_includes_each_name_and_the_worst_entries(edge_case_fit):
    selected = [quantity.label for quantity in select_quantities(edge_case_fit.diagnosis)]
    assert len(selected) == 6
    assert {label.split("[")[0] for label in selected} == edge_case_fit.draws.keys()
    assert "many[7777]" in selected
    assert "many[7777]" in [quantity.label for quantity in select_quantities(edge_case_fit.diagnosis, "many")]


def test_the_plot_range_includes_a_minor_mode_and_excludes_outliers(rng):
    low, high = compute_plot_range(np.r_[rng.normal(size=980), rng.normal(500, size=19), -1e9, -1e8])
    assert -20 < low < -2 and 499 < high < 510


@pytest.mark.parametrize("arguments", [{"names": "nu"}, {"names": "mu[2]"}, {"names": []}, {"names": 3}])
def test_an_unknown_name_raises_an_error_that_lists_the_valid_names(fit, arguments):
    with pytest.raises(srmc.InputError, match="mu, scale, total"):
        fit.plot(**arguments)


@pytest.mark.parametrize("arguments", [{"kinds": "trace"}, {"kinds": []}, {"names": "scale", "kinds": "pairs"}])
def test_invalid_kinds_raise_input_error_and_create_no_figure(fit, arguments):
    with pytest.raises(srmc.InputError):
        fit.plot(**arguments)
    assert pyplot.get_fignums() == []


def test_without_matplotlib_the_error_gives_the_install_command(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "srmc.results.plots", raising=False)
    monkeypatch.delattr(srmc.results, "plots", raising=False)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        fit.plot()
