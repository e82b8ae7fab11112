"""Figures 8 and 9: the number of classes that Langevin chains visit under an energy model of images.

A small model of MNIST at 14 × 14 pixels substitutes for the paper's CIFAR-10 network. Classes are model-labeled.
"""

import sys
from typing import NamedTuple

import numpy as np
import numpyro.distributions
from matplotlib.figure import Figure

import srmc
from examples import digits
from experiments import command, energy_model, figures, images, runs, tables
from experiments.energy_model import NOISE_SD
from experiments.images import DATA_FILE as DATA_FILE

KERNEL = srmc.ULA(step_size=0.1 * NOISE_SD**2)
ALPHAS = 0.1, 1, 10  # In units of the noise variance.
# The paper's run sizes.
SINGLE_CHAIN_STEP_COUNT = 2000
CHAIN_COUNT, STEPS_PER_CHAIN = 10, 450
WARMUP_STEPS = 100
PLOTTED_DRAW_COUNT = 8  # Per seed.


class SeedResult(NamedTuple):
    table_row: np.ndarray
    class_count_curve: np.ndarray  # This and the next are of a single chain, at each cost.
    kl_curve: np.ndarray
    class_frequencies: np.ndarray  # Over `CHAIN_COUNT` chains.
    denoised_draws: np.ndarray


def downsample_images(binary_images):
    """Average each 2 × 2 block of pixels."""
    width = round(binary_images.shape[1] ** 0.5) // 2
    blocks = binary_images.reshape(-1, width, 2, width, 2)
    return blocks.mean((2, 4), dtype=np.float32).reshape(len(binary_images), -1)


def build_arm_settings(training_images, quick):
    """Return the arguments of `srmc.sample` by arm name."""
    rules = {
        f"α = {alpha:g} σ²": srmc.Repellence.published(alpha * NOISE_SD**2, force="difference") for alpha in ALPHAS
    }
    arms = {
        name: {"kernel": KERNEL, "repellence": repellence, "warmup": WARMUP_STEPS if name == runs.DEFAULT else 0}
        for name, repellence in runs.build_arms(rules, quick).items()
    }
    reference = numpyro.distributions.Normal(training_images.mean(0), np.sqrt(training_images.var(0) + NOISE_SD**2))
    tempering = srmc.ParallelTempering(reference, rungs=8, scans=1, jumps=False)
    arms[runs.TEMPERING] = {"kernel": srmc.MALA(), "tempering": tempering, "warmup": WARMUP_STEPS}
    return arms


