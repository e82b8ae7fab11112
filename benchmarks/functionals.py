"""The accuracy and cost of the methods of `srmc.estimate`.

python -m benchmarks.functionals rates|dimension|bias|auto|size|speed [--draws N] [--repeats N]
"""

import argparse
import itertools
import time
import tracemalloc

import numpy as np
from scipy import special, stats

import srmc
from benchmarks.harness import print_table
from srmc.estimators.control_functionals import LENGTH_SCALES, NUGGETS
from srmc.estimators.methods import ControlFunctional, SemiExact, ZeroVariance

CHAIN_COUNT = 4


def map_to_normal(z):
    return z, -z


def map_to_student_t(z):
    x = stats.t.ppf(special.ndtr(z), 5)
    return x, -6 * x / (5 + x**2)


def map_to_log_gamma(z):
    y = stats.gamma.ppf(special.ndtr(z), 3)
    return np.log(y), 3 - y


def map_to_banana(z):
    x = np.stack([z[..., 0], z[..., 1] + z[..., 0] ** 2 / 2], -1)
    return x, np.stack([z[..., 0] * (z[..., 1] - 1), -z[..., 1]], -1)


def simulate_chains(rng, draw_count, dimension, correlation=0.0, repeat_probability=0.0):
    """Simulate chains that are stationary for N(0, I): an AR(1) that repeats its state with `repeat_probability`."""
    z = rng.normal(size=(CHAIN_COUNT, draw_count // CHAIN_COUNT, dimension))
    for i in range(1, z.shape[1] if correlation or repeat_probability else 0):
        moved = correlation * z[:, i - 1] + np.sqrt(1 - correlation**2) * z[:, i]
        z[:, i] = np.where(rng.random((CHAIN_COUNT, 1)) < repeat_probability, z[:, i - 1], moved)
    return z


# (map from N(0, I) to draws and scores, options of `simulate_chains`, integrands with their means).
# An integrand's argument has the shape (coordinate, ...).
PROBLEMS = [
    (
        map_to_normal,
        {"dimension": 1},
        {
            "sin πx, normal": (lambda x: np.sin(np.pi * x[0]), 0),
            "x > 0.5, normal": (lambda x: x[0] > 0.5, special.ndtr(-0.5)),
            "eˣ, normal": (lambda x: np.exp(x[0]), np.exp(0.5)),
        },
    ),
    (
        map_to_student_t,
        {"dimension": 1},
        {
            "|x|, Student's t₅": (lambda x: np.abs(x[0]), 4 * np.sqrt(5) / (3 * np.pi)),
            "cos x, Student's t₅": (lambda x: np.cos(x[0]), np.exp(-np.sqrt(5)) * (8 / 3 + np.sqrt(5))),
        },
    ),
    (
        map_to_log_gamma,
        {"dimension": 1, "correlation": 0.5, "repeat_probability": 0.3},
        {
            "x², log-gamma, chains with rejections": (
                lambda x: x[0] ** 2,
                special.digamma(3) ** 2 + special.polygamma(1, 3),
            )
        },
    ),
    (
        map_to_banana,
        {"dimension": 2, "correlation": 0.5},
        {
            "cos x₁, banana, chains": (lambda x: np.cos(x[0]), np.exp(-0.5)),
            "x₂², banana, chains": (lambda x: x[1] ** 2, 1.75),
        },
    ),
    (
        map_to_normal,
        {"dimension": 5, "correlation": 0.5},
        {
            "Φ(1 + Σx/2), normal, d = 5, chains": (lambda x: special.ndtr(1 + x.sum(0) / 2), special.ndtr(1 / 1.5)),
            "‖x‖, normal, d = 5, chains": (lambda x: np.sqrt((x**2).sum(0)), stats.chi.mean(5)),
        },
    ),
]
SINGLE_METHODS = {
    "plain": "plain",
    "polynomial": "polynomial",
    "zero-variance 2": "zero_variance",
    "zero-variance 3, ridge": ZeroVariance(3, "ridge"),
    "control functional": "control_functional",
    "semi-exact 1": "semi_exact",
    "semi-exact 2": SemiExact(2),
    "Riemann": "riemann",
    "Bayes-Hermite": "bayes_hermite",
}


def repeat_estimates(methods, integrands, target, repeat_count, **settings):
    """Return the errors and MCSEs (repeat, integrand) by method. A method that does not apply is omitted."""
    rng = np.random.default_rng(0)
    results = {name: [] for name in methods}
    for _ in range(repeat_count):
        x, score = target(simulate_chains(rng, **settings))
        values = np.stack([f(np.moveaxis(x, -1, 0)) - float(mean) for f, mean in integrands], -1)
        for name in list(results):
            try:
                results[name].append(srmc.estimate(values, x, score, methods[name]))
            except srmc.InputError:
                del results[name]
    return {name: np.swapaxes(estimates, 0, 1) for name, estimates in results.items()}


def compute_mse(results):
    return {name: np.mean(signed_errors**2, 0) for name, (signed_errors, _) in results.items()}


def study_rates(draw_count, repeat_count):
    sizes = [size for size in (16, 32, 64, 128, 256, 512) if size <= draw_count]
    methods = {name: SINGLE_METHODS[name] for name in ("plain", "zero-variance 2", "Riemann", "control functional")}
    methods["split"] = ControlFunctional("split")
    integrands = [PROBLEMS[0][2]["sin πx, normal"]]
    errors = [
        compute_mse(repeat_estimates(methods, integrands, map_to_normal, repeat_count, draw_count=size, dimension=1))
        for size in sizes
    ]
    table = {name: np.sqrt([error[name][0] for error in errors]) for name in methods}
    print_table(
        "Root mean square error for sin πx, by the number of draws",
        ["Method", *map(str, sizes), "Slope"],
        (
            [name, *(f"{error:.1e}" for error in row), f"{np.polyfit(np.log(sizes), np.log(row), 1)[0]:.2f}"]
            for name, row in table.items()
        ),
    )


def study_dimension(draw_count, repeat_count):
    def build_row(dimension):
        functions = [(lambda s: np.sin(np.pi * s), 0), (lambda s: s * np.abs(s), 0), (np.abs, np.sqrt(2 / np.pi))]
        functions.append((lambda s: s > 0, 0.5))
        integrands = [(lambda x, f=f: f(x.sum(0) / np.sqrt(dimension)), mean) for f, mean in functions]
        methods = {"plain": "plain", "kernel": "control_functional"}
        settings = {"draw_count": draw_count, "dimension": dimension}
        errors = compute_mse(repeat_estimates(methods, integrands, map_to_normal, repeat_count, **settings))
        return [dimension, *map(format_gain, errors["plain"] / errors["kernel"])]

    title = f"MSE of the sample mean over that of the control functional, with s = Σx/√d and {draw_count} draws"
    print_table(title, ["d", "sin πs", "s|s|", "|s|", "s > 0"], map(build_row, (1, 2, 3, 5, 10)))


def study_bias(draw_count, repeat_count):
    methods = {form: ControlFunctional(form) for form in ("simplified", "split")}
    integrands = [(lambda x: np.abs(x[0]), np.sqrt(2 / np.pi)), (lambda x: np.cos(x[0]), np.exp(-0.5))]
    results = repeat_estimates(methods, integrands, map_to_normal, repeat_count, draw_count=draw_count, dimension=1)
    rows = []
    for form, (errors, _) in results.items():
        estimates = zip(errors.mean(0), stats.sem(errors), strict=True)
        rows.append([form, *(f"{bias:.1e} ± {standard_error:.1e}" for bias, standard_error in estimates)])
    print_table(f"Bias, with {draw_count} draws and tuning", ["Form", "|x|", "cos x"], rows)


def format_gain(gain):
    """Round to two significant digits, with thousands separators."""
    rounded = float(f"{gain:.2g}")
    return f"{rounded:,.10g}"


def study_auto(draw_count, repeat_count):
    def build_rows():
        for target, settings, integrands in PROBLEMS:
            results = repeat_estimates(
                SINGLE_METHODS | {"auto": "auto"},
                integrands.values(),
                target,
                repeat_count,
                draw_count=draw_count,
                **settings,
            )
            errors = compute_mse(results)
            signed_errors, mcses = results["auto"]
            auto_mse = errors.pop("auto")
            for i, name in enumerate(integrands):
                best = min(errors, key=lambda method: errors[method][i])
                gain = errors["plain"][i] / auto_mse[i]
                coverage = np.mean(np.abs(signed_errors[:, i]) < 2 * mcses[:, i])
                yield [name, format_gain(gain), best, f"{auto_mse[i] / errors[best][i]:.1f}", f"{coverage:.0%}"]

    header = ["Integrand", "Gain over the sample mean", "Best single method", "MSE relative to it", "Coverage"]
    print_table(f'"auto" with {draw_count} draws', header, build_rows())


def study_size(draw_count, repeat_count):
    def build_row(name, method):
        cells = []
        for size in (draw_count // 2, draw_count):
            x = np.random.default_rng(0).normal(size=(CHAIN_COUNT, size // CHAIN_COUNT, 50))
            arguments = np.sin(1 + x.sum(-1) / 7), x, -x, method
            tracemalloc.start()
            seconds = time_call(lambda arguments=arguments: srmc.estimate(*arguments), 1)[0]
            cells.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB, {seconds:.1f} s")
            tracemalloc.stop()
        return [name, *cells]

    methods = {name: name for name in ("auto", "zero_variance", "control_functional", "semi_exact")}
    header = ["Method", f"{draw_count // 2:,} draws", f"{draw_count:,} draws"]
    print_table("Peak memory and time in 50 dimensions", header, itertools.starmap(build_row, methods.items()))


def time_call(function, repeat_count):
    seconds = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), result


def estimate_zero_variance_in_numpy(y, x, scores):
    i, j = np.triu_indices(x.shape[1])
    design = np.c_[np.ones(len(x)), scores, x[:, i] * scores[:, j] + x[:, j] * scores[:, i] + 2 * (i == j)]
    return np.linalg.solve(design.T @ design, design.T @ y)[0]


def compute_stein_kernel_matrix(x, scores, length_scale, nugget):
    squared_norms = (x**2).sum(1)
    drift = (x * scores).sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * x @ x.T
    cross_terms = drift[:, None] + drift - x @ scores.T - scores @ x.T
    matrix = np.exp(-squared_distances / (2 * length_scale**2))
    matrix *= (x.shape[1] + cross_terms) / length_scale**2 - squared_distances / length_scale**4 + scores @ scores.T
    return matrix + nugget * np.median(np.diag(matrix)) * np.eye(len(x))


def fit_control_functional(matrix, y):
    solved = np.linalg.solve(matrix, np.c_[np.ones(len(y)), y])
    constant = solved[:, 1:].sum(0) / solved[:, 0].sum()
    return constant, solved[:, 1:] - solved[:, :1] * constant


def tune_control_functional(y, x, scores):
    """Tune on srmc's grid with the same fold count, refitting for each fold."""
    values, costs = [], []
    for length_scale, nugget in itertools.product(LENGTH_SCALES, NUGGETS):
        matrix = compute_stein_kernel_matrix(x, scores, length_scale * np.sqrt(x.shape[1]), nugget)
        cost = 0
        for fold in np.array_split(np.arange(len(x)), 8):
            training_indices = np.delete(np.arange(len(x)), fold)
            constant, weights = fit_control_functional(
                matrix[np.ix_(training_indices, training_indices)], y[training_indices]
            )
            cost += np.sum((y[fold] - constant - matrix[np.ix_(fold, training_indices)] @ weights) ** 2, 0)
        values.append(fit_control_functional(matrix, y)[0])
        costs.append(cost)
    return np.choose(np.argmin(costs, 0), values)


def study_speed(draw_count, repeat_count):
    def build_row(name, size, dimension, method, estimate_in_numpy):
        x = np.random.default_rng(0).normal(size=(size, dimension))
        # Whiten first, so that both implementations fit the same Stein kernel.
        cholesky_factor = np.linalg.cholesky(np.cov(x.T, bias=True))
        y = np.sin(1 + x[:, :3])
        scores = -x @ cholesky_factor
        x = (x - x.mean(0)) @ np.linalg.inv(cholesky_factor).T
        srmc_seconds, (value, mcse) = time_call(
            lambda: srmc.estimate(y[None], x[None], scores[None], method), repeat_count
        )
        numpy_seconds, expected = time_call(lambda: estimate_in_numpy(y, x, scores), repeat_count)
        return [
            f"{name}, {size:,} × {dimension}",
            f"{srmc_seconds:.3f}",
            f"{numpy_seconds:.3f}",
            f"{np.max(abs(value - expected) / mcse):.0e}",
        ]

    fixed = ControlFunctional(length_scale=2, nugget=1e-6)
    cases = [
        ("Control functional, tuned", 200, 4, "control_functional", tune_control_functional),
        ("Control functional, tuned", 1000, 4, "control_functional", tune_control_functional),
        (
            "Control functional, fixed",
            1000,
            4,
            fixed,
            lambda y, x, scores: fit_control_functional(compute_stein_kernel_matrix(x, scores, 2, 1e-6), y)[0],
        ),
        ("Zero-variance", 4000, 10, "zero_variance", estimate_zero_variance_in_numpy),
        ("Zero-variance", draw_count, 50, "zero_variance", estimate_zero_variance_in_numpy),
    ]
    header = ["Draws × d", "srmc", "NumPy", "Difference, in MCSEs"]
    print_table("Seconds for three integrands. NumPy gives no MCSE", header, itertools.starmap(build_row, cases))


STUDIES = {
    "rates": (study_rates, 512, 100),
    "dimension": (study_dimension, 128, 100),
    "bias": (study_bias, 32, 1000),
    "auto": (study_auto, 128, 200),
    "size": (study_size, 100_000, 1),
    "speed": (study_speed, 100_000, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--draws", type=int)
    parser.add_argument("--repeats", type=int)
    options = parser.parse_args()
    study, draw_count, repeat_count = STUDIES[options.study]
    study(options.draws or draw_count, options.repeats or repeat_count)


if __name__ == "__main__":
    main()
