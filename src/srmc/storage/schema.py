"""The types of the stored format, with their tags and field names written out.

Renaming or removing a field needs a migration. A new field needs a default, since older files lack it.
"""

from typing import NamedTuple

from srmc.adaptation.costs import Mixing
from srmc.adaptation.map_learning import MapLearning
from srmc.adaptation.pilot import PilotRun
from srmc.adaptation.proposal_learning import ProposalLearning
from srmc.adaptation.schedule import WindowedWarmup
from srmc.engine.coupling import Coupling
from srmc.engine.independence import IndependenceTransition
from srmc.engine.state import ChainPosition, ChainState, DiscreteBlock, SamplerState
from srmc.engine.sweep import BlockStates
from srmc.engine.transition import SingleSweep
from srmc.kernels import (
    GWG,
    HMC,
    MALA,
    NUTS,
    ULA,
    DiscreteMALA,
    Gibbs,
    Point,
    RandomWalk,
    Slice,
    State,
    UnderdampedLangevin,
)
from srmc.kernels.base import TrajectoryTuning
from srmc.kernels.discrete.counts import CountGibbs, CountState
from srmc.kernels.discrete.gradient_informed import ProposalCountState
from srmc.kernels.manifold import ManifoldMALA, ManifoldState, RiemannHMC, TrajectoryLengthState
from srmc.modes.mixture import LaplaceApproximation
from srmc.recording.buffers import RunningSums, ThinnedBuffer
from srmc.recording.findings import Findings, MissedRegion, TemperatureLadder
from srmc.recording.placeholder import Placeholder
from srmc.recording.records import StatisticsLayout
from srmc.recording.result import KernelSummary, RepellenceSummary, RunResult, StopReason
from srmc.recording.trace import EventCounts, StoredDiagnostics, Trace
from srmc.repellence import BatchState, PublishedRepellence, Repellence
from srmc.repellence.default import DefaultRule, FeatureHistory, MixedRule
from srmc.repellence.discrete import DiscreteRule, DriftHistory
from srmc.repellence.gradient_informed import GradientInformedRule, RejectionHistory
from srmc.repellence.pairs import PairHistory, PairRule
from srmc.repellence.published import PublishedDiscreteRule, PublishedRule, ScoreHistory
from srmc.repellence.rotated import RotatedRule
from srmc.repellence.tails import TailRule
from srmc.sampling.config import SamplerConfig
from srmc.sampling.stopping import Precision
from srmc.storage.identity import TargetFingerprint
from srmc.surrogate.features import Features
from srmc.surrogate.link import Link
from srmc.surrogate.mixture import StudentMixture
from srmc.surrogate.proposal import ModeProposal, Proposal, Thinning
from srmc.surrogate.regression import Regression
from srmc.surrogate.walls import Box
from srmc.targets.layout import Layout
from srmc.targets.mixed_interval import MixedInterval
from srmc.targets.schema import Annotations, VariableSchema
from srmc.targets.supports import Constrained, Discrete, Interval, Periodic
from srmc.tempering import ParallelTempering, TemperedTransitions
from srmc.tempering.state import AnnealingSchedule, Ladder, ReplicaState
from srmc.tempering.transitions import ParallelTemperingTransition, TemperedTransition
from srmc.tempering.warmup import LadderWarmup
from srmc.transforms.preconditioner import DenseMap, LowRankMap, Preconditioner
from srmc.transforms.triangular import Basis, TriangularMap


class RecordType(NamedTuple):
    tag: str
    cls: type
    field_names: str  # Separated by spaces.


