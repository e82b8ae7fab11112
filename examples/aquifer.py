"""Infer an aquifer's permeability from the pressure at nine wells, solving a steady-flow equation at every draw.

The pressure is 1 on the left edge of the unit square and 0 on the right, and div(k grad p) = 0 is solved by finite
volumes. log k is a sum of four cosine basis functions with N(0, 1) weights. The observations are simulated.

    python examples/aquifer.py aquifer.png
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import norm

import srmc

jax.config.update("jax_enable_x64", True)

GRID_SIZE = 8  # Cells per side.
NOISE_SD = 0.004
CHAIN_COUNT = 4
SEGMENT_COUNT, DRAWS_PER_SEGMENT = 10, 128
TRUE_WEIGHTS = np.array([1.0, -0.5, 1.0, -1.0])
WELL_INDICES = np.ix_([1, 4, 6], [1, 3, 6])

cosines = np.cos(np.pi * np.arange(3)[:, None] * (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE)
wavenumbers = (0, 1), (1, 0), (1, 1), (0, 2)
BASIS = np.array([np.outer(cosines[i], cosines[j]) / np.hypot(i, j) for i, j in wavenumbers]) / 2
one_hot_cells = np.eye(GRID_SIZE**2).reshape(GRID_SIZE, GRID_SIZE, -1)
# One row per interior face, with 1 and -1 in the columns of its two cells.
INCIDENCE = np.concatenate([np.diff(one_hot_cells, axis=axis).reshape(-1, GRID_SIZE**2) for axis in (0, 1)])
INLET_MASK = one_hot_cells[:, 0].sum(0)
OUTLET_MASK = one_hot_cells[:, -1].sum(0)


def compute_permeability(weights):
    return jnp.exp(jnp.tensordot(weights, BASIS, 1))


def solve_pressure(weights):
    permeability = compute_permeability(weights).ravel()
    conductance = 2 / (np.abs(INCIDENCE) @ (1 / permeability))
    interior_matrix = INCIDENCE.T @ (conductance[:, None] * INCIDENCE)
    boundary_matrix = jnp.diag(2 * permeability * (INLET_MASK + OUTLET_MASK))
    pressure = jax.scipy.linalg.solve(interior_matrix + boundary_matrix, 2 * permeability * INLET_MASK, assume_a="pos")
    return pressure.reshape(GRID_SIZE, GRID_SIZE)


rng = np.random.default_rng(0)
observations = np.asarray(solve_pressure(TRUE_WEIGHTS))[WELL_INDICES] + NOISE_SD * rng.normal(size=(3, 3))


def log_density(weights):
    return norm.logpdf(weights).sum() + norm.logpdf(observations, solve_pressure(weights)[WELL_INDICES], NOISE_SD).sum()


def split_segments(array):
    """Reshape the first draws of `array` (chain, draw, coordinate) to (segment, chain, draw, coordinate)."""
    draws_per_chain = SEGMENT_COUNT * DRAWS_PER_SEGMENT // CHAIN_COUNT
    return array[:, :draws_per_chain].reshape(CHAIN_COUNT, SEGMENT_COUNT, -1, array.shape[-1]).swapaxes(0, 1)


fit = srmc.sample(log_density, np.zeros(len(BASIS)), chains=CHAIN_COUNT, draws=4000, repellence=None, seed=0)
reference_mean = fit.estimate(compute_permeability).value

# Each segment of the long run simulates a run with a small budget.
draws, scores = map(split_segments, fit.unconstrained)
values = np.asarray(compute_permeability(draws))

figure, panels = plt.subplots(1, 3, figsize=(9, 2.9), layout="constrained")
field_panels, error_axes = panels[:2], panels[2]
fields = {"True k": compute_permeability(TRUE_WEIGHTS), "Posterior mean": reference_mean}
max_permeability = max(field.max() for field in fields.values())
for axes, (title, field) in zip(field_panels, fields.items(), strict=True):
    image = axes.imshow(field, vmin=0, vmax=max_permeability)
    axes.plot(*np.broadcast_arrays(*WELL_INDICES[::-1]), "w.")
    axes.set(title=title, xticks=[], yticks=[])
figure.colorbar(image, ax=field_panels)
for method in ("plain", "polynomial", "auto"):
    segments = zip(values, draws, scores, strict=True)
    estimates = np.array([srmc.estimate(*segment, method).value for segment in segments])
    errors = np.sqrt(np.mean((estimates - reference_mean) ** 2, (1, 2)))
    error_axes.semilogy([method] * SEGMENT_COUNT, errors, "o", alpha=0.6)
    print(f"{method}: root mean square error {np.sqrt(np.mean(errors**2)):.1e}")
error_axes.set(title=f"Error from {DRAWS_PER_SEGMENT} draws", xlim=(-0.5, 2.5))
figure.savefig(sys.argv[1] if sys.argv[1:] else "aquifer.png")
