"""The gain of the default over the same kernel without repellence, and the coverage of its MCSEs.

A gain is the MSE of sample means without repellence over that of the named estimator, at 4 × 1,000 draws.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import srmc
from benchmarks.discrete.exact import compute_torus_energy, enumerate_states
from benchmarks.harness import build_argument_parser, print_table
from srmc.energy import RBM, Ising, Potts, lattice

STATISTIC_KINDS = "marginals", "pairs", "energy"
KERNELS = {"Gibbs": None, "GWG": srmc.GWG(), "DiscreteMALA": srmc.DiscreteMALA()}


@dataclass
class Case:
    model: srmc.Model
    compute_statistics: Callable  # Maps one draw to a dict with the keys `STATISTIC_KINDS`.
    truth: dict


def build_enumerated_case(model: srmc.Model, level_count: int = 2) -> Case:
    def log_density(x):
        x = jax.nn.one_hot(x, level_count) if level_count > 2 else 1.0 * x
        return model.log_density(x) if model.data is None else model.log_density(x, model.data)

    def compute_statistics(x):
        flat_state = x.ravel()
        value = log_density(x)
        return {
            "marginals": flat_state * 1.0,
            "pairs": (flat_state[1:] == flat_state[:-1]) * 1.0,
            "energy": -value[None],
        }

    states, probabilities = enumerate_states(log_density, np.shape(model.init), level_count)
    with jax.enable_x64(True):
        values = jax.device_get(jax.vmap(compute_statistics)(states[probabilities > 0]))
    truth = {kind: probabilities[probabilities > 0] @ values[kind] for kind in STATISTIC_KINDS}
    return Case(model, compute_statistics, truth)


def build_small_ising(coupling: float, field: float) -> Case:
    return build_enumerated_case(Ising(lattice(4, 4), coupling, np.random.default_rng(1).normal(0, field, (4, 4))))


def build_torus_ising(coupling: float) -> Case:
    model = Ising(lattice(32, 32), coupling)
    energy = compute_torus_energy(32, coupling)

    def compute_statistics(x):
        return {"marginals": x.ravel() * 1.0, "pairs": (x[0] == x[1]) * 1.0, "energy": model.energy(x)[None]}

    truth = {"marginals": 0.5, "pairs": 0.5 - energy / coupling / 4096, "energy": energy}
    return Case(model, compute_statistics, truth)


def build_dense_model(is_constrained: bool) -> Case:
    rng = np.random.default_rng(2)
    couplings = np.triu(rng.normal(0, 0.5, (16, 16)), 1)
    fields = rng.normal(size=16)

    def log_density(x):
        return x @ couplings @ x + fields @ x - jnp.where(is_constrained & (x.sum() > 8), jnp.inf, 0)

    return build_enumerated_case(srmc.Model(log_density, np.zeros(16), support=srmc.binary))


def build_marginal_rbm() -> Case:
    rng = np.random.default_rng(3)
    data = RBM(rng.normal(0, 0.7, (16, 8)), rng.normal(size=16)).data

    def log_density(x):
        return x @ data["visible_bias"] + jax.nn.softplus((x - 0.5) @ data["weights"]).sum()

    return build_enumerated_case(srmc.Model(log_density, np.zeros(16), support=srmc.binary))


def build_labeled_mixture(point_count: int = 300) -> Case:
    """Build a mixture of two unit normals with explicit labels.

    One mean is fixed at -1, and the ground truth is by quadrature over the other.
    """
    rng = np.random.default_rng(4)
    y = rng.normal(np.where(rng.random(point_count) < 0.5, 1.0, -1.0))

    def log_density(x):
        return -0.5 * (x["z"] @ (y - x["mean"]) ** 2 + (1 - x["z"]) @ (y + 1) ** 2 + x["mean"] ** 2)

    def compute_statistics(x):
        z = x["z"] * 1.0
        return {"marginals": z, "pairs": jnp.stack([x["mean"], x["mean"] ** 2]), "energy": -log_density(x)[None]}

    mean = np.linspace(0, 2, 2001)
    log_likelihood_one = -0.5 * (y - mean[:, None]) ** 2
    log_likelihood_zero = -0.5 * (y + 1) ** 2
    label_probabilities = 1 / (1 + np.exp(log_likelihood_zero - log_likelihood_one))
    log_weights = np.logaddexp(log_likelihood_one, log_likelihood_zero).sum(1) - mean**2 / 2
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    log_likelihoods = label_probabilities * log_likelihood_one + (1 - label_probabilities) * log_likelihood_zero
    energy = mean**2 / 2 - log_likelihoods.sum(1)
    truth = {
        "marginals": weights @ label_probabilities,
        "pairs": weights @ np.c_[mean, mean**2],
        "energy": weights @ energy,
    }
    model = srmc.Model(log_density, {"z": np.zeros(point_count), "mean": 1.0}, support={"z": srmc.binary})
    return Case(model, compute_statistics, truth)


CASES = {
    "Ising 4 × 4, J = 0.2": lambda: build_small_ising(0.2, 0.3),
    "Ising 4 × 4, J = 0.44": lambda: build_small_ising(0.44, 0.1),
    "16 binary variables, dense": lambda: build_dense_model(False),
    "the same, sum at most 8": lambda: build_dense_model(True),
    "RBM, 16 visible units": build_marginal_rbm,
    "Potts 3 × 3, 3 states": lambda: build_enumerated_case(
        Potts(lattice(3, 3), 3, 0.4, np.random.default_rng(5).normal(0, 0.5, (3, 3, 3))), 3
    ),
    "Ising 32 × 32, J = 0.3": lambda: build_torus_ising(0.3),
    "Ising 32 × 32, J = 0.41": lambda: build_torus_ising(0.41),
    "300 labels and a mean": build_labeled_mixture,
}


def run_case(case: Case, **settings) -> tuple[dict, dict, dict, float, bool]:
    """Return the errors of the sample means and `fit.estimate`, the MCSEs, the seconds, and whether a check failed."""
    start_time = time.perf_counter()
    fit = srmc.sample(case.model, progress=False, **settings)
    marginal_estimates = jax.tree.map(
        lambda part: np.ravel(part["z"] if isinstance(part, dict) else part),
        tuple(fit.estimate()),
        is_leaf=lambda part: isinstance(part, dict),
    )
    seconds = time.perf_counter() - start_time
    value, mcse = fit.estimate(lambda x: case.compute_statistics(x) | {"marginals": 0.0})
    value["marginals"], mcse["marginals"] = marginal_estimates
    with jax.enable_x64(True):
        draws = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), fit.draws)
        sample_means = jax.device_get(_compute_sample_means(case.compute_statistics, draws))
    errors = ({kind: part[kind] - case.truth[kind] for kind in STATISTIC_KINDS} for part in (sample_means, value))
    return *errors, mcse, seconds, bool(fit.problems)


@jax.jit(static_argnums=0)
def _compute_sample_means(compute_statistics: Callable, draws):
    return jax.tree.map(lambda values: values.mean(0), jax.vmap(compute_statistics)(draws))


def run_seeds(case: Case, seed_count: int, **settings):
    run_case(case, seed=seed_count, **settings)  # Compile.
    runs = [run_case(case, seed=seed, **settings) for seed in range(seed_count)]
    return jax.tree.map(lambda *values: np.array(values), *runs)


def build_row(name: str, kernel: str, seed_count: int, draws: int) -> list[str]:
    case = CASES[name]()
    settings = {"kernel": KERNELS[kernel], "draws": draws}
    control_errors, _, _, control_seconds, _ = run_seeds(case, seed_count, repellence=None, **settings)
    sample_mean_errors, estimate_errors, mcse, seconds, has_problems = run_seeds(case, seed_count, **settings)

    def format_gains(errors: dict) -> str:
        return " / ".join(
            f"{np.mean(control_errors[kind] ** 2) / np.mean(errors[kind] ** 2):.1f}" for kind in STATISTIC_KINDS
        )

    coverage = " / ".join(
        f"{100 * np.mean(np.abs(estimate_errors[kind]) < 2 * mcse[kind]):.0f}" for kind in STATISTIC_KINDS
    )
    bias = sample_mean_errors["energy"].mean() / np.sqrt(np.mean(control_errors["energy"] ** 2))
    time_ratio = np.median(seconds) / np.median(control_seconds)
    return [
        name,
        kernel,
        format_gains(sample_mean_errors),
        format_gains(estimate_errors),
        coverage,
        f"{bias:+.2f}",
        f"{time_ratio:.2f}",
        str(has_problems.sum()),
    ]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument(
        "--cases", nargs="+", type=int, default=range(len(CASES)), help="indices into the list of cases"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", srmc.SamplingWarning)
    header = ["Model", "Kernel", "Gain, sample mean", "Gain, estimate", "Coverage %", "Energy bias", "Time", "Problems"]
    names = [list(CASES)[i] for i in options.cases]
    seed_count = 3 if options.quick else options.seeds
    rows = (build_row(name, kernel, seed_count, options.draws) for kernel in options.kernels for name in names)
    print_table("Each cell is marginals / pairs / energy", header, rows)


if __name__ == "__main__":
    main()
