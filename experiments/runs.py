"""The arms of an experiment, and their runs at equal step counts or equal gradient counts."""

import numpy as np

import srmc

BASE, PUBLISHED, DEFAULT, TEMPERING = "base kernel", "published", "default", "tempering"
MIN_WARMUP_STEPS = 300  # After a much shorter warm-up, the default repellence stays disabled for a single chain.


def build_arms(published_rules, quick=False):
    """Return the `repellence` argument of each arm, by name.

    `published_rules` maps labels to published rules. If `quick` is set, only the first is used.
    """
    arms = {BASE: None}
    for label, rule in published_rules.items():
        arms[f"{PUBLISHED}, {label}" if label else PUBLISHED] = rule
        if quick:
            break
    arms[DEFAULT] = srmc.Repellence()
    return arms


def sample_independent_chains(target, initial_positions, repellence, step_count, burn_in, kernel):
    """Run a chain of `step_count` steps from each initial position. Return the draws after `burn_in`, and the fits.

    The default repellence uses the burn-in as its warm-up, extended to `MIN_WARMUP_STEPS` at no counted cost. The
    chains of one call would share its history, so each chain is sampled in a separate call.
    """
    settings = {"kernel": kernel, "repellence": repellence, "progress": False}
    if isinstance(repellence, srmc.Repellence):
        settings |= {"warmup": max(burn_in, MIN_WARMUP_STEPS), "draws": step_count - burn_in}
        fits = [
            srmc.sample(target, starts=position[None], seed=seed, **settings)
            for seed, position in enumerate(initial_positions)
        ]
        return np.concatenate([fit.draws for fit in fits]), fits
    fit = srmc.sample(target, starts=initial_positions, warmup=0, draws=step_count, seed=0, **settings)
    return fit.draws[:, burn_in:], [fit]


def sample_with_budget(gradient_budget, target, **settings):
    """Return a fit of about `gradient_budget` gradient evaluations, including warm-up.

    The final checks exceed the budget, so truncate the draws by `compute_cumulative_cost`.
    """
    thin = settings.get("thin", 1)
    fit = srmc.sample(target, draws=thin, progress=False, **settings)
    gradients_per_step = fit.stats["gradients"].sum()
    remaining_step_count = int((gradient_budget - fit.gradients) / gradients_per_step) // thin * thin
    return fit.extend(remaining_step_count, progress=False) if remaining_step_count > 0 else fit


def compute_cumulative_cost(fit, thin=1):
    """Return the gradient count of all chains up to each stored draw, including warm-up and checks."""
    gradients_per_draw = fit.stats["gradients"].sum(0) * thin
    overhead = fit.gradients - gradients_per_draw.sum()
    return overhead + gradients_per_draw.cumsum()


def get_values_at_costs(costs, cumulative_cost, values, fill_value=np.nan):
    """For each of `costs`, return the last value whose `cumulative_cost` is at most that, or else `fill_value`."""
    indices = np.searchsorted(cumulative_cost, costs, "right")
    return np.r_[fill_value, values][indices]


def average_over_seeds(values):
    """Return the mean of `values` along the first axis, with its standard error."""
    values = np.asarray(values, float)
    return srmc.Estimate(values.mean(0), values.std(0, ddof=1) / np.sqrt(len(values)))
