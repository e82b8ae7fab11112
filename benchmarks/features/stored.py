"""The features that use a stored run of the regression. Each feature and each baseline loads the run first."""

from functools import cache

import jax.numpy as jnp
import numpy as np

import srmc
from benchmarks.features.sampling import IMPORT_BASELINE, get_temporary_path, run_python, sample


@cache
def get_run_path(draw_count):
    sample(300, draws=draw_count).save(get_temporary_path(f"{draw_count}.nc"))
    return get_temporary_path(f"{draw_count}.nc")


def build_arviz_feature(run_srmc, label, run_arviz):
    def run_baseline(draw_count, _):
        import arviz

        run_arviz(arviz, arviz.from_netcdf(get_run_path(draw_count)))

    return lambda draw_count: run_srmc(srmc.load(get_run_path(draw_count))), DRAW_SIZE, (label, run_baseline)


def build_estimate_feature(method):
    def run_srmc(fit):
        draws, scores = fit.unconstrained
        return srmc.estimate(np.sin(draws), draws, scores, method)

    return build_arviz_feature(run_srmc, *MCSE_BASELINE)


def save_figure(figure):
    import matplotlib.pyplot as plt

    figure.savefig(get_temporary_path("figure.png"))
    plt.close(figure)


def plot_arviz_traces(az, tree):
    save_figure(az.plot_trace(tree, compact=False)[0, 0].figure)


DRAW_SIZE = 1000, "draws"
MCSE_BASELINE = "`az.mcse`", lambda az, tree: az.mcse(np.sin(tree.posterior))
FEATURES = {
    "`summary`": build_arviz_feature(srmc.Fit.summary, "`az.summary`", lambda az, tree: az.summary(tree)),
    "`fit.estimate`": build_arviz_feature(lambda fit: fit.estimate(jnp.sin), *MCSE_BASELINE),
    "`srmc.estimate`": build_estimate_feature("auto"),
    '`"control_functional"`': build_estimate_feature("control_functional"),
    "`save`": build_arviz_feature(
        lambda fit: fit.save(get_temporary_path("copy.nc")),
        "ArviZ",
        lambda _, tree: tree.to_netcdf(get_temporary_path("arviz.nc")),
    ),
    "`to_datatree`": build_arviz_feature(srmc.Fit.to_datatree, "ArviZ", lambda _, tree: tree.to_datatree().load()),
    "`plot`": build_arviz_feature(lambda fit: save_figure(fit.plot()), "`az.plot_trace`", plot_arviz_traces),
    "`report`": build_arviz_feature(
        lambda fit: fit.report(get_temporary_path("report.html")),
        "ArviZ's summary and traces",
        lambda az, tree: (az.summary(tree), plot_arviz_traces(az, tree)),
    ),
    "`srmc summary`": (
        lambda draw_count: run_python("-m", "srmc", "summary", get_run_path(draw_count)),
        DRAW_SIZE,
        IMPORT_BASELINE,
    ),
    "`srmc report`": (
        lambda draw_count: run_python(
            "-m", "srmc", "report", get_run_path(draw_count), "--out", get_temporary_path("report.html")
        ),
        DRAW_SIZE,
        IMPORT_BASELINE,
    ),
}
