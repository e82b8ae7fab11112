"""The overhead of each adapter on the suite's small models, and its efficiency against its library's default sampler.

Every run is cached, so the same command resumes. Keep the machine otherwise idle.
"""

import os
import signal
import subprocess
import sys
import time
import timeit
import warnings
from functools import cache, partial

import jax
import numpy as np

import srmc
from benchmarks import baselines, measure, suite
from srmc.targets import Target

LIBRARIES = "numpyro", "pymc"
SEEDS = range(10)
POINT_COUNT = 1024
TIMEOUT_SECONDS = 25  # For a library's run.
# A library that times out is assigned the MSE of 16,000 independent normal draws, four times its draw count.
# These are the asymptotic variances of the statistics for such draws.
ASYMPTOTIC_VARIANCES = {"mean": 1.0, "sd": 0.5, "q5": 4.47, "q95": 4.47}
REPORTED_MEASURES = ("mean", "median"), ("mean", "worst"), ("sd", "median"), ("sd", "worst"), ("quantiles", "median")
_READY = "ready"


def build_pymc_model(name: str, data: dict):
    import pymc as pm

    from benchmarks.baselines import pymc_models

    with pm.Model() as model:
        getattr(pymc_models, name)(data)
    return model


@cache
def build_model(source: str, name: str, data_directory) -> srmc.Model:
    module = suite.model(name)
    data = module.load(data_directory)
    if source == "numpyro":
        from benchmarks.baselines import numpyro_models

        return srmc.from_numpyro(getattr(numpyro_models, name), data)
    if source == "pymc":
        return srmc.from_pymc(build_pymc_model(name, data))
    return srmc.Model(module.log_density, module.init, data, module.support)


def time_gradient(name: str, data_directory, seed: int) -> dict:
    """Time one value and gradient in a compiled loop at posterior draws, alternating between the model sources."""
    fit = srmc.sample(build_model("native", name, data_directory), draws=POINT_COUNT // 4, seed=seed)
    draws = fit.unconstrained.draws
    targets = {
        source: Target.from_model(build_model(source, name, data_directory)) for source in ("native", *LIBRARIES)
    }
    parts = targets["native"].schema.unconstrained_layout.split(draws.reshape(POINT_COUNT, -1))
    calls = {}
    for source, target in targets.items():
        points = np.column_stack([parts[key] for key in target.schema.unconstrained_layout.shapes])
        calls[source] = partial(target.evaluate, points)
        calls[source]()
    timings = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(9)]
    return dict(zip(calls, np.min(timings, 0) / POINT_COUNT, strict=True))


def get_srmc_runs(name: str, data_directory, store: measure.Cache) -> dict[str, list[dict]]:
    @cache
    def compile_model(source: str) -> srmc.Model:
        srmc.sample(build_model(source, name, data_directory), seed=len(SEEDS)).summary()
        return build_model(source, name, data_directory)

    def run(source: str, seed: int) -> dict:
        model = compile_model(source)
        start_time = time.perf_counter()
        table = srmc.sample(model, seed=seed).summary()
        seconds = time.perf_counter() - start_time
        return {"seconds": seconds} | measure.get_summary_estimates(table.loc[measure.get_labels(name)])

    sources = "native", *LIBRARIES
    runs = [[store.get(name, f"srmc-{source}", seed, partial(run, source)) for source in sources] for seed in SEEDS]
    return dict(zip(sources, map(list, zip(*runs, strict=True)), strict=True))


def run_library(library: str, name: str, data_directory, store: measure.Cache) -> None:
    """Run in a subprocess and cache the result. The time excludes compilation, and so NumPyro's first run."""
    data = suite.model(name).load(data_directory)
    if library == "numpyro":
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_num_cpu_devices", baselines.CHAIN_COUNT)
        draw = baselines.prepare(library, name, data)
        print(_READY, flush=True)
        draw(1)
        start_time = time.perf_counter()
        draws = draw(0)
        seconds = time.perf_counter() - start_time
    else:
        import pymc as pm

        with build_pymc_model(name, data):
            pm.init_nuts()
            print(_READY, flush=True)
            posterior = pm.sample(chains=4, cores=2, random_seed=0, progressbar=False).posterior
        draws = {key: array.to_numpy() for key, array in posterior.items()}
        seconds = posterior.attrs["sampling_time"]
    errors = measure.estimate_mse(measure.flatten_draws(name, draws))
    store.write(name, library, 0, errors | {"seconds": seconds, "finished": True})


def run_library_in_subprocess(library: str, name: str, options, seed: int) -> dict:
    command = [sys.executable, "-m", __spec__.name, "--library", library, "--models", name]
    command += ["--data", options.data, "--results", options.results]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as child:
        child.stdout.readline()
        try:
            if child.wait(TIMEOUT_SECONDS):
                raise RuntimeError(f"Command failed: {' '.join(map(str, command))}")
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            # NumPyro's time covers compilation and two runs.
            assumed_errors = {key: np.array([value / 16_000]) for key, value in ASYMPTOTIC_VARIANCES.items()}
            return assumed_errors | {"seconds": TIMEOUT_SECONDS / 3, "finished": False}
    return measure.Cache(options.results).read(name, library, seed)


def build_row(name: str, options) -> str:
    store = measure.Cache(options.results)
    gradient_seconds = store.get(name, "gradient", 0, partial(time_gradient, name, options.data))
    runs = get_srmc_runs(name, options.data, store)
    library_runs = {
        library: store.get(name, library, 0, partial(run_library_in_subprocess, library, name, options))
        for library in LIBRARIES
    }
    seconds = {source: [run["seconds"] for run in runs[source]] for source in runs}
    cells = [name, f"{1e6 * gradient_seconds['native']:.2g} µs, {np.median(seconds['native']):.2g} s"]
    for library, run in library_runs.items():
        gradient_ratio = gradient_seconds[library] / gradient_seconds["native"]
        time_ratio = np.median(seconds[library]) / np.median(seconds["native"])
        cells.append(f"{gradient_ratio:.2f}, {time_ratio:.2f}")
        cells.append(f"{run['seconds']:.2g} s" if run["finished"] else "timed out")
        if not options.no_efficiency:
            truth = measure.get_truth(name, options.data, options.results)
            library_errors = {key: run[key][None] for key in measure.STATISTICS}
            library_efficiency = measure.compute_efficiency(library_errors, run["seconds"])
            srmc_errors = measure.compute_squared_errors(runs[library], truth)
            srmc_efficiency = measure.compute_efficiency(srmc_errors, seconds[library])
            cells += [", ".join(f"{srmc_efficiency[key] / library_efficiency[key]:.3g}" for key in REPORTED_MEASURES)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = measure.build_suite_parser(__doc__)
    parser.set_defaults(models=suite.SMALL)
    parser.add_argument("--no-efficiency", action="store_true", help="measure time only, which needs no ground truth")
    parser.add_argument("--library", choices=LIBRARIES, help="run only this library's sampler")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.library:
        return run_library(options.library, options.models[0], options.data, measure.Cache(options.results))
    print("Native JAX: time per gradient and per run. Then for NumPyro and PyMC: both relative to native JAX, the")
    print("library's time, and the relative efficiency for means (median, worst), sds (median, worst) and quantiles.")
    for name in options.models:
        print(build_row(name, options), flush=True)


if __name__ == "__main__":
    main()