def run_experiment(options):
    seed_count, gradient_budget, training_step_count = (2, 8000, 200) if options.quick else (8, 10_000, 4000)
    costs = np.geomspace(500, gradient_budget, 50)
    binary_images, labels = images.load_images(options)
    training_images = downsample_images(binary_images)
    layers = energy_model.train_network(training_images, training_step_count)
    predict_probabilities = digits.train_classifier(training_images, labels, step_count=training_step_count // 2)
    model = srmc.Model(energy_model.log_density, data=layers)
    rng = np.random.default_rng(0)
    initial_positions = rng.normal(rng.choice(training_images, seed_count), NOISE_SD)  # One noisy image per seed.

    def denoise_draws(draws):
        denoised = energy_model.denoise_images(draws.reshape(-1, draws.shape[-1]), layers)
        return np.clip(np.asarray(denoised), 0, 1).reshape(draws.shape)

    def count_classes(fit):
        probabilities = predict_probabilities(denoise_draws(fit.draws))
        return images.count_classes_cumulatively(probabilities.argmax(-1))

    def run_seed(seed, arm_settings):
        settings = arm_settings | {"seed": seed, "dtype": "float32"}
        is_default = isinstance(settings.get("repellence"), srmc.Repellence)
        single_chain_settings = settings | {"warmup": runs.MIN_WARMUP_STEPS} if is_default else settings
        fit = runs.sample_with_budget(
            gradient_budget, model, starts=initial_positions[seed, None], **single_chain_settings
        )
        counts = count_classes(fit)
        cumulative_cost = runs.compute_cumulative_cost(fit)
        class_count_curve = runs.get_values_at_costs(costs, cumulative_cost, np.count_nonzero(counts, 1))
        kl_curve = runs.get_values_at_costs(costs, cumulative_cost, images.compute_class_kl(counts))

        if "tempering" in settings:  # A tempered step updates every replica, so step counts are not comparable.
            equal_step_measures = [np.nan] * 3
            pooled_counts = np.full(images.CLASS_COUNT, np.nan)
        else:
            starts = np.tile(initial_positions[seed], (CHAIN_COUNT, 1))
            draw_count = STEPS_PER_CHAIN - settings["warmup"]
            multi_chain_fit = srmc.sample(model, starts=starts, draws=draw_count, progress=False, **settings)
            pooled_counts = count_classes(multi_chain_fit)[-1]
            single_chain_counts = counts[SINGLE_CHAIN_STEP_COUNT - settings["warmup"] - 1]
            equal_step_measures = [
                np.count_nonzero(single_chain_counts),
                images.compute_class_kl(single_chain_counts),
                images.compute_class_kl(pooled_counts),
            ]

        plotted_indices = np.linspace(0, len(counts) - 1, PLOTTED_DRAW_COUNT + 1).astype(int)[1:]
        return SeedResult(
            table_row=np.array([*equal_step_measures, kl_curve[-1], fit.stats["log_density"].mean()]),
            class_count_curve=class_count_curve,
            kl_curve=kl_curve,
            class_frequencies=pooled_counts / pooled_counts.sum(),
            denoised_draws=denoise_draws(fit.draws[0, plotted_indices]),
        )

    results_by_arm = {}
    for name, settings in build_arm_settings(training_images, options.quick).items():
        seed_results = [run_seed(seed, settings) for seed in range(seed_count)]
        # Stack each field along a leading seed axis.
        results_by_arm[name] = SeedResult(*map(np.array, zip(*seed_results, strict=True)))
    return costs, results_by_arm


def report_results(results):
    costs, results_by_arm = results
    header = [
        "",
        f"Classes in {SINGLE_CHAIN_STEP_COUNT:,} steps",
        f"KL in {SINGLE_CHAIN_STEP_COUNT:,} steps",
        f"KL of {CHAIN_COUNT} × {STEPS_PER_CHAIN}",
        f"KL at {costs[-1]:,.0f} gradients",
        "Mean log density",
    ]
    rows = [[name, *map(tables.format_mean, result.table_row.T)] for name, result in results_by_arm.items()]
    tables.print_table(header, rows)

    figure = Figure((11, 4.1), layout="constrained")
    curve_figure, image_figure = figure.subfigures(2, height_ratios=[3, 1])
    count_axes, kl_axes, frequency_axes = map(figures.style_axes, curve_figure.subplots(1, 3))
    class_ranks = np.arange(1, images.CLASS_COUNT + 1)
    count_curves, kl_curves, frequency_curves = {}, {}, {}
    for name, result in results_by_arm.items():
        count_curves[name] = costs, result.class_count_curve
        kl_curves[name] = costs, result.kl_curve
        frequency_curves[name] = class_ranks, -np.sort(-result.class_frequencies)
    figures.plot_curves(count_axes, count_curves)
    figures.plot_curves(kl_axes, kl_curves)
    figures.plot_curves(frequency_axes, frequency_curves)
    count_axes.set(title="One chain", xlabel="gradients", ylabel="classes visited", xscale="log")
    kl_axes.set(title="One chain", xlabel="gradients", ylabel="class KL", xscale="log")
    frequency_axes.set(
        title=f"{CHAIN_COUNT} chains of {STEPS_PER_CHAIN} steps", xlabel="class, by rank", ylabel="fraction of draws"
    )
    figures.add_legend(curve_figure, count_axes)
    for axes, (name, result) in zip(image_figure.subplots(1, len(results_by_arm)), results_by_arm.items(), strict=True):
        images.plot_image_grid(axes, result.denoised_draws[:3], name)
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
