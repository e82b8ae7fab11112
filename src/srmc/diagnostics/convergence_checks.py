"""R-hat, ESS, E-BFMI and divergences, against published thresholds. Constants without a source are empirical."""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np

from srmc.diagnostics.density_checks import MAX_FAILED_STEP_FRACTION
from srmc.diagnostics.inputs import DiagnosticInputs
from srmc.diagnostics.problems import Problem, format_names
from srmc.diagnostics.run_estimates import ROUNDING_ULPS
from srmc.estimators.bridge import MAX_RELIABLE_ERROR
from srmc.estimators.convergence import compute_convergence_statistics, compute_split_r_hat
from srmc.estimators.mcse import BLOCK_MAX_ELEMENTS, MIN_DRAW_COUNT, compute_autocorrelation_time
from srmc.recording.records import RecordBatch
from srmc.recording.trace import MAX_SUBSAMPLE_LENGTH

MAX_R_HAT, MIN_ESS = 1.01, 400  # Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021.
MIN_BFMI = 0.3  # Betancourt 2016, as Stan applies it.
MIN_ESS_PER_DRAW = 1 / 8  # Replaces `MIN_ESS` in a run that is too short to reach that.
# Above this quantity count, the ESS threshold decays with this exponent, because the minimum is biased downward.
ESS_EXACT_QUANTITY_COUNT, ESS_DECAY = 20, 0.06
# The lower bound on the ESS of half a chain in the R-hat threshold, or its length over this time if that is less.
MIN_SPLIT_CHAIN_ESS, MAX_SPLIT_CHAIN_AUTOCORRELATION_TIME = 100, 6
ESS_ERROR_MARGIN = 1.3  # The factor by which an ESS may be overestimated.
FALSE_POSITIVE_RATE = 0.005  # Of each test, over all quantities.
SCREENED_QUANTITY_COUNT = 3  # For each cheap measure of slow mixing.
MAX_UNSCREENED_QUANTITY_COUNT = 8
SCREENING_MARGIN = 1.5  # All quantities are tested unless the screened ones pass by this factor.
MAX_NAMED_CHAIN_COUNT = 8


def check_convergence(inputs: DiagnosticInputs) -> Iterator[Problem | str]:
    if frozen := inputs.frozen_chains:
        subject = (
            "All chains" if len(frozen) == inputs.trace.chain_count else f"Chains {frozen[:MAX_NAMED_CHAIN_COUNT]}"
        )
        fix = (
            "Omit `step_size` and `warmup` so that they are tuned, and check that the density is smooth and finite "
            "around the initial position."
            if inputs.schema.dimension
            else "Either one state has nearly all the mass, or a barrier isolates it: try `tempering=`."
        )
        yield Problem("frozen", f"{subject} are frozen, so the MCSE is unknown. {fix}")
        return
    yield from check_divergences(inputs)
    yield from _check_draws(inputs)
    if inputs.proposal_evidence and inputs.proposal_evidence.error > MAX_RELIABLE_ERROR:
        yield Problem(
            "not_converged",
            "The draws overlap too little with the learned proposal, so they may cover only a part of the target. "
            "Take more draws with `fit.extend`, or choose the `kernel` Slice.",
        )
    if (coordinate := inputs.estimates.stein_violation_coordinate) is not None:
        fix = "Use a longer warm-up and more draws" if inputs.result.kernel.is_adjusted else "Use a smaller step size"
        yield Problem(
            "not_converged",
            f"The draws of {inputs.schema.unconstrained_layout.get_label(coordinate)} do not follow the target: their "
            f"scores violate Stein's identity significantly. {fix}.",
        )


