"""Efficiency for the marginals against PyMC, NumPyro and thrml, on two cores and excluding compilation.

The Ising marginals are 0.5. For variable selection the ground truth is the mean of the srmc runs, whose squared error
is estimated from their variance. Slow samplers take fewer draws, plus 20% for warm-up.
"""

import logging
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import srmc
from benchmarks.harness import build_argument_parser, print_table, run_in_subprocess
from benchmarks.reliability.resources import get_peak_megabytes
from srmc.energy import Ising, lattice

SIDE, COUPLING = 32, 0.3
ROW_COUNT, PREDICTOR_COUNT, INCLUSION_PROBABILITY, SLAB_SD = 150, 100, 0.2, 0.3
_rng = np.random.default_rng(0)
X = np.sqrt(0.7) * _rng.normal(size=(ROW_COUNT, PREDICTOR_COUNT)) + np.sqrt(0.3) * _rng.normal(size=(ROW_COUNT, 1))
_coefficients = _rng.normal(0, SLAB_SD, PREDICTOR_COUNT) * (_rng.random(PREDICTOR_COUNT) < INCLUSION_PROBABILITY)
Y = X @ _coefficients + _rng.normal(size=ROW_COUNT)
GRAM = SLAB_SD**2 * X.T @ X
CROSS_PRODUCTS = SLAB_SD * X.T @ Y
PRIOR_LOG_ODDS = np.log(INCLUSION_PROBABILITY / (1 - INCLUSION_PROBABILITY))


def ising_log_density(x, xp=jnp):
    spins = 2 * x - 1
    return COUPLING * (spins * (xp.roll(spins, 1, 0) + xp.roll(spins, 1, 1))).sum()


def collapsed_log_density(z, cholesky=jnp.linalg.cholesky, solve=jax.scipy.linalg.solve_triangular, xp=jnp):
    """The log density of the inclusion indicators `z`, with the coefficients marginalized."""
    cholesky_factor = cholesky(np.eye(PREDICTOR_COUNT) + z[:, None] * GRAM * z)
    whitened = solve(cholesky_factor, z * CROSS_PRODUCTS, lower=True)
    return (whitened**2).sum() / 2 - xp.log(xp.diag(cholesky_factor)).sum() + PRIOR_LOG_ODDS * z.sum()


def joint_log_density(z, beta):
    effects = z * beta
    return effects @ CROSS_PRODUCTS - effects @ (effects @ GRAM) / 2 + PRIOR_LOG_ODDS * z.sum()


def prepare_srmc(model: str, draws: int, **options):
    targets = {
        "ising": Ising(lattice(SIDE, SIDE), COUPLING),
        "collapsed": srmc.Model(collapsed_log_density, np.zeros(PREDICTOR_COUNT), support=srmc.binary),
        "mixed": srmc.Model(
            lambda x: joint_log_density(**x) - x["beta"] @ x["beta"] / 2,
            {"z": np.zeros(PREDICTOR_COUNT), "beta": np.zeros(PREDICTOR_COUNT)},
            support={"z": srmc.binary},
        ),
    }

    def run(seed: int, is_short: bool = False):
        size_options = {"draws": 8, "warmup": None if model == "mixed" else 0} if is_short else {"draws": draws}
        value = srmc.sample(targets[model], seed=seed, **options, **size_options).estimate().value
        return value["z"] if model == "mixed" else value

    run(99, is_short=True)
    return run


def compile_for_two_threads(run_chain):
    """Compile `run_chain(key)`, and return a function of a seed that averages its marginals over two threads."""
    with jax.enable_x64(True):
        program = jax.jit(run_chain).lower(jax.random.key(0)).compile()

    def run_seed(seed: int):
        with jax.enable_x64(True):
            return np.asarray(program(jax.random.key(seed)))

    return lambda seed: np.mean(list(ThreadPoolExecutor(2).map(run_seed, (2 * seed, 2 * seed + 1))), 0)


