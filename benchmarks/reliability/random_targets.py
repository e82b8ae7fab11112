"""How often a default run on a random target is silently wrong, and the coverage of value ± 2 MCSEs.

A target is a random family of one-dimensional factors in some coordinates and a normal in the rest, or a mixture of two
normals in all of them. Each coordinate is then shifted and scaled. The truth comes from quadrature.
A run is silently wrong if it reports no problem and has a mean, sd or quantile over 5 MCSEs from the truth.
A joint mixture is listed separately if no search can reach its second mode, by a rule that is independent of the run.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm

import srmc
from benchmarks.harness import build_argument_parser, format_counts, print_table
from benchmarks.reliability.common import Model

DIMENSIONS = (1, 2, 5, 12, 40, 130, 300)
STATISTICS = ("mean", "sd", "q5", "q50", "q95")
MAX_Z_SCORE = 5
SEARCH_BUDGET = 1000  # Density evaluations.


def draw_log_uniform(rng, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def mixture_log_density(x, weight, location, scale):
    return jnp.logaddexp(jnp.log1p(-weight) + norm.logpdf(x), jnp.log(weight) + norm.logpdf(x, location, scale))


@dataclass(frozen=True)
class Family:
    log_factor: Callable  # A function of x and three parameters.
    draw_parameters: Callable
    bounds: tuple[float, float] = (-np.inf, np.inf)  # Declared with `support=`.
    max_factor_count: int = 300
    get_moment_limit: Callable = lambda *parameters: np.inf


FAMILIES = {
    "mixture": Family(
        mixture_log_density,
        lambda rng: (
            draw_log_uniform(rng, 1e-3, 0.5),
            rng.choice([-1, 1]) * rng.uniform(2, 12),
            draw_log_uniform(rng, 0.3, 3),
        ),
        max_factor_count=2,
    ),
    "scale mixture": Family(
        mixture_log_density,
        lambda rng: (draw_log_uniform(rng, 1e-2, 0.5), rng.uniform(-1, 1), draw_log_uniform(rng, 1e-3, 100)),
        max_factor_count=1,
    ),
    "kink": Family(
        lambda x, location, slope, _: -(x**2) / 2 - slope * jnp.maximum(x - location, 0),
        lambda rng: (rng.uniform(-1, 4), draw_log_uniform(rng, 0.5, 200), 0),
        max_factor_count=5,
    ),
    "band": Family(
        lambda x, location, width, height: -(x**2) / 2 + height * (jnp.abs(x - location) < width / 2),
        lambda rng: (rng.uniform(-3, 3), draw_log_uniform(rng, 0.005, 1), rng.choice([-30, -3, -0.5, 0.5, 2, 4])),
        max_factor_count=3,
    ),
    "log-gamma": Family(
        lambda x, shape, *_: shape * x - shape * jnp.exp(x), lambda rng: (draw_log_uniform(rng, 0.5, 20), 0, 0)
    ),
    "skew normal": Family(lambda x, skew, *_: log_ndtr(skew * x) - x**2 / 2, lambda rng: (rng.uniform(-8, 8), 0, 0)),
    "Student t": Family(
        lambda x, df, *_: -(df + 1) / 2 * jnp.log1p(x**2 / df),
        lambda rng: (draw_log_uniform(rng, 1.5, 30), 0, 0),
        get_moment_limit=lambda df, *_: df,
    ),
    "gamma": Family(
        lambda x, shape, *_: (shape - 1) * jnp.log(x) - x,
        lambda rng: (draw_log_uniform(rng, 0.5, 10), 0, 0),
        (0, np.inf),
    ),
    "beta": Family(
        lambda x, a, b, _: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x),
        lambda rng: (draw_log_uniform(rng, 0.4, 10), draw_log_uniform(rng, 0.4, 10), 0),
        (0, 1),
    ),
    "undeclared bound": Family(
        lambda x, location, *_: jnp.where(x < location, -(x**2) / 2, -jnp.inf),
        lambda rng: (rng.uniform(1, 4), 0, 0),
        max_factor_count=2,
    ),
}
JOINT, UNREACHABLE = "joint mixture", "joint mixture, unreachable"


def compute_truth(family: Family, parameters) -> np.ndarray:
    """Return one factor's statistics, by the midpoint rule on a grid that is fine near 0 and has long tails."""
    unbounded_edges = np.sinh(np.linspace(-16, 16, 1_000_001))
    low, high = family.bounds
    if low == -np.inf:
        edges = unbounded_edges
    elif high == np.inf:
        edges = np.exp(unbounded_edges.clip(-60, 8))
    else:
        edges = (1 + np.tanh(unbounded_edges / 2)) / 2
    x = (edges[1:] + edges[:-1]) / 2
    with jax.enable_x64(True):
        log_density = np.nan_to_num(
            np.asarray(jit_cached(family.log_factor)(x, *map(float, parameters))), nan=-np.inf, posinf=-np.inf
        )
    mass = np.exp(log_density - log_density.max()) * np.diff(edges)
    mass /= mass.sum()
    mean = mass @ x
    moments = np.where(
        family.get_moment_limit(*parameters) > np.array([1, 2]), [mean, np.sqrt(mass @ (x - mean) ** 2)], np.nan
    )
    return np.r_[moments, np.interp([0.05, 0.5, 0.95], np.cumsum(mass), edges[1:])]


