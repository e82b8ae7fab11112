"""Six Bambi models, through `from_bambi` and through Bambi's own sampler, both with their defaults and four chains.

A z-score is the largest difference in standard errors: over the parameters' means and sds, and over the means of
Bambi's predictions for new rows. The first call of each sampler includes its compilation, and the second is timed too.
"""

import logging
import time
import warnings
from functools import partial

import arviz
import bambi
import numpy as np
from scipy import stats

import srmc
from benchmarks.adapters.bambi_models import MODELS, simulate_table
from benchmarks.convergence import measure_convergence
from benchmarks.harness import build_argument_parser, format_number, print_table
from srmc.estimators.mcse import estimate_sample_mean

FALSE_POSITIVE_RATE = 0.01  # Per model.
NEW_ROW_COUNT = 20


def run_srmc(model: bambi.Model, seed: int):
    return srmc.sample(srmc.from_bambi(model), chains=4, seed=seed, progress=False).to_arviz(log_likelihood=False)


def run_bambi(model: bambi.Model, seed: int, method: str):
    options = {"progressbar": False, "compute_convergence_checks": False}
    return model.fit(chains=4, cores=2, random_seed=seed, inference_method=method, **options)


def flatten_variables(group, names) -> np.ndarray:
    return np.concatenate([group[name].to_numpy().reshape(*group[name].shape[:2], -1) for name in names], -1)


def compute_z_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    (a, a_error), (b, b_error) = (estimate_sample_mean(np.moveaxis(each, -1, 0)) for each in (first, second))
    return np.abs(a - b) / np.hypot(a_error, b_error)


def build_row(name: str, row_count: int, method: str) -> list:
    formula, family = MODELS[name]
    table = simulate_table(row_count + NEW_ROW_COUNT)
    new_rows = table[row_count:].assign(age=table["age"].clip(25, 65))
    rates, draws, predictions, names = [], [], [], None
    for run in run_srmc, partial(run_bambi, method=method):
        seconds = []
        for seed in 0, 1:
            start_time = time.perf_counter()
            model = bambi.Model(formula, table[:row_count], family=family)
            data = run(model, seed)
            seconds.append(time.perf_counter() - start_time)
        names = names or list(data.posterior.data_vars)  # nutpie adds the unconstrained variables.
        draws.append(flatten_variables(data.posterior, names))
        rates.append(measure_convergence(draws[-1])["ess"] / np.array(seconds))
        model.predict(data, data=new_rows)
        predictions.append(flatten_variables(data.posterior, [model.family.likelihood.parent]))
    squares = [np.square(each - draws[1].mean((0, 1))) for each in draws]
    z_scores = np.r_[compute_z_scores(*draws), compute_z_scores(*squares)], compute_z_scores(*predictions)
    critical_value = stats.norm.isf(FALSE_POSITIVE_RATE / 2 / sum(map(len, z_scores)))
    first_ratio, ratio = rates[0] / rates[1]
    numbers = rates[0][1], rates[1][1], ratio, first_ratio
    return [name, *(f"{z:.1f}" for z in (*map(max, z_scores), critical_value)), *map(format_number, numbers)]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--method", choices=["pymc", "nutpie"], default="pymc", help="Bambi's inference_method")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    header = ["Model", "z: summary", "predictions", "critical", "Minimum ESS per second: srmc", "Bambi", "Ratio"]
    rows = (build_row(name, 100 if options.quick else options.rows, options.method) for name in options.models)
    print_table(f"Bambi {bambi.__version__}, ArviZ {arviz.__version__}", [*header, "Ratio, first call"], rows)


if __name__ == "__main__":
    main()
