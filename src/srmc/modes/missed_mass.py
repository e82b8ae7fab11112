"""Estimate the probability mass that a run's draws lack: another mode, a narrow spike, or a wide component.

Both estimators start from typical draws, so they need no normal approximation of the target, and work in any
dimension. `transport` maps the draws affinely onto a local maximum, and `curves` integrates the density along curves
through them. Positions are whitened, and centered on the mean draw.
"""

from collections.abc import Iterable

import numpy as np

from srmc.modes.curves import (
    Curves,
    build_axis_curves,
    build_curves_to_point,
    estimate_curve_mass,
    estimate_spike_mass,
    find_stiff_direction,
)
from srmc.modes.peaks import find_peaks
from srmc.modes.regions import Draws, Region, get_mass
from srmc.modes.search import ModeSearch, Probes
from srmc.modes.transport import estimate_negated_mass, estimate_transported_mass

MIN_DUPLICATE_COSINE = 0.7  # Between the mean displacements of two regions that count as one. Empirical.


def find_missed_regions(
    search: ModeSearch,
    draws: Draws,
    rejected_proposals: np.ndarray,
    spike_candidates: np.ndarray,
    discontinuities: list[tuple[np.ndarray, np.ndarray]],
) -> list[Region]:
    """Return the regions whose mass exceeds their fraction of the draws, in order of decreasing mass.

    Args:
        rejected_proposals: (count, d), with a low acceptance probability, such as the ends of divergent trajectories.
        spike_candidates: (count, d), other points that may lie in a narrow spike.
        discontinuities: For each, a point on the side of higher density, and the normal vector.
    """
    probes = search.draw_probes()
    regions = _estimate_peak_masses(search, draws, probes, rejected_proposals)

    rays = Curves(np.log(np.linalg.norm(draws.position, axis=1)))
    families = [*build_axis_curves(search, draws, probes), rays]
    spikes = [(point, find_stiff_direction(search, point)) for point in np.r_[rejected_proposals, spike_candidates]]
    for index, (point, normal) in enumerate(discontinuities + spikes):
        length = np.linalg.norm(normal)
        if 0 < length < np.inf:
            curves = Curves(draws.position @ normal / length, normal / length, point @ normal / length)
            regions.append(estimate_spike_mass(search, curves, point))
            if index < len(discontinuities):
                families.append(curves)
    regions += [estimate_curve_mass(search, draws, curves) for curves in families]
    return remove_duplicates(regions)


def find_missed_modes(search: ModeSearch, draws: Draws) -> list[Region]:
    """`find_missed_regions` for other modes alone."""
    regions = _estimate_peak_masses(search, draws, search.draw_probes(), np.zeros((0, search.dimension)))
    return [region for region in remove_duplicates(regions) if region.is_mode]


def _estimate_peak_masses(
    search: ModeSearch, draws: Draws, probes: Probes, rejected_proposals: np.ndarray
) -> list[Region | None]:
    regions = [estimate_negated_mass(search, draws)]
    for peak in find_peaks(search, draws, probes, rejected_proposals):
        families = build_curves_to_point(search, draws, peak)
        curve_estimates = [estimate_curve_mass(search, draws, curves) for curves in families]
        regions.append(max([estimate_transported_mass(search, draws, peak), *curve_estimates], key=get_mass))
    return regions


def remove_duplicates(regions: Iterable[Region | None]) -> list[Region]:
    distinct: list[Region] = []
    for region in sorted(filter(None, regions), key=get_mass, reverse=True):
        if not any(_are_aligned(region, other) for other in distinct):
            distinct.append(region)
    return distinct


def _are_aligned(*regions: Region) -> bool:
    """Whether two regions lie in the same direction from the draws, and so are probably duplicates."""
    first, second = (region.weights @ (region.points - region.origins) for region in regions)
    return bool(first @ second > MIN_DUPLICATE_COSINE * np.linalg.norm(first) * np.linalg.norm(second))
