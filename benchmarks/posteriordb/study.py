"""Runs what the records lack, one sampler at a time, in an order that makes a partial study useful."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.convergence import measure_convergence
from benchmarks.posteriordb import references
from benchmarks.posteriordb.database import Posterior
from benchmarks.posteriordb.records import COMPARISON, PROFILE, REFERENCE, SURVEY, Records
from benchmarks.posteriordb.samplers import SRMC, prepare_profiler
from benchmarks.posteriordb.selection import DEVELOPMENT_SET, get_exclusion_reason
from benchmarks.worker import COLD_SEED, CRASHED, FINISHED, Prepare, Worker, run_seeds

PROFILE_TIMEOUT = 10  # Seconds.
MAX_RUN_SECONDS = 60  # A run past the timeout has not converged, but its efficiency is measured if it ends by then.


@dataclass
class Study:
    posteriors: list[Posterior]
    samplers: dict[str, Prepare]
    records: Records
    seed_count: int
    timeout: float
    survey_timeout: float
    should_redo: bool = False

    def run_jobs(self) -> Iterator[str]:
        """Yield a line of progress after each job. The caller may stop at any of them."""
        yield from self._profile_posteriors()
        ordered = sorted(self.posteriors, key=lambda each: self._get_profile(each).get("gradient_seconds", math.inf))
        compared = [
            each for each in ordered if not get_exclusion_reason(each.name, self._get_profile(each), self.timeout)
        ]
        surveyed_first = [each for each in ordered if each.reference_path and each not in compared]
        with Worker(self.samplers.get(SRMC)) as survey_worker:
            yield from self._survey_posteriors(survey_worker, surveyed_first)
            for posterior in sorted(compared, key=lambda each: each.name not in DEVELOPMENT_SET):
                yield from self._compare_samplers(posterior)
            # The survey's timeout is longer, so it also takes the posteriors that srmc failed in the comparison.
            finished = [each for each in compared if get_first_srmc_run(self.records, each.name)]
            remaining = [each for each in ordered if each not in surveyed_first + finished]
            yield from self._survey_posteriors(survey_worker, remaining)

    def _get_profile(self, posterior: Posterior) -> dict:
        return self.records.get(PROFILE, posterior.name)

    def _is_pending(self, kind: str, posterior: Posterior, sampler: str) -> bool:
        return self.should_redo or self.records.get(kind, posterior.name, sampler) is None

    def _profile_posteriors(self) -> Iterator[str]:
        with Worker(prepare_profiler) as worker:
            for posterior in self.posteriors:
                if posterior.reference_path and self.records.get(REFERENCE, posterior.name) is None:
                    self.records.append(
                        references.summarize_reference(posterior.reference_path), REFERENCE, posterior.name
                    )
                if self._get_profile(posterior) is None:
                    self.records.append(
                        profile := worker.run(posterior, timeout=PROFILE_TIMEOUT), PROFILE, posterior.name
                    )
                    yield _format_progress(PROFILE, posterior, "", [profile])

    def _survey_posteriors(self, worker: Worker, posteriors: list[Posterior]) -> Iterator[str]:
        for posterior in posteriors:
            can_be_constructed = self._get_profile(posterior)["status"] != CRASHED
            if SRMC in self.samplers and can_be_constructed and self._is_pending(SURVEY, posterior, SRMC):
                run = worker.run(posterior, self._get_variable_names(posterior), COLD_SEED, timeout=self.survey_timeout)
                record = self._reduce_run(posterior, run) | {"timeout": self.survey_timeout}
                self.records.append(record, SURVEY, posterior.name, SRMC)
                yield _format_progress(SURVEY, posterior, SRMC, [record])

    def _compare_samplers(self, posterior: Posterior) -> Iterator[str]:
        arguments, seeds = (posterior, self._get_variable_names(posterior)), range(1, 1 + self.seed_count)
        for sampler, prepare in self.samplers.items():
            if self._is_pending(COMPARISON, posterior, sampler):
                runs = run_seeds(prepare, arguments, seeds, self.timeout, max(self.timeout, MAX_RUN_SECONDS))
                runs = [self._reduce_run(posterior, run) for run in runs]
                record = {"timeout": self.timeout, "seed_count": self.seed_count, "runs": runs}
                self.records.append(record, COMPARISON, posterior.name, sampler)
                yield _format_progress(COMPARISON, posterior, sampler, runs)

    def _get_variable_names(self, posterior: Posterior) -> list[str]:
        """The parameters, and the variables of the reference, which may be transformed parameters."""
        labels = (self.records.get(REFERENCE, posterior.name) or {}).get("labels", [])
        return references.get_variable_names(self._get_profile(posterior).get("parameters", []) + labels)

    def _reduce_run(self, posterior: Posterior, run: dict) -> dict:
        """Replace the draws and the summary by the statistics that the report needs."""
        record = {key: value for key, value in run.items() if key not in ("draws", "summary")}
        if run["status"] != FINISHED:
            return record
        if parameters := self._get_profile(posterior).get("parameters"):
            arrays = [run["draws"][name] for name in parameters]
            record |= measure_convergence(np.dstack([array.reshape(*array.shape[:2], -1) for array in arrays]))
        reference = self.records.get(REFERENCE, posterior.name)
        if reference and (series := references.select_series(run["draws"], reference["labels"])) is not None:
            record["raw"] = references.compute_moments(series)
            if summary := run.get("summary"):
                record["reported"] = {key: [summary[key][label] for label in reference["labels"]] for key in summary}
        return record


def get_first_srmc_run(records: Records, name: str) -> dict | None:
    """Return srmc's cold run in the comparison, if it finished. It stands in for a run of the survey."""
    record = records.get(COMPARISON, name, SRMC)
    return record["runs"][0] if record and record["runs"][0]["status"] == FINISHED else None


def _format_progress(kind: str, posterior: Posterior, sampler: str, runs: list[dict]) -> str:
    outcomes = [
        f"{run['wall_seconds']:.2f} s" if run["status"] == FINISHED else run.get("message", run["status"])
        for run in runs
    ]
    return f"{kind:11}{posterior.name:56} {sampler:15} {', '.join(outcomes)}"
