"""The adaptation of the preconditioner, and its restart in the coordinates of a new transform."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from srmc.adaptation.base import Adaptation, Window, WindowResult
from srmc.adaptation.preconditioner_fit import fit_new_preconditioner, fit_preconditioner
from srmc.adaptation.step_size import choose_initial_step_size
from srmc.engine.executor import Executor
from srmc.engine.state import SamplerState
from srmc.errors import InputError
from srmc.targets.reparameterization import check_transform
from srmc.transforms import Preconditioner, Transform
from srmc.transforms.base import copy_transform
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree

MAX_CONVERGED_SCALE_RATIO = 2.5  # Between successive fits. Empirical: a shorter warm-up saves more than this costs.
REFIT_DRAWS_PER_CHAIN = 64  # After a change of transform. Each costs one gradient.


@dataclass(frozen=True)
class PreconditionerAdaptation(Adaptation):
    trusts_scores: bool
    is_warm_start: bool
    is_improper: bool

    def update(self, state: PyTree, sampler: SamplerState, window: Window) -> WindowResult:
        has_converged = False
        if not self.is_improper:
            previous, records = sampler.preconditioner, window.records
            positions, scores = records.get_vectors("position"), records.get_vectors("score")
            fitted, ratio = fit_preconditioner(previous, positions, scores, trust_scores=self.trusts_scores)
            if sampler.kernel.uses_local_metric:
                # The local metric has the correlations, and noisy estimates would only distort it.
                fitted = Preconditioner.from_diagonal(fitted.center, fitted.scale)
                ratio = float(np.exp(np.abs(np.log(fitted.scale / previous.scale)).max()))
            has_converged = not ratio > MAX_CONVERGED_SCALE_RATIO
            if self.is_warm_start and has_converged:
                return WindowResult(state, sampler)
            moved = sampler.with_positions(window.target, sampler.get_flat_positions(), fitted)
            # Rounding can move a chain that touches a hard boundary beyond it.
            sampler = moved if np.isfinite(moved.states.point.log_density).all() else sampler
        if has_converged and not window.is_drifting:
            step_size = float(np.median(np.asarray(sampler.states.step_size)))
        else:
            step_size = choose_initial_step_size(sampler)
        return WindowResult(state, sampler.with_states(step_size=step_size), has_converged)


def replace_transform(sampler: SamplerState, transform: Transform, window: Window, executor: Executor) -> SamplerState:
    """`move_to_transform`, for new values of a user's transform."""
    if jax.tree.structure(transform) != jax.tree.structure(sampler.transform):  # type: ignore[operator]
        raise InputError(
            f"An adaptation returned a {type(transform).__name__}. Pass one of the same structure as `transform=`, to "
            "start from: a stored run is restored into that."
        )
    return move_to_transform(sampler, copy_transform(transform), window, executor)


def move_to_transform(
    sampler: SamplerState, transform: Transform | TriangularMap | None, window: Window, executor: Executor
) -> SamplerState:
    """Move the chains to the coordinates of `transform`, and fit the preconditioner to the window's draws there."""
    positions = window.target.to_unconstrained(sampler.get_flat_positions())
    sampler = replace(sampler, transform=transform)
    target, preconditioner = executor.get_target(sampler), sampler.preconditioner
    check_transform(target, positions)
    if sampler.kernel.uses_preconditioner:
        indices = np.arange(window.records.draw_count).reshape(-1, len(window.records))
        indices = indices[:, :: -(-len(window.records) // REFIT_DRAWS_PER_CHAIN)]
        draws = target.from_unconstrained(window.get_unconstrained_draws(indices.ravel()))
        scores = target.evaluate(draws)[1].reshape(*indices.shape, -1)
        draws = draws[:, : preconditioner.dimension].reshape(scores.shape)
        preconditioner = fit_new_preconditioner(draws, scores, target.backend.has_gradient)
    return sampler.with_positions(target, target.from_unconstrained(positions), preconditioner)
