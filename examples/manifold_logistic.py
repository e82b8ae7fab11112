"""Logistic regression under its Fisher metric, as in Girolami and Calderhead (2011).

    python examples/manifold_logistic.py [--data DIRECTORY]

DIRECTORY contains logistic/ripley.csv: two covariates and a label. Their squares and cubes make the posterior skewed.
"""

import jax
import jax.numpy as jnp
import numpy as np

import srmc

PRIOR_VARIANCE = 100


def log_density(coefficients, data):
    logits = data["X"] @ coefficients
    log_likelihood = jnp.sum(data["y"] * logits - jax.nn.softplus(logits))
    return log_likelihood - coefficients @ coefficients / (2 * PRIOR_VARIANCE)


def metric(coefficients, data):
    """Return the Fisher information plus the prior precision."""
    probabilities = jax.nn.sigmoid(data["X"] @ coefficients)
    fisher_information = data["X"].T * (probabilities * (1 - probabilities)) @ data["X"]
    return fisher_information + jnp.eye(len(coefficients)) / PRIOR_VARIANCE


def simulate_table(row_count=250):
    rng = np.random.default_rng(0)
    covariates = rng.standard_normal((row_count, 2))
    labels = rng.logistic(size=row_count) < 1 + 3 * covariates[:, 1] - covariates[:, 0] ** 2
    return np.c_[covariates, labels]


def build_model(data_directory=None, dataset_name="ripley"):
    if data_directory:
        table = np.loadtxt(data_directory / "logistic" / f"{dataset_name}.csv", delimiter=",")
    else:
        table = simulate_table()
    covariates, labels = table[:, :-1], table[:, -1]
    standardized = (covariates - covariates.mean(0)) / covariates.std(0, ddof=1)
    degree = 3 if dataset_name == "ripley" else 1
    design = np.column_stack([np.ones(len(table)), *(standardized**power for power in range(1, degree + 1))])
    return srmc.Model(log_density, np.zeros(design.shape[1]), {"X": design, "y": labels - labels.min()})


def main():
    import manifold_common as common

    options = common.parse_options(__doc__, default_draw_count=1000)
    kernels = {
        "ManifoldMALA, simplified": srmc.ManifoldMALA(metric, simplified=True),
        "ManifoldMALA": srmc.ManifoldMALA(metric),
        "RiemannHMC": srmc.RiemannHMC(metric),
    }
    target = build_model(options.data)
    fits = common.compare_kernels(target, kernels, options.draws)
    print(fits["RiemannHMC"].summary())

    figure, (boundary_axes, trace_axes) = common.create_panels(2)
    x, y = target.data["X"][:, 1:3].T
    boundary_axes.scatter(x, y, c=target.data["y"], s=8, cmap="coolwarm")
    grid = np.stack(np.meshgrid(np.linspace(x.min(), x.max(), 60), np.linspace(y.min(), y.max(), 60)))
    grid_features = np.concatenate([grid, grid**2, grid**3])
    for coefficients in fits["RiemannHMC"].draws[0, :20]:
        logits = coefficients[0] + np.tensordot(coefficients[1:], grid_features, 1)
        boundary_axes.contour(*grid, logits, [0], colors="black", linewidths=0.4)
    boundary_axes.set(title="20 draws of the boundary", xlabel="x₁", ylabel="x₂")
    common.plot_traces(trace_axes, fits, lambda draws: draws[..., 0], "intercept")
    figure.savefig(options.figure)


if __name__ == "__main__":
    main()