jit_cached = cache(jax.jit)


def product_log_density(family: Family, x, data):
    z = (x - data["shift"]) / data["scale"]
    if np.isfinite(family.bounds[0]):
        return family.log_factor(z, *data["parameters"]).sum()
    factors = family.log_factor(jnp.where(data["is_factor"], z, 0), *data["parameters"])
    return jnp.where(data["is_factor"], factors, -(z**2) / 2).sum()


def joint_log_density(x, data):
    z = (x - data["shift"]) / data["scale"]
    weight, scale = data["parameters"]
    second_component = jnp.log(weight) + norm.logpdf(z, data["location"], scale).sum()
    return jnp.logaddexp(jnp.log1p(-weight) + norm.logpdf(z).sum(), second_component)


def is_unreachable(data: dict) -> bool:
    """Return whether `SEARCH_BUDGET` normal probes of the best width expect under one hit in the second mode."""
    weight, scale = data["parameters"]
    dimension = len(data["location"])
    distance = np.linalg.norm(data["location"])
    rng = np.random.default_rng(0)
    widths = np.geomspace(0.3, 30, 21)[:, None]
    axial = widths * rng.normal(size=50 * SEARCH_BUDGET)
    squared_radial = widths**2 * rng.gamma((dimension - 1) / 2, 2, axial.shape[1])
    squared_norm_difference = axial**2 + squared_radial - ((axial - distance) ** 2 + squared_radial) / scale**2
    log_odds = squared_norm_difference / 2 - dimension * math.log(scale)
    return (log_odds + math.log(weight / (1 - weight)) > 0).mean(1).max() * SEARCH_BUDGET < 1


def generate_target(name: str, dimension: int, rng) -> tuple[Model, np.ndarray, str]:
    """Return a model, its truth (coordinate, statistic) and a description. Parameters are data, to share programs."""
    shift = rng.normal(0, 3, dimension)
    scale = np.exp(rng.normal(0, 1, dimension))
    if name == JOINT:
        weight = draw_log_uniform(rng, 1e-2, 0.5)
        other_scale = math.exp(rng.normal(0, 1 / dimension**0.5))
        location = rng.choice([-1, 1], dimension) * rng.uniform(2, 12) / dimension**0.5
        truth = compute_truth(FAMILIES["mixture"], (weight, abs(location[0]), other_scale))
        truth = np.where(location[:, None] > 0, truth, truth[[0, 1, 4, 3, 2]] * [-1, 1, -1, -1, -1])
        data = {"parameters": np.array([weight, other_scale]), "location": location}
        density = joint_log_density
        support = None
        initial_position = shift
        description = f"distance {np.linalg.norm(location):.1f}"
    else:
        family = FAMILIES[name]
        parameters = family.draw_parameters(rng)
        is_bounded = np.isfinite(family.bounds[0])
        factor_count = dimension if is_bounded else min(rng.choice([1, dimension]), family.max_factor_count)
        is_factor = rng.permutation(dimension) < factor_count
        truth = np.where(is_factor[:, None], compute_truth(family, parameters), [0, 1, *get_normal_quantiles()])
        data = {"parameters": np.array(parameters, float), "is_factor": is_factor}
        density = partial(product_log_density, family)
        if is_bounded:
            shift = np.zeros(dimension)
            scale = scale if family.bounds[1] == np.inf else np.ones(dimension)
        support = srmc.interval(*family.bounds)
        initial_position = shift + scale / 2
        description = f"{factor_count} factors"
    truth = truth * scale[:, None] + shift[:, None] * [1, 0, 1, 1, 1]
    model = Model(
        density, initial_position, options={"data": data | {"shift": shift, "scale": scale}, "support": support}
    )
    return model, truth, f"{description}, parameters {np.array2string(data['parameters'], precision=4)}"


