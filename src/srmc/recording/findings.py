"""The results of the checks that need the model. They are stored, since a loaded fit has no model."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from srmc.estimators.unseen_mass import compute_moment_shifts

ALL = slice(None)


class MissedRegion(NamedTuple):
    """Mass that the draws lack. The shifts have an entry for each output, then for each tracked quantity."""

    mass: float  # As an approximate fraction of the whole.
    location: str
    is_mode: bool  # As opposed to a tail.
    # From the moments of the draws to those of the region. Files of format 1 lack them.
    mean_shift: np.ndarray | None = None
    variance_shift: np.ndarray | None = None

    @np.errstate(all="ignore")
    def compute_level_shifts(self, sd: np.ndarray, indices: np.ndarray | slice = ALL) -> np.ndarray:
        """How far this mass would move the levels of some quantities' quantiles: fully, if it is outside the bulk."""
        if self.mean_shift is None or self.variance_shift is None:
            return np.zeros(len(sd))
        distance = np.abs(self.mean_shift[indices]) + np.sqrt(np.abs(self.variance_shift[indices]))
        return self.mass * np.fmin(distance / sd, 1) ** 2

    @np.errstate(all="ignore")
    def compute_shifts(self, sd: np.ndarray, indices: np.ndarray | slice = ALL) -> dict[str, np.ndarray]:
        """How far this mass would move the mean and the sd of some quantities, whose draws have this `sd`."""
        if self.mean_shift is None or self.variance_shift is None:
            return {}
        variance = np.maximum(sd**2 + self.variance_shift[indices], 0)
        return compute_moment_shifts(sd, self.mass, self.mean_shift[indices], variance)


class TemperatureLadder(NamedTuple):
    """The outcome of tempering's warm-up."""

    betas: np.ndarray
    barrier: float
    mode_count: int
    log_evidence_offset: float  # The recorded weights are divided by its exponential, against overflow.


@dataclass(frozen=True)
class Findings:
    """A location is a point in the constrained space, as text."""

    broadcast_size: int | None = None  # n, if the log density broadcasts (n, 1) with (n,).
    nonfinite_density_location: str | None = None
    nonfinite_gradient_location: str | None = None
    discontinuity_location: str | None = None
    gradient_mismatch_location: str | None = None
    immobile_variables: str | None = None  # The labels of discrete variables whose other values have zero density.
    missed_regions: tuple[MissedRegion, ...] = ()
    relabeled_mass: float = 0.0  # Of an unvisited mode that is the draws with their discrete values relabeled.
    tail_probes: np.ndarray | None = None  # (quantity, probe): kept outputs, then tracked quantities.
    is_transformed: np.ndarray | None = None  # For each coordinate, whether the transform changes it.
    unreachable_location: str | None = None  # It has mass, but lies outside the image of the transform.
    output_error: str | None = None  # The message of a Stan program whose generated quantities failed.
    nan_data_hint: str = ""
    checkpoint_error: str | None = None
    notes: tuple[str, ...] = ()

    # From warm-up
    is_improper: bool = False
    is_nonsmooth: bool = False  # The step size collapsed at a discontinuity or a wrong gradient.

    # From tempering
    ladder: TemperatureLadder | None = None
    may_drop_constants: bool = False  # So the integral of the density need not be the evidence.
    is_reference_too_narrow: bool = False  # In warm-up, the target had mass where the reference has none.
    has_invalid_replica_state: bool = False  # In warm-up, a discrete move met a log density of NaN or +inf.
    nan_replica_location: str | None = None  # Where a replica met one in the continuous parameters.
    initial_phase_log_density: float = -np.inf  # Of chains whose discrete variables start exactly at `init`.

    # For the evidence of an untempered run
    dropped_constants: str | None = None  # Why the integral of the density need not be the evidence.
    log_evidence: tuple[float, float] | None = None  # With its error, if it was computed before the fit was saved.

    @property
    def stein_violation(self) -> str | None:
        """Why Stein's identity need not hold, if the density has a defect that breaks it."""
        locations = {
            "the log density is not finite everywhere": self.nonfinite_density_location,
            "the gradient is not finite everywhere": self.nonfinite_gradient_location,
            "the log density has a discontinuity": self.discontinuity_location,
            "the gradient does not match the log density": self.gradient_mismatch_location,
        }
        causes = (cause for cause, location in locations.items() if location)
        return next((f"{cause}, so the mean of the score need not be zero" for cause in causes), None)

    def add_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))
