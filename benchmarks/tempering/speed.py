"""MSE × seconds for mode weights and the log evidence, excluding compilation, with the reference N(0, 3²) for all.

BlackJAX and TensorFlow Probability run HMC with a tuned step size on two cores. dynesty and nautilus use their defaults
on one core, so their time is halved. Each library is run if it is installed.
"""

import importlib.util
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import srmc
from benchmarks.harness import build_argument_parser, print_table
from benchmarks.tempering import models

REFERENCE = models.Normal(3.0)


def split_log_density(reference_target: models.ReferenceTarget):
    def log_prior(x):
        return REFERENCE.log_prob(x).sum()

    return log_prior, lambda x: reference_target.model.log_density(x) - log_prior(x), len(reference_target.model.init)


def prepare_srmc(reference_target: models.ReferenceTarget, jumps: bool = True):
    def run(seed: int):
        fit = srmc.sample(reference_target.model, tempering=srmc.ParallelTempering(REFERENCE, jumps=jumps), seed=seed)
        return fit.estimate(reference_target.compute_indicators).value, fit.log_evidence.value

    return run


def compile_for_two_threads(run_thread):
    program = jax.jit(run_thread)
    pool = ThreadPoolExecutor(2)

    def run_seed(seed: int):
        with jax.enable_x64(True):
            return jax.device_get(program(jax.random.key(seed)))

    def run(seed: int):
        weights, log_evidence = zip(*pool.map(run_seed, (2 * seed, 2 * seed + 1)), strict=True)
        return np.mean(weights, 0), special.logsumexp(log_evidence) - np.log(2)

    return run


def prepare_blackjax(reference_target: models.ReferenceTarget, particle_count: int = 2000):
    import blackjax

    log_prior, log_likelihood, dimension = split_log_density(reference_target)

    def build_sampler(step_size):
        settings = {"step_size": step_size, "inverse_mass_matrix": jnp.ones(dimension), "num_integration_steps": 5}
        kernel = blackjax.hmc.build_kernel(), blackjax.hmc.init, blackjax.smc.extend_params(settings)
        return blackjax.adaptive_tempered_smc(
            log_prior, log_likelihood, *kernel, blackjax.smc.resampling.systematic, 0.8, num_mcmc_steps=3
        )

    def step(carry):
        key, state, step_size, log_evidence = carry
        key, step_key = jax.random.split(key)
        state, info = build_sampler(step_size).step(step_key, state)
        step_size *= jnp.exp(info.update_info.acceptance_rate.mean() - 0.9)
        return key, state, step_size, log_evidence + info.log_likelihood_increment

    def run_thread(key):
        init_key, key = jax.random.split(key)
        state = build_sampler(1.0).init(REFERENCE.sd * jax.random.normal(init_key, (particle_count, dimension)))
        _, state, _, log_evidence = jax.lax.while_loop(lambda c: c[1].tempering_param < 1, step, (key, state, 1.0, 0.0))
        return state.weights @ jax.vmap(reference_target.compute_indicators)(state.particles), log_evidence

    return compile_for_two_threads(run_thread)


def prepare_tfp(reference_target: models.ReferenceTarget, chains: int = 2, draws: int = 2000):
    from tensorflow_probability.substrates.jax import mcmc

    log_prior, log_likelihood, dimension = split_log_density(reference_target)
    betas = np.r_[np.geomspace(1, 3e-3, 7 if dimension == 2 else 19), 0]

    def build_inner_kernel(log_density):
        step_sizes = np.broadcast_to(0.2 / np.sqrt(betas + 0.01)[:, None, None], (len(betas), chains, 1))
        return mcmc.HamiltonianMonteCarlo(log_density, jnp.asarray(step_sizes), 4)

    def run_thread(key):
        batched = partial(jnp.vectorize, signature="(d)->()")
        log_densities = {"tempered_log_prob_fn": batched(log_likelihood), "untempered_log_prob_fn": batched(log_prior)}
        kernel = mcmc.ReplicaExchangeMC(
            None, betas, build_inner_kernel, mcmc.even_odd_swap_proposal_fn(1.0), **log_densities
        )
        initial_positions = jnp.tile(reference_target.model.init, (chains, 1))
        x = mcmc.sample_chain(
            draws, initial_positions, kernel=kernel, num_burnin_steps=draws // 5, trace_fn=None, seed=key
        )
        return jax.vmap(reference_target.compute_indicators)(x.reshape(-1, dimension)).mean(0), jnp.nan

    return compile_for_two_threads(run_thread)


