"""One function from each format version to the next. They work on documents, and import no class that may change."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Record = dict[str, Any]

# Format 1 stored [tag, {field: value}] by class name. For each tag: the type in format 2, and the renamed fields.
_DEFAULT_RULE_FIELDS = {
    "centre": "center",
    "summing": "aggregate_directions",
    "sum_weights": "aggregate_weights",
    "loop_gain": "feedback_gain",
    "memory": "autocorrelation_time",
}
_PUBLISHED_RULE_FIELDS = {"metric": "preconditioner", "settings": "config"}
_RENAMED_TYPES: dict[str, tuple[str, dict[str, str]]] = {
    "Settings": (
        "sampler_config",
        {
            "chains": "chain_count",
            "warmup": "warmup_step_count",
            "site_kernels": "discrete_kernels",
            "kept": "kept_names",
            "until": "precision",
        },
    ),
    "Precision": ("precision", {}),
    "Annotations": ("annotations", {}),
    "Layout": ("layout", {}),
    "Interval": ("interval", {}),
    "Periodic": ("periodic", {}),
    "Constrained": ("constrained", {}),
    "Discrete": ("discrete", {"levels": "level_count"}),
    "Store": ("thinned_buffer", {"limit": "max_length", "seen": "step_count"}),
    "Metric": ("preconditioner", {"centre": "center", "shape": "linear_map"}),
    "Dense": ("dense_map", {}),
    "LowRank": ("low_rank_map", {"stretch": "scales"}),
    "HMC": ("hmc", {}),
    "NUTS": ("nuts", {}),
    "MALA": ("mala", {}),
    "ULA": ("ula", {}),
    "UnderdampedLangevin": ("underdamped_langevin", {}),
    "RandomWalk": ("random_walk", {}),
    "Slice": ("slice", {}),
    "ManifoldMALA": ("manifold_mala", {}),
    "RiemannHMC": ("riemann_hmc", {}),
    "Gibbs": ("gibbs", {}),
    "GWG": ("gwg", {}),
    "DiscreteMALA": ("discrete_mala", {}),
    "Block": ("discrete_block", {}),
    "Ensemble": ("batch_state", {}),
    "Place": ("chain_position", {"tables": "one_hot_arrays"}),
    "Point": ("point", {}),
    "Pace": ("proposal_count_state", {"proposals": "proposal_count", "shortfall": "change_deficit"}),
    "ManifoldMemory": (
        "manifold_state",
        {
            "depth": "negative_log_floor",
            "was_deep": "used_adapted_floor",
            "was_cautious": "used_unit_floor",
            "spread": "trajectory_length",
        },
    ),
    "Spread": ("trajectory_length_state", {"place": "position", "reach": "crossing_time"}),
    "Repellence": ("repellence", {}),
    "DefaultRule": ("default_rule", _DEFAULT_RULE_FIELDS),
    "MixedRule": ("mixed_rule", _DEFAULT_RULE_FIELDS),
    "History": (
        "feature_history",
        {
            "recent": "smoothed_features",
            "field": "coefficients",
            "sums": "aggregate_coefficients",
            "field_total": "coefficient_sum",
            "count": "step_count",
        },
    ),
    "SiteRule": ("discrete_rule", {"largest": "max_gain", "pace": "decay_rate", "decay": "decay_exponent"}),
    "SiteHistory": ("drift_history", {"count": "step_count"}),
    "Published": ("published_repellence", {"least_gain": "min_gain"}),
    "PublishedRule": ("published_rule", _PUBLISHED_RULE_FIELDS),
    "PublishedSiteRule": ("published_discrete_rule", _PUBLISHED_RULE_FIELDS),
    "ScoreHistory": ("score_history", {"count": "step_count"}),
    "ParallelTempering": ("parallel_tempering", {}),
    "TemperedTransitions": ("tempered_transitions", {}),
    "Mode": ("laplace_approximation", {"centre": "center", "root": "covariance_root", "inverse": "inverse_root"}),
}
# These keep their tag and fields until `migrate_1_to_2` takes them apart.
_RESTRUCTURED_TAGS = {"Run", "Findings", "Source", "Chains", "Carry", "Warmup", "Record", "Naming"}
_RESTRUCTURED_TAGS |= {"Ladder", "Rungs", "Style", "Rounds", "Elsewhere"}
FORMAT_1_TAGS = {*_RENAMED_TYPES, *_RESTRUCTURED_TAGS, "State", "Unstored", "namedtuple"}

# What format 1 left implicit.
_SCALAR_COLUMNS = "log_density", "acceptance", "divergent", "energy", "gradients", "step_size", "status"
_IMPROPER_WINDOW_COUNT = 5
_MAX_LEAPFROG_STEPS = 1024.0
_SHORTEST_ROUND = 16
_MIN_COVERED_FRACTION = 1 / 4  # Of a found mode's mass. If the draws gave it that much, it was not reported.


def migrate_document(document: Any, version: int) -> Record:
    migrations: list[Callable[[Any], Record]] = [migrate_1_to_2]
    for migrate in migrations[version - 1 :]:
        document = migrate(document)
    return document


def migrate_1_to_2(document: list[Any]) -> Record:
    run = _convert(document)
    chains, settings, source = run["chains"], run["settings"], run["source"]
    # A checkpoint could fall between the last round of the ladder's warm-up and the first draw.
    if run["rounds"] and run["is_warm"] and not run["record"]["ladder"]:
        run["is_warm"], run["rounds"]["left"], chains["ladder"]["scans"] = False, _SHORTEST_ROUND, np.int32(1)
    result = _build_record(
        "result",
        trace=_convert_trace(run),
        findings=_convert_findings(run),
        preconditioner=chains["metric"],
        transform=None,
        kernel=_summarize_kernel(run, document[1]["chains"][1]["kernel"]),
        repellence=_summarize_repellence(run),
        has_gradient=run["record"]["naming"]["has_scores"],
        gradient_count=chains["gradients"],
        precision=settings["precision"],
        is_finished=run["is_finished"],
        stop_reason=run["stopped_by"] and _build_record("stop_reason", value=run["stopped_by"]),
    )
    fingerprint = _select_fields(source, init="init", data_digest="data_digest")
    fingerprint |= _select_fields(source, probe_positions="probes", probe_values="answers")
    resume = {
        "version": 1,
        "config": settings,
        "fingerprint": _build_record("target_fingerprint", **fingerprint),
        "stages": _build_tuple(_convert_stages(run)),
        "sampler": _convert_sampler(run),
        "rollback_state": run["anchor"] and _convert_carry(run["anchor"], has_nonfinite_values=False),
        "target_draw_count": run["goal"],
    }
    return {"result": result, "resume": resume}


def _convert(node: Any) -> Any:
    """Convert the containers, and the types that only change their names."""
    if not isinstance(node, list):
        return node
    tag, content = node
    if tag in ("list", "tuple"):
        return [*map(_convert, content)] if tag == "list" else _build_tuple([*map(_convert, content)])
    if tag == "dict":
        pairs = [_convert(pair)["values"] for pair in content]
        return _build_record("dict", keys=[key for key, _ in pairs], values=[value for _, value in pairs])
    fields = {name: _convert(child) for name, child in content.items()}
    if tag == "namedtuple":
        return _build_record("namedtuple", keys=[*fields], values=[*fields.values()])
    if tag == "Unstored":
        return _build_record("placeholder", description=fields["description"], leaves=[])
    if tag == "State":
        names = {
            "max_posterior_sd": "reach",
            "max_leapfrog_steps": "max_gradients",
            "momentum_refresh_count": "refreshes",
        }
        tuning = _build_record("trajectory_tuning", **_select_fields(fields, **names))
        kept = _select_fields(fields, point="point", step_size="step_size", memory="memory")
        return _build_record("kernel_state", tuning=tuning, **kept)
    if tag in _RESTRUCTURED_TAGS:
        return fields
    new_tag, names = _RENAMED_TYPES[tag]
    return {"type": new_tag} | {names.get(name, name): value for name, value in fields.items()}


def _convert_trace(run: Record) -> Record:
    record, settings = run["record"], run["settings"]
    naming, kept = record["naming"], record["kept"]
    schema = _build_record(
        "variable_schema",
        **_select_fields(naming, unconstrained_layout="free", discrete_layout="sites", output_layout="values"),
        **_select_fields(naming, tracked_layout="tracked", tree_structure="skeleton", derived_dtypes="kinds"),
        **_select_fields(naming, tracked_tree_structure="tracked_skeleton", mode_jump_count="jumps"),
        supports=run["source"]["supports"],
        annotations=naming["annotations"],
    )

    def split_columns(buffer: Record | None, names: list[str] | None, **other_sizes: int) -> Record | None:
        if buffer is None:
            return None
        dimension, innovation_count = _count_entries(naming["free"], names), _count_entries(naming["sites"], names)
        sizes = {"position": dimension, "score": dimension, "innovation": innovation_count + naming["jumps"]}
        sizes |= other_sizes | dict.fromkeys(_SCALAR_COLUMNS, 1)
        columns = np.split(buffer["array"], np.cumsum([*sizes.values()])[:-1])
        return buffer | {"array": _build_record("dict", keys=[*sizes], values=columns)}

    def build_sums(buffer: Record | None, total: np.ndarray) -> Record | None:
        return buffer and _build_record("running_sums", buffer=buffer, total=total)

    events = _select_fields(record, divergence_count="divergences", nonfinite_density_count="walls")
    events |= _select_fields(
        record, nonfinite_gradient_count="nan_gradients", invalid_discrete_state_count="nan_states"
    )
    output_count, tracked_count = _count_entries(naming["values"]), _count_entries(naming["tracked"])
    return _build_record(
        "trace",
        schema=schema,
        kept_names=kept,
        **_select_fields(settings, chain_count="chain_count", thin="thin", dtype="dtype"),
        draw_buffer=split_columns(record["store"], kept),
        subsample_buffer=split_columns(record["sketch"], None, outputs=output_count, tracked=tracked_count),
        tracked_sums=build_sums(record["totals"], record["total"]),
        tracked_center=record["centre"] if record["totals"] and record["steps"] else None,
        statistics_layout=record["ladder"] and _build_statistics_layout(run["chains"], output_count + tracked_count),
        statistics_sums=build_sums(record["ladder"], record["ladder_total"]),
        statistics_buffer=record["rungs"],
        step_count=record["steps"],
        events=_build_record("event_counts", **events),
    )


def _build_statistics_layout(chains: Record, quantity_count: int) -> Record:
    ladder, is_stored = chains["ladder"], chains["style"]["keeps_rungs"]
    count, dimension = ladder["metrics"]["center"].shape
    pairs = (1 if ladder["path"] else count,)
    summed = _build_layout(weights=pairs, swaps=pairs, round_trips=(), uncovered=(), bridge=(2,))
    shapes = {"log_ratio": (count + 1,), "position": (count, dimension), "score": (count, dimension)}
    others = (
        _build_layout() if ladder["path"] else _build_layout(**shapes, outputs=(count + 1, quantity_count * is_stored))
    )
    return _build_record("statistics_layout", summed=summed, others=others, is_stored=is_stored)


def _convert_findings(run: Record) -> Record:
    old, rounds = run["findings"], run["rounds"]
    regions = [
        _build_record("missed_region", mass=region["share"], location=region["place"], is_mode=True)
        for region in old["elsewhere"]
        if _compute_covered_fraction(run, region["mode"]) <= _MIN_COVERED_FRACTION * region["share"]
    ]
    findings = _build_record(
        "findings",
        **_select_fields(
            old, broadcast_size="square", nonfinite_density_location="wall", discontinuity_location="jump"
        ),
        **_select_fields(old, nonfinite_gradient_location="nan_gradient", gradient_mismatch_location="wrong_gradient"),
        **_select_fields(old, immobile_variables="locked", relabeled_mass="relabelled", nan_data_hint="data_hint"),
        checkpoint_error=old["unsaved"],
        missed_regions=_build_tuple(regions),
        notes=_build_tuple(old["notes"]),
        is_improper=run["warmup"]["flat"] >= _IMPROPER_WINDOW_COUNT,
        is_nonsmooth=run["warmup"]["is_rough"],
    )
    if not rounds:
        return findings
    findings |= _select_fields(
        rounds, is_reference_too_narrow="is_uncovered", initial_phase_log_density="level_at_init"
    )
    findings["has_invalid_replica_state"] = rounds["met_nan_state"]
    if run["is_warm"]:
        ladder = run["chains"]["ladder"]
        findings["ladder"] = _build_record(
            "temperature_ladder",
            betas=ladder["path"]["values"][0] if ladder["path"] else ladder["betas"],
            barrier=float(rounds["climb"][-1]),
            mode_count=len(rounds["modes"]),
            log_evidence_offset=float(ladder["shifts"].sum()),
        )
    return findings


def _compute_covered_fraction(run: Record, mode: Record) -> float:
    """The fraction of the draws in the ellipsoid that has nearly all the mass of a normal approximation."""
    preconditioner, dimension = run["chains"]["metric"], len(mode["center"])
    z = (run["record"]["sketch"] or run["record"]["store"])["array"][:dimension].reshape(dimension, -1).T
    linear_map = preconditioner["linear_map"]
    if linear_map["type"] == "dense_map":
        offsets = z @ linear_map["matrix"]
    else:
        offsets = z + (z @ linear_map["directions"].T * (linear_map["scales"] - 1)) @ linear_map["directions"]
    whitened = (preconditioner["center"] + preconditioner["scale"] * offsets - mode["center"]) @ mode["inverse_root"].T
    return float(np.sum(np.square(whitened).sum(1) < dimension + 3 * math.sqrt(2 * dimension)) / max(len(z), 1))


def _summarize_kernel(run: Record, stored_kernel: list[Any]) -> Record:
    tag, fields = stored_kernel
    description, linear_map = fields.get("description", tag), run["chains"]["metric"]["linear_map"]
    name, states = description.partition("(")[0], run["chains"]["carry"]["ensemble"]["states"]
    tuning = {field: value[0] if isinstance(value, np.ndarray) else value for field, value in states["tuning"].items()}
    return _build_record(
        "kernel_summary",
        name=name,
        is_default=run["settings"]["kernel"] is None,
        is_adjusted=fields.get("adjusted", tag not in ("ULA", "UnderdampedLangevin")),
        uses_preconditioner=linear_map["type"] == "dense_map" or len(linear_map["scales"]) > 0,
        uses_local_metric=name in ("ManifoldMALA", "RiemannHMC") and "function _constant" not in description,
        target_accept=run["warmup"]["target_accept"],
        step_size=float(states["step_size"][0]),
        tuning=tuning,
    )


def _summarize_repellence(run: Record) -> Record:
    config, blocks = run["settings"]["repellence"], run["chains"]["blocks"]
    is_repelled = [block["rule"] is not None for block in blocks]
    summary = _build_record(
        "repellence_summary",
        is_requested=config is not None and config.get("alpha") != 0,
        is_repelled=run["is_repelled"],
        discrete_blocks=_build_record("dict", keys=[block["name"] for block in blocks], values=is_repelled),
        published_alpha=float(config.get("alpha", 0) if config else 0),
    )
    if summary["published_alpha"] and any(is_repelled):
        mean_score = run["chains"]["carry"]["sites"][0]["history"]["mean_score"]
        residual_tilt = float(config["alpha"] * np.abs(mean_score).mean(0).max())
        summary |= {"discrete_score": config["score"], "residual_tilt": residual_tilt}
    return summary


def _convert_stages(run: Record) -> list[Record]:
    warmup, rounds, stages = run["warmup"], run["rounds"], []
    if run["is_warm"]:
        return []
    shared = _select_fields(warmup, allows_kernel_fallback="may_escalate", autocorrelation_time="memory")
    if not warmup["is_piloting"] and not run["chains"]["ladder"]:
        fields = _select_fields(
            warmup, requested_step_count="planned", is_warm_start="inherited", window_length="window"
        )
        fields |= _select_fields(warmup, nonstationary_window_count="restless", nonfinite_window_count="walled")
        stages.append(_build_record("windowed_warmup", **shared, **fields, flat_direction_window_count=warmup["flat"]))
    elif not run["chains"]["ladder"]:
        stages.append(_build_record("pilot_run", **shared, final_step_count=warmup["planned"], has_diverged=False))
        if warmup["flat"] < _IMPROPER_WINDOW_COUNT:  # Format 1 lifted this limit within the pilot run.
            tuning = run["chains"]["carry"]["ensemble"]["states"]["tuning"]
            tuning["max_leapfrog_steps"] = np.full_like(tuning["max_leapfrog_steps"], _MAX_LEAPFROG_STEPS)
    if rounds:
        fields = _select_fields(rounds, config="settings", remaining_scan_count="left", initial_preconditioner="home")
        fields |= _select_fields(rounds, beta_scale="least", round_count="done")
        stages.append(_build_record("ladder_warmup", **fields, modes=_build_tuple(rounds["modes"])))
    return stages


def _convert_sampler(run: Record) -> Record:
    chains, record = run["chains"], run["record"]
    return _build_record(
        "sampler_state",
        **_select_fields(chains, kernel="kernel", rule="rule", batch_count="batches"),
        **_select_fields(chains, step_count="steps", gradient_count="gradients"),
        target_accept=run["warmup"]["target_accept"],
        preconditioner=None,
        transform=None,
        blocks=_build_tuple(chains["blocks"]),
        transition=_convert_transition(chains["ladder"], chains["style"]),
        chains=_convert_carry(chains["carry"], bool(record["walls"] or record["nan_gradients"])),
    )


def _convert_transition(old: Record | None, style: Record) -> Record:
    if old is None:
        return _build_record("single_sweep")
    fields = _select_fields(old, betas="betas", preconditioners="metrics", log_ratio_offsets="shifts", modes="modes")
    ladder = _build_record("ladder", **fields, reference_center=old["centre"], reference_scale=old["scale"])
    shared = {"ladder": ladder, "allows_jumps": style["jumps"]}
    if old["path"] is None:
        options = {"scan_count": old["scans"], "stores_replicas": style["keeps_rungs"]}
        return _build_record("parallel_tempering_transition", **shared, **options)
    betas, indices = old["path"]["values"]
    schedule = _build_record("annealing_schedule", betas=betas, replica_indices=indices)
    return _build_record("tempered_transition", **shared, schedule=schedule)


def _convert_carry(carry: Record, has_nonfinite_values: bool) -> Record:
    replicas = None
    if rungs := carry["rungs"]:
        replicas = _build_record(
            "replica_state",
            blocks=_build_record("block_states", continuous=rungs["ensemble"], discrete=rungs["sites"]),
            **_select_fields(rungs, flat_position="flat", log_ratio="excess", round_trip_direction="headings"),
            nan_position=carry["fault_at"] and np.full((*rungs["headings"].shape, rungs["flat"].shape[-1]), np.nan),
        )
    return _build_record(
        "chain_state",
        **_select_fields(carry, continuous="ensemble", discrete="sites", prng_seed="stream", worst_proposal="fault_at"),
        worst_acceptance=np.full(len(carry["stream"]), -1.0 if has_nonfinite_values else 1.0),
        transition_state=replicas,
    )


def _build_record(tag: str, /, **fields: Any) -> Record:
    return {"type": tag, **fields}


def _build_tuple(values: list[Any]) -> Record:
    return _build_record("tuple", values=values)


def _build_layout(**shapes: tuple[int, ...]) -> Record:
    values = [_build_tuple([*shape]) for shape in shapes.values()]
    return _build_record("layout", shapes=_build_record("dict", keys=[*shapes], values=values))


def _select_fields(record: Record, /, **old_names: str) -> Record:
    """Each keyword is a field's new name."""
    return {name: record[old_name] for name, old_name in old_names.items()}


def _count_entries(layout: Record, names: list[str] | None = None) -> int:
    shapes = zip(layout["shapes"]["keys"], layout["shapes"]["values"], strict=True)
    return sum(math.prod(shape["values"]) for name, shape in shapes if names is None or name in names)
