"""The result of `srmc.sample`."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from srmc.diagnostics.diagnosis import Diagnosis, diagnose_run
from srmc.diagnostics.problems import Problem, format_diagnostics
from srmc.engine.executor import Executor
from srmc.engine.state import get_draw_positions
from srmc.errors import InputError, SamplingWarning
from srmc.estimators.mcse import Estimate
from srmc.estimators.methods import Method, Polynomial, parse_method
from srmc.recording.records import RecordBatch
from srmc.recording.result import RunResult
from srmc.results import arviz, summary
from srmc.results.evidence import estimate_log_evidence
from srmc.results.function_estimates import estimate_function_mean
from srmc.results.predictions import NewData, Predictions
from srmc.results.summary import Table
from srmc.results.trees import build_draw_tree, build_tree, split_scalars
from srmc.runtime.atomic_write import PathLike, require_writable
from srmc.runtime.progress import show_progress
from srmc.sampling.driver import CheckpointCallback, run_to_completion, skip_checkpoint
from srmc.sampling.state import RunState
from srmc.storage.encoding import Document, decode, encode
from srmc.storage.identity import TargetFingerprint
from srmc.storage.locking import lock_if_checkpoint
from srmc.storage.resume import encode_resume_state, require_resumable
from srmc.storage.runs import SavedRun, write_run
from srmc.targets import Target
from srmc.targets.reparameterization import apply_transform
from srmc.targets.target import use_target
from srmc.tempering import TemperingSummary
from srmc.tempering.setup import DROPPED_CONSTANTS
from srmc.transforms.triangular import TriangularMap
from srmc.types import PyTree
from srmc.validation import require_integer, require_package, require_path

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.figure import Figure

DEFAULT_ROW_COUNT = 30  # Of a printed summary: about one screen.


class Unconstrained(NamedTuple):
    """Each is shaped (chain, draw, d). The scores include the Jacobian's, and are NaN if there is no gradient."""

    draws: np.ndarray
    scores: np.ndarray


