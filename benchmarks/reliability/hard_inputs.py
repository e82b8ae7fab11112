"""The outcomes of srmc, NumPyro and nutpie on hard inputs, all with default settings.

The baselines get the same JAX function and initial positions, in float64, with NUTS on 4 chains of 1,000 draws. Their
wrong result counts as detected if any step diverged or an R-hat is above 1.01 or undefined. Their MCSEs come from batch
means. They skip the models that need an argument which only srmc has. NumPyro gets only a potential function, so it
does not search for a valid initial position as it would for a NumPyro model.

For all three, "correct" means within 5 of the run's own MCSEs, however large those are.
"""

import logging
import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jax
import numpy as np
import pandas
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS

import srmc
from benchmarks import measure
from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT
from benchmarks.harness import SPAWN_CONTEXT, build_argument_parser, format_counts, print_table
from benchmarks.reliability.common import Model
from benchmarks.reliability.hard_models import HARD_MODELS, HELD_OUT_FAULTS, agrees_with_truth
from srmc.targets.layout import Layout, flatten_with_paths

BASELINE_TIMEOUT_SECONDS = 12
QUICK_INPUTS = [
    "-inf at one chain's initial position",
    "calls if",
    "Exp(1) with -inf",
    "stop_gradient",
    "flat",
    "masked data",
]
SILENTLY_WRONG = "**SILENTLY WRONG**"


def get_srmc_outcome(model: Model, seed: int) -> str:
    try:
        fit = model.sample(seed=seed)
    except srmc.InputError:
        return "InputError"
    except Exception as error:
        return f"**CRASH**: {type(error).__name__}"
    is_correct = agrees_with_truth(model, fit.summary())
    if not fit.problems:
        return "correct" if is_correct else SILENTLY_WRONG
    return f"{'correct, and ' * is_correct}flagged {' + '.join(problem.kind for problem in fit.problems)}"


