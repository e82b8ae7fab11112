"""posteriordb's reference draws, and whether a run of srmc agrees with them."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import NormalDist

import numpy as np

from benchmarks.convergence import arviz, measure_convergence
from benchmarks.posteriordb.database import read_zipped_json

STATISTICS = "mean", "sd"
FALSE_POSITIVE_RATE = 0.05  # Of all comparisons in the study together.


def summarize_reference(path: Path) -> dict:
    """Return the 0-based `labels`, each statistic and its MCSE in that order, and the convergence of the draws."""
    chains = read_zipped_json(path)
    series = np.array([[chain[label] for chain in chains] for label in chains[0]], dtype=float)
    return {
        "labels": [re.sub(r"(?<=[\[,]) ?\d+", lambda index: str(int(index[0]) - 1), label) for label in chains[0]],
        **compute_moments(series),
        **{
            f"{name}_error": [np.asarray(arviz.mcse(draws, method=name)).item() for draws in series]
            for name in STATISTICS
        },
        **measure_convergence(np.moveaxis(series, 0, -1)),
        "divergent_fraction": 0.0,  # Not stored with the draws.
    }


def get_variable_names(labels: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(label.partition("[")[0] for label in labels)]


def compute_moments(series: np.ndarray) -> dict[str, list[float]]:
    """`series` is an array (quantity, chain, draw)."""
    return {"mean": series.mean(axis=(1, 2)).tolist(), "sd": series.std(axis=(1, 2), ddof=1).tolist()}


def select_series(draws: dict[str, np.ndarray], labels: list[str]) -> np.ndarray | None:
    """Return an array (label, chain, draw), or None if the variables of `labels` have other names or shapes."""
    series = {
        f"{name}[{','.join(map(str, index))}]" if index else name: draws[name][:, :, *index]
        for name in get_variable_names(labels)
        if name in draws
        for index in np.ndindex(draws[name].shape[2:])
    }
    return np.array([series[label] for label in labels]) if set(series) == set(labels) else None


def compute_z_scores(estimates: dict, reference: dict) -> np.ndarray:
    """Return the absolute differences in combined MCSEs, as an array (statistic, label).

    An MCSE that srmc does not report counts as 0, and an estimate that it does not report as infinitely wrong.
    """
    differences = np.abs([np.subtract(estimates[name], reference[name]) for name in STATISTICS])
    errors = [np.hypot(np.nan_to_num(estimates[f"{name}_error"]), reference[f"{name}_error"]) for name in STATISTICS]
    return np.where(np.isnan(differences), np.inf, differences / np.maximum(errors, np.finfo(float).eps))


def compute_z_threshold(comparison_count: int) -> float:
    """Two-sided, with Bonferroni's correction."""
    return NormalDist().inv_cdf(1 - FALSE_POSITIVE_RATE / (2 * comparison_count))


def classify_agreement(run: dict, reference: dict, threshold: float) -> str:
    """A problem excuses a disagreement only if it applies to that quantity."""
    is_wrong = (compute_z_scores(run["reported"], reference) > threshold).any(axis=0)
    wrong_labels = np.array(reference["labels"])[is_wrong]
    scopes = [quantities for _, quantities in run["problems"]]
    if not is_wrong.any():
        return "agrees, and reports a problem" if scopes else "agrees"
    if all(any(not scope or label in scope for scope in scopes) for label in wrong_labels):
        return "disagrees, and reports a problem"
    return "wrong in silence"
