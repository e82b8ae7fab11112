"""The manifold kernels against published ESS values, exact values, Mici and BlackJAX.

    python -m benchmarks.manifold STUDY [NAME ...] [--data DIRECTORY]

`logistic` and `published` need the data, and `published` also needs Diffrax. `peers` and `peer-settings` need Mici.
"""

import argparse
import itertools
import time
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import srmc
from benchmarks.harness import print_table
from examples import manifold_logistic as logistic
from srmc.estimators.mcse import compute_variance_of_mean
from srmc.kernels.manifold.factors import SoftAbs
from srmc.runtime.threads import limit_blas_threads

# Girolami and Calderhead (2011): minimum ESS per 5,000 draws of full MMALA, simplified MMALA and RMHMC.
PUBLISHED_MIN_ESS = {
    "australian": (702, 487, 4975),
    "german": (604, 435, 4757),
    "pima": (1135, 1046, 5000),
    "heart": (656, 371, 4862),
    "ripley": (447, 291, 4273),
}


def sample(*arguments, **settings):
    with warnings.catch_warnings(action="ignore", category=srmc.SamplingWarning):
        return srmc.sample(*arguments, progress=False, **{"seed": 0} | settings)


def compute_ess_per_draw(draws):
    """Return each quantity's ESS per draw, by Geyer's initial monotone sequence. `draws` is (chain, draw, ...)."""
    series = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    series = series - series.mean((1, 2), keepdims=True)
    return series.var((1, 2)) / compute_variance_of_mean(series) / series[0].size


def compute_ess(draws, draw_count=5000):
    """Return the ESS per `draw_count` draws, at most `draw_count` as in the paper."""
    return (draw_count * np.minimum(compute_ess_per_draw(draws), 1)).round().astype(int)


def build_kernels(metric, langevin_step_size=None, **hmc_options):
    return {
        "full": srmc.ManifoldMALA(metric, step_size=langevin_step_size),
        "simplified": srmc.ManifoldMALA(metric, step_size=langevin_step_size, simplified=True),
        "RiemannHMC": srmc.RiemannHMC(metric, **hmc_options),
    }


def study_logistic(names, data_directory):
    def build_row(name, integrator):
        model = logistic.build_model(data_directory, name)
        settings = {"starts": sample(model).draws[:2, -1], "warmup": 0, "repellence": None}
        kernels = build_kernels(logistic.metric, 1.0, step_size=0.5, max_steps=6, integrator=integrator).values()
        runs = zip(kernels, (2500, 2500, 1250), strict=True)
        fits = [sample(model, kernel=kernel, draws=draws, **settings) for kernel, draws in runs]
        ess_values = [
            f"{compute_ess(fit.draws).min()} ({n})" for fit, n in zip(fits, PUBLISHED_MIN_ESS[name], strict=True)
        ]
        return f"{name}, {integrator}", *ess_values, f"{fits[-1].estimate().value[0]:.3f}"

    header = ["Data", "Full", "Simplified", "RiemannHMC", "Mean intercept"]
    # The paper uses the leapfrog. On the skewed Ripley posterior it often has no solution, so also run the default.
    cases = [(name, "leapfrog") for name in names or PUBLISHED_MIN_ESS]
    if ("ripley", "leapfrog") in cases:
        cases.append(("ripley", "midpoint"))
    print_table("Minimum ESS per 5,000 draws (published)", header, itertools.starmap(build_row, cases))


