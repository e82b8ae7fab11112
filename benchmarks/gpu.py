"""Efficiency of many vectorized chains on one GPU, against NumPyro's vectorized NUTS on the same device.

Times include the estimates and exclude compilation. Each figure is a multiple of NumPyro's efficiency.
"""

import time
import warnings

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks import measure, suite
from benchmarks.baselines import numpyro_models

MODELS = ("schools", "german", "radon", "seizures", "mixture", "emax")
ARMS = {"default": {}, "plain": {"repellence": None}, "float32": {"dtype": "float32"}}
BASELINE_WARMUP_STEPS = 500  # Half the length in NumPyro's examples, since warm-up dominates its time.
TRUTH_LENGTH_FACTOR = 6  # The length of the ground-truth run, relative to a timed run.
HEADING = """\
| Model | Seconds: srmc | NumPyro | Means: median | worst | Sds: median | worst | Means, plain | Means, float32 | Problems |
|---|---|---|---|---|---|---|---|---|---|"""  # noqa: E501


def run_numpyro(name: str, data: dict, chains: int, draws: int) -> tuple[dict, float]:
    """Return the MSEs and the seconds. The variance between the independent chains estimates the MSE from one run."""

    def run(key):
        settings = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(
            NUTS(getattr(numpyro_models, name)), num_warmup=BASELINE_WARMUP_STEPS, num_samples=draws, **settings
        )
        mcmc.run(key, data)
        samples = mcmc.get_samples(group_by_chain=True)
        return samples, jax.tree.map(lambda value: (value.mean((0, 1)), value.std((0, 1))), samples)

    with jax.enable_x64(True):
        program = jax.jit(run).lower(key := jax.random.key(0)).compile()
        start_time = time.perf_counter()
        samples, _ = jax.block_until_ready(program(key))
        seconds = time.perf_counter() - start_time
    errors = measure.estimate_mse(measure.flatten_draws(name, samples), batches_per_chain=1)
    return {statistic: error[None] for statistic, error in errors.items()}, seconds


def run_srmc(name: str, data: dict, uses_sample_estimates: bool = False, **options) -> dict:
    start_time = time.perf_counter()
    fit = measure.sample(name, data, **options)
    if uses_sample_estimates:
        values = measure.flatten_draws(name, fit.draws)
        estimates = measure.compute_sample_estimates(values[:1])
        estimates |= {"mean": values.mean((0, 1)), "sd": values.std((0, 1))}
    else:
        estimates = measure.get_summary_estimates(fit.summary())
    return estimates | {
        "seconds": time.perf_counter() - start_time,
        "problems": {problem.kind for problem in fit.problems},
    }


def compare_model(name: str, data: dict, chains: int, draws: int, seed_count: int) -> str:
    """Return one row of the table."""
    size_options = {"chains": chains, "draws": draws}
    truth_options = size_options | {"draws": TRUTH_LENGTH_FACTOR * draws, "warmup": BASELINE_WARMUP_STEPS}
    truth = run_srmc(name, data, repellence=None, seed=measure.TRUTH_SEEDS[0], **truth_options)
    baseline_errors, baseline_seconds = run_numpyro(name, data, **size_options)
    baseline_efficiency = measure.compute_efficiency(baseline_errors, baseline_seconds)
    gains = {}
    seconds = {}
    problems = set()
    for arm, options in ARMS.items():
        runs = [
            run_srmc(name, data, arm == "plain", seed=seed, **size_options, **options) for seed in range(1 + seed_count)
        ]
        # The first run includes compilation, so only its estimates are used.
        seconds[arm] = np.mean([run["seconds"] for run in runs[1:]])
        srmc_efficiency = measure.compute_efficiency(measure.compute_squared_errors(runs, truth), seconds[arm])
        gains[arm] = {key: srmc_efficiency[key] / baseline_efficiency[key] for key in srmc_efficiency}
        problems |= {f"{kind} ({arm})" for run in runs for kind in run["problems"]}
    figures = [seconds["default"], baseline_seconds]
    figures += [
        gains["default"][statistic, parameter] for statistic in ("mean", "sd") for parameter in ("median", "worst")
    ]
    figures += [gains[arm]["mean", "median"] for arm in ("plain", "float32")]
    return f"| {name} | {' | '.join(f'{figure:.2g}' for figure in figures)} | {', '.join(sorted(problems))} |"


def main() -> None:
    parser = measure.build_suite_parser(__doc__)
    parser.set_defaults(models=MODELS)
    parser.add_argument("--chains", type=int, default=1024)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=4, help="timed runs of each arm")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # The table lists the problems.
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", HEADING, sep="\n")
    for name in options.models:
        data = suite.model(name).load(options.data)
        print(compare_model(name, data, options.chains, options.draws, options.seeds), flush=True)


if __name__ == "__main__":
    main()
