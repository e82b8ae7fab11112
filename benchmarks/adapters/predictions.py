"""Seconds for predictions and the log likelihood of a hierarchical regression, against each library's own functions.

All are in float64, for 4,000 draws. A cell has the first call, with any compilation, and then the faster of two more.
"""

import logging
import time
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
from numpyro.infer import Predictive, log_likelihood

import srmc
from benchmarks.harness import build_argument_parser, print_table

GROUP_COUNT, PREDICTOR_COUNT, FITTED_ROW_COUNT = 20, 5, 300


def simulate_data(row_count: int, is_binary: bool) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(row_count, PREDICTOR_COUNT)), rng.integers(GROUP_COUNT, size=row_count)
    y = rng.normal(x.sum(1) / 3 + np.sin(group))
    return x, group, (y > 0).astype(int) if is_binary else y


def prepare_numpyro(is_binary: bool, row_count: int):
    def model(x, group, y=None):
        slopes = numpyro.sample("slopes", dist.Normal().expand([PREDICTOR_COUNT]))
        mean = x @ slopes + numpyro.sample("effects", dist.Normal().expand([GROUP_COUNT]))[group]
        numpyro.sample("y", dist.Bernoulli(logits=mean) if is_binary else dist.Normal(mean), obs=y)

    fit = srmc.sample(srmc.from_numpyro(model, *simulate_data(FITTED_ROW_COUNT, is_binary)), chains=4, seed=0)
    data, draws = simulate_data(row_count, is_binary), jax.tree.map(np.concatenate, fit.draws)
    return [
        lambda: fit.posterior_predictive(0, target=srmc.from_numpyro(model, *data[:2])),
        lambda: jax.block_until_ready(Predictive(model, draws)(jax.random.key(0), *data[:2])),
        lambda: fit.log_likelihood(srmc.from_numpyro(model, *data)),
        lambda: jax.block_until_ready(log_likelihood(model, draws, *data)),
    ]


def prepare_pymc(is_binary: bool, row_count: int):
    def build_model(x, group, y):
        with pm.Model() as model:
            mean = x @ pm.Normal("slopes", shape=PREDICTOR_COUNT) + pm.Normal("effects", shape=GROUP_COUNT)[group]
            pm.Bernoulli("y", logit_p=mean, observed=y) if is_binary else pm.Normal("y", mean, observed=y)
        return model

    fit = srmc.sample(srmc.from_pymc(build_model(*simulate_data(FITTED_ROW_COUNT, is_binary))), chains=4, seed=0)
    model, data = build_model(*simulate_data(row_count, is_binary)), fit.to_arviz(log_likelihood=False)
    return [
        lambda: fit.posterior_predictive(0, target=srmc.from_pymc(model)),
        lambda: pm.sample_posterior_predictive(data, model, progressbar=False),
        lambda: fit.log_likelihood(srmc.from_pymc(model)),
        lambda: pm.compute_log_likelihood(data, model=model, extend_inferencedata=False, progressbar=False),
    ]


def time_calls(function) -> str:
    seconds = []
    for _ in range(3):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return f"{seconds[0]:.2f}, {min(seconds[1:]):.2f}"


def main() -> None:
    row_count = 500 if build_argument_parser(__doc__).parse_args().quick else 10_000
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = (
        [f"{library}, {family}", *map(time_calls, prepare(family == "Bernoulli", row_count))]
        for library, prepare in (("NumPyro", prepare_numpyro), ("PyMC", prepare_pymc))
        for family in ("normal", "Bernoulli")
    )
    header = ["Model", "Predictions: srmc", "The library", "Log likelihood: srmc", "The library"]
    print_table(f"{row_count:,} new rows", header, rows)


if __name__ == "__main__":
    main()
