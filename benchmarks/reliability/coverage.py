"""The coverage of value ± 2 MCSEs on closed-form targets, and the bias of the raw draws' tail probabilities.

An MCSE that is not finite does not cover. A cell is starred if the allowance for unseen mass, and not sampling error,
set the MCSE in most runs; such a cell may cover more than 98%.
"""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import srmc
from benchmarks.harness import build_argument_parser, print_table
from benchmarks.reliability.common import Model, compute_true_statistics, repeat_truth
from benchmarks.reliability.hard_models import normal_log_density
from benchmarks.reliability.healthy_models import CLOSED_FORM_MODELS, build_product_model
from srmc.estimators.marginals import estimate_observed_marginals

STATISTICS = ("mean", "sd", "q5", "q50", "q95")
TAIL_RUN_COUNTS = {1: 3000, 10: 400, 100: 60}
TARGETS = CLOSED_FORM_MODELS | {
    "normal": build_product_model(lambda x: -(x**2) / 2, stats.norm()),
    "Laplace": build_product_model(lambda x: -jnp.abs(x), stats.laplace()),
    "Student t(3)": build_product_model(lambda x: -2 * jnp.log1p(x**2 / 3), stats.t(3)),
    "Student t(5)": build_product_model(lambda x: -3 * jnp.log1p(x**2 / 5), stats.t(5)),
    "log-normal": build_product_model(
        lambda x: -jnp.log(x) * (1 + jnp.log(x) / 2), stats.lognorm(1), support=srmc.positive
    ),
    "Beta(2, 5)": build_product_model(
        lambda x: jnp.log(x) + 4 * jnp.log1p(-x), stats.beta(2, 5), support=srmc.interval(0, 1)
    ),
    "step": Model(
        lambda x: normal_log_density(x) + jnp.log(3.0) * (x[0] > 0),
        np.zeros(1),
        {"x[0]": {"mean": 0.398942, "sd": 0.916976, "q5": -1.281552, "q50": 0.430727, "q95": 1.833915}},
    ),
    "log-gamma, d = 300": Model(
        lambda x: jnp.sum(2 * x - jnp.exp(x)),
        np.zeros(300),
        repeat_truth(300, compute_true_statistics(stats.loggamma(2))),
    ),
}


def measure_coverage(name: str, model: Model, run_count: int) -> list:
    covered, is_floored, problem_count = [], [], 0
    for seed in range(run_count):
        fit = model.sample(seed=seed)
        table = fit.summary()
        problem_count += bool(fit.problems)
        mcses = table[[f"{statistic}_error" for statistic in STATISTICS]].to_numpy()
        truth = np.array(
            [[true_statistics[statistic] for statistic in STATISTICS] for true_statistics in model.truth.values()]
        )
        covered.append(np.isfinite(mcses) & (np.abs(table[[*STATISTICS]].to_numpy() - truth) <= 2 * mcses))
        estimates = fit.diagnosis.inputs.estimates
        observed_marginals = estimate_observed_marginals(
            np.moveaxis(fit.draws, -1, 0), estimates.control_variate_inputs, np.arange(len(table))
        )
        is_floored.append([np.mean(mcses[:, i] > 1.01 * observed_marginals[STATISTICS[i]].error) for i in (0, 1)])
    is_starred = np.r_[np.mean(is_floored, 0) > 0.5, [False] * 3]
    cells = [
        f"{coverage:.1%}{'*' * int(star)}" for coverage, star in zip(np.mean(covered, (0, 1)), is_starred, strict=True)
    ]
    return [name, np.size(covered) // len(STATISTICS), *cells, f"{problem_count} of {run_count}"]


def measure_tails(dimension: int, run_count: int) -> list:
    """Return the relative error of the two-sided tail probabilities of a standard normal."""
    model = Model(normal_log_density, np.zeros(dimension))
    levels = np.array([0.01, 0.001])
    rows = []
    for seed in range(run_count):
        draws = model.sample(seed=seed).draws
        rows.append(np.mean(np.abs(draws)[..., None] > stats.norm.isf(levels / 2), (0, 1, 2)) / levels - 1)
    biases = np.mean(rows, 0)
    errors = stats.sem(rows)
    return [dimension, run_count, *(f"{bias:+.1%} ± {error:.1%}" for bias, error in zip(biases, errors, strict=True))]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--studies", nargs="*", choices=["coverage", "tails"], default=["coverage", "tails"])
    options = parser.parse_args()
    divisor = 10 if options.quick else 1
    if "coverage" in options.studies:
        counts = {name: max(4, min(400, 750 // len(model.truth)) // divisor) for name, model in TARGETS.items()}
        rows = (measure_coverage(name, model, counts[name]) for name, model in TARGETS.items())
        print_table("Coverage", ["Target", "Estimates", *STATISTICS, "Runs with a problem"], rows)
    if "tails" in options.studies:
        rows = (measure_tails(dimension, count // divisor) for dimension, count in TAIL_RUN_COUNTS.items())
        print_table("Raw tail probabilities", ["d", "Runs", "Error at 1%", "Error at 0.1%"], rows)


if __name__ == "__main__":
    main()
