"""Exact sampling: goodness of fit and coverage, cost by dimension, and speed against rejection sampling and UNU.RAN."""

import os
import time
import warnings
from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from scipy import optimize, stats
from scipy.stats import sampling

from benchmarks.harness import build_argument_parser, print_table, run_in_subprocess
from srmc import exact
from srmc.runtime.threads import parallel_map

SAMPLERS = {"A*": exact.astar, "OS*": exact.os_star}
DRAW_COUNT = 10_000
COMPONENT_MEANS = np.array([[-2.0, -2.0, 0.5], [2.0, 1.0, 1.5], [0.0, 2.5, -2.0]])
COMPONENT_SDS = np.array([0.6, 0.3, 0.45])

# Multimodal log densities on [-4, 4]^d, by dimension d.
MULTIMODAL = {
    1: lambda x: 3 * jnp.sin(3 * x[0]) - jnp.abs(x[0]),
    2: lambda x: -((jnp.linalg.norm(x) - 2) ** 2) / 0.3 + 2 * jnp.cos(2 * x[0] + x[1]),
    3: lambda x: logsumexp(
        -jnp.sum((x - COMPONENT_MEANS) ** 2, 1) / (2 * COMPONENT_SDS**2) - 3 * np.log(COMPONENT_SDS)
    ),
}


class Quadrature:
    """The probability of each cell of a grid, by a product Gauss-Legendre rule."""

    def __init__(self, log_density: Callable, low, high, cells: int, nodes: int = 8):
        self.edges = [np.linspace(a, b, cells + 1) for a, b in zip(low, high, strict=True)]
        abscissas, weights = np.polynomial.legendre.leggauss(nodes)
        axes = [(edges[:-1, None] + np.diff(edges)[:, None] * (abscissas + 1) / 2).ravel() for edges in self.edges]
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        with jax.enable_x64(True):
            values = np.asarray(jax.jit(jax.vmap(log_density))(grid.reshape(-1, len(low)))).reshape(grid.shape[:-1])
        volumes = reduce(np.multiply.outer, [np.outer(np.diff(edges), weights / 2).ravel() for edges in self.edges])
        masses = (np.exp(values - values.max()) * volumes).reshape([cells, nodes] * len(low))
        masses = masses.sum(tuple(range(1, masses.ndim, 2)))
        self.probabilities = masses.ravel() / masses.sum()
        self.log_evidence = values.max() + np.log(masses.sum())

    def compute_p_value(self, draws: np.ndarray) -> float:
        """Return the p-value of Pearson's test, with the least probable cells pooled to an expected count of 20."""
        order = np.argsort(self.probabilities)
        observed = np.histogramdd(draws, self.edges)[0].ravel()[order]
        expected = len(draws) * self.probabilities[order]
        pooled_count = max(np.searchsorted(expected, 20), np.searchsorted(np.cumsum(expected), 20) + 1)
        bin_starts = [0, *range(pooled_count, len(order))]
        return stats.chisquare(np.add.reduceat(observed, bin_starts), np.add.reduceat(expected, bin_starts)).pvalue


def build_multimodal_problem(dimension: int) -> tuple[tuple, Quadrature]:
    problem = MULTIMODAL[dimension], [-4.0] * dimension, [4.0] * dimension
    return problem, Quadrature(*problem, cells={1: 200, 2: 40, 3: 16}[dimension], nodes=6)


def time_call(function: Callable, *arguments, repeat_count: int = 1, **options):
    """Return the result of `function` and its median time in seconds."""
    seconds = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start_time)
    return result, float(np.median(seconds))


def build_fit_rows(quick: bool):
    for dimension in MULTIMODAL:
        problem, truth = build_multimodal_problem(dimension)
        for name, sampler in SAMPLERS.items():
            long_run = sampler(*problem, draws=10_000 if quick else 1_000_000, seed=dimension)
            seeds = range(1000 * dimension, 1000 * dimension + (10 if quick else 300))
            value, mcse = np.transpose([sampler(*problem, draws=100, seed=seed).log_evidence for seed in seeds])
            yield (
                dimension,
                name,
                f"{truth.compute_p_value(long_run.draws):.2f}",
                f"{long_run.log_evidence.value - truth.log_evidence:+.4f} ± {long_run.log_evidence.error:.4f}",
                f"{np.mean(np.abs(value - truth.log_evidence) < 2 * mcse):.1%}",
            )


