"""The FitzHugh-Nagumo equations of a spiking neuron, under the Fisher metric of Girolami and Calderhead (2011).

    pip install diffrax
    python examples/manifold_fitzhugh.py

The data are always simulated. Chains start at the true parameters, since the posterior has other modes of much lower
density.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import srmc

TRUE_PARAMETERS = np.array([0.2, 0.2, 3.0])
INITIAL_STATE = -1.0, 1.0
NOISE_SD = 0.5
TIMES = np.linspace(0, 20, 200)
PRIOR_MEAN = 3


def compute_derivatives(time, state, parameters):
    voltage, recovery = state
    a, b, c = parameters
    return jnp.stack([c * (voltage - voltage**3 / 3 + recovery), -(voltage - a + b * recovery) / c])


def solve_trajectory(parameters):
    """Return V and R at `TIMES`. Fixed steps keep the solution smooth in the parameters, as the metric requires."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(compute_derivatives),
        diffrax.Tsit5(),
        t0=TIMES[0],
        t1=TIMES[-1],
        dt0=None,
        y0=jnp.array(INITIAL_STATE),
        args=parameters,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        stepsize_controller=diffrax.StepTo(TIMES),
        max_steps=len(TIMES) - 1,
        adjoint=diffrax.ForwardMode(),  # The metric contains a Jacobian, which the kernels differentiate again.
        throw=False,
    )
    return solution.ys


def log_density(parameters, data):
    residuals = solve_trajectory(parameters) - data["y"]
    return -jnp.sum(residuals**2) / (2 * NOISE_SD**2) - parameters.sum() / PRIOR_MEAN


def metric(parameters):
    """Return the metric with respect to the logarithms of the parameters, their unconstrained coordinates."""
    sensitivities = jax.jacfwd(solve_trajectory)(parameters).reshape(-1, 3) * parameters
    return sensitivities.T @ sensitivities / NOISE_SD**2 + 2 * jnp.eye(3)


def build_model():
    noise = NOISE_SD * np.random.default_rng(0).standard_normal((len(TIMES), 2))
    with jax.enable_x64(True):
        observations = np.asarray(solve_trajectory(TRUE_PARAMETERS)) + noise
    return srmc.Model(log_density, TRUE_PARAMETERS, {"y": observations}, srmc.positive)


def derived(parameters):
    return {"trajectory": solve_trajectory(parameters)}


def main():
    import manifold_common as common

    options = common.parse_options(__doc__, default_draw_count=100)
    target = build_model()
    kernels = {
        "ManifoldMALA": srmc.ManifoldMALA(metric),
        "RiemannHMC": srmc.RiemannHMC(metric, integrator="leapfrog", max_steps=4),
    }
    starts = np.tile(TRUE_PARAMETERS, (2, 1))
    fits = common.compare_kernels(target, kernels, options.draws, warmup=60, starts=starts, derived=derived)
    print(fits["RiemannHMC"].summary().head(3))

    figure, (trajectory_axes, trace_axes) = common.create_panels(2)
    for index, name in enumerate("VR"):
        common.plot_credible_band(trajectory_axes, TIMES, fits["RiemannHMC"].derived["trajectory"][..., index], name)
        trajectory_axes.scatter(TIMES, target.data["y"][:, index], s=3)
    trajectory_axes.set(xlabel="time")
    trajectory_axes.legend(fontsize="small")
    common.plot_traces(trace_axes, fits, lambda draws: draws[..., 2], "c")
    figure.savefig(options.figure)


if __name__ == "__main__":
    main()
