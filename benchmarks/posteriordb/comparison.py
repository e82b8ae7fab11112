"""The efficiency of each sampler on one posterior, from its records."""

from dataclasses import dataclass
from statistics import fmean, geometric_mean

import numpy as np

from benchmarks.baselines import CHAIN_COUNT
from benchmarks.convergence import MIN_ESS, has_converged
from benchmarks.posteriordb.samplers import PEERS, SRMC
from benchmarks.worker import FINISHED

BEST_PEER = "best peer"
FAILED_SRMC_ESS = CHAIN_COUNT  # That of chains that do not move.
VARIANCE_FACTORS = {"mean": 1.0, "sd": 0.5}  # The squared error in sds is this over the ESS, for a normal posterior.


@dataclass(frozen=True)
class Comparison:
    """The cold or the compiled runs on a posterior. The ESS imputed to a failed run favors the peers."""

    name: str
    records: dict[str, dict]  # By sampler.
    is_cold: bool = False
    min_imputed_peer_ess: float = MIN_ESS

    def get_runs(self, sampler: str) -> list[dict]:
        """A seed that was skipped after a failed or a slow run has that run's result."""
        record = self.records[sampler]
        cold_run, *runs = record["runs"]
        if self.is_cold:
            return [cold_run]
        return runs + [record["runs"][-1]] * (record["seed_count"] - len(runs))

    def has_finished(self, sampler: str) -> bool:
        return all(run["status"] == FINISHED for run in self.get_runs(sampler))

    def has_converged(self, sampler: str) -> bool:
        if sampler == BEST_PEER:
            return any(map(self.has_converged, PEERS))
        timeout = self.records[sampler]["timeout"]  # A run can finish after it.
        return fmean(has_converged(run) and run["seconds"] <= timeout for run in self.get_runs(sampler)) > 0.5

    def is_hard(self) -> bool:
        compiled = Comparison(self.name, self.records)
        return not (compiled.has_converged("stanli") and compiled.has_converged("nutpie"))

    def has_ratio(self, sampler: str) -> bool:
        """A ratio would compare only imputed values if no run of `sampler` or of a peer finished."""
        return any(run["status"] == FINISHED for each in (sampler, *PEERS) for run in self.get_runs(each))

    def compute_ess_rate(self, sampler: str) -> float:
        """Return the minimum ESS per second, as a geometric mean over the seeds."""
        if sampler == BEST_PEER:
            return max(map(self.compute_ess_rate, PEERS))
        time_key = "wall_seconds" if self.is_cold else "seconds"
        return geometric_mean(
            run["ess"] / run[time_key] if run["status"] == FINISHED else self._impute_rate(sampler)
            for run in self.get_runs(sampler)
        )

    def compute_ratio(self, sampler: str, peer: str = BEST_PEER) -> float:
        return self.compute_ess_rate(sampler) / self.compute_ess_rate(peer)

    def compute_accuracy_rate(self, sampler: str, source: str, statistic: str, reference: dict) -> float:
        """Return 1 / (MSE in posterior sds × seconds) of the worst quantity. `source` is "raw" or "reported"."""
        if sampler == BEST_PEER:
            return max(self.compute_accuracy_rate(peer, source, statistic, reference) for peer in PEERS)
        if not self.has_finished(sampler):
            return self._impute_rate(sampler) / VARIANCE_FACTORS[statistic]
        runs = self.get_runs(sampler)
        errors = (np.array([run[source][statistic] for run in runs]) - reference[statistic]) / reference["sd"]
        seconds = fmean(run["seconds"] + (run["summary_seconds"] if source == "reported" else 0) for run in runs)
        return 1 / (np.mean(errors**2, axis=0).max() * seconds)

    def compute_accuracy_ceiling(self, statistic: str, reference: dict) -> float:
        """Return the accuracy rate of an estimate in srmc's time whose only error is the reference's largest MCSE."""
        timeout = self.records[SRMC]["timeout"]
        seconds = fmean(run.get("seconds", timeout) + run.get("summary_seconds", 0) for run in self.get_runs(SRMC))
        return 1 / (np.max(np.divide(reference[f"{statistic}_error"], reference["sd"])) ** 2 * seconds)

    def _impute_rate(self, sampler: str) -> float:
        """A run is charged the time at which it was killed, or the timeout if it crashed."""
        record = self.records[sampler]
        return self._impute_ess(sampler) / record["runs"][-1].get("timeout", record["timeout"])

    def _impute_ess(self, sampler: str) -> float:
        if sampler not in PEERS:
            return FAILED_SRMC_ESS
        return max(self.min_imputed_peer_ess, *(run.get("ess", 0) for peer in PEERS for run in self.get_runs(peer)))