def build_dimension_rows(quick: bool):
    def bimodal_log_density(x):
        return jnp.logaddexp(-jnp.sum((x - 1.5) ** 2) / 2, -jnp.sum((x + 1.5) ** 2) / 2)

    for dimension in (1, 2) if quick else (1, 2, 3, 4, 6, 8, 10):
        row = [dimension]
        problem = (bimodal_log_density, [-8] * dimension, [8] * dimension)
        # The gradient is a convex combination of the modes' gradients, so the distance to a corner bounds its norm.
        for sampler, bound in (
            (exact.astar, None),
            (exact.os_star, None),
            (exact.astar, exact.lipschitz(9.5 * dimension**0.5)),
        ):
            try:
                sampler(bimodal_log_density, [0] * dimension, [1e-3] * dimension, bound=bound, draws=1)  # Compile.
                result, seconds = time_call(sampler, *problem, bound=bound, draws=DRAW_COUNT, seed=0)
                row.append(f"{result.evaluations / DRAW_COUNT:,.1f} ({seconds:.2f} s)")
            except exact.OutOfBudget:
                row.append("budget exceeded")
        yield row


def build_cauchy_regression(observation_count: int) -> tuple[Callable, float]:
    """Return the log density of a linear regression with Cauchy noise and a flat prior, and its Lipschitz constant."""
    rng = np.random.default_rng(0)
    t = rng.standard_normal(observation_count)
    y = 1 + 2 * t + rng.standard_cauchy(observation_count)
    return lambda x: -jnp.sum(jnp.log1p((y - x[0] - x[1] * t) ** 2)), np.hypot(1, t).sum()


def run_rejection_sampling(log_density: Callable, half_width: float, upper_bound: float, draws: int) -> int:
    """Return the evaluation count of rejection sampling, compiled, in cache-sized batches on two threads."""
    with jax.enable_x64(True):
        evaluate_batches = jax.jit(lambda points: jax.lax.map(log_density, points, batch_size=64))
        program = evaluate_batches.lower(np.empty((2**14, 2))).compile()

    def run_thread(seed: int) -> int:
        rng = np.random.default_rng(seed)
        accepted = []
        evaluation_count = 0
        with jax.enable_x64(True):
            while len(accepted) < draws // 2:
                points = rng.uniform(-half_width, half_width, (2**14, 2))
                log_density_gaps = upper_bound - np.asarray(program(points))
                accepted.extend(points[log_density_gaps < rng.standard_exponential(len(points))])
                evaluation_count += len(points)
        return evaluation_count

    return sum(parallel_map(run_thread, [0, 1]))


def time_regression(method: str, observation_count: int, half_width: float, draws: int) -> tuple[int, float, float]:
    """Return the evaluation count, and the seconds including and excluding compilation. Call it in a new process."""
    os.environ["SRMC_CACHE_DIR"] = ""
    log_density, lipschitz_constant = build_cauchy_regression(observation_count)
    if method == "rejection":
        with jax.enable_x64(True):
            evaluate = jax.jit(log_density)
            upper_bound = -optimize.minimize(lambda x: -float(evaluate(x)), [1, 2], method="Nelder-Mead", tol=1e-10).fun
        evaluation_count, seconds = time_call(run_rejection_sampling, log_density, half_width, upper_bound, draws)
        _, compile_seconds = time_call(run_rejection_sampling, log_density, half_width, upper_bound, 0)
        return evaluation_count, seconds, seconds - compile_seconds
    jnp.zeros(1).block_until_ready()  # Initialize JAX, as the optimization above does.
    sampler = SAMPLERS[method.split(",")[0]]
    bound = exact.lipschitz(lipschitz_constant) if "Lipschitz" in method else None
    problem = (log_density, [-half_width] * 2, [half_width] * 2)
    options = {"bound": bound, "draws": draws, "seed": 0}
    result, first_seconds = time_call(sampler, *problem, **options)
    return result.evaluations, first_seconds, time_call(sampler, *problem, repeat_count=5, **options)[1]