RECORD_TYPES = (
    # Results
    RecordType(
        "result",
        RunResult,
        "trace findings preconditioner transform kernel repellence has_gradient gradient_count precision "
        "is_finished stop_reason",
    ),
    RecordType(
        "trace",
        Trace,
        "schema kept_names chain_count thin dtype draw_buffer subsample_buffer tracked_sums tracked_center "
        "statistics_layout statistics_sums statistics_buffer step_count events is_subsample_partial "
        "stored_diagnostics",
    ),
    RecordType("thinned_buffer", ThinnedBuffer, "array stride max_length step_count"),
    RecordType("running_sums", RunningSums, "buffer total"),
    RecordType("statistics_layout", StatisticsLayout, "summed others is_stored"),
    RecordType(
        "event_counts",
        EventCounts,
        "divergence_count nonfinite_density_count nonfinite_gradient_count invalid_discrete_state_count",
    ),
    RecordType("stored_diagnostics", StoredDiagnostics, "problems notes tail_indices has_control_variates"),
    RecordType(
        "findings",
        Findings,
        "broadcast_size nonfinite_density_location nonfinite_gradient_location discontinuity_location "
        "gradient_mismatch_location immobile_variables missed_regions relabeled_mass tail_probes is_transformed "
        "unreachable_location output_error nan_data_hint checkpoint_error notes is_improper is_nonsmooth ladder "
        "may_drop_constants is_reference_too_narrow has_invalid_replica_state nan_replica_location "
        "initial_phase_log_density dropped_constants log_evidence",
    ),
    RecordType("missed_region", MissedRegion, "mass location is_mode mean_shift variance_shift"),
    RecordType("temperature_ladder", TemperatureLadder, "betas barrier mode_count log_evidence_offset"),
    RecordType(
        "kernel_summary",
        KernelSummary,
        "name is_default is_adjusted uses_preconditioner uses_local_metric target_accept step_size tuning",
    ),
    RecordType(
        "repellence_summary",
        RepellenceSummary,
        "is_requested is_repelled discrete_blocks published_alpha discrete_score residual_tilt",
    ),
    RecordType("stop_reason", StopReason, "value"),
    RecordType("precision", Precision, "error of max_draws max_seconds"),
    RecordType(
        "variable_schema",
        VariableSchema,
        "unconstrained_layout discrete_layout output_layout tracked_layout tree_structure tracked_tree_structure "
        "derived_dtypes mode_jump_count supports annotations",
    ),
    RecordType("annotations", Annotations, "dims coords observed"),
    RecordType("layout", Layout, "shapes"),
    RecordType("interval", Interval, "low high"),
    RecordType("mixed_interval", MixedInterval, "low high"),
    RecordType("periodic", Periodic, "low high"),
    RecordType("constrained", Constrained, "constraint"),
    RecordType("discrete", Discrete, "level_count form low"),
    RecordType("preconditioner", Preconditioner, "center scale linear_map"),
    RecordType("dense_map", DenseMap, "matrix inverse"),
    RecordType("low_rank_map", LowRankMap, "directions scales rank"),
    RecordType("basis", Basis, "matrix inverse log_determinant"),
    RecordType(
        "triangular_map",
        TriangularMap,
        "center scale rates order term_starts terms coefficients basis centering misfit",
    ),
    RecordType(
        "trajectory_tuning",
        TrajectoryTuning,
        "max_posterior_sd max_leapfrog_steps momentum_refresh_count max_refinement_count repeat_count",
    ),
    RecordType("placeholder", Placeholder, "description leaves"),
    # For resuming: the configuration
    RecordType(
        "sampler_config",
        SamplerConfig,
        "chain_count warmup_step_count seed kernel discrete_kernels repellence tempering has_reference kept_names "
        "thin precision dtype start_digest reparameterize",
    ),
    RecordType(
        "target_fingerprint",
        TargetFingerprint,
        "init data_digest probe_positions probe_values model_digest kernel_digest versions wide_probe_moments "
        "wide_probe_values",
    ),
    RecordType("hmc", HMC, "step_size target_accept steps"),
    RecordType("nuts", NUTS, "step_size target_accept max_depth"),
    RecordType("mala", MALA, "step_size target_accept"),
    RecordType("ula", ULA, "step_size target_accept"),
    RecordType("underdamped_langevin", UnderdampedLangevin, "step_size target_accept friction"),
    RecordType("random_walk", RandomWalk, "step_size target_accept"),
    RecordType("slice", Slice, "step_size target_accept"),
    RecordType("manifold_mala", ManifoldMALA, "step_size target_accept metric alpha simplified"),
    RecordType("riemann_hmc", RiemannHMC, "step_size target_accept metric alpha max_steps integrator"),
    RecordType("gibbs", Gibbs, "step_size target_accept conditionals blocks edges"),
    RecordType("count_gibbs", CountGibbs, "step_size target_accept max_value"),
    RecordType("gwg", GWG, "step_size target_accept proposals"),
    RecordType("discrete_mala", DiscreteMALA, "step_size target_accept proposals"),
    RecordType("repellence", Repellence, ""),
    RecordType(
        "published_repellence",
        PublishedRepellence,
        "alpha gain decay force epsilon offset min_gain schedule ramp freeze_after score",
    ),
    RecordType("parallel_tempering", ParallelTempering, "reference rungs jumps scans keep_rungs"),
    RecordType("tempered_transitions", TemperedTransitions, "reference rungs jumps steps"),
    # For resuming: the chains
    RecordType(
        "sampler_state",
        SamplerState,
        "kernel target_accept preconditioner transform rule blocks transition chains batch_count step_count "
        "gradient_count",
    ),
    RecordType(
        "chain_state", ChainState, "continuous discrete prng_seed worst_proposal worst_acceptance transition_state"
    ),
    RecordType("chain_position", ChainPosition, "position one_hot_arrays"),
    RecordType("discrete_block", DiscreteBlock, "name kernel rule coupling"),
    RecordType("coupling", Coupling, "start means sds probabilities"),
    RecordType("block_states", BlockStates, "continuous discrete"),
    RecordType("batch_state", BatchState, "states history"),
    RecordType("kernel_state", State, "point step_size tuning memory"),
    RecordType("point", Point, "position log_density score"),
    RecordType(
        "manifold_state", ManifoldState, "negative_log_floor used_adapted_floor used_unit_floor trajectory_length"
    ),
    RecordType(
        "trajectory_length_state", TrajectoryLengthState, "position velocity mean variance speed count crossing_time"
    ),
    RecordType("count_state", CountState, "spacing center mean variance window_mean squared_jump"),
    RecordType("proposal_count_state", ProposalCountState, "proposal_count change_deficit"),
    RecordType(
        "default_rule",
        DefaultRule,
        "center precision weights aggregate_directions aggregate_weights feedback_gain autocorrelation_time",
    ),
    RecordType(
        "mixed_rule",
        MixedRule,
        "center precision weights aggregate_directions aggregate_weights feedback_gain autocorrelation_time",
    ),
    RecordType(
        "rotated_rule",
        RotatedRule,
        "center precision weights aggregate_directions aggregate_weights feedback_gain autocorrelation_time "
        "axes axis_times",
    ),
    RecordType(
        "tail_rule",
        TailRule,
        "center precision weights aggregate_directions aggregate_weights feedback_gain autocorrelation_time "
        "directions thresholds",
    ),
    RecordType(
        "feature_history",
        FeatureHistory,
        "smoothed_features coefficients aggregate_coefficients coefficient_sum step_count",
    ),
    RecordType("discrete_rule", DiscreteRule, "max_gain decay_rate decay_exponent"),
    RecordType("gradient_informed_rule", GradientInformedRule, "max_gain decay_rate decay_exponent"),
    RecordType("rejection_history", RejectionHistory, "drift sums"),
    RecordType("pair_rule", PairRule, "max_gain decay_rate decay_exponent neighbors order"),
    RecordType("pair_history", PairHistory, "variables couplings position"),
    RecordType("drift_history", DriftHistory, "field step_count"),
    RecordType("published_rule", PublishedRule, "preconditioner config"),
    RecordType("published_discrete_rule", PublishedDiscreteRule, "preconditioner config"),
    RecordType("score_history", ScoreHistory, "mean_score step_count"),
    RecordType("single_sweep", SingleSweep, ""),
    RecordType(
        "parallel_tempering_transition", ParallelTemperingTransition, "ladder allows_jumps scan_count stores_replicas"
    ),
    RecordType("tempered_transition", TemperedTransition, "ladder allows_jumps schedule"),
    RecordType("ladder", Ladder, "betas preconditioners reference_center reference_scale log_ratio_offsets modes"),
    RecordType("annealing_schedule", AnnealingSchedule, "betas replica_indices"),
    RecordType("replica_state", ReplicaState, "blocks flat_position log_ratio round_trip_direction nan_position"),
    RecordType(
        "laplace_approximation", LaplaceApproximation, "center covariance_root inverse_root log_volume log_mass"
    ),
    RecordType("independence_transition", IndependenceTransition, "proposal local_period move_count"),
    RecordType("proposal", Proposal, "modes log_masses"),
    RecordType("mode_proposal", ModeProposal, "link walls mixture regression thinning"),
    RecordType("link", Link, "bound_counts median"),
    RecordType("box", Box, "low high"),
    RecordType("student_mixture", StudentMixture, "log_weights centers factors"),
    RecordType("regression", Regression, "features coefficients error feasibility"),
    RecordType("regression_features", Features, "mean factor inverse_factor metric centers"),
    RecordType("thinning", Thinning, "exponent log_ceiling log_floor log_mean"),
    # For resuming: warm-up
    RecordType(
        "proposal_learning", ProposalLearning, "extra_step_count has_starts is_tempered positions log_densities"
    ),
    RecordType(
        "windowed_warmup",
        WindowedWarmup,
        "requested_step_count allows_kernel_fallback is_warm_start window_length nonstationary_window_count "
        "nonfinite_window_count flat_direction_window_count autocorrelation_time has_diverged adaptation_states "
        "learning",
    ),
    RecordType("map_learning", MapLearning, "fit_count baseline attempt_count is_accepted min_step_count"),
    RecordType("mixing", Mixing, "squared_jumps gradients_per_step divergence_rate stride"),
    RecordType("pilot_run", PilotRun, "final_step_count allows_kernel_fallback autocorrelation_time has_diverged"),
    RecordType(
        "ladder_warmup", LadderWarmup, "config remaining_scan_count initial_preconditioner beta_scale modes round_count"
    ),
)
