"""Figures 3 and 10: 100 chains of GWG initialized at one '7', under an energy model of binary MNIST.

A small RBM with its hidden units marginalized substitutes for the paper's network. Classes are model-labeled.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import srmc
from examples import digits
from experiments import command, figures, images, runs, tables
from experiments.images import DATA_FILE as DATA_FILE

HIDDEN_UNIT_COUNT = 64
GAIN = 0.1
ALPHAS = 1e-4, 1e-2  # The paper's value and a larger one, since the scale of α depends on the model.
MULTI_FLIP = "multi-flip kernel"
MULTI_FLIP_BUDGET_FRACTION = 0.25
MEASURE_NAMES = "class KL", "Vendi score", "mean log density"


class ArmResult(NamedTuple):
    costs: np.ndarray  # Gradients per chain.
    measures: np.ndarray  # Shaped (seed, measure, cost).
    final_draws: np.ndarray  # Of the last seed, shaped (chain, pixel).


def log_density(visible, data):
    return visible @ data["visible_bias"] + jax.nn.softplus(data["weights"] @ visible + data["hidden_bias"]).sum()


def build_arm_settings(quick, step_count):
    """Return the arguments of `srmc.sample` by arm name."""
    rules = {f"α = {alpha:g}": srmc.Repellence.published(alpha, GAIN, score="relaxed") for alpha in ALPHAS}
    base_settings = {"kernel": srmc.GWG(proposals=1), "repellence": None, "warmup": 0}
    arms = {name: base_settings | {"repellence": rule} for name, rule in runs.build_arms(rules, quick).items()}
    tempering = srmc.ParallelTempering(rungs=11, scans=1, jumps=False)
    arms[runs.TEMPERING] = base_settings | {"tempering": tempering, "warmup": step_count // 40}
    # A control without repellence, since the authors' repellent sampler also uses a multi-flip kernel.
    arms[MULTI_FLIP] = base_settings | {"kernel": srmc.DiscreteMALA(step_size=0.2, proposals=10)}
    return arms


def compute_measures(fit, predict_probabilities):
    """Return the measures of `MEASURE_NAMES`, each at every stored draw."""
    probabilities = predict_probabilities(fit.draws)
    class_counts = images.count_classes_cumulatively(probabilities.argmax(-1))
    return (
        images.compute_class_kl(class_counts),
        [images.compute_vendi_score(draw_probabilities) for draw_probabilities in probabilities.swapaxes(0, 1)],
        fit.stats["log_density"].mean(0),
    )


def run_experiment(options):
    seed_count, chain_count = (2, 10) if options.quick else (3, 100)
    step_count, training_step_count = (400, 200) if options.quick else (10_000, 10_000)
    training_images, labels = images.load_images(options)
    rbm = srmc.energy.RBM.train(training_images, HIDDEN_UNIT_COUNT, steps=training_step_count, seed=0)
    predict_probabilities = digits.train_classifier(training_images, labels, step_count=training_step_count // 3)
    model = srmc.Model(log_density, data=rbm.data | {"weights": rbm.data["weights"].T.copy()}, support=srmc.binary)
    starts = np.tile(training_images[labels == 7][0], (chain_count, 1))
    gradient_budget = 2 * step_count * chain_count

    results = {}
    for name, arm_settings in build_arm_settings(options.quick, step_count).items():
        budget_fraction = MULTI_FLIP_BUDGET_FRACTION if name == MULTI_FLIP else 1
        costs = np.linspace(0, budget_fraction * gradient_budget, 41)[1:]
        thin = max(1, step_count // (1000 if name in (runs.TEMPERING, MULTI_FLIP) else 100))
        settings = arm_settings | {"starts": starts, "thin": thin, "dtype": "float32"}
        curves = []
        for seed in range(seed_count):
            fit = runs.sample_with_budget(costs[-1], model, seed=seed, **settings)
            cumulative_cost = runs.compute_cumulative_cost(fit, thin)
            measures = compute_measures(fit, predict_probabilities)
            curves.append([runs.get_values_at_costs(costs, cumulative_cost, values) for values in measures])
        results[name] = ArmResult(costs / chain_count, np.array(curves), fit.draws[:, -1])
    return results


def report_results(results):
    rows = [
        [name, f"{result.costs[-1]:,.0f}", *map(tables.format_mean, result.measures[..., -1].T)]
        for name, result in results.items()
    ]
    tables.print_table(["", "Gradients per chain", *MEASURE_NAMES], rows)

    figure = Figure((11, 6.4), layout="constrained")
    curve_figure, image_figure = figure.subfigures(2)
    panels = curve_figure.subplots(1, len(MEASURE_NAMES))
    for index, axes in enumerate(panels):
        figures.style_axes(axes)
        figures.plot_curves(axes, {name: (result.costs, result.measures[:, index]) for name, result in results.items()})
        axes.set(xlabel="gradients per chain", ylabel=MEASURE_NAMES[index])
    figures.add_legend(curve_figure, panels[0])
    for axes, (name, result) in zip(image_figure.subplots(1, len(results)), results.items(), strict=True):
        pixel_count = result.final_draws.shape[1]
        images.plot_image_grid(axes, result.final_draws[:40].reshape(-1, 5, pixel_count), name)
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