def prepare_nested_sampler(reference_target: models.ReferenceTarget, name: str):
    _, log_likelihood, dimension = split_log_density(reference_target)
    evaluate = jax.jit(log_likelihood)
    evaluate_batch = jax.jit(jax.vmap(log_likelihood))

    def transform_unit_cube(unit):
        return REFERENCE.sd * special.ndtri(unit)

    @jax.enable_x64(True)
    def run(seed: int):
        if name == "dynesty":
            import dynesty

            sampler = dynesty.NestedSampler(
                lambda x: float(evaluate(x)), transform_unit_cube, dimension, rstate=np.random.default_rng(seed)
            )
            sampler.run_nested(print_progress=False)
            x = sampler.results.samples
            log_weights = sampler.results.logwt
            log_evidence = sampler.results.logz[-1]
        else:
            import nautilus

            sampler = nautilus.Sampler(
                transform_unit_cube, lambda x: np.asarray(evaluate_batch(x)), dimension, vectorized=True, seed=seed
            )
            sampler.run()
            x, log_weights, _ = sampler.posterior()
            log_evidence = sampler.log_z
        return special.softmax(log_weights) @ np.asarray(jax.vmap(reference_target.compute_indicators)(x)), log_evidence

    return run


# The package, the function that prepares the sampler, and the seed counts in 2 and in 20 dimensions.
SAMPLERS = {
    "srmc": ("srmc", prepare_srmc, 10, 5),
    "srmc, no jumps": ("srmc", partial(prepare_srmc, jumps=False), 10, 2),
    "BlackJAX": ("blackjax", prepare_blackjax, 20, 5),
    "TFP": ("tensorflow_probability", prepare_tfp, 10, 5),
    "dynesty": ("dynesty", partial(prepare_nested_sampler, name="dynesty"), 3, 0),
    "nautilus": ("nautilus", partial(prepare_nested_sampler, name="nautilus"), 1, 0),
}
TARGETS = {"two": models.build_bimodal_mixture, "twenty": models.build_20d_mixture}


def build_rows(target: str, samplers: list[str], quick: bool):
    reference_target = TARGETS[target]()
    for name in samplers:
        package, prepare, *seed_counts = SAMPLERS[name]
        seed_count = min(seed_counts[target == "twenty"], 1 if quick else 99)
        if not seed_count or not importlib.util.find_spec(package):
            continue
        run = prepare(reference_target)
        results = []
        seconds = []
        is_nested = package in ("dynesty", "nautilus")
        for seed in range(seed_count + (not is_nested)):
            start_time = time.perf_counter()
            results.append(run(seed))
            seconds.append((time.perf_counter() - start_time) / (1 + is_nested))
        weights, log_evidence = map(np.array, zip(*results, strict=True))
        errors = (np.mean((weights - reference_target.weights) ** 2), np.mean(log_evidence**2))
        median_seconds = np.median(seconds[-seed_count:])
        yield (
            target,
            name,
            f"{median_seconds:.2f}",
            *(f"{error**0.5:.2g}" for error in errors),
            *(f"{error * median_seconds:.2g}" for error in errors),
        )


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    header = ["Target", "Sampler", "Seconds", "Weight RMSE", "Evidence RMSE", "Weight cost", "Evidence cost"]
    print_table(
        "A cost is squared error × seconds",
        header,
        (row for target in options.only for row in build_rows(target, options.samplers, options.quick)),
    )


if __name__ == "__main__":
    main()