def run_numpyro(log_density, initial_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def run_chain(key_and_position):
        kernel = NUTS(potential_fn=lambda position: -log_density(position))
        mcmc = MCMC(kernel, num_warmup=DRAW_COUNT, num_samples=DRAW_COUNT, progress_bar=False)
        mcmc.run(key_and_position[0], init_params=key_and_position[1])
        return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

    return jax.device_get(jax.lax.map(run_chain, (jax.random.split(jax.random.key(0), CHAIN_COUNT), initial_positions)))


def run_nutpie(log_density, initial_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    value_and_gradient = jax.jit(jax.value_and_grad(log_density))
    value_and_gradient(initial_positions[0])  # Raise any error here instead of in one of nutpie's threads.

    def evaluate(position):
        value, gradient = value_and_gradient(position)
        return float(value), np.asarray(gradient)

    rng = np.random.default_rng(0)
    pending = list(initial_positions)
    dimension = initial_positions.shape[1]

    def get_initial_position(seed):
        """Return each chain's initial position, and then jittered ones when nutpie retries."""
        return pending.pop() if pending else initial_positions[0] + rng.uniform(-1, 1, dimension)

    model = from_pyfunc(
        dimension,
        lambda: evaluate,
        lambda *seeds: lambda position: {"x": position.copy()},
        [np.dtype(float)],
        [(dimension,)],
        ["x"],
        make_initial_point_fn=get_initial_position,
    )
    # On more cores, the chains would only contend for the GIL.
    trace = nutpie.sample(model, chains=CHAIN_COUNT, draws=DRAW_COUNT, seed=0, cores=1, progress_bar=False)
    return trace.posterior["x"].to_numpy(), trace.sample_stats["diverging"].to_numpy()


BASELINES = {"NumPyro": run_numpyro, "nutpie": run_nutpie}


def flatten_model(model: Model):
    """Return the log density of a flat position, each chain's initial position, and the coordinate labels."""
    requested_positions = model.options.get("starts")
    points = [
        model.init if requested_positions is None else jax.tree.map(lambda a, i=i: a[i], requested_positions)
        for i in range(CHAIN_COUNT)
    ]
    data = [model.options["data"]] if "data" in model.options else []
    unravel = ravel_pytree(points[0])[1]
    leaves = flatten_with_paths(unravel(ravel_pytree(points[0])[0]))[0]
    labels = Layout({name: leaf.shape for name, leaf in leaves.items()}).get_labels()
    initial_positions = np.stack([ravel_pytree(point)[0] for point in points])
    return lambda position: model.log_density(unravel(position), *data), initial_positions, labels


def get_baseline_outcome(baseline: str, name: str) -> str:
    model = HARD_MODELS[name]
    try:
        log_density, initial_positions, labels = flatten_model(model)
        draws, divergent = BASELINES[baseline](log_density, initial_positions)
    except Exception as error:
        return f"error: {type(error).__name__}"
    table = pandas.DataFrame(measure.compute_sample_estimates(draws), labels)
    for statistic, mse in measure.estimate_mse(draws).items():
        table[f"{statistic}_error"] = np.sqrt(mse) * table["sd"]
    diagnostics = {"divergences": divergent.any(), "R-hat": not np.all(split_gelman_rubin(draws) <= 1.01)}
    failed_checks = " and ".join(diagnostic for diagnostic, has_failed in diagnostics.items() if has_failed)
    if agrees_with_truth(model, table):
        return f"correct, with {failed_checks}" if failed_checks else "correct"
    return f"wrong, with {failed_checks}" if failed_checks else SILENTLY_WRONG


def prepare_worker() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    logging.disable()


def get_baseline_outcomes(baseline: str, names: list[str]) -> list[str]:
    """Return a baseline's outcomes, computed in a worker process that is replaced after each timeout."""
    outcomes = {name: "not run" for name in names if HARD_MODELS[name].options.keys() - {"data", "starts"}}
    pending = [name for name in names if name not in outcomes]
    while pending:
        with SPAWN_CONTEXT.Pool(1, prepare_worker) as worker, suppress(multiprocessing.TimeoutError):
            worker.apply(prepare_worker)  # Exclude the startup from the timeout.
            while pending:
                name = pending.pop()
                outcomes[name] = f"timed out after {BASELINE_TIMEOUT_SECONDS} s"
                result = worker.apply_async(get_baseline_outcome, (baseline, name))
                outcomes[name] = result.get(BASELINE_TIMEOUT_SECONDS)
    return [outcomes[name] for name in names]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=BASELINES, default=list(BASELINES), help="empty to run only srmc")
    options = parser.parse_args()
    names, seeds = (QUICK_INPUTS, range(2)) if options.quick else (list(HARD_MODELS), range(3))

    with ThreadPoolExecutor(1 if options.quick else 2) as pool:
        srmc_outcomes = pool.submit(
            lambda: [[get_srmc_outcome(HARD_MODELS[name], seed) for seed in seeds] for name in names]
        )
        baseline_outcomes = list(pool.map(lambda baseline: get_baseline_outcomes(baseline, names), options.peers))
    header = ["Input", f"srmc ({len(seeds)} seeds)", *options.peers]
    silently_wrong_counts = [
        sum(SILENTLY_WRONG in outcome for outcome in column) for column in (srmc_outcomes.result(), *baseline_outcomes)
    ]
    rows = zip(names, map(format_counts, srmc_outcomes.result()), *baseline_outcomes, strict=True)
    print_table("Hard inputs", header, [*rows, ["**Inputs with a silently wrong result**", *silently_wrong_counts]])

    held_out_outcomes = {
        name: [get_srmc_outcome(model, seed) for seed in seeds] for name, model in HELD_OUT_FAULTS.items()
    }
    detected_count = sum(
        all(outcome.startswith(("flagged", "InputError")) for outcome in runs) for runs in held_out_outcomes.values()
    )
    rows = [[name, format_counts(runs)] for name, runs in held_out_outcomes.items()]
    total = ["**Detected on every seed**", f"{detected_count} of {len(rows)}"]
    print_table("Held-out faults", header[:2], [*rows, total])


if __name__ == "__main__":
    main()
