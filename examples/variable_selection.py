"""Bayesian variable selection in a logistic regression of a table's last column on the others.

    python examples/variable_selection.py pima.csv

The file has no header, and its last column has two distinct values, as in the Pima diabetes data (Smith et al. 1988).
"""

import sys

import jax
import numpy as np

import srmc

INTERCEPT_PRIOR_SD = 3
PRIOR_INCLUSION_ODDS = 1 / 3


def log_density(x, data):
    logits = x["intercept"] + data["covariates"] @ (x["included"] * x["weights"])
    log_prior = (
        -0.5 * x["weights"] @ x["weights"]
        - 0.5 * (x["intercept"] / INTERCEPT_PRIOR_SD) ** 2
        + np.log(PRIOR_INCLUSION_ODDS) * x["included"].sum()
    )
    return log_prior + jax.nn.log_sigmoid(data["signs"] * logits).sum()


def sample_posterior(table: np.ndarray, **settings) -> srmc.Fit:
    covariates, labels = table[:, :-1], table[:, -1]
    data = {
        "covariates": (covariates - covariates.mean(0)) / covariates.std(0),
        "signs": np.where(labels > labels.min(), 1.0, -1.0),
    }
    covariate_count = covariates.shape[1]
    init = {"included": np.zeros(covariate_count), "weights": np.zeros(covariate_count), "intercept": 0.0}
    return srmc.sample(log_density, init, data=data, support={"included": srmc.binary}, **settings)


if __name__ == "__main__":
    fit = sample_posterior(np.loadtxt(sys.argv[1], delimiter=","), draws=5000, seed=0)
    mean, mcse = fit.estimate()
    for index, (probability, error) in enumerate(zip(mean["included"], mcse["included"], strict=True)):
        print(f"column {index}: included with probability {probability:.3f} ± {error:.3f}")
    print(fit.verdict)