def get_normal_quantiles() -> list[float]:
    return [NormalDist().inv_cdf(level) for level in (0.05, 0.5, 0.95)]


@dataclass
class Outcome:
    group: str
    kinds: list[str]
    z_scores: np.ndarray  # (coordinate, statistic); NaN where there is no truth or no MCSE
    is_masked: np.ndarray
    description: str

    @property
    def is_silently_wrong(self) -> bool:
        return not self.kinds and bool((np.abs(self.z_scores) > MAX_Z_SCORE).any())


def describe_case(index: int) -> tuple[str, int]:
    names = [*FAMILIES, JOINT]
    return names[index % len(names)], DIMENSIONS[index % len(DIMENSIONS)]


def run_case(index: int) -> Outcome:
    name, dimension = describe_case(index)
    model, truth, description = generate_target(name, dimension, np.random.default_rng(index))
    fit = model.sample(seed=index)
    table = fit.summary()
    values, mcses = (table[[f"{name}{suffix}" for name in STATISTICS]].to_numpy() for suffix in ("", "_error"))
    with np.errstate(all="ignore"):
        z_scores = (values - truth) / np.where(np.isfinite(mcses), mcses, np.nan)
    kinds = [problem.kind for problem in fit.problems]
    group = UNREACHABLE if name == JOINT and is_unreachable(model.options["data"]) else name
    return Outcome(group, kinds, z_scores, ~np.isfinite(mcses), f"{index}: {name}, d = {dimension}, {description}")


def summarize_outcomes(label: str, outcomes: list[Outcome]) -> list:
    unflagged = [outcome for outcome in outcomes if not outcome.kinds]
    # Each run has equal weight, regardless of its dimension.
    z_scores = [outcome.z_scores for outcome in unflagged]
    covered = [np.nanmean(np.where(np.isnan(z), np.nan, np.abs(z) <= 2), 0) for z in z_scores]
    coverages = [f"{coverage:.1%}" for coverage in np.nanmean(covered, 0)] if unflagged else [""] * len(STATISTICS)
    kinds = format_counts(kind for outcome in outcomes for kind in set(outcome.kinds))
    masked_count = sum(outcome.is_masked.any() for outcome in unflagged)
    wrong_count = sum(outcome.is_silently_wrong for outcome in outcomes)
    return [label, len(outcomes), len(outcomes) - len(unflagged), wrong_count, masked_count, *coverages, kinds]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--first", type=int, default=0, help="the index, and so the seed, of the first target")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--families", nargs="*", choices=[*FAMILIES, JOINT], default=[*FAMILIES, JOINT])
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # From means over no finite z-score.
    outcomes = defaultdict(list)
    # Targets that share a compiled program run consecutively.
    target_count = 33 if options.quick else options.count
    for index in sorted(range(options.first, options.first + target_count), key=describe_case):
        if describe_case(index)[0] in options.families:
            outcome = run_case(index)
            outcomes[outcome.group].append(outcome)
            if outcome.is_silently_wrong:
                row, column = np.unravel_index(np.nanargmax(np.abs(outcome.z_scores)), outcome.z_scores.shape)
                z_score = outcome.z_scores[row, column]
                print(
                    f"Target {outcome.description}: z = {z_score:.1f} for the {STATISTICS[column]} ({outcome.group})",
                    flush=True,
                )
    outcomes["**All reachable**"] = [
        outcome for name, group in outcomes.items() if name != UNREACHABLE for outcome in group
    ]
    header = ["Family", "Runs", "With a problem", "Silently wrong", "No problem, but an MCSE masked"]
    header += [*(f"Coverage: {name}" for name in STATISTICS), "Problems"]
    print_table("Random targets", header, (summarize_outcomes(*item) for item in outcomes.items()))


if __name__ == "__main__":
    main()
