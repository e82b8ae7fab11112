"""Models that are faulty or hard to sample. For one with no `truth`, the correct outcome is an error or a problem."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import LKJ, constraints
from scipy import stats

import srmc
from benchmarks.reliability.common import Model, compute_true_statistics, repeat_truth

# An estimate is correct within this many MCSEs. If the MCSE has at least 30 degrees of freedom, the false positive rate
# is at most 1 in 40,000.
MAX_Z_SCORE = 5.0
ROUNDING_TOLERANCE = 1e-7  # In true sds. Control variates can be exact, and then report an MCSE of 0.

STANDARD_NORMAL_TRUTH = compute_true_statistics(stats.norm())
NOISE = np.random.default_rng(0).normal(size=1000)


def agrees_with_truth(model: Model, table) -> bool:
    """Return whether the summary `table` agrees with the ground truth, within its own MCSEs."""
    true_sds = [true_statistics.get("sd", 1.0) for true_statistics in model.truth.values() for _ in true_statistics]
    return bool(true_sds) and all(
        abs(error) <= MAX_Z_SCORE * mcse + ROUNDING_TOLERANCE * true_sd < np.inf
        for (error, mcse), true_sd in zip(model.get_errors_and_mcses(table), true_sds, strict=True)
    )


def normal_log_density(x):
    return -0.5 * jnp.sum(x**2)


def location_log_density(x, data):
    return normal_log_density(data["y"] - x["mu"])


def scale_log_density(x, data):
    return normal_log_density(data["y"] / x["sigma"]) - data["y"].size * jnp.log(x["sigma"])


def restrict_to_positive(log_density, fill_value):
    return lambda x: jnp.where(x["rate"] > 0, log_density(x["rate"]), fill_value)


def funnel_log_density(x):
    return normal_log_density(x["v"] / 3) + normal_log_density(x["z"] * jnp.exp(-x["v"] / 2)) - x["z"].size * x["v"] / 2


def while_loop_log_density(x):
    """The log density of a standard normal, with x² + 1 computed as a square root by Newton's method."""
    square = (x**2 + 1) ** 2
    root = jax.lax.while_loop(lambda r: r * r > square * (1 + 1e-13), lambda r: (r + square / r) / 2, square + 1)
    return -0.5 * root


def integrate_moments(log_density) -> dict[str, dict[str, float]]:
    """Return the mean and sd of a scalar `x` on [-10, 10], by the midpoint rule."""
    grid = (np.arange(-100_000, 100_000) + 0.5) / 10_000
    weights = np.exp(log_density(grid))
    mean = np.average(grid, weights=weights)
    return {"x": {"mean": mean, "sd": np.sqrt(np.average((grid - mean) ** 2, weights=weights))}}


