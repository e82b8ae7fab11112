"""The search that an untempered run makes for mass that its chains have missed. The constants are empirical."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from srmc.adaptation.preconditioner_fit import fit_new_preconditioner
from srmc.engine.state import SamplerState, get_draw_positions
from srmc.estimators.unseen_mass import compute_unseen_mass
from srmc.modes.counts import find_missed_count_mode
from srmc.modes.missed_mass import find_missed_modes, find_missed_regions, remove_duplicates
from srmc.modes.necks import estimate_neck_mass
from srmc.modes.regions import Draws, Region
from srmc.modes.relabeling import relabel_positions
from srmc.modes.search import ModeSearch
from srmc.recording.findings import MissedRegion
from srmc.recording.records import RecordBatch
from srmc.targets import Target
from srmc.targets.bounds import get_periods
from srmc.tracing.switches import Crossings, compute_margin_gradients
from srmc.transforms import Preconditioner
from srmc.transforms.triangular import MAX_EXACT_MISFIT, TriangularMap

MAX_SUSPECT_CHAIN_COUNT = 4
MAX_SUSPECT_ACCEPTANCE = 1e-3  # On a smooth target, a tuned kernel rarely has a lower acceptance probability.
# In log density. Chains cross a smaller discontinuity easily, and a larger one is a hard boundary.
MIN_DISCONTINUITY, MAX_DISCONTINUITY, MAX_DISCONTINUITY_COUNT = 2.0, 1e30, 2
# In a larger model, a region is located by the parameters whose shifts are at least this fraction of the largest.
MAX_DESCRIBED_VALUE_COUNT, MIN_DESCRIBED_SHIFT = 6, 1 / 3
MAX_NECK_COUNT, MIN_SCALE_STRENGTH, MAX_NECK_DIMENSION = 3, 0.1, 512  # A neck takes about 10 dense Hessians.
MAX_UNMAPPED_DRAW_COUNT = 1000
ZERO_TOLERANCE = 1e-6  # In sds. A coordinate this small is printed as zero.
MAX_SEARCHED_COUNT_VARIABLES = 32  # Of each parameter, evenly spaced.
RELABELED_DRAW_COUNT, MIN_RELABELED_SEPARATION = 32, 6  # The separation is in summed sds.


def get_suspect_proposals(sampler: SamplerState) -> np.ndarray:
    """Return the flat positions of the finite-density proposals that had the lowest acceptance probability."""
    acceptance = np.asarray(sampler.chains.worst_acceptance)
    suspects = np.flatnonzero((acceptance >= 0) & (acceptance < MAX_SUSPECT_ACCEPTANCE))
    suspects = suspects[np.argsort(acceptance[suspects])[:MAX_SUSPECT_CHAIN_COUNT]]
    return sampler.get_flat_positions(sampler.chains.worst_proposal)[suspects]


def search_missed_regions(
    target: Target, sampler: SamplerState, records: RecordBatch, crossings: Crossings | None
) -> tuple[MissedRegion, ...]:
    """Return the regions whose mass exceeds their fraction of these draws."""
    dimension = target.schema.dimension
    z, score = (records.get_vectors(name).reshape(-1, dimension) for name in ("position", "score"))
    center = z.mean(0)
    preconditioner = sampler.preconditioner._replace(center=sampler.preconditioner.unwhiten(center))
    z, score = z - center, np.where(np.isfinite(score), score, 0)
    if not sampler.kernel.uses_preconditioner:
        sd = z.std(0)
        preconditioner = Preconditioner.create_identity(dimension)._replace(center=center, scale=sd)
        z, score = z / sd, score * sd
    discontinuities = [
        (preconditioner.whiten(point[:dimension]), preconditioner.whiten_score(normal[:dimension]))
        for point, normal in _find_discontinuities(target, crossings)
    ]

    def get_discrete_parts(indices: np.ndarray) -> np.ndarray:
        return get_draw_positions(target, sampler.preconditioner, records, indices)[:, dimension:]

    draws = Draws(z, score, records["log_density"].ravel().astype(float), get_discrete_parts)
    rng = np.random.default_rng(np.asarray(sampler.chains.prng_seed[0]))
    search = ModeSearch(target, preconditioner, rng, get_discrete_parts(np.zeros(1, int))[0])
    initial = (target.base or target).initial_position
    origin = np.r_[np.zeros(dimension), initial[dimension:]]
    spike_points = [initial, origin] if initial[:dimension].any() else [initial]
    spike_candidates = preconditioner.whiten(np.array([_project_spike(search, z[0], point) for point in spike_points]))
    rejected_proposals = preconditioner.whiten(get_suspect_proposals(sampler)[:, :dimension])
    regions = find_missed_regions(search, draws, rejected_proposals, spike_candidates, discontinuities)
    groups = [(search, regions)]
    if target.learned_map:
        unmapped_search, unmapped = _remove_map(search, records, draws)
        # Far from the draws, a map can distort a mode into a thin, curved ridge.
        modes = find_missed_modes(unmapped_search, unmapped)
        modes += [_convert_region(search, unmapped_search, region) for region in regions if region.is_mode]
        assert isinstance(target.transform, TriangularMap)
        necks = _search_necks(target.transform, unmapped_search, unmapped)
        tails = [region for region in regions if not region.is_mode]
        groups = [(search, tails), (unmapped_search, [*remove_duplicates(modes), *necks])]
    found = [_summarize_region(source, records, region) for source, group in groups for region in group]
    return tuple(sorted(found, key=lambda region: -region.mass))


def _convert_region(mapped: ModeSearch, unmapped: ModeSearch, region: Region) -> Region:
    def convert(z: np.ndarray) -> np.ndarray:
        x = mapped.target.to_unconstrained(mapped.get_flat_positions(z))
        return unmapped.preconditioner.whiten(x[:, : mapped.dimension])

    center = convert(region.center[None])[0]
    return region._replace(points=convert(region.points), origins=convert(region.origins), center=center)


def _remove_map(mapped: ModeSearch, records: RecordBatch, draws: Draws) -> tuple[ModeSearch, Draws]:
    """Return the search and some of the draws in unconstrained coordinates. A learned map holds only near its draws."""
    target = mapped.target
    assert target.learned_map
    indices = np.arange(0, records.draw_count, -(-records.draw_count // MAX_UNMAPPED_DRAW_COUNT))
    w = mapped.preconditioner.unwhiten(draws.position[indices])
    x, scores = target.learned_map.push_forward(w, mapped.preconditioner.unwhiten_score(draws.score[indices]))
    preconditioner = fit_new_preconditioner(x[None], scores[None], trust_scores=True)
    search = replace(mapped, target=target.without_transform(), preconditioner=preconditioner)
    unmapped = Draws(
        preconditioner.whiten(x),
        preconditioner.whiten_score(scores),
        (draws.log_density - records["log_determinant"].ravel())[indices],
        lambda rows: draws.get_discrete_parts(indices[rows]),
    )
    return search, unmapped


def _search_necks(transform: TriangularMap, search: ModeSearch, draws: Draws) -> Iterator[Region]:
    if transform.misfit < MAX_EXACT_MISFIT or search.dimension > MAX_NECK_DIMENSION:
        return
    strengths = transform.compute_scale_strengths()
    scales = np.argsort(-strengths)[: np.sum(strengths > MIN_SCALE_STRENGTH)]
    for axis in scales[:MAX_NECK_COUNT]:
        if neck := estimate_neck_mass(search, draws, axis, np.setdiff1d(scales, transform.list_children(axis))):
            yield neck


def estimate_relabeled_mass(target: Target, sampler: SamplerState, records: RecordBatch) -> float:
    """Return the mass of the relabeled draws if the chains never visited that region, and otherwise zero."""
    if len(records) < RELABELED_DRAW_COUNT:
        return 0.0
    steps = np.linspace(0, len(records) - 1, RELABELED_DRAW_COUNT).astype(int)
    indices = steps + len(records) * (np.arange(len(steps)) % sampler.chain_count)
    positions = get_draw_positions(target, sampler.preconditioner, records, indices)
    images = relabel_positions(target, positions)
    half = len(positions) // 2
    # The early draws give the direction, and the late ones show whether it separates them from their images.
    direction = (positions - images)[:half].mean(0)
    projections, image_projections = positions[half:] @ direction, images[half:] @ direction
    summed_sd = projections.std() + image_projections.std()
    if not projections.mean() - image_projections.mean() > MIN_RELABELED_SEPARATION * summed_sd:
        return 0.0
    odds = np.exp(np.fmax(target.evaluate(images)[0] - target.evaluate(positions)[0], -np.inf)).mean()
    return float(1 - 1 / (1 + odds))


def search_count_modes(target: Target, sampler: SamplerState, records: RecordBatch) -> tuple[MissedRegion, ...]:
    """Return the heaviest mode that one count has outside its draws, given the rest of the first chain's position."""
    position, outputs, regions = sampler.get_flat_positions()[0], target.schema.output_layout, []

    def compute_log_densities(column: int, levels: np.ndarray) -> np.ndarray:
        log_densities = target.evaluate(np.where(np.arange(len(position)) == column, levels[:, None], position))[0]
        return np.where(np.isfinite(log_densities), log_densities, -np.inf)

    for name, support in target.parameters.counts.items():
        draws, start = records["outputs"][outputs.slices[name]], target.parameters.flat_layout.slices[name].start
        for index in range(0, len(draws), -(-len(draws) // MAX_SEARCHED_COUNT_VARIABLES)):
            current = position[start + index]
            levels = np.append(draws[index] - support.low, current)
            evaluate = partial(compute_log_densities, start + index)
            mass, level = find_missed_count_mode(evaluate, levels, current, support.level_count - 1)
            if mass > 2 * compute_unseen_mass(records.draw_count):
                label = outputs.get_label(outputs.slices[name].start + index)
                regions.append(MissedRegion(mass, f"{label} = {level + support.low:.0f}", is_mode=True))
    return tuple(sorted(regions, key=lambda region: -region.mass)[:1])


def _find_discontinuities(target: Target, crossings: Crossings | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a point on the higher side, and the normal, of the switches at which the log density changes most."""
    if crossings is None:
        return []
    differences = np.nan_to_num(target.evaluate(crossings.outer)[0] - target.evaluate(crossings.inner)[0])
    sizes = np.abs(differences)
    order = np.argsort(-sizes)
    order = order[(sizes[order] > MIN_DISCONTINUITY) & (sizes[order] < MAX_DISCONTINUITY)][:MAX_DISCONTINUITY_COUNT]
    if not len(order):
        return []
    points = np.where(differences[:, None] > 0, crossings.outer, crossings.inner)[order]
    normals = compute_margin_gradients(target.log_density, points.astype(target.dtype), crossings.columns[order])[1]
    return list(zip(points, normals, strict=True))


def _project_spike(search: ModeSearch, draw: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return `draw`, unwhitened, with the coordinate of highest curvature at the unconstrained `point` taken from it.

    A spike-and-slab prior has its spike at zero, and a user who knows of a spike may start in it.
    """
    target, preconditioner = search.target, search.preconditioner
    base, dimension = target.without_transform(), preconditioner.dimension
    points = np.tile(np.r_[point[:dimension], search.discrete_part], (2, 1))
    points[1, :dimension] += np.finfo(target.dtype).eps ** 0.5 * preconditioner.scale
    axis = np.nan_to_num(np.abs(np.diff(base.evaluate(points)[1], axis=0)[0]) * preconditioner.scale).argmax()
    position = target.to_unconstrained(search.get_flat_positions(draw[None]))
    position[0, axis] = point[axis]
    return target.from_unconstrained(position)[0, :dimension]


def _summarize_region(search: ModeSearch, records: RecordBatch, region: Region) -> MissedRegion:
    target, preconditioner = search.target, search.preconditioner
    outputs = target.schema.output_layout
    values = target.evaluate_outputs(search.get_flat_positions(np.r_[region.points, region.origins])).astype(float)
    for name, (low, high) in get_periods(target.parameters.supports, outputs).items():
        angles = values[:, outputs.slices[name]]
        angles -= (high - low) * np.round((angles - angles[-1]) / (high - low))
    values = values.reshape(2, len(region.weights), -1)
    weights = np.array([region.weights, np.full_like(region.weights, 1 / len(region.weights))])[..., None]
    means = np.sum(weights * values, 1)
    variances = np.sum(weights * np.square(values - means[:, None]), 1)
    # Unequal weights make a shift noisy, and so it could be near zero by chance.
    noise = np.linalg.norm((weights[0] - weights[1]) * (values[0] - means[0]), axis=0)
    mean_shift = np.copysign(np.hypot(means[0] - means[1], noise), means[0] - means[1])
    center = preconditioner.unwhiten(region.center)
    center = np.r_[np.where(np.abs(center) < ZERO_TOLERANCE * preconditioner.scale, 0, center), search.discrete_part]
    location = _describe_region(target, records, center, mean_shift)
    return MissedRegion(region.mass, location, region.is_mode, mean_shift, variances[0] - variances[1])


def _describe_region(target: Target, records: RecordBatch, center: np.ndarray, mean_shift: np.ndarray) -> str:
    layout = target.parameters.layout
    if layout.size <= MAX_DESCRIBED_VALUE_COUNT:
        return target.describe(center)
    shifts = np.nan_to_num(np.abs(mean_shift[: layout.size]) / records["outputs"][: layout.size].std((1, 2)))
    count = min(MAX_DESCRIBED_VALUE_COUNT, np.sum(shifts >= MIN_DESCRIBED_SHIFT * shifts.max()))
    values = target.evaluate_outputs(center[None])[0]
    return ", ".join(f"{layout.get_label(index)} = {values[index]:.4g}" for index in np.argsort(-shifts)[:count])