def prepare_numpyro(model: str, draws: int):
    import numpyro
    from numpyro import distributions, infer

    def program():
        z = numpyro.sample("z", distributions.Bernoulli(0.5).expand([SIDE**2 if model == "ising" else PREDICTOR_COUNT]))
        # DiscreteHMCGibbs needs a continuous parameter.
        beta = numpyro.sample("beta", distributions.Normal().expand([PREDICTOR_COUNT if model == "mixed" else 1]))
        z = 1.0 * z
        if model == "ising":
            log_density = ising_log_density(z.reshape(SIDE, SIDE))
        elif model == "mixed":
            log_density = joint_log_density(z, beta)
        else:
            log_density = collapsed_log_density(z)
        numpyro.factor("rest", log_density)

    def run_chain(key):
        kernel = infer.DiscreteHMCGibbs(infer.NUTS(program), modified=True)
        mcmc = infer.MCMC(kernel, num_warmup=draws // 5, num_samples=draws, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()["z"].mean(0)

    return compile_for_two_threads(run_chain)


def prepare_pymc(model: str, draws: int):
    import pymc
    import pytensor.tensor as pt

    logging.getLogger("pymc").setLevel(logging.ERROR)
    with pymc.Model() as context:
        z = pymc.Bernoulli("z", 0.5, shape=(SIDE, SIDE) if model == "ising" else PREDICTOR_COUNT)
        if model == "mixed":
            pymc.Potential("rest", joint_log_density(z, pymc.Normal("beta", shape=PREDICTOR_COUNT)))
        elif model == "ising":
            pymc.Potential("rest", ising_log_density(z, pt))
        else:
            pymc.Potential("rest", collapsed_log_density(z, pt.linalg.cholesky, pt.linalg.solve_triangular, pt))

    def run(seed: int):
        settings = {"chains": 2, "cores": 2, "progressbar": False, "compute_convergence_checks": False}
        posterior = pymc.sample(draws, tune=draws // 5, random_seed=seed, model=context, **settings).posterior
        run.seconds = posterior.attrs["sampling_time"]  # Excludes compilation.
        return posterior["z"].mean(("chain", "draw")).values

    return run


def prepare_thrml(model: str, draws: int):
    import thrml
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes = [thrml.SpinNode() for _ in range(SIDE**2)]
    block_indices = np.indices((SIDE, SIDE)).sum(0).ravel() % 2
    edges = [(nodes[a], nodes[b]) for a, b in lattice(SIDE, SIDE).edges]
    ebm = IsingEBM(nodes, edges, jnp.zeros(len(nodes)), jnp.ones(len(edges)), jnp.array(COUPLING))
    blocks = [thrml.Block([nodes[i] for i in np.flatnonzero(block_indices == color)]) for color in (0, 1)]
    program = IsingSamplingProgram(ebm, blocks, [])
    schedule = thrml.SamplingSchedule(100, draws, 1)

    @jax.jit
    def run_chain(key):
        init_key, sample_key = jax.random.split(key)
        initial_state = list(jax.random.bernoulli(init_key, shape=(2, SIDE**2 // 2)))
        return thrml.sample_states(sample_key, program, schedule, initial_state, [], [thrml.Block(nodes)])[0].mean(0)

    def run(seed: int):
        keys = jax.random.split(jax.random.key(seed), 4)
        return np.mean(list(ThreadPoolExecutor(2).map(run_chain, keys)), 0)

    run_chain(jax.random.key(0))  # Compile.
    return run


def prepare_srmc_without_repellence(model: str, draws: int):
    return prepare_srmc(model, draws, repellence=None)


def prepare_srmc_without_coupling(model: str, draws: int):
    return prepare_srmc(model, draws, kernel=srmc.Gibbs())


# For each model: (sampler, draws per chain, run count). srmc is first, since it defines the ground truth.
PLANS = {
    "ising": [
        (prepare_srmc, 1000, 5),
        (prepare_srmc_without_repellence, 1000, 5),
        (prepare_thrml, 1000, 5),
        (prepare_numpyro, 500, 1),
        (prepare_pymc, 100, 1),
    ],
    "collapsed": [
        (prepare_srmc, 500, 2),
        (prepare_srmc_without_repellence, 500, 1),
        (prepare_numpyro, 500, 1),
        (prepare_pymc, 300, 1),
    ],
    "mixed": [
        (prepare_srmc, 1000, 8),
        (prepare_srmc_without_repellence, 1000, 4),
        (prepare_srmc_without_coupling, 1000, 4),
        (prepare_numpyro, 2000, 8),
        (prepare_pymc, 1000, 1),
    ],
}


def time_runs(sampler, model: str, draws: int, run_count: int) -> tuple[np.ndarray, float]:
    warnings.simplefilter("ignore")
    run = sampler(model, draws)
    results = []
    seconds = []
    for seed in range(run_count):
        start_time = time.perf_counter()
        results.append(np.ravel(run(seed + 10 * (sampler is not prepare_srmc))))
        seconds.append(getattr(run, "seconds", time.perf_counter() - start_time))
    return np.array(results), float(np.median(seconds))


def build_efficiency_rows(model: str, quick: bool):
    for sampler, draws, run_count in PLANS[model]:
        results, seconds = time_runs(sampler, model, draws // 10 if quick else draws, run_count)
        if sampler is prepare_srmc:
            truth = 0.5 if model == "ising" else results.mean(0)
        error = np.mean((results - truth) ** 2) * (
            run_count / (run_count - 1) if sampler is prepare_srmc and model != "ising" else 1
        )
        if sampler is prepare_srmc:
            srmc_cost = error * seconds
            truth_error = 0 if model == "ising" else error / run_count
        else:
            error -= truth_error
        label = sampler.__name__.removeprefix("prepare_")
        yield model, label, f"{seconds:.2f}", f"{error:.2g}", f"{error * seconds / srmc_cost:,.1f}"


def measure_tracking(side: int) -> tuple[str, ...]:
    warnings.simplefilter("ignore")
    model = Ising(lattice(side, side), COUPLING)
    fit = srmc.sample(model, track=model.energy, chains=2, draws=40, warmup=60, seed=0)
    start_time = time.perf_counter()
    value, error = fit.extend(100).estimate()
    nanoseconds = (time.perf_counter() - start_time) * 1e9 / (100 * side**2)
    return (
        f"{side**2:,}",
        f"{nanoseconds:.0f}",
        f"{get_peak_megabytes():.0f}",
        f"{value / side**2:.5f} ± {error / side**2:.5f}",
    )


def measure_labels(label_count: int) -> tuple[str, ...]:
    """Time a mixture of three normals with unknown means, excluding compilation."""
    rng, means = np.random.default_rng(0), np.array([-4.0, 0, 4])
    y = rng.normal(rng.choice(means, label_count))
    model = srmc.Model(
        lambda x: -(jnp.sum((y - x["means"][x["labels"]]) ** 2) + jnp.sum((x["means"] - means) ** 2)) / 2,
        {"labels": np.ones(label_count), "means": means},
        support={"labels": srmc.categorical(3)},
    )
    fit = srmc.sample(model, draws=50, seed=0, progress=False)
    start_time = time.perf_counter()
    fit.extend(200, progress=False)
    seconds = time.perf_counter() - start_time
    return f"{label_count:,}", f"{seconds:.2f}", f"{seconds * 1e9 / (4 * 200 * label_count):.0f}"


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*PLANS, "labels", "million"], default=[*PLANS, "labels", "million"]
    )
    options = parser.parse_args()
    rows = (row for model in options.only if model in PLANS for row in build_efficiency_rows(model, options.quick))
    print_table("Marginals", ["Model", "Sampler", "Seconds", "Squared error", "Relative efficiency of srmc"], rows)
    if "labels" in options.only:
        rows = map(measure_labels, (100, 1000) if options.quick else (1000, 10_000, 100_000))
        print_table("A mixture's labels", ["Labels", "Seconds for 4 × 200 draws", "ns per label and draw"], rows)
    if "million" in options.only:
        sides = (32, 100) if options.quick else (100, 316, 1000)
        header = ["Spins", "ns per spin and sweep", "Peak MB", "Energy per spin"]
        rows = (run_in_subprocess(measure_tracking, side) for side in sides)
        print_table("Ising with `track`, 2 chains", header, rows)


if __name__ == "__main__":
    main()