def study_published(names, data_directory):
    def run_volatility(example):
        for name in "simplified", "RiemannHMC":
            kernel = build_kernels(example.metric)[name]
            draws = 300 if name == "RiemannHMC" else 10_000
            fit = sample(example.build_model(data_directory), kernel=kernel, chains=2, draws=draws, warmup=draws // 2)
            yield name, fit, [compute_ess(part, 20_000).min() for part in fit.draws.values()]

    def run_cox(example):
        for name in "full", "RiemannHMC":
            kernel = build_kernels(example.METRIC)[name]
            draws = 1000 if name == "RiemannHMC" else 2500
            settings = {"chains": 2, "draws": draws, "warmup": 500, "derived": example.derived, "keep": "field"}
            fit = sample(example.build_model(), kernel=kernel, repellence=None, **settings)
            yield name, fit, np.quantile(compute_ess(fit.draws["field"]), [0, 0.5])

    def run_fitzhugh(example):
        # The paper samples the constrained space, with a hard boundary at 0. The example samples the logarithms.
        def log_density(x, data):
            return jnp.where(x.min() > 0, example.log_density(x, data), -jnp.inf)

        settings = {
            "starts": np.tile(example.TRUE_PARAMETERS, (2, 1)),
            "data": example.build_model().data,
            "repellence": None,
        }
        for name, kernel in build_kernels(lambda x: example.metric(x) / jnp.outer(x, x)).items():
            fit = sample(log_density, kernel=kernel, draws=500 if name == "RiemannHMC" else 1000, **settings)
            yield name, fit, compute_ess(fit.draws)

    studies = {study.__name__.removeprefix("run_"): study for study in (run_volatility, run_cox, run_fitzhugh)}
    rows = (
        (name, kernel, ", ".join(f"{n:.0f}" for n in ess_values), *describe_fit(fit))
        for name in names or studies
        for kernel, fit, ess_values in studies[name](import_module(f"examples.manifold_{name}"))
    )
    print_table("Tuned by warm-up", ["Model", "Kernel", "ESS", "Steps", "Problems"], rows)


def describe_fit(fit):
    steps = f"{fit.stats['gradients'].mean():.1f} of {fit.stats['step_size'].mean():.2f}"
    return steps, ", ".join(problem.kind for problem in fit.problems)


def funnel_log_density(x):
    return -(x[0] ** 2) / 18 - jnp.sum(x[1:] ** 2 * jnp.exp(-x[0]) + x[0]) / 2


def normal_log_density(x):
    return -x @ x / 2


def quadratic_metric(x):
    return 1 + 3 * x[:, None] ** 2


def study_exact(names, data_directory):
    def build_row(name, x):
        test_functions = np.concatenate([x, x**2, x < stats.norm.ppf(0.01), x > stats.norm.ppf(0.99)], -1)
        mcses = np.sqrt(test_functions.var((0, 1)) / compute_ess_per_draw(test_functions) / x.size)
        estimates = zip(test_functions.mean((0, 1)), mcses, strict=True)
        return name, x.size, *(f"{mean:.4f} ± {mcse:.4f}" for mean, mcse in estimates)

    def build_rows():
        if "funnel" in (names or ["funnel"]):
            fit = sample(funnel_log_density, np.zeros(10), kernel=srmc.RiemannHMC())
            yield build_row("Funnel, defaults", fit.draws[..., :1] / 3)
        if "bowl" in (names or ["bowl"]):
            kernel = srmc.RiemannHMC(quadratic_metric, step_size=1.0)
            fit = sample(normal_log_density, np.zeros(1), kernel=kernel, draws=100_000, repellence=None)
            yield build_row("1 + 3x², step 1", fit.draws)
            run_chain = build_blackjax_chain(normal_log_density, quadratic_metric)
            blackjax_draws = run_chain(np.zeros(1), 1.0, 3, 100_000, np.random.default_rng(0))
            yield build_row("The same by BlackJAX", blackjax_draws[None])

    print_table("In sds", ["Target", "Draws", "Mean (0)", "Square (1)", "Lowest 1%", "Highest 1%"], build_rows())


@jax.custom_jvp
def softabs(hessian):
    """SoftAbs for the baselines, with srmc's derivative and minimum floor. Theirs fail at repeated eigenvalues."""
    factor = SoftAbs.from_hessian(hessian, np.exp(-9))
    return factor.vectors * factor.values @ factor.vectors.T


@softabs.defjvp
def _softabs_jvp(primals, tangents):
    (hessian,), (tangent,) = primals, tangents
    Q, values, derivatives = SoftAbs.from_hessian(hessian, np.exp(-9))
    return Q * values @ Q.T, Q @ (derivatives * (Q.T @ tangent @ Q)) @ Q.T


@cache
def build_comparison_problem(name, data_directory):
    """Return the log density, the baselines' metric, srmc's metric, target draws, and a slice of scored coordinates."""
    rng = np.random.default_rng(0)
    if name == "funnel":
        v = 3 * rng.standard_normal((200, 1))
        draws = np.c_[v, np.exp(v / 2) * rng.standard_normal((200, 9))]
        return funnel_log_density, lambda x: softabs(-jax.hessian(funnel_log_density)(x)), None, draws, np.s_[:1]
    model = logistic.build_model(data_directory, name)

    def metric(b):
        return logistic.metric(b, model.data)

    return lambda b: logistic.log_density(b, model.data), metric, metric, sample(model).draws[0, ::5], np.s_[:]


@cache
def build_blackjax_chain(log_density, metric):
    import blackjax

    @jax.jit
    def take_step(x, step_size, max_steps, seed):
        count_key, key = jax.random.split(jax.random.key(seed))
        step_count = jax.random.randint(count_key, (), (max_steps + 2) // 3, max_steps + 1)
        kernel = blackjax.rmhmc(log_density, step_size, metric, step_count)
        return kernel.step(key, kernel.init(x))[0].position

    @jax.jit
    def run_chain(x, step_size, max_steps, seeds):
        return jax.lax.scan(lambda x, seed: (take_step(x, step_size, max_steps, seed),) * 2, x, seeds)[1]

    return lambda x, step_size, max_steps, draws, rng: np.asarray(
        run_chain(x, step_size, max_steps, rng.integers(2**31, size=draws))
    )


@cache
def build_mici_chain(log_density, metric, integrator):
    import mici

    def jit_to_numpy(function):
        function = jax.jit(function)
        return lambda x: np.asarray(function(x))

    def energy(x):
        return -log_density(x)

    # One compiled call for the full Jacobian is faster than Mici's own JAX wrapper.
    compute_jacobian = jit_to_numpy(jax.jacfwd(metric))

    def pull_back(x):
        jacobian = compute_jacobian(x).reshape(-1, len(x))
        return lambda matrix: matrix.ravel() @ jacobian

    system = mici.systems.DenseRiemannianMetricSystem(
        jit_to_numpy(energy),
        jit_to_numpy(metric),
        vjp_metric_func=pull_back,
        grad_neg_log_dens=jit_to_numpy(jax.grad(energy)),
    )

    def run_chain(x, step_size, max_steps, draws, rng):
        tolerances = {"reverse_check_tol": 1e-3, "fixed_point_solver_kwargs": {"convergence_tol": 1e-5}}
        method = getattr(mici.integrators, integrator)(system, step_size, **tolerances)
        sampler = mici.samplers.RandomMetropolisHMC(system, method, rng, ((max_steps + 2) // 3, max_steps + 1))
        with np.errstate(all="ignore"):
            return np.array(sampler.sample_chains(0, draws, [x], adapters=[], display_progress=False).traces["pos"][0])

    return run_chain


BASELINES = {
    "BlackJAX": build_blackjax_chain,
    "Mici, leapfrog": lambda *arguments: build_mici_chain(*arguments, "ImplicitLeapfrogIntegrator"),
    "Mici, midpoint": lambda *arguments: build_mici_chain(*arguments, "ImplicitMidpointIntegrator"),
}
# The step sizes and maximum integration times to search.
SEARCH_GRIDS = {"funnel": ((0.2, 0.3, 0.45, 0.65), (8, 16)), "pima": ((0.5, 0.8, 1.1), (2.4,))}
# The best setting of each baseline: (step size, maximum step count, timed draw count).
BEST_SETTINGS = {
    "funnel": {"BlackJAX": (0.3, 53, 3000), "Mici, leapfrog": (0.2, 40, 150), "Mici, midpoint": (0.3, 53, 100)},
    "pima": {"BlackJAX": (0.8, 3, 2000), "Mici, leapfrog": (0.5, 5, 600)},
}


def study_baseline_settings(names, data_directory):
    def build_rows(name):
        *_, target_draws, scored_slice = build_comparison_problem(name, data_directory)
        for (baseline, build), step_size, duration in itertools.product(BASELINES.items(), *SEARCH_GRIDS[name]):
            run_chain = build(*build_comparison_problem(name, data_directory)[:2])
            max_steps = round(duration / step_size)
            rng = np.random.default_rng(0)
            initial_positions = target_draws[: 20 if (name, baseline[:4]) == ("funnel", "Mici") else None]
            run_chain(initial_positions[0], step_size, 1, 1, rng)
            start_time = time.process_time()
            positions = np.concatenate([run_chain(x, step_size, max_steps, 1, rng) for x in initial_positions])
            seconds = time.process_time() - start_time
            displacements = (positions - initial_positions) / target_draws.std(0)
            yield name, baseline, step_size, max_steps, f"{np.sum(displacements[:, scored_slice] ** 2) / seconds:.1f}"

    header = ["Target", "Baseline", "Step", "Maximum steps", "Squared displacement per second"]
    print_table("From the target's draws", header, itertools.chain(*map(build_rows, names or SEARCH_GRIDS)))


def study_baselines(names, data_directory):
    def compute_inverse_mse(x):
        """Return 1 / MSE in posterior sds, minimized over the means and the variances."""
        return compute_ess_per_draw(np.concatenate([x, (x - x.mean((0, 1))) ** 2], -1)).min() * x[..., 0].size

    def build_rows(name):
        log_density, _, metric, target_draws, scored_slice = build_comparison_problem(name, data_directory)
        srmc_options = {
            "target": log_density,
            "init": np.zeros(target_draws.shape[1]),
            "kernel": srmc.RiemannHMC(metric),
        }
        sample(**srmc_options, warmup=0, draws=4)
        start_time = time.process_time()
        fits = [sample(**srmc_options, draws=1, seed=seed) for seed in range(2)]
        warmup_seconds = time.process_time() - start_time
        with warnings.catch_warnings(action="ignore", category=srmc.SamplingWarning):
            fits = [fit.extend(999, progress=False) for fit in fits]
        seconds = time.process_time() - start_time
        x = np.concatenate([fit.draws for fit in fits])[..., scored_slice]
        yield name, "srmc, sample means", f"{compute_inverse_mse(x) / seconds:.1f}", f"{x[..., 0].std():.3f}"
        yield (
            name,
            "srmc, sample means, excluding warm-up",
            f"{compute_inverse_mse(x) / (seconds - warmup_seconds):.1f}",
            "",
        )
        start_time = time.process_time()
        tables = [fit.summary().iloc[scored_slice] for fit in fits]
        relative_mcses = [np.maximum(table.mean_error, np.sqrt(2) * table.sd_error) / table.sd for table in tables]
        min_inverse_mse = sum(mcses.max() ** -2 for mcses in relative_mcses)
        yield name, "srmc, summary", f"{min_inverse_mse / (seconds + time.process_time() - start_time):.1f}", ""
        for baseline, (step_size, max_steps, draws) in BEST_SETTINGS[name].items():
            run_chain = BASELINES[baseline](*build_comparison_problem(name, data_directory)[:2])
            rng = np.random.default_rng(0)
            run_chain(target_draws[0], step_size, 1, draws if baseline == "BlackJAX" else 1, rng)
            start_time = time.process_time()
            x = run_chain(target_draws[0], step_size, max_steps, draws, rng)[None, :, scored_slice]
            yield (
                name,
                baseline,
                f"{compute_inverse_mse(x) / (time.process_time() - start_time):.1f}",
                f"{x[..., 0].std():.3f}",
            )

    header = ["Target", "Sampler", "Efficiency", "Sd of the first coordinate"]
    print_table("By CPU time, excluding compilation", header, itertools.chain(*map(build_rows, names or BEST_SETTINGS)))


def main():
    studies = {
        "logistic": study_logistic,
        "published": study_published,
        "exact": study_exact,
        "peers": study_baselines,
        "peer-settings": study_baseline_settings,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("names", nargs="*", help="only these targets")
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    if options.data is None and options.study != "exact":
        parser.error(f"{options.study} needs --data")
    jax.config.update("jax_enable_x64", True)
    with limit_blas_threads():
        studies[options.study](options.names, options.data)


if __name__ == "__main__":
    main()
