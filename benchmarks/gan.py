"""The GAN samplers, on a mixture of 25 Gaussians.

python -m benchmarks.gan [quality] [last_states] [long_chains] [speed] [--cache DIRECTORY]

Training the ten networks takes several minutes, so pass `--cache` to store their weights.
"""

import time
import warnings
from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

import srmc
from benchmarks.harness import build_argument_parser, print_table
from examples import gan_25_gaussians as example
from srmc import gan

SAMPLE_COUNT = 2500  # Per network and method.
MEASURES = ["High-quality, %", "Modes", "Rarest mode, %", "Most frequent, %", "Within-mode sd"]


def format_mean_and_range(values, format_spec):
    """Format the mean and the range over the networks."""
    low, high = (format(value, format_spec) for value in (min(values), max(values)))
    return low if low == high else f"{np.mean(values):{format_spec}} ({low} to {high})"


def format_quality(samples):
    high_quality_fractions, counts, sds = map(np.array, zip(*map(example.measure_quality, samples), strict=True))
    weights = 100 * counts / counts.sum(1, keepdims=True)
    modes = np.count_nonzero(counts, axis=1)
    extremes = [f"{weights.min(1).mean():.1f}", f"{weights.max(1).mean():.1f}"]
    return [
        format_mean_and_range(100 * high_quality_fractions, ".1f"),
        format_mean_and_range(modes, ".3g"),
        *extremes,
        f"{sds.mean():.3f}",
    ]


def sample_generators(targets):
    return [
        target.generate(target.reference.sample(jax.random.key(i), (SAMPLE_COUNT,))) for i, target in enumerate(targets)
    ]


def build_row(name, method, targets):
    results = [method(target, SAMPLE_COUNT, seed=seed) for seed, target in enumerate(targets)]
    samples = [result.draws for result in results]
    pairs = [
        tuple(map(example.measure_quality, pair)) for pair in zip(sample_generators(targets), samples, strict=True)
    ]
    max_low_quality_ratio = max((1 - after[0]) / (1 - before[0]) for before, after in pairs)
    lost_mode_count = sum(np.sum((before[1] > 0) & (after[1] == 0)) for before, after in pairs)
    evaluations_per_sample = np.mean([result.evaluations for result in results]) / SAMPLE_COUNT
    return [
        name,
        *format_quality(samples),
        f"{max_low_quality_ratio:.2f}",
        lost_mode_count,
        f"{evaluations_per_sample:.0f}",
        sum(bool(result.problems) for result in results),
    ]


HEADER = ["Method", *MEASURES, "Maximum low-quality ratio", "Modes lost", "Evaluations per sample", "Problems"]


def study_quality(get_targets):
    def build_rows(kind):
        yield ["Generator", *format_quality(sample_generators(get_targets(kind, "fine-tuned"))), "", "", 1, ""]
        for stage in ("as trained", "fine-tuned"):
            for name, method in example.METHODS.items():
                yield build_row(f"{stage}: {name}", method, get_targets(kind, stage))
        yield build_row(
            "fine-tuned: DRS, percentile=95", partial(gan.reject, percentile=95), get_targets(kind, "fine-tuned")
        )
        yield build_row("fine-tuned: refine, isotonic", gan.refine, get_targets(kind, "fine-tuned", "isotonic"))

    exact = [np.asarray(example.draw_real_samples(jax.random.key(seed), SAMPLE_COUNT)) for seed in range(5)]
    print_table("Exact draws", MEASURES, [format_quality(exact)])
    for kind in ("GAN", "WGAN"):
        print_table(kind, HEADER, build_rows(kind))


KERNELS = {"RedrawMALA": None, "MALA": srmc.MALA()}


def study_last_states(get_targets):
    def build_rows():
        for (name, kernel), alpha in product(KERNELS.items(), (0, 1e-3, 1e-2)):
            rule = srmc.Repellence.published(alpha) if alpha else None
            method = partial(gan.refine, kernel=kernel, repellence=rule, steps=128)
            yield build_row(f"{name}, α = {alpha}", method, get_targets("GAN", "fine-tuned"))

    print_table("Published repellence in refine, 128 steps", HEADER, build_rows())


def study_long_chains(get_targets):
    fine_tuned_targets = get_targets("GAN", "fine-tuned")
    sample = partial(srmc.sample, warmup=2000, draws=20_000, thin=20, dtype="float32", progress=False)

    def build_rows():
        for (name, kernel), rule in product(KERNELS.items(), (None, srmc.Repellence())):
            fits = [
                sample(target, kernel=kernel, repellence=rule, seed=seed)
                for seed, target in enumerate(fine_tuned_targets)
            ]
            samples = [
                target.generate(fit.draws).reshape(-1, 2) for target, fit in zip(fine_tuned_targets, fits, strict=True)
            ]
            enabled_count = sum(not any("Repellence" in note for note in fit.notes) for fit in fits) if rule else ""
            yield [
                name,
                "default" if rule else "off",
                *format_quality(samples),
                enabled_count,
                sum(bool(fit.problems) for fit in fits),
            ]

    header = ["Kernel", "Repellence", *MEASURES, "Remained enabled", "Problems"]
    print_table("Default repellence in srmc.sample, 4 chains of 20,000 steps", header, build_rows())


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    jax.block_until_ready(function(*arguments, **options))
    return time.perf_counter() - start_time


def study_speed(get_targets):
    target = get_targets("GAN", "fine-tuned")[0]
    step_count = 100
    step_size = 1e-4

    @partial(jax.jit, static_argnums=0)
    def run_ddls(count, key):
        """Run DDLS as a direct JAX loop, with no checks and all chains in one batch."""

        def take_step(z, key):
            gradient = jax.vmap(jax.grad(target.log_density))(z)
            return z + step_size * gradient + jnp.sqrt(2 * step_size) * jax.random.normal(key, z.shape), None

        keys = jax.random.split(key, step_count + 1)
        return jax.vmap(target.generator)(jax.lax.scan(take_step, jax.random.normal(keys[0], (count, 2)), keys[1:])[0])

    calls = {name: partial(example.METHODS[name], target, seed=0) for name in ("refine", "Rejection (DRS)", "MH-GAN")}
    calls["DDLS, 100 steps"] = partial(
        gan.refine, target, kernel=srmc.ULA(step_size=step_size), steps=step_count, seed=0
    )
    calls["The same as a direct JAX loop"] = partial(run_ddls, key=jax.random.key(0))
    sizes = (1000, 30_000)
    rows = ([name, *(f"{time_call(call, size):.2f}" for size in (1000, *sizes))] for name, call in calls.items())
    print_table("Seconds", ["Method", "First call, 1,000 samples", *(f"{size:,}" for size in sizes)], rows)


def main():
    studies = {
        study.__name__.removeprefix("study_"): study
        for study in (study_quality, study_last_states, study_long_chains, study_speed)
    }
    parser = build_argument_parser(__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}; by default all")
    parser.add_argument("--cache", help="a directory for the trained weights")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"unknown study: {unknown.pop()}")
    warnings.simplefilter("ignore", srmc.SamplingWarning)
    train = cache(partial(example.train_networks, cache=arguments.cache))

    @cache
    def get_targets(kind, stage, method="logistic"):
        models = [train(kind, seed) for seed in range(1 if arguments.quick else 5)]
        return [example.build_calibrated_target(model["generator"], model[stage], method) for model in models]

    for name in arguments.studies or studies:
        studies[name](get_targets)


if __name__ == "__main__":
    main()