def build_regression_rows(quick: bool):
    cases = [(10, 10)] if quick else [(100, 10), (100, 3), (10, 10)]
    for observation_count, half_width in cases:
        for method in "rejection", "A*", "OS*", "A*, Lipschitz":
            evaluation_count, first_seconds, repeat_seconds = run_in_subprocess(
                time_regression, method, observation_count, half_width, DRAW_COUNT
            )
            yield (
                observation_count,
                f"±{half_width}",
                method,
                f"{evaluation_count:,}",
                f"{first_seconds:.2f}",
                f"{repeat_seconds:.3f}",
            )


def build_unuran_rows(quick: bool):
    # Log densities on [-10, 10] for NumPy or jax.numpy, their derivatives, and the global mode, which UNU.RAN needs.
    cases = {
        "Normal": (lambda x, xp: -(x**2) / 2, lambda x: -x, 0.0),
        "exp(3 sin 3x − abs(x))": (
            lambda x, xp: 3 * xp.sin(3 * x) - xp.abs(x),
            lambda x: 9 * np.cos(3 * x) - np.sign(x),
            0.4865,
        ),
        "Modes at ±5, sd 0.2": (
            lambda x, xp: xp.logaddexp(-((x - 5) ** 2) / 0.08, -((x + 5) ** 2) / 0.08),
            lambda x: (5 * np.tanh(125 * x) - x) / 0.04,
            5.0,
        ),
    }
    for name, case in cases.items():
        yield name, *build_unuran_cells(*case, quick)


def build_unuran_cells(log_density: Callable, derivative: Callable, mode: float, quick: bool):
    distribution = SimpleNamespace(
        pdf=lambda x: np.exp(log_density(x, np)), dpdf=lambda x: derivative(x) * distribution.pdf(x)
    )
    problem = lambda x: log_density(x[0], jnp), [-10], [10]
    truth = Quadrature(*problem, cells=400)
    options = {"mode": mode, "domain": (-10, 10), "random_state": 0}
    for sampler in (
        lambda n: exact.astar(*problem, draws=n, seed=0).draws,
        lambda n: exact.os_star(*problem, draws=n, seed=0).draws,
        lambda n: sampling.NumericalInversePolynomial(distribution, **options).rvs(n),
        lambda n: sampling.TransformedDensityRejection(distribution, **options).rvs(n),
    ):
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                draws, small_seconds = time_call(sampler, DRAW_COUNT, repeat_count=5)
                large_seconds = time_call(sampler, DRAW_COUNT if quick else 1_000_000, repeat_count=3)[1]
        except sampling.UNURANError:
            yield "raises an error"
            continue
        cell = f"{1e3 * small_seconds:.1f} / {1e3 * large_seconds:.0f}"
        if truth.compute_p_value(draws.reshape(-1, 1)) < 1e-5:
            cell += f"; wrong, with {'a' if caught else 'no'} warning"
        yield cell


STUDIES = {
    "fit": (
        "Against quadrature",
        ["d", "Sampler", "p-value, 10⁶ draws", "Error of log Z, 10⁶ draws", "Coverage of ±2 MCSE, 100 draws"],
        build_fit_rows,
    ),
    "dimension": ("Evaluations per draw, over 10,000 draws", ["d", "A*", "OS*", "A*, Lipschitz"], build_dimension_rows),
    "regression": (
        "10,000 draws of a robust regression",
        ["Observations", "Bounds", "Method", "Evaluations", "Seconds, including compilation", "Excluding it"],
        build_regression_rows,
    ),
    "unuran": (
        "Milliseconds for 10⁴ / 10⁶ draws in one dimension, setup included",
        ["Density", "A*", "OS*", "NumericalInversePolynomial", "TransformedDensityRejection"],
        build_unuran_rows,
    ),
}


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=STUDIES)
    options = parser.parse_args()
    for title, header, rows in map(STUDIES.get, options.studies):
        print_table(title, header, rows(options.quick))


if __name__ == "__main__":
    main()
