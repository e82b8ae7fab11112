"""Figure 7: the coverage of 1,000 Gaussian modes centered on CIFAR-10 images, by 50 chains initialized at one mode."""

import sys
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions

import srmc
from experiments import command, figures, runs, tables

DATA_FILE = "images/cifar1000.npz"
COMPONENT_SD = 4.0
WARMUP_STEPS = 100
KERNEL = srmc.ULA(step_size=1.0)
PUBLISHED_RULE = srmc.Repellence.published(0.15, force="difference", epsilon=1e-3, min_gain=0.5)


def compute_component_logits(x, data):
    return (data["centers"] @ x - data["half_squared_norms"]) / COMPONENT_SD**2


def log_density(x, data):
    return jax.nn.logsumexp(compute_component_logits(x, data)) - 0.5 * x @ x / COMPONENT_SD**2


def find_nearest_mode(x, data):
    return {"mode": jnp.argmax(compute_component_logits(x, data))}


def project_onto_principal_axes(images):
    """Return the centered images in a basis of their span. The other 2,072 coordinates are independent of the mode."""
    left_vectors, singular_values, _ = np.linalg.svd(images - images.mean(0), full_matrices=False)
    return left_vectors * singular_values


def compute_coverage(fit, mode_count):
    """Return the percentage of modes that have been nearest to any chain, up to each draw."""
    chain_count, draw_count = fit.derived["mode"].shape
    _, first_visit_indices = np.unique(fit.derived["mode"].T, return_index=True)
    new_mode_counts = np.bincount(first_visit_indices // chain_count, minlength=draw_count)
    return 100 * new_mode_counts.cumsum() / mode_count


def run_experiment(options):
    if options.quick:
        images = np.random.default_rng(0).random((40, 3072))
        seed_count, chain_count, step_count = 2, 4, 300
    else:
        images = np.load(options.data / DATA_FILE)["X"].reshape(1000, -1) / 255
        seed_count, chain_count, step_count = 5, 50, 1035
    centers = project_onto_principal_axes(images)
    data = {"centers": centers, "half_squared_norms": 0.5 * np.sum(centers**2, 1)}
    starts = np.tile(centers[0], (chain_count, 1))
    reference = numpyro.distributions.Normal(0, np.sqrt(centers.var(0) + COMPONENT_SD**2))
    tempering = srmc.ParallelTempering(reference, rungs=4, scans=1, jumps=False)
    gradient_budget = chain_count * step_count
    costs = np.linspace(0, gradient_budget, 101)[1:]

    def compute_coverage_by_cost(fit):
        coverage = compute_coverage(fit, len(centers))
        return runs.get_values_at_costs(costs, runs.compute_cumulative_cost(fit), coverage, fill_value=0)

    coverage_curves, final_coverages = defaultdict(list), defaultdict(list)
    for seed in range(seed_count):
        settings = {"data": data, "derived": find_nearest_mode, "keep": ["mode"], "dtype": "float32", "seed": seed}
        for name, repellence in runs.build_arms({"": PUBLISHED_RULE}).items():
            warmup = WARMUP_STEPS if name == runs.DEFAULT else 0
            arm_settings = {"kernel": KERNEL, "repellence": repellence, "warmup": warmup, "draws": step_count - warmup}
            fit = srmc.sample(log_density, starts=starts, progress=False, **arm_settings, **settings)
            coverage_curves[name].append(compute_coverage_by_cost(fit))
            final_coverages[name].append(compute_coverage(fit, len(centers))[-1])
        arm_settings = {"kernel": srmc.MALA(), "tempering": tempering, "warmup": WARMUP_STEPS}
        fit = runs.sample_with_budget(gradient_budget, log_density, starts=starts[:2], **arm_settings, **settings)
        coverage_curves[runs.TEMPERING].append(compute_coverage_by_cost(fit))
    return costs, coverage_curves, final_coverages, step_count


def report_results(results):
    costs, coverage_curves, final_coverages, step_count = results
    rows = [
        [
            name,
            tables.format_mean(final_coverages[name]) if name in final_coverages else "",
            tables.format_mean(np.array(curves)[:, -1]),
        ]
        for name, curves in coverage_curves.items()
    ]
    tables.print_table(["% of modes visited", f"In {step_count:,} steps", f"In {costs[-1]:,.0f} gradients"], rows)

    figure, ((axes,),) = figures.create_panels(1, 1, height=3.2, width=6)
    figures.plot_curves(axes, {name: (costs, curves) for name, curves in coverage_curves.items()})
    axes.set(xlabel="gradients, over all chains", ylabel="% of modes visited")
    figures.add_legend(figure, axes)
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
