"""Run each example with srmc's defaults and with its own library's sampler, and compare every mean and sd.

A z-score is in standard errors of the difference. The libraries' runs are cached, so the same command resumes.
"""

import argparse
import warnings
from functools import partial

import arviz
import jax
import numpy as np
import pymc as pm
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs
from scipy import stats

import srmc
from benchmarks import measure
from benchmarks.adapters import numpyro_examples, pymc_examples

EXAMPLES = {
    build.__name__.removeprefix("build_"): build for build in (*numpyro_examples.EXAMPLES, *pymc_examples.EXAMPLES)
}
FALSE_POSITIVE_RATE = 0.01  # Per model.


def run_numpyro(model, args, seed):
    is_mixed = any(value.dtype.kind == "i" for value in srmc.from_numpyro(model, *args).init.values())
    kernel, method = (DiscreteHMCGibbs(NUTS(model)), "sequential") if is_mixed else (NUTS(model), "vectorized")
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, chain_method=method, progress_bar=False)
    mcmc.run(jax.random.key(seed), *args)
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    return _summarize_draws(draws, mcmc.get_extra_fields().get("diverging", 0))


def run_pymc(model, seed):
    trace = pm.sample(model=model, chains=4, cores=1, random_seed=seed, progressbar=False)
    draws = {name: array.to_numpy() for name, array in trace.posterior.items()}
    return _summarize_draws(draws, trace.sample_stats.diverging)


def _summarize_draws(draws, diverging):
    table = arviz.summary({name: array.astype(float) for name, array in draws.items()}, round_to="none")
    labels = table.index.str.replace(" ", "").to_numpy(str)
    return {name: table[name].to_numpy() for name in table} | {"labels": labels, "divergences": int(np.sum(diverging))}


def compare_example(name: str, seed: int, cache: measure.Cache) -> str:
    example = EXAMPLES[name](np.random.default_rng(0))
    is_pymc = isinstance(example, pm.Model)
    if is_pymc:
        model = srmc.from_pymc(example)
        run_library = partial(run_pymc, example)
    else:
        model = srmc.from_numpyro(example[0], *example[1])
        run_library = partial(run_numpyro, *example)
    fit = srmc.sample(model, seed=seed)
    library_summary = cache.get(name, "library", 0, run_library)
    summary = fit.summary().reindex(library_summary["labels"])
    # Skip nearly constant labels, whose MCSE is unreliable. srmc's MCSE is NaN where the tails are too heavy.
    min_sd = np.where(np.char.startswith(library_summary["labels"], "label"), 0.1, 1e-9)
    is_varying = np.minimum(summary["sd"].to_numpy(), library_summary["sd"]) > min_sd

    def compute_z_scores(statistic: str):
        difference = np.abs(summary[statistic] - library_summary[statistic])
        standard_error = np.hypot(summary[f"{statistic}_error"], library_summary[f"mcse_{statistic}"])
        return (difference / standard_error)[is_varying]

    z_scores = np.array([compute_z_scores("mean"), compute_z_scores("sd")])
    comparison_count = np.isfinite(z_scores).sum()
    worst_label = library_summary["labels"][is_varying][np.nanargmax(z_scores) % z_scores.shape[1]]
    cells = [
        name,
        "PyMC" if is_pymc else "NumPyro",
        comparison_count,
        f"{np.nanmax(z_scores):.1f} ({worst_label})",
        f"{stats.norm.isf(FALSE_POSITIVE_RATE / 2 / comparison_count):.1f}",
        ", ".join(problem.kind for problem in fit.problems) or "none",
        f"{summary['effective_draws'][is_varying].min():.0f}",
        f"{np.nanmin(library_summary['ess_bulk'][is_varying]):.0f}",
        library_summary["divergences"],
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--seed", type=int, default=0, help="the seed of srmc's runs")
    parser.add_argument("--results", default=measure.RESULTS_DIRECTORY / "adapters")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print(
        "| Model | Library | Compared | Maximum z | Critical z | Problems | ESS | Library ESS | Library divergences |"
    )
    for name in options.models:
        print(compare_example(name, options.seed, measure.Cache(options.results)), flush=True)


if __name__ == "__main__":
    main()
