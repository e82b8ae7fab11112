"""The evidence of a van der Pol oscillator, by controlled thermodynamic integration. It requires Diffrax.

The damping is the only parameter, so quadrature gives an exact reference value.

    python examples/ode_evidence.py ode-evidence.png
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import norm
from scipy.special import logsumexp

import srmc
from srmc.estimators.thermodynamic import log_evidence

jax.config.update("jax_enable_x64", True)

TIMES = np.arange(1.0, 11)
NOISE_SD = 0.1
PRIOR_SD = 0.25
BETAS = np.linspace(0, 1, 16) ** 5  # The inverse temperatures.


def compute_derivatives(time, state, damping):
    position, velocity = state
    return jnp.array([velocity, damping * (1 - position**2) * velocity - position])


def solve_positions(log_damping):
    # Fixed steps keep the density smooth, as Stein's identity requires.
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(compute_derivatives),
        diffrax.Tsit5(),
        t0=0,
        t1=TIMES[-1],
        dt0=0.125,
        y0=jnp.array([0.0, 2.0]),
        args=jnp.exp(log_damping),
        saveat=diffrax.SaveAt(ts=TIMES),
        max_steps=80,
        throw=False,
        adjoint=diffrax.ForwardMode(),
    )
    return solution.ys[:, 0]


observations = np.asarray(solve_positions(0.0)) + NOISE_SD * np.random.default_rng(0).normal(size=len(TIMES))


@jax.custom_jvp
def log_likelihood(log_damping):
    return norm.logpdf(observations, solve_positions(log_damping), NOISE_SD).sum()


@log_likelihood.defjvp
def compute_log_likelihood_jvp(primals, tangents):
    """With one parameter, forward-mode differentiation through the solver is much cheaper than reverse mode."""
    value, derivative = jax.jvp(log_likelihood.fun, primals, (jnp.ones_like(*primals),))
    return value, derivative * tangents[0]


@jax.jit  # Otherwise the custom JVP rule misses the compilation cache at each β.
def log_density(log_damping, data):
    return norm.logpdf(log_damping, 0, PRIOR_SD) + data["beta"] * log_likelihood(log_damping)


def estimate_moments(fit, log_likelihoods, method):
    """Estimate the mean and variance of the log-likelihood, with control variates from the tempered scores."""
    mean = srmc.estimate(log_likelihoods, *fit.unconstrained, method)
    variance = srmc.estimate((log_likelihoods - mean.value) ** 2, *fit.unconstrained, method)
    return mean, variance


# β is passed as data, so the sampler compiles once.
fits = [
    srmc.sample(log_density, 0.0, data={"beta": beta}, draws=200, repellence=None, seed=seed)
    for seed, beta in enumerate(BETAS)
]
evaluate_log_likelihoods = jax.jit(jnp.vectorize(log_likelihood))
log_likelihoods = [np.asarray(evaluate_log_likelihoods(fit.draws)) for fit in fits]

nodes, spacing = np.linspace(-6 * PRIOR_SD, 6 * PRIOR_SD, 2001, retstep=True)
exact_log_evidence = logsumexp(norm.logpdf(nodes, 0, PRIOR_SD) + evaluate_log_likelihoods(nodes)) + np.log(spacing)
print(f"quadrature: {exact_log_evidence:.4f}")

figure, (mcse_axes, evidence_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained", width_ratios=[2, 1])
for method in ("plain", "polynomial", "auto"):
    moments = np.array([estimate_moments(*run, method) for run in zip(fits, log_likelihoods, strict=True)])
    means = srmc.Estimate(*moments[:, 0].T)
    variances = srmc.Estimate(*moments[:, 1].T)
    value, error = log_evidence(BETAS, means, variances)
    print(f"{method}: {value:.4f} ± {error:.4f}")
    (line,) = mcse_axes.semilogy(BETAS**0.2, means.error, "o-", label=method)
    evidence_axes.errorbar([method], value, 2 * error, fmt="o", color=line.get_color())
mcse_axes.set(xlabel="Fifth root of β", title="MCSE of the mean log-likelihood")
mcse_axes.legend()
evidence_axes.axhline(exact_log_evidence, color="k", linewidth=0.7, label="quadrature")
evidence_axes.legend()
evidence_axes.set(title="Log evidence ± 2 MCSE", xlim=(-0.5, 2.5))
figure.savefig(sys.argv[1] if sys.argv[1:] else "ode-evidence.png")
