"""Logistic regression at two extremes: one data set of a million rows, and a thousand small data sets.

Keep the machine otherwise idle.
"""

import os
import time
import timeit
import warnings
from functools import partial

import numpy as np

from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT
from benchmarks.convergence import measure_convergence
from benchmarks.harness import build_argument_parser, format_number, print_table, run_in_subprocess

WEIGHT_COUNT, PRIOR_SD, WARMUP_STEP_COUNT = 5, 10.0, 1000


def simulate_data(row_count: int, seed: int = 0) -> dict:
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, WEIGHT_COUNT))
    return {"X": features, "y": 1.0 * (features @ rng.normal(0, 0.5, WEIGHT_COUNT) > rng.logistic(size=row_count))}


def compute_log_density(weights, data):
    import jax

    logits = data["X"] @ weights
    return (data["y"] * logits - jax.nn.softplus(logits)).sum() - weights @ weights / (2 * PRIOR_SD**2)


def sample_with_srmc(data: dict) -> np.ndarray:
    import srmc

    return srmc.sample(compute_log_density, np.zeros(WEIGHT_COUNT), data=data, chains=CHAIN_COUNT, seed=0).draws


def sample_with_nutpie(data: dict) -> np.ndarray:
    import nutpie
    import pymc

    with pymc.Model() as model:
        logits = pymc.math.dot(data["X"], pymc.Normal("weights", 0, PRIOR_SD, shape=WEIGHT_COUNT))
        pymc.Potential("y", (data["y"] * logits - pymc.math.log1pexp(logits)).sum())
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled, chains=CHAIN_COUNT, draws=DRAW_COUNT, seed=0, progress_bar=False)
    return trace.posterior["weights"].to_numpy()


def sample_with_numpyro(data: dict) -> np.ndarray:
    os.environ.update(JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES=str(CHAIN_COUNT))
    import jax
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(potential_fn=lambda weights: -compute_log_density(weights, data))
    mcmc = MCMC(
        kernel, num_warmup=WARMUP_STEP_COUNT, num_samples=DRAW_COUNT, num_chains=CHAIN_COUNT, progress_bar=False
    )
    mcmc.run(jax.random.key(0), init_params=np.zeros((CHAIN_COUNT, WEIGHT_COUNT)))
    return np.asarray(mcmc.get_samples(group_by_chain=True))


SAMPLERS = {"srmc": sample_with_srmc, "nutpie": sample_with_nutpie, "NumPyro": sample_with_numpyro}


def measure_large_fit(sampler: str, row_count: int) -> list[str]:
    """The time includes compilation."""
    data, start_time = simulate_data(row_count), time.perf_counter()
    draws = SAMPLERS[sampler](data)
    seconds, size = time.perf_counter() - start_time, measure_convergence(draws)["ess"]
    return [sampler, *map(format_number, (size, seconds, size / seconds))]


def measure_many_fits(row_count: int, fit_count: int) -> list[str]:
    """The gradients alone are divided between the cores. The first fit, which compiles, is left out."""
    import srmc
    from srmc.runtime.threads import CORE_COUNT
    from srmc.targets import Target

    models = [
        srmc.Model(compute_log_density, np.zeros(WEIGHT_COUNT), data=simulate_data(row_count, seed))
        for seed in range(fit_count)
    ]
    srmc.sample(models[0], seed=0)
    start_time = time.perf_counter()
    gradient_count = sum(srmc.sample(model, seed=seed).gradients for seed, model in enumerate(models))
    seconds, positions = time.perf_counter() - start_time, np.zeros((1000, WEIGHT_COUNT))
    evaluate = partial(Target.from_model(models[0]).native_log_density.map_rows, positions)
    gradient_seconds = np.median(timeit.repeat(evaluate, number=1)) / len(positions) * gradient_count / CORE_COUNT
    return [
        f"{fit_count:,}",
        f"{row_count:,}",
        *map(format_number, (seconds, gradient_seconds, seconds / gradient_seconds)),
    ]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("study", choices=["rows", "fits"])
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    divisor = 100 if options.quick else 1
    if options.study == "rows":
        rows = (run_in_subprocess(measure_large_fit, sampler, 10**6 // divisor) for sampler in options.samplers)
        print_table(f"{10**6 // divisor:,} rows", ["Sampler", "Minimum ESS", "Seconds", "Ratio"], rows)
    else:
        rows = (measure_many_fits(*sizes) for sizes in [(100, 1000 // divisor), (10_000, 1 + 30 // divisor)])
        print_table("Many fits", ["Fits", "Rows", "Seconds", "Gradients only", "Ratio"], rows)


if __name__ == "__main__":
    main()
