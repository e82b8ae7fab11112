"""Runs nautilus, pocoMC, dynesty and emcee to a nominal ESS of 1,000, and appends a JSON line for each run.

It does not import srmc, so it can run in an environment of its own.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.gradient_free.problems import PROBLEMS, Problem

TARGET_ESS = 1000
MAX_CALL_COUNT = 1_500_000


class CountedLikelihood:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.call_count = problem, 0

    def __call__(self, x):
        self.call_count += 1
        return self.problem.log_likelihood(x)


def build_prior_transform(problem: Problem):
    """Interpolate each quantile function, since a call of SciPy's takes longer than the likelihood."""
    from scipy import special

    scores = np.linspace(-7, 7, 20001)
    quantiles = np.array([prior.ppf(special.ndtr(scores)) for prior in problem.priors])
    rows = np.arange(len(quantiles))

    def transform(u):
        position = (np.clip(special.ndtri(u), -6.999, 6.999) - scores[0]) / (scores[1] - scores[0])
        index = position.astype(int)
        return quantiles[rows, index] + (position - index) * (quantiles[rows, index + 1] - quantiles[rows, index])

    return transform


def run_nautilus(problem, likelihood, size, seed):
    import nautilus

    sampler = nautilus.Sampler(build_prior_transform(problem), likelihood, len(problem.priors), size, seed=seed)
    sampler.run(n_eff=TARGET_ESS, n_like_max=MAX_CALL_COUNT)
    points, log_weights, _ = sampler.posterior()
    return points, np.exp(log_weights), sampler.log_z


def run_pocomc(problem, likelihood, size, seed):
    import pocomc

    sampler = pocomc.Sampler(pocomc.Prior(problem.priors), likelihood, None, size, size // 2, random_state=seed)
    sampler.run(n_total=TARGET_ESS, n_evidence=TARGET_ESS, progress=False)
    points, weights, _, _ = sampler.posterior()
    return points, weights, sampler.evidence()[0]


def run_dynesty(problem, likelihood, size, seed):
    """Its default below ten dimensions, uniform sampling in ellipsoids, takes over a million calls on two problems."""
    import dynesty

    rng, transform = np.random.default_rng(seed), build_prior_transform(problem)
    sampler = dynesty.NestedSampler(likelihood, transform, len(problem.priors), size, sample="rwalk", rstate=rng)
    sampler.run_nested(maxcall=MAX_CALL_COUNT, print_progress=False)
    return sampler.results.samples, sampler.results.importance_weights(), sampler.results.logz[-1]


def run_emcee(problem, likelihood, size, seed):
    """Differential-evolution moves on the unit cube, from the prior. It gives no evidence."""
    import emcee

    np.random.seed(seed)
    dimension, transform = len(problem.priors), build_prior_transform(problem)
    walker_count = max(size, 4 * dimension)

    def log_density(u):
        return likelihood(transform(u)) if np.all((u > 0) & (u < 1)) else -np.inf

    moves = [(emcee.moves.DEMove(), 0.8), (emcee.moves.DESnookerMove(), 0.2)]
    sampler = emcee.EnsembleSampler(walker_count, dimension, log_density, moves=moves)
    state = np.random.uniform(size=(walker_count, dimension))
    while True:
        state = sampler.run_mcmc(state, max(200, sampler.iteration // 4))
        chain = sampler.get_chain(discard=sampler.iteration // 2)
        ess = chain[..., 0].size / emcee.autocorr.integrated_time(chain, tol=0).max()
        if ess > TARGET_ESS or likelihood.call_count > MAX_CALL_COUNT / 3:
            points = transform(chain.reshape(-1, dimension))
            return points, np.ones(len(points)), np.nan


RUNNERS = {"nautilus": run_nautilus, "pocomc": run_pocomc, "dynesty": run_dynesty, "emcee": run_emcee}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("samplers", nargs="+", help="such as nautilus:500, with the number of live points or particles")
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=PROBLEMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for seed in arguments.seeds:
        for name in arguments.problems:
            for sampler in arguments.samplers:
                problem, (library, size) = PROBLEMS[name](), sampler.split(":")
                likelihood, start_time = CountedLikelihood(problem), time.perf_counter()
                points, weights, log_evidence = RUNNERS[library](problem, likelihood, int(size), seed)
                mean = np.average(points, 0, weights)
                row = {"problem": name, "sampler": sampler, "seed": seed, "calls": likelihood.call_count}
                row |= {"seconds": time.perf_counter() - start_time, "log_evidence": float(log_evidence)}
                row |= {"mean": mean.tolist(), "sd": (np.average((points - mean) ** 2, 0, weights) ** 0.5).tolist()}
                with arguments.output.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