def _check_draws(inputs: DiagnosticInputs) -> Iterator[Problem]:
    trace, quantity_count = inputs.trace, len(inputs.series)
    stored = trace.get_stored_records()
    if (length := min(buffer.filled.shape[2] for buffer in trace.buffers)) < MIN_DRAW_COUNT:
        message = f"{length} stored draws per chain are too few to diagnose. Increase `draws`, or decrease `thin`."
        yield Problem("few_draws", message)
        return
    has_discrete = bool(inputs.result.repellence.discrete_blocks)
    series = np.r_[inputs.series, [inputs.records["log_density"]]] if has_discrete else inputs.series

    def get_full_series(indices: np.ndarray) -> np.ndarray:
        """Return more draws if they are stored: among thousands of short series, the minimum ESS is underestimated."""
        if trace.subsample_buffer or stored is None:
            return inputs.estimates.unwrap_angles(series[indices], indices)
        stride = -(-len(stored) // MAX_SUBSAMPLE_LENGTH)
        records = stored.select_draws(slice(stride - 1, None, stride))
        rows = [records["outputs"][index] if index < quantity_count else records["log_density"] for index in indices]
        return inputs.estimates.unwrap_angles(np.array(rows), indices)

    def get_labels(indices: np.ndarray) -> list[str]:
        return inputs.get_labels(indices) if indices.max() < quantity_count else []

    yield from check_mixing(series, get_full_series, get_labels)
    yield from check_energy(inputs.records if stored is None else stored)


def check_mixing(
    series: np.ndarray,
    get_full_series: Callable[[np.ndarray], np.ndarray],
    get_labels: Callable[[np.ndarray], list[str]],
) -> Iterator[Problem]:
    """Test R-hat and the bulk and tail ESS of each quantity.

    Args:
        series: (quantity, chain, draw), possibly thinned.
        get_full_series: Maps quantity indices to their least thinned draws.
        get_labels: Maps indices to labels, or to none if they include the log density, which affects every quantity.
    """
    # Skip quantities that are constant up to rounding, such as the diagonal of a correlation matrix.
    low, high = series.min((1, 2)), series.max((1, 2))
    varying = np.flatnonzero(
        high - low > ROUNDING_ULPS * np.finfo(series.dtype).eps * np.maximum(np.abs(low), np.abs(high))
    )
    if not len(varying):
        return
    draw_count = get_full_series(varying[:1]).size
    min_ess = compute_min_ess(draw_count, len(varying))
    batch_size = max(1, BLOCK_MAX_ELEMENTS // draw_count)

    def compute_statistics(indices: np.ndarray) -> np.ndarray:
        full_series = get_full_series(indices)
        bulk_ess, tail_ess, r_hat = compute_convergence_statistics(full_series)
        ess = np.nan_to_num(np.fmin(bulk_ess, tail_ess), nan=np.inf)
        r_hat = np.nan_to_num(r_hat, posinf=np.inf)
        return np.array([ess, r_hat, compute_max_r_hat(full_series, bulk_ess, len(varying))])

    for indices in _screen_quantities(series, varying), varying:
        ess, r_hat, max_r_hat = np.hstack(
            [compute_statistics(indices[i : i + batch_size]) for i in range(0, len(indices), batch_size)]
        )
        has_margin = (ess > SCREENING_MARGIN * min_ess) & (SCREENING_MARGIN * (r_hat - 1) < max_r_hat - 1)
        if has_margin.all() or len(indices) == len(varying):
            break

    def describe_quantities(rows: np.ndarray) -> tuple[str, list[str]]:
        labels = get_labels(indices[rows])
        return format_names(labels) or "the log density", labels

    has_high_r_hat = r_hat > max_r_hat
    if len(rows := np.argsort(-r_hat * has_high_r_hat)[: has_high_r_hat.sum()]):
        names, quantities = describe_quantities(rows)
        yield Problem(
            "disagreement",
            f"Split R-hat for {names} is up to {r_hat[rows[0]]:.3f}, above the threshold {max_r_hat[rows[0]]:.3f}. "
            "Take more draws with `fit.extend`. If the chains are in different modes, use "
            "`tempering=srmc.ParallelTempering()`.",
            quantities,
        )
    order = np.argsort(ess)
    if len(rows := order[((ess < min_ess) & ~has_high_r_hat)[order]]):
        names, quantities = describe_quantities(rows)
        yield Problem(
            "few_draws",
            f"The bulk or tail ESS of {names} is as low as {ess[rows[0]]:.0f}, below {min_ess:.0f}, so the MCSE may "
            "be unreliable. Take more draws with `fit.extend`.",
            quantities,
        )


def compute_min_ess(draw_count: int, quantity_count: int) -> float:
    allowance = max(1, quantity_count / ESS_EXACT_QUANTITY_COUNT) ** -ESS_DECAY
    return min(MIN_ESS, MIN_ESS_PER_DRAW * draw_count) * allowance


def compute_max_r_hat(series: np.ndarray, bulk_ess: np.ndarray, quantity_count: int) -> np.ndarray:
    """Return the larger of `MAX_R_HAT` and the Bonferroni critical value for converged chains with this ESS."""
    split_count, half_length = 2 * series.shape[1], series.shape[2] // 2
    folded_ess = series[0].size / compute_autocorrelation_time(np.abs(series - series.mean((1, 2), keepdims=True)))
    # The variance of the split chains' means is chi-squared. This is Wilson and Hilferty's quantile of it.
    cube_root_variance = 2 / (9 * (split_count - 1))
    z = -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / (2 * quantity_count))
    quantile = (1 - cube_root_variance + z * math.sqrt(cube_root_variance)) ** 3
    split_ess = np.fmin(np.fmin(bulk_ess, folded_ess) / split_count, half_length) / ESS_ERROR_MARGIN
    split_ess = np.maximum(split_ess, min(MIN_SPLIT_CHAIN_ESS, half_length / MAX_SPLIT_CHAIN_AUTOCORRELATION_TIME))
    return np.maximum(MAX_R_HAT, np.sqrt(1 - 1 / half_length + quantile / split_ess))


def _screen_quantities(series: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the indices that cheap measures rank worst, because rank-normalizing every quantity would be slow."""
    if len(indices) <= MAX_UNSCREENED_QUANTITY_COUNT:
        return indices
    centered = series[indices] - series[indices].mean((1, 2), keepdims=True)
    measures = [
        measure(array)
        for array in (centered, np.abs(centered))
        for measure in (compute_autocorrelation_time, compute_split_r_hat)
    ]
    worst = [np.argsort(-np.nan_to_num(values))[:SCREENED_QUANTITY_COUNT] for values in measures]
    return indices[np.unique(worst)]


def check_energy(records: RecordBatch) -> Iterator[Problem]:
    """Test E-BFMI, pooled over the chains. Kernels without momentum record no energy, and pass."""
    energy = records["energy"].astype(float)
    if len(records) > 1 and (bfmi := np.mean(np.diff(energy) ** 2) / energy.var(1).mean()) < MIN_BFMI:
        yield Problem(
            "low_bfmi",
            f"E-BFMI is {bfmi:.2f}, below {MIN_BFMI}: new momenta change the energy too little to explore the "
            "tails, as in a funnel. Take more draws with `fit.extend`, or give the scales tighter priors.",
        )


def check_divergences(inputs: DiagnosticInputs) -> Iterator[Problem | str]:
    """Divergences are a problem if they are frequent or clustered, and otherwise a note."""
    count, step_count = inputs.trace.events.divergence_count, inputs.trace.total_step_count
    if not count:
        return
    message = f"{count} of {step_count} steps diverged"
    location = _locate_divergence_cluster(inputs)
    if not location and count <= max(MAX_FAILED_STEP_FRACTION * step_count, 1):
        yield f"{message}. They are rare, and do not cluster in one region."
        return
    metric_hint = " Or the metric is not positive definite there." if inputs.result.kernel.uses_local_metric else ""
    yield Problem(
        "divergences",
        f"{message}{location}: the curvature is too high there, so that region may be missed. "
        "Try `kernel=srmc.NUTS(target_accept=0.99)`. A penalty such as -1e10 is a hard boundary: declare it with "
        f"`support=`.{metric_hint}",
    )


def _locate_divergence_cluster(inputs: DiagnosticInputs) -> str:
    """Return a clause that names the coordinate along which the divergences cluster, or the empty string."""
    is_divergent = inputs.records.get_divergence_mask()
    if is_divergent.sum() <= 1:
        return ""
    x = inputs.result.unwhiten(inputs.records)[0]
    shifts = np.nan_to_num((x[is_divergent].mean(0) - x.mean((0, 1))) / x.std((0, 1)))
    axis = int(np.abs(shifts).argmax())
    # Use ranks, so that the test is valid for a skewed coordinate too.
    ranks = np.searchsorted(np.sort(x[..., axis], None), x[is_divergent, axis], "right") / (is_divergent.size + 1)
    z = sum(map(NormalDist().inv_cdf, ranks.tolist())) / math.sqrt(len(ranks))
    if not abs(z) > -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / (2 * len(shifts))):
        return ""
    return f", clustered at {'high' if z > 0 else 'low'} {inputs.schema.unconstrained_layout.get_label(axis)}"
