"""German credit: logistic regression as in Girolami and Calderhead (2011)."""

from pathlib import Path

import jax
import numpy as np
from jax.scipy.stats import norm

init = {"b": np.zeros(25)}
support: dict = {}


def log_density(x, data):
    logits = data["X"] @ x["b"]
    return norm.logpdf(x["b"], 0, 10).sum() + (data["y"] * logits - jax.nn.softplus(logits)).sum()


def load(data_directory):
    table = np.loadtxt(Path(data_directory) / "logistic" / "german.csv", delimiter=",")
    covariates = table[:, :-1]
    standardized = (covariates - covariates.mean(axis=0)) / covariates.std(axis=0, ddof=1)
    return {"X": np.column_stack([np.ones(len(table)), standardized]), "y": table[:, -1] - 1}