class Fit:
    """Draws, estimates and diagnostics. `sample`, `load` and `extend` return one; it is not constructed directly.

    Attributes:
        problems: what may make the results wrong. Empty means that nothing was found.
        notes: findings that do not affect the results.
        gradients: evaluations of the gradient, warm-up and checks included. A manifold kernel counts its steps.
    """

    def __init__(
        self,
        result: RunResult,
        resume_document: Document = None,
        run: RunState | None = None,
        target: Target | None = None,
        log_likelihood: dict[str, np.ndarray] | None = None,
    ) -> None:
        # A new fit has a run and a target. A loaded one has the document, and the others if it was given its model.
        self._resume_document, self._run, self._target = resume_document, run, target
        self._predictions = Predictions(result.trace, target.model if target else None, log_likelihood or {})
        self.result: RunResult = result
        self.diagnosis: Diagnosis = diagnose_run(result)
        self.problems: list[Problem] = self.diagnosis.problems
        self.notes: list[str] = self.diagnosis.notes
        self.gradients: int = result.gradient_count

    @cached_property
    def draws(self) -> PyTree:
        """Shaped like `init`, with arrays (chain, draw, ...); None if only `track` was kept.

        A dict also holds the derived quantities. With `keep` it is a dict of the kept names.
        """
        arrays = {name: array.copy() for name, array in self.result.trace.get_draws().items()}
        return build_draw_tree(self.result.trace.schema, arrays) if arrays else None

    @cached_property
    def derived(self) -> dict[str, np.ndarray]:
        """The derived quantities by name, each (chain, draw, ...)."""
        trace = self.result.trace
        return {name: array.copy() for name, array in trace.get_draws().items() if name in trace.schema.derived_dtypes}

    @cached_property
    def stats(self) -> dict[str, np.ndarray]:
        """For each draw: log_density (untilted, with Jacobian), acceptance, divergent, energy, gradients, step_size."""
        return self.result.trace.get_stats()

    @cached_property
    def unconstrained(self) -> Unconstrained:
        """The draws and their scores in flat unconstrained coordinates, as `srmc.estimate` takes them."""
        records, trace = self._get_stored_records("fit.unconstrained"), self.result.trace
        if not trace.schema.dimension:
            raise InputError("fit.unconstrained holds the continuous parameters, and this target has none.")
        has_transform = not isinstance(self.result.transform, TriangularMap | None)
        if trace.kept_continuous != trace.schema.unconstrained_layout or (
            has_transform and not trace.keeps_all_outputs
        ):
            raise InputError("fit.unconstrained needs every parameter, and `keep` left some out.")
        draws, scores = self._map_through_transform(records) if has_transform else self.result.unwhiten(records)
        return Unconstrained(draws, scores * (1 if self.result.has_gradient else np.nan))

    @property
    def ladder(self) -> TemperingSummary:
        """Of a tempered run: its temperatures, round trips, barrier, estimates of the evidence, and replicas."""
        if self.diagnosis.inputs.tempering is None:
            raise InputError(
                "The ladder needs `tempering=srmc.ParallelTempering()`, and for a density with no gradient also "
                "`kernel=srmc.Slice()`."
            )
        return self.diagnosis.inputs.tempering

    @cached_property
    def log_evidence(self) -> Estimate:
        """The log of the density's integral or sum, with its error. It is computed on first use.

        Raises:
            InputError: with the reason, if it would be unreliable, or if the density is known to lack constants.
        """
        if self.result.findings.may_drop_constants:
            raise InputError(DROPPED_CONSTANTS)
        if self.diagnosis.inputs.tempering:
            return self.ladder.log_evidence
        if self._run is None or self._target is None:
            return estimate_log_evidence(self.diagnosis, None)
        with use_target(self._target):
            return estimate_log_evidence(self.diagnosis, apply_transform(self._target, self._run.sampler.transform))

    def estimate(self, f: Callable[[PyTree], PyTree] | None = None, method: str | Method = "polynomial") -> Estimate:
        """E f(x) and its MCSE, both shaped like f's result.

        Args:
            f: a function of one draw, in JAX or, more slowly, in NumPy. By default the draw itself, or the function
                that was tracked.
            method: as for `srmc.estimate`. The default is the summary's. "auto" takes longer, and can have a far lower
                MCSE in few dimensions.
        """
        trace, method = self.result.trace, parse_method(method)
        if f is None and trace.tracked_sums:
            if method != Polynomial():
                raise InputError("A tracked function has only the default method. Pass f, and `keep` what it needs.")
            mean, schema = summary.estimate_tracked(self.diagnosis, quantiles={})["mean"], trace.schema
            parts = (split_scalars(schema.tracked_layout, part) for part in mean)
            return Estimate(*(build_tree(schema.tracked_tree_structure, part) for part in parts))
        if f is None and method == Polynomial():
            mean = summary.estimate_stored(self.diagnosis, quantiles={})["mean"]
            return Estimate(*(build_draw_tree(trace.schema, split_scalars(trace.kept_outputs, part)) for part in mean))
        return estimate_function_mean(self.diagnosis, self._get_stored_records("estimate(f)"), f, method)

    def summary(
        self,
        var_names: str | Iterable[str] | None = None,
        hdi_prob: float | None = None,
        quantiles: Iterable[float] | None = None,
    ) -> "pandas.DataFrame":
        """A row for each quantity: the mean, sd and quantiles with their MCSEs, the ESS and R-hat.

        When it is displayed, it ends with `verdict`.

        Args:
            var_names: whole variables such as `"a"`, or entries such as `"a[Aitkin]"`, in the order of the rows.
            hdi_prob: adds `hdi_low` and `hdi_high`, the narrowest interval that holds this fraction of the draws.
            quantiles: their levels; by default 0.05, 0.5 and 0.95. The columns are named like `q2.5`.
        """
        from srmc.results.frame import build_summary

        table = self._build_table(var_names, hdi_prob, quantiles)
        return build_summary(table.columns, table.labels, table.names, self.verdict)

    @property
    def verdict(self) -> str:
        """The diagnostic summary: the notes and problems as text."""
        return format_diagnostics(self.problems, self.notes)

    def text(
        self,
        max_rows: int | None = None,
        *,
        var_names: str | Iterable[str] | None = None,
        hdi_prob: float | None = None,
        quantiles: Iterable[float] | None = None,
    ) -> str:
        """`summary` as plain text, ending with `verdict`. Beyond `max_rows`, arrays are shortened and scalars kept."""
        table = summary.format_table(self._build_table(var_names, hdi_prob, quantiles), max_rows)
        return f"{table}\n\n{summary.format_run_size(self.diagnosis)}\n{self.verdict}"

    def __repr__(self) -> str:
        return self.text(DEFAULT_ROW_COUNT)

    def _repr_html_(self) -> str:
        from srmc.results import html

        return html.render_for_notebook(self.diagnosis, self._table, DEFAULT_ROW_COUNT)

    def plot(self, names: str | Iterable[str] | None = None, kinds: str | Iterable[str] | None = None) -> "Figure":
        """A Matplotlib figure of marginals, traces, running estimates with their bands, and pairs with divergences.

        Args:
            names: whole parameters such as `"mu"`, or entries such as `"mu[2]"`. By default, and among the entries
                of a large array, those that mix worst are shown.
            kinds: some of "marginals", "traces", "running" and "pairs"; by default all.
        """
        from srmc.results import plots

        return plots.plot_fit(self.diagnosis, names, kinds)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page, atomically: diagnostics, estimates, plots and model checks."""
        from srmc.results import report

        report.require_report_path(path)
        report.write_report(path, self.diagnosis, self._table, self._predictions)

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fit":
        """A new fit with this many more draws per chain. They are those that a longer run would have made."""
        require_integer("draws", draws)
        if self._run is None or self._target is None:
            require_resumable(self._resume_document, "The file of this fit")
            raise InputError("A loaded fit needs its model to continue: `srmc.load(path, target=..., data=...)`.")
        self._run.trace.require_capacity(self._run.trace.step_count + int(draws))
        return run_and_diagnose(self._run.extend(int(draws)), self._target, Executor(self._target), progress)

    def log_likelihood(self, target: NewData = None) -> dict[str, np.ndarray]:
        """Each observation's log likelihood, by name and shaped (chain, draw, ...).

        It is that of a NumPyro, PyMC or Bambi model, or else the derived quantity `log_lik`, as Stan programs name it.

        Args:
            target: the same model on new data, from its adapter. For a Bambi model, a data frame will do.
        """
        self._predictions.warn_if_stale(target)
        return self._predictions.compute_log_likelihood(target)

    def posterior_predictive(self, seed: int | None = None, *, target: NewData = None) -> dict[str, np.ndarray]:
        """Of a NumPyro, PyMC or Bambi model: new observations at each draw, by name and shaped (chain, draw, ...).

        Args:
            target: as for `log_likelihood`, and it may omit its observations. A Stan program gives its transformed
                parameters and generated quantities.
        """
        self._predictions.warn_if_stale(target)
        return self._predictions.draw(seed, target)

    def save(self, path: PathLike) -> None:
        """Write a netCDF file, atomically, that `srmc.load` and ArviZ read."""
        require_path(path)
        require_writable(path)
        result, extras = self._get_stored_result(), arviz.build_extras(self._predictions, self._table)
        if result.trace.should_omit_subsample:
            trace = replace(result.trace, is_subsample_partial=True, stored_diagnostics=self.diagnosis.export())
            result = replace(result, trace=trace)
        with lock_if_checkpoint(path):
            write_run(path, SavedRun(result, self._get_resume_document()), extras)

    def to_datatree(
        self, *, log_likelihood: bool | None = None, posterior_predictive: bool = False, seed: int | None = None
    ) -> "xarray.DataTree":
        """The draws in ArviZ's schema, with the summary and its MCSEs as the group `estimates`.

        Args:
            log_likelihood: by default it is included if the model has one, of up to 8 million numbers.
            seed: of the posterior predictive draws.
        """
        extras = arviz.build_extras(self._predictions, self._table, log_likelihood, posterior_predictive, seed)
        return arviz.build_datatree(self.result.trace, extras)

    def to_arviz(
        self, *, log_likelihood: bool | None = None, posterior_predictive: bool = False, seed: int | None = None
    ) -> Any:
        """`to_datatree`, as the installed ArviZ takes it: an `InferenceData` for 0.23, and a `DataTree` for 1.x."""
        require_package("arviz")
        extras = arviz.build_extras(self._predictions, self._table, log_likelihood, posterior_predictive, seed)
        return arviz.build_arviz_data(self.result.trace, extras)

    def __reduce__(self) -> tuple[type["Fit"], tuple[RunResult, Document]]:
        # For worker processes. The user's code is left out, as it is from a file.
        result, trace = self._get_stored_result(), self.result.trace
        supports, transform, kernel = decode(encode([trace.schema.supports, result.transform, result.kernel]))
        trace = replace(trace, schema=replace(trace.schema, supports=supports))
        return Fit, (replace(result, trace=trace, transform=transform, kernel=kernel), self._get_resume_document())

    @cached_property
    def _table(self) -> Table:
        return summary.summarize(self.diagnosis)

    def _build_table(
        self, var_names: str | Iterable[str] | None, hdi_prob: float | None, quantiles: Iterable[float] | None
    ) -> Table:
        diagnosis = self.diagnosis
        table = self._table if quantiles is None else summary.summarize(diagnosis, summary.parse_quantiles(quantiles))
        table = table if hdi_prob is None else summary.add_hdi(table, diagnosis, hdi_prob)
        return table if var_names is None else summary.select_variables(table, diagnosis, var_names)

    def _get_stored_result(self) -> RunResult:
        """With the evidence if it has been computed, which a fit without its model could not do."""
        if "log_evidence" not in vars(self) or self.diagnosis.inputs.tempering:
            return self.result
        value, error = self.log_evidence
        return replace(self.result, findings=replace(self.result.findings, log_evidence=(value, error)))

    def _get_resume_document(self) -> Document:
        if self._resume_document is not None:
            return self._resume_document
        assert self._run and self._target
        with use_target(self._target):
            fingerprint = TargetFingerprint.compute(self._target, self._run.sampler, self._run.trace)
        return encode_resume_state(self._run, fingerprint)

    def _get_stored_records(self, feature: str) -> RecordBatch:
        if (records := self.result.trace.get_stored_records()) is None:
            raise InputError(f"{feature} needs draws, and `track` kept none. Name some parameters in `keep`.")
        return records

    def _map_through_transform(self, records: RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """The scores are evaluated again, so that the transform's inverse need not be differentiable."""
        if self._run is None or self._target is None:
            raise InputError(
                "fit.unconstrained needs the fit's transform: `srmc.load(path, target=..., transform=...)`."
            )
        transformed, indices = apply_transform(self._target, self._run.sampler.transform), np.arange(records.draw_count)
        positions = transformed.to_unconstrained(
            get_draw_positions(transformed, self.result.preconditioner, records, indices)
        )
        scores = self._target.evaluate(positions)[1].reshape(*records.array.shape[1:], -1)
        return positions[:, : scores.shape[2]].reshape(scores.shape), scores


def run_and_diagnose(
    run: RunState,
    target: Target,
    executor: Executor,
    progress: bool | None,
    checkpoint: CheckpointCallback = skip_checkpoint,
) -> Fit:
    """Complete a run, and warn once if it has any problem."""
    with show_progress(progress) as on_progress, use_target(target):
        run = run_to_completion(run, executor, on_progress, checkpoint)
    fit = Fit(run.get_result(), run=run, target=target)
    if fit.problems:
        warnings.warn(format_diagnostics(fit.problems), SamplingWarning, stacklevel=3)
    return fit
