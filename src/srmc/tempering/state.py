"""The temperature ladder, and the replicas on it."""

from typing import NamedTuple

import jax
import numpy as np

from srmc.engine.sweep import BlockStates
from srmc.modes.mixture import LaplaceApproximation
from srmc.transforms import Preconditioner
from srmc.types import Array


class Ladder(NamedTuple):
    """Level 0 is the reference, which is drawn from exactly and so has neither a kernel nor a replica."""

    betas: np.ndarray
    preconditioners: Preconditioner  # Of the other levels, stacked.
    reference_center: np.ndarray  # This and the next are of the default reference.
    reference_scale: np.ndarray
    log_ratio_offsets: np.ndarray  # About the log ratio of the evidences of adjacent levels, against overflow.
    modes: LaplaceApproximation | None  # Stacked.

    def get_preconditioner(self, replica: int | Array) -> Preconditioner:
        return jax.tree.map(lambda leaf: leaf[replica], self.preconditioners)


class AnnealingSchedule(NamedTuple):
    betas: np.ndarray  # Finer than the ladder's.
    replica_indices: np.ndarray  # For each, the replica whose tuning it uses.


class ReplicaState(NamedTuple):
    """Arrays lead with (chain, replica). The last replica is the target's, and `ChainState` has a copy of it."""

    blocks: BlockStates
    flat_position: Array
    log_ratio: Array  # Of the target's density to the reference's.
    # These two have an entry for the reference too.
    round_trip_direction: Array
    # The last proposal whose log density was NaN or +inf, or NaN. It is whitened, except at the reference.
    nan_position: Array | None
