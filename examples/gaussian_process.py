"""Marginalize a Gaussian process's hyperparameters with only 64 draws, since each prediction needs a factorization.

The integrand is the conditional mean given the hyperparameters, at 100 test inputs. All 100 share one kernel matrix.

    python examples/gaussian_process.py gaussian-process.png
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import multivariate_normal, norm

import srmc

jax.config.update("jax_enable_x64", True)

NOISE_SD = 0.2
CHAIN_COUNT = 4
SEGMENT_COUNT, DRAWS_PER_SEGMENT = 20, 64

rng = np.random.default_rng(0)
inputs = rng.uniform(-3, 3, 15)
outputs = np.sin(2 * inputs) + inputs / 2 + NOISE_SD * rng.normal(size=len(inputs))
test_inputs = np.linspace(-4, 4, 100)


def compute_covariance(log_hyperparameters, row_inputs, column_inputs):
    amplitude, length_scale = jnp.exp(log_hyperparameters)
    scaled_distances = (row_inputs[:, None] - column_inputs) / length_scale
    return amplitude**2 * jnp.exp(-(scaled_distances**2) / 2)


def compute_output_covariance(log_hyperparameters):
    return compute_covariance(log_hyperparameters, inputs, inputs) + NOISE_SD**2 * jnp.eye(len(inputs))


def log_density(log_hyperparameters):
    log_prior = norm.logpdf(log_hyperparameters).sum()
    covariance = compute_output_covariance(log_hyperparameters)
    return log_prior + multivariate_normal.logpdf(outputs, np.zeros_like(outputs), covariance)


def predict_mean(log_hyperparameters):
    cross_covariance = compute_covariance(log_hyperparameters, test_inputs, inputs)
    return cross_covariance @ jnp.linalg.solve(compute_output_covariance(log_hyperparameters), outputs)


def split_segments(array):
    """Reshape the first draws of `array` (chain, draw, coordinate) to (segment, chain, draw, coordinate)."""
    draws_per_chain = SEGMENT_COUNT * DRAWS_PER_SEGMENT // CHAIN_COUNT
    return array[:, :draws_per_chain].reshape(CHAIN_COUNT, SEGMENT_COUNT, -1, array.shape[-1]).swapaxes(0, 1)


fit = srmc.sample(log_density, [0.0, 0.0], chains=CHAIN_COUNT, draws=10_000, repellence=None, seed=0)
reference_mean = fit.estimate(predict_mean).value

# Each segment of the long run simulates a run with a small budget.
draws, scores = map(split_segments, fit.unconstrained)
values = np.asarray(jnp.vectorize(predict_mean, signature="(d)->(n)")(draws))

figure, (prediction_axes, error_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
prediction_axes.plot(test_inputs, values[0, 0].T, color="0.8", linewidth=0.7)
prediction_axes.plot(test_inputs, reference_mean, inputs, outputs, "k.")
prediction_axes.set(xlabel="Input", title="Predictions: by draw, and marginal")
for method in ("plain", "zero_variance", "auto"):
    segments = zip(values, draws, scores, strict=True)
    estimates = np.array([srmc.estimate(*segment, method).value for segment in segments])
    squared_errors = (estimates - reference_mean) ** 2
    error_axes.semilogy(test_inputs, np.sqrt(squared_errors.mean(0)), label=method)
    print(f"{method}: root mean square error {np.sqrt(squared_errors.mean()):.1e}")
error_axes.set(xlabel="Input", title=f"Root mean square error from {DRAWS_PER_SEGMENT} draws")
error_axes.legend()
figure.savefig(sys.argv[1] if sys.argv[1:] else "gaussian-process.png")