def floor_log_density(x):
    return -0.5 * x**2 + 0.5 * (x // 1)


def discontinuous_log_density(x):
    return -0.5 * x**2 + 2.0 * (x > 0.5)


RATE_TRUTH = {"rate": compute_true_statistics(stats.norm(8))}
LARGE_OFFSET_MODEL = Model(
    lambda x: normal_log_density(x["far"] - 1e8), {"far": 1e8}, {"far": compute_true_statistics(stats.norm(1e8))}
)

HARD_MODELS = {
    "NaN at the initial position": Model(
        restrict_to_positive(lambda r: normal_log_density(r - 8), jnp.nan), {"rate": -1.0}, RATE_TRUTH
    ),
    "-inf at one chain's initial position": Model(
        restrict_to_positive(lambda r: normal_log_density(r - 8), -jnp.inf),
        None,
        RATE_TRUTH,
        {"starts": {"rate": np.r_[7.0, 8, 9, -1]}},
    ),
    "NaN around the initial position": Model(
        lambda x: normal_log_density(x["mu"]) + jnp.log(x["rate"]) - x["rate"], {"mu": 0.0, "rate": -50.0}
    ),
    "integer initial position": Model(normal_log_density, np.array([1, 2]), repeat_truth(2, STANDARD_NORMAL_TRUTH)),
    "initial position at the mode": Model(
        normal_log_density, None, repeat_truth(2, STANDARD_NORMAL_TRUTH), {"starts": np.zeros((4, 2))}
    ),
    "initial position at the tip of a cone": Model(
        lambda x: -jnp.sqrt(x @ x), None, repeat_truth(2, {"mean": 0.0, "sd": 3**0.5}), {"starts": np.zeros((4, 2))}
    ),
    "returns a vector": Model(lambda x: -0.5 * x**2, np.zeros(3)),
    "calls NumPy": Model(lambda x: -np.log(np.cosh(x)), 0.0),
    "calls if": Model(lambda x: -x if x > 0 else x, 1.0),
    "Exp(1) with -inf": Model(
        restrict_to_positive(lambda r: -r, -jnp.inf), {"rate": 1.0}, {"rate": compute_true_statistics(stats.expon())}
    ),
    "half-normal with -inf": Model(
        restrict_to_positive(normal_log_density, -jnp.inf),
        {"rate": 1.0},
        {"rate": compute_true_statistics(stats.halfnorm())},
    ),
    "NaN gradient below 0": Model(
        lambda x: -0.5 * jnp.where(x["level"] > 0, jnp.sqrt(x["level"]) ** 4, x["level"] ** 2),
        {"level": 1.0},
        {"level": STANDARD_NORMAL_TRUTH},
    ),
    "NaN in the data": Model(
        location_log_density, {"mu": 0.0}, options={"data": {"y": np.array([0.3, 1.2, np.nan, 0.7])}}
    ),
    "stop_gradient": Model(
        lambda x: normal_log_density(x) + jax.lax.stop_gradient(x), 0.0, {"x": compute_true_statistics(stats.norm(1))}
    ),
    "floor": Model(floor_log_density, 0.0, integrate_moments(floor_log_density)),
    "discontinuity": Model(discontinuous_log_density, 0.0, integrate_moments(discontinuous_log_density)),
    "scales 1e-6 and 1e6": Model(
        lambda x: normal_log_density(x / np.array([1e-6, 1e6])),
        np.zeros(2),
        {"x[0]": compute_true_statistics(stats.norm(0, 1e-6)), "x[1]": compute_true_statistics(stats.norm(0, 1e6))},
    ),
    "N(1e8, 1)": LARGE_OFFSET_MODEL,
    "N(1e8, 1) from 0": Model(LARGE_OFFSET_MODEL.log_density, {"far": 0.0}, LARGE_OFFSET_MODEL.truth),
    "N(1e8, 1) in float32": Model(
        LARGE_OFFSET_MODEL.log_density, LARGE_OFFSET_MODEL.init, LARGE_OFFSET_MODEL.truth, {"dtype": "float32"}
    ),
    "flat": Model(lambda x: normal_log_density(x["mu"]), {"mu": 0.0, "unused": 0.0}),
    "flat above 0": Model(
        lambda x: normal_log_density(x["mu"]),
        {"mu": 0.0, "unused": 1.0},
        options={"support": {"unused": srmc.positive}},
    ),
    "only a + b identified": Model(lambda x: normal_log_density(x["a"] + x["b"]), {"a": 0.0, "b": 0.0}),
    # Only the quantiles have a finite MCSE.
    "Cauchy": Model(
        lambda x: -jnp.log1p(x["wide"] ** 2),
        {"wide": 0.0},
        {"wide": compute_true_statistics(stats.cauchy(), ["q5", "q95"])},
    ),
    "Student t(2)": Model(
        lambda x: -1.5 * jnp.log1p(x["wide"] ** 2 / 2),
        {"wide": 0.0},
        {"wide": compute_true_statistics(stats.t(2), ["q5", "q95"])},
    ),
    "Neal's funnel": Model(
        funnel_log_density, {"v": 0.0, "z": np.zeros(9)}, {"v": compute_true_statistics(stats.norm(0, 3))}
    ),
    "frozen chains": Model(
        normal_log_density, np.ones(2), repeat_truth(2, STANDARD_NORMAL_TRUTH), {"kernel": srmc.HMC(step_size=1e3)}
    ),
    "labels from 1": Model(
        lambda x, data: normal_log_density(x) + normal_log_density(data["y"] - x[data["group"]]),
        np.zeros(3),
        options={"data": {"y": NOISE[:6], "group": np.array([1, 1, 2, 2, 3, 3])}},
    ),
    "(n, 1) minus (n,)": Model(
        lambda x, data: normal_log_density(data["y"] - x["slope"] * data["t"]),
        {"slope": 0.0},
        options={"data": {"y": (2 * NOISE[:20] + NOISE[20:40])[:, None], "t": NOISE[:20]}},
    ),
    "masked data": Model(
        location_log_density, {"mu": 0.0}, options={"data": {"y": np.ma.masked_less([0.3, -999.0, 0.7], -100)}}
    ),
    "int8 data that overflows": Model(
        lambda x, data: normal_log_density(x - data["n"][0] * data["n"][1] / 1000),
        0.0,
        {"x": compute_true_statistics(stats.norm(10))},
        {"data": {"n": np.array([100, 100], np.int8)}},
    ),
    "a parameter-dependent bound": Model(
        lambda x: normal_log_density(x["x"]),
        {"x": 0.0, "y": 0.5},
        {"x": STANDARD_NORMAL_TRUTH, "y": {"mean": 0.5, "sd": (13 / 12) ** 0.5}},
        {"support": {"y": lambda x: srmc.interval(x["x"], x["x"] + 1)}},
    ),
    "while_loop": Model(while_loop_log_density, 0.5, {"x": STANDARD_NORMAL_TRUTH}),
    **{
        f"warmup={n}": Model(normal_log_density, np.zeros(2), repeat_truth(2, STANDARD_NORMAL_TRUTH), {"warmup": n})
        for n in (0, 1, 19)
    },
    "a constant diagonal": Model(
        lambda x: LKJ(3, 2.0).log_prob(x),
        np.eye(3),
        {
            "x[0,1]": compute_true_statistics(stats.beta(2.5, 2.5, -1, 2)),
            "x[1,2]": compute_true_statistics(stats.beta(2.5, 2.5, -1, 2)),
        },
        {"support": constraints.corr_matrix},
    ),
}

# Faults that the checks were not designed for. The set was frozen before its first run: never replace an entry.
HELD_OUT_FAULTS = {
    "a loss: the sign is wrong": Model(
        lambda x, data: -location_log_density(x, data), {"mu": 0.0}, {}, {"data": {"y": NOISE[:20]}}
    ),
    "a perfect fit, so the scale collapses to 0": Model(
        scale_log_density, {"sigma": 1.0}, {}, {"data": {"y": np.zeros(10)}, "support": srmc.positive}
    ),
    "a product of 1,000 densities underflows": Model(
        lambda x, data: jnp.log(jnp.prod(jax.scipy.stats.norm.pdf(data["y"], x["mu"]))),
        {"mu": 0.0},
        {},
        {"data": {"y": NOISE}},
    ),
    "-999 stands for a missing value": Model(
        location_log_density, {"mu": 0.0}, {}, {"data": {"y": np.r_[NOISE[:99], -999]}}
    ),
    "a bound of 1 on a scale that is 5": Model(
        scale_log_density, {"sigma": 0.5}, {}, {"data": {"y": 5 * NOISE[:50]}, "support": srmc.interval(0, 1)}
    ),
}
