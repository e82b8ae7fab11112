"""The entry point `prior_predictive`."""

import warnings

import numpy as np

from srmc.adapters.draws import Draws, derive_seed, map_draws
from srmc.api.sampling import sample
from srmc.diagnostics.problems import format_diagnostics, format_names
from srmc.errors import InputError, SamplingWarning
from srmc.runtime.memory import require_memory
from srmc.targets import Model
from srmc.targets.reference import Prior
from srmc.targets.supports import Discrete
from srmc.validation import require_integer

CHAIN_COUNT, MIN_STEP_COUNT = 4, 1000  # For a prior that needs MCMC, as in a default run.
HARMLESS_PROBLEM_KINDS = {"heavy_tails", "wall"}  # They concern only the MCSE and the speed.


def prior_predictive(target: Model, *, draws: int = 1000, seed: int | None = None) -> Draws:
    """Draw the parameters from their prior, and new observations given each draw.

    A prior that its library cannot draw from exactly, such as an ordered vector's, is sampled by MCMC.

    Args:
        target: from `srmc.from_numpyro`, `srmc.from_pymc` or `srmc.from_bambi`.

    Returns:
        The parameters, deterministic quantities and observations by name, each shaped (1, draws, ...).
    """
    if not (isinstance(target, Model) and target.origin.log_prior and target.predict):
        raise InputError(
            "target must come from `srmc.from_numpyro`, `srmc.from_pymc` or `srmc.from_bambi`. Any other density does "
            "not tell its prior from its likelihood."
        )
    require_integer("draws", draws)
    prior_seed, predictive_seed = np.random.default_rng(derive_seed(seed)).integers(2**63, size=2).tolist()
    size = sum(map(np.size, [*target.init.values(), *(target.observed or {}).values()]))
    require_memory(8 * int(draws) * size, "One number for each parameter, observation and draw")
    target.warn_if_stale()
    if names := target.origin.factor_names:
        warnings.warn(f"The prior predictive ignores the factors or potentials {format_names(names)}.", stacklevel=2)
    parameters = (_draw_exactly if isinstance(target.reference, Prior) else _draw_by_mcmc)(target, draws, prior_seed)
    derived = map_draws(target.derived, parameters) if target.derived else {}
    return parameters | derived | target.predict(parameters, predictive_seed)


def _draw_exactly(target: Model, draw_count: int, seed: int) -> Draws:
    draws = map_draws(lambda _, key: target.reference.sample(key), {"": np.zeros((1, draw_count))}, seed)
    is_discrete = {name: isinstance(support, Discrete) for name, support in target.support.items()}
    return {name: draws[name].astype(int if is_discrete[name] else float) for name in target.init}


def _draw_by_mcmc(target: Model, draw_count: int, seed: int) -> Draws:
    assert target.origin.log_prior
    prior = Model(target.origin.log_prior, target.init, support=target.support)
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        step_count = max(draw_count, MIN_STEP_COUNT)
        fit = sample(prior, chains=CHAIN_COUNT, draws=step_count, seed=seed, repellence=None)
    problems = [problem for problem in fit.problems if problem.kind not in HARMLESS_PROBLEM_KINDS]
    if improper := [problem.message for problem in problems if problem.kind == "improper"]:
        raise InputError(f"The prior is improper, so it has no draws. {improper[0]}")
    if problems:
        warnings.warn(f"The prior was sampled by MCMC. {format_diagnostics(problems)}", SamplingWarning, stacklevel=3)
    chain, step = np.divmod(np.arange(draw_count) * (CHAIN_COUNT * step_count // draw_count), step_count)
    return {name: fit.draws[name][chain, step][None] for name in target.init}
