"""Well-specified test models."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import srmc
from benchmarks.reliability.common import Model, compute_true_statistics, repeat_truth
from benchmarks.reliability.hard_models import HARD_MODELS, normal_log_density

DIMENSION = 5


def build_product_model(log_density, distribution, **options) -> Model:
    initial_position = np.full(DIMENSION, distribution.median())
    return Model(
        lambda x: jnp.sum(log_density(x)),
        initial_position,
        repeat_truth(DIMENSION, compute_true_statistics(distribution)),
        options,
    )


# Control variates are not exact on any of these, so their MCSEs are nonzero and coverage is meaningful.
CLOSED_FORM_MODELS = {
    "logistic": build_product_model(lambda x: -x - 2 * jax.nn.softplus(-x), stats.logistic()),
    "Gumbel": build_product_model(lambda x: -x - jnp.exp(-x), stats.gumbel_r()),
    "skew normal": build_product_model(lambda x: jax.scipy.special.log_ndtr(3 * x) - x**2 / 2, stats.skewnorm(3)),
    "Weibull(1.5)": build_product_model(
        lambda x: 0.5 * jnp.log(x) - x**1.5, stats.weibull_min(1.5), support=srmc.positive
    ),
}


def build_logistic_regression(row_count: int, column_count: int = 10) -> Model:
    def log_density(x, data):
        logits = data["design"] @ x
        return normal_log_density(x / 2.5) + jnp.sum(data["y"] * logits - jax.nn.softplus(logits))

    rng = np.random.default_rng(0)
    design = rng.normal(size=(row_count, column_count))
    y = rng.logistic(size=row_count) < design @ rng.normal(0, 0.5, column_count)
    return Model(log_density, np.zeros(column_count), options={"data": {"design": design, "y": y.astype(float)}})


def build_poisson_hierarchy(group_count: int = 15) -> Model:
    def log_density(x, counts):
        log_rates = x["mu"] + x["tau"] * x["z"]
        prior = normal_log_density(x["mu"] / 3) + normal_log_density(x["tau"]) + normal_log_density(x["z"])
        return prior + jnp.sum(counts * log_rates - jnp.exp(log_rates))

    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(rng.normal(1, 0.5, group_count)))
    init = {"mu": 0.0, "tau": 0.5, "z": np.zeros(group_count)}
    return Model(log_density, init, options={"data": counts, "support": {"tau": srmc.positive}})


def build_ordered_mixture() -> Model:
    def log_density(x, y):
        terms = jnp.log(jnp.array([x["weight"], 1 - x["weight"]])) - 0.5 * (y[:, None] - x["means"]) ** 2
        return normal_log_density(x["means"] / 5) + jnp.sum(jax.nn.logsumexp(terms, 1))

    y = np.random.default_rng(0).normal(np.repeat([-2.0, 2.0], [30, 70]))
    support = {"weight": srmc.interval(0, 1), "means": srmc.ordered}
    return Model(log_density, {"weight": 0.5, "means": np.array([-1.0, 1.0])}, options={"data": y, "support": support})


def build_horseshoe_regression(row_count: int = 100, column_count: int = 10) -> Model:
    """Non-centered, with half-Cauchy scales. Those have no mean, so `heavy_tails` is a true positive for them."""

    def log_density(x, data):
        residuals = data["y"] - data["design"] @ (x["z"] * x["local"] * x["global"])
        scales = -jnp.log1p(x["local"] ** 2).sum() - jnp.log1p(x["global"] ** 2)
        return scales + normal_log_density(x["z"]) + normal_log_density(residuals)

    rng = np.random.default_rng(0)
    design = rng.normal(size=(row_count, column_count))
    data = {"design": design, "y": rng.normal(design[:, :2] @ [0.5, -0.4])}
    init = {"z": np.zeros(column_count), "local": np.ones(column_count), "global": 0.3}
    return Model(
        log_density, init, options={"data": data, "support": {"local": srmc.positive, "global": srmc.positive}}
    )


def build_cubic_logistic_regression(row_count: int = 250) -> Model:
    """The cubes of a few extreme covariates give the log density a large gradient on one side."""
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(row_count, 2))
    design = np.column_stack([np.ones(row_count), *(covariates**power for power in (1, 2, 3))])
    y = rng.logistic(size=row_count) < 1 + 3 * covariates[:, 1] - covariates[:, 0] ** 2

    def log_density(x, data):
        logits = data["design"] @ x
        return normal_log_density(x / 10) + jnp.sum(data["y"] * logits - jax.nn.softplus(logits))

    return Model(log_density, np.zeros(7), options={"data": {"design": design, "y": y.astype(float)}})


def build_poisson_gaussian_process(size: int = 11) -> Model:
    """Non-centered, with a nearly singular covariance, whose Cholesky factor has large rounding errors."""
    locations = np.linspace(-10, 10, size)
    counts = np.random.default_rng(0).poisson(np.exp(3 + 1.3 * np.cos(locations / 2.5)))

    def log_density(x, counts):
        covariance = x["alpha"] ** 2 * jnp.exp(-0.5 * ((locations[:, None] - locations) / x["rho"]) ** 2)
        log_rates = jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(size)) @ x["z"]
        prior = 24 * jnp.log(x["rho"]) - 4 * x["rho"] + normal_log_density(x["alpha"] / 2) + normal_log_density(x["z"])
        return prior + jnp.sum(counts * log_rates - jnp.exp(log_rates))

    init = {"rho": 5.0, "alpha": 1.0, "z": np.zeros(size)}
    support = {"rho": srmc.positive, "alpha": srmc.positive}
    return Model(log_density, init, options={"data": counts.astype(float), "support": support})


WELL_SPECIFIED_MODELS = CLOSED_FORM_MODELS | {
    "normal, d = 1": Model(normal_log_density, 0.0),
    "correlated normal, d = 50": Model(
        lambda x: normal_log_density(x[0]) + normal_log_density((x[1:] - 0.95 * x[:-1]) / 0.3), np.zeros(50)
    ),
    "Student t(10)": build_product_model(lambda x: -5.5 * jnp.log1p(x**2 / 10), stats.t(10)),
    "Laplace": build_product_model(lambda x: -jnp.abs(x), stats.laplace()),
    "mild banana": Model(lambda x: normal_log_density(x[0]) + normal_log_density(x[1] - 0.3 * x[0] ** 2), np.zeros(2)),
    "Dirichlet": Model(lambda x: np.arange(5.0) @ jnp.log(x), np.full(5, 0.2), options={"support": srmc.simplex}),
    "von Mises": Model(lambda x: 2 * jnp.cos(x - 3), 0.0, options={"support": srmc.periodic(-np.pi, np.pi)}),
    "LKJ correlations": HARD_MODELS["a constant diagonal"],
    "logistic regression": build_logistic_regression(200),
    "Poisson groups": build_poisson_hierarchy(),
    "ordered mixture": build_ordered_mixture(),
    "cubic logistic regression": build_cubic_logistic_regression(),
}
# Smooth, but hard enough that a default run may have a true problem. None may be reported as discontinuous.
SMOOTH_MODELS = {
    "horseshoe": build_horseshoe_regression(),
    "Poisson Gaussian process": build_poisson_gaussian_process(),
}
