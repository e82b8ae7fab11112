"""Finds the coefficients of a binary parameter, and fits their `Coupling`. The constants are empirical."""

from dataclasses import replace
from functools import partial

import numpy as np

from srmc.adaptation.base import Adaptation, Window, WindowResult
from srmc.engine.coupling import Coupling
from srmc.engine.state import SamplerState, get_draw_positions
from srmc.targets import Target
from srmc.types import PyTree

MAX_COUPLED_VARIABLE_COUNT = 1024  # A coupled sweep and a fit evaluate the density for each.
MAX_CANDIDATE_COUNT = 8  # Continuous parameters of the indicators' size.
INITIAL_ITERATION_COUNT = 5
FITTED_DRAW_STRIDE, MAX_FITTED_DRAW_COUNT = 16, 12  # In the second half of a window.
MAX_SD_CHANGE, MAX_MEAN_CHANGE = 10.0, 5.0  # In one iteration: a factor, and a number of sds.
STEP_FRACTIONS = np.array(
    [0, 0.03, 0.2, 1]
)  # Of a Newton step beyond one sd, among which the highest density is taken.
MIN_PROBABILITY, MAX_PROBABILITY = 0.2, 0.8  # Of the coupled move.
MIN_SD_RATIO = 1.5  # Between the levels, for the median coefficient. Gibbs alone mixes about that much slower.
CONTINUOUS_STEP_COST = 30  # In evaluations of the density.


def find_coupling(target: Target, name: str, position: np.ndarray, has_conditionals: bool) -> Coupling | None:
    """Couple the binary parameter `name` to the continuous one whose sds it changes most, if that saves time."""
    row_count, variable_count = target.parameters.flat_layout.shapes[name]
    is_binary = row_count == 1 and name in target.parameters.enumerable
    if not (is_binary and target.backend.has_gradient and variable_count <= MAX_COUPLED_VARIABLE_COUNT):
        return None
    slices = target.schema.unconstrained_layout.slices.values()
    best, best_ratio = None, MIN_SD_RATIO * (1 + has_conditionals * variable_count / CONTINUOUS_STEP_COST)
    for columns in [each for each in slices if each.stop - each.start == variable_count][:MAX_CANDIDATE_COUNT]:
        means = np.tile(position[columns], (2, 1))
        coupling = Coupling(
            np.array(columns.start, np.int32), means, np.ones(means.shape), np.full(variable_count, 0.5)
        )
        for _ in range(INITIAL_ITERATION_COUNT):
            coupling = refit_coupling(target, name, coupling, position[None])
        if (ratio := np.median(coupling.sds.max(0) / coupling.sds.min(0))) > best_ratio:
            best, best_ratio = coupling, ratio
    return best


@np.errstate(all="ignore")
def refit_coupling(target: Target, name: str, coupling: Coupling, draws: np.ndarray) -> Coupling:
    """Take one Newton step on each coefficient at each level and flat position of `draws`, and pool the results."""
    levels, variables = np.indices(coupling.means.shape)
    means, sds = np.zeros((2, len(draws), *coupling.means.shape))
    for index, draw in enumerate(draws):
        evaluate = partial(_evaluate_changes, target, name, coupling, draw)
        below, above = evaluate(levels, variables, coupling.means + np.array([-1, 1])[:, None, None] * coupling.sds)[1]
        sd = np.sqrt(2 * coupling.sds / (below - above))
        is_concave = np.isfinite(sd) & (sd > 0)
        sd = np.clip(np.where(is_concave, sd, coupling.sds), coupling.sds / MAX_SD_CHANGE, coupling.sds * MAX_SD_CHANGE)
        limit = MAX_MEAN_CHANGE * np.maximum(sd, coupling.sds)
        step = np.clip(np.where(is_concave, (below + above) / (below - above) * coupling.sds, 0), -limit, limit)
        if (is_long := np.abs(step) > coupling.sds).any():
            candidates = coupling.means[is_long] + STEP_FRACTIONS[:, None] * step[is_long]
            log_densities = evaluate(levels[is_long], variables[is_long], candidates)[0]
            step[is_long] *= STEP_FRACTIONS[np.fmax(log_densities, -np.inf).argmax(0)]
        means[index], sds[index] = coupling.means + step, sd
    return coupling._replace(means=means.mean(0), sds=np.sqrt(np.square(sds).mean(0) + means.var(0)))


@np.errstate(all="ignore")
def choose_probabilities(target: Target, name: str, coupling: Coupling, draws: np.ndarray) -> Coupling:
    """Use the coupled move and the plain one in proportion to how often they would flip each indicator at `draws`."""
    variables = np.arange(coupling.means.shape[1])
    rates = np.zeros((2, len(variables)))
    for draw, log_density in zip(draws, target.evaluate_probes(draws)[0], strict=True):
        values, one_hot = draw[coupling.start + variables], draw[target.parameters.flat_layout.slices[name]]
        moved, flipped = coupling.move_values(values, one_hot[None]), 1 - one_hot.astype(int)
        candidates = np.array([values, moved.values[flipped, variables]])
        log_odds = _evaluate_changes(target, name, coupling, draw, flipped, variables, candidates)[0] - log_density
        log_odds[1] += (2 * flipped - 1) * moved.log_slopes
        rates += np.nan_to_num(1 / (1 + np.exp(-log_odds)))
    fractions = np.nan_to_num(rates[1] / rates.sum(0), nan=0.5)
    return coupling._replace(probabilities=np.clip(fractions, MIN_PROBABILITY, MAX_PROBABILITY))


def _evaluate_changes(
    target: Target,
    name: str,
    coupling: Coupling,
    draw: np.ndarray,
    levels: np.ndarray,
    variables: np.ndarray,
    values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The log density and the coefficient's score, for each change of one indicator and its coefficient in `draw`."""
    levels, variables = (np.broadcast_to(array, values.shape).ravel() for array in (levels, variables))
    probes, rows, columns = np.tile(draw, (values.size, 1)), np.arange(values.size), coupling.start + variables
    probes[rows, target.parameters.flat_layout.slices[name].start + variables] = levels
    probes[rows, columns] = values.ravel()
    log_densities, scores = target.evaluate_probes(probes)
    return log_densities.reshape(values.shape), scores[rows, columns].reshape(values.shape)


class CouplingAdaptation(Adaptation):
    def update(self, state: PyTree, sampler: SamplerState, window: Window) -> WindowResult:
        records, target = window.second_half, window.target
        draw_count = min(1 + records.draw_count // FITTED_DRAW_STRIDE, MAX_FITTED_DRAW_COUNT)
        indices = np.linspace(0, records.draw_count - 1, draw_count).astype(int)
        draws = get_draw_positions(target, window.source_preconditioner, records, indices)
        blocks = list(sampler.blocks)
        for index, (name, _, _, coupling) in enumerate(blocks):
            if coupling:
                coupling = choose_probabilities(target, name, refit_coupling(target, name, coupling, draws), draws)
                blocks[index] = blocks[index]._replace(coupling=coupling)
        return WindowResult(state, replace(sampler, blocks=tuple(blocks)))
