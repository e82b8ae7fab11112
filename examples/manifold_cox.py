"""A log-Gaussian Cox process on a 64 × 64 grid, under the constant metric of Girolami and Calderhead (2011).

    python examples/manifold_cox.py [--data DIRECTORY]

DIRECTORY contains finpines.txt, the locations of 126 pine saplings. The grid is embedded in a torus, and the covariance
across its padding is below 0.0002. The prior precision and the metric are diagonal in the torus's Hartley basis.
"""

import jax.numpy as jnp
import numpy as np

import srmc

GRID_SIZE = 64
TORUS_SIZE = 80
PRIOR_VARIANCE = 1.91
DECAY_RATE = 33 / 64  # Of the covariance, per cell of distance.
PRIOR_MEAN = np.log(126) - PRIOR_VARIANCE / 2
CELL_AREA = 1 / GRID_SIZE**2

ANGLES = 2 * np.pi * np.outer(np.arange(GRID_SIZE), np.arange(TORUS_SIZE)) / TORUS_SIZE
BASIS = (np.cos(ANGLES) + np.sin(ANGLES)) / np.sqrt(TORUS_SIZE)
LAGS = np.minimum(np.arange(TORUS_SIZE), TORUS_SIZE - np.arange(TORUS_SIZE))
SPECTRUM = np.fft.fft2(PRIOR_VARIANCE * np.exp(-DECAY_RATE * np.hypot(LAGS[:, None], LAGS))).real
METRIC = (1 / SPECTRUM + CELL_AREA * np.exp(PRIOR_MEAN + PRIOR_VARIANCE)).ravel()


def derived(parameters):
    """Return the log intensity of each cell."""
    return {"field": PRIOR_MEAN + BASIS @ parameters["coefficients"] @ BASIS.T}


def log_density(parameters, data):
    field = derived(parameters)["field"]
    log_likelihood = jnp.sum(data["counts"] * field - CELL_AREA * jnp.exp(field))
    return log_likelihood - jnp.sum(parameters["coefficients"] ** 2 / SPECTRUM) / 2


def sample_prior(rng):
    return {"coefficients": np.sqrt(SPECTRUM) * rng.standard_normal(SPECTRUM.shape)}


def build_model(data_directory=None):
    rng = np.random.default_rng(0)
    if data_directory:
        x, y = np.loadtxt(data_directory / "finpines.txt", skiprows=1, usecols=(0, 1)).T
        counts = np.histogram2d(y, x, GRID_SIZE, [(-8, 2), (-5, 5)])[0]
    else:
        field = derived(sample_prior(rng))["field"]
        counts = rng.poisson(CELL_AREA * np.exp(field)).astype(float)
    return srmc.Model(log_density, sample_prior(rng), {"counts": counts})


def main():
    import manifold_common as common

    options = common.parse_options(__doc__, default_draw_count=500)
    target = build_model(options.data)
    kernels = {"ManifoldMALA": srmc.ManifoldMALA(METRIC), "RiemannHMC": srmc.RiemannHMC(METRIC)}
    fits = common.compare_kernels(target, kernels, options.draws, warmup=300, derived=derived, keep=["field"])

    figure, (count_axes, *field_panels) = common.create_panels(3)
    count_axes.imshow(target.data["counts"], cmap="Greys", origin="lower")
    count_axes.set_title("Counts")
    means = {name: fit.draws["field"].mean((0, 1)) for name, fit in fits.items()}
    for axes, (name, mean) in zip(field_panels, means.items(), strict=True):
        image = axes.imshow(mean, origin="lower", vmin=means["RiemannHMC"].min(), vmax=means["RiemannHMC"].max())
        axes.set_title(f"Mean log intensity, {name}")
    figure.colorbar(image)
    figure.savefig(options.figure)


if __name__ == "__main__":
    main()
