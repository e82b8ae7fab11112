"""Bambi models of common kinds, on simulated data whose predictors are far from centered."""

import numpy as np
import pandas
from scipy.special import expit

# By name: the formula and the family.
MODELS = {
    "Gaussian": ("height ~ age + treatment", "gaussian"),
    "Bernoulli": ("recovered ~ age + treatment + (1|clinic)", "bernoulli"),
    "negative binomial": ("visits ~ age * treatment", "negativebinomial"),
    "ordinal": ("rating ~ dose + treatment", "cumulative"),
    "varying slopes": ("response ~ dose + (dose|clinic)", "gaussian"),
    "spline": ("level ~ bs(age, df=8)", "gaussian"),
}


def simulate_table(row_count: int, seed: int = 0, clinic_count: int = 20) -> pandas.DataFrame:
    rng = np.random.default_rng(seed)
    age, dose = rng.uniform(20, 70, row_count), rng.uniform(0, 3, row_count)
    treatment, clinic = rng.integers(3, size=row_count), rng.permutation(row_count) % clinic_count
    effect, intercepts, slopes = 0.5 * treatment, *rng.normal(0, 0.6, (2, clinic_count))
    mean_visits = np.exp(0.02 * age + effect)
    rating = np.digitize(dose + effect + rng.logistic(size=row_count), [0.5, 2, 3.5])
    return pandas.DataFrame(
        {
            "age": age,
            "dose": dose,
            "treatment": np.array(["control", "drug", "surgery"])[treatment],
            "clinic": [f"clinic {index:02}" for index in clinic],
            "height": rng.normal(25.8 + 1.3 * age + effect, 2),
            "recovered": rng.binomial(1, expit(1.5 - 0.04 * age + effect + intercepts[clinic])),
            "visits": rng.negative_binomial(3, 3 / (3 + mean_visits)),
            "rating": pandas.Categorical(rating, ordered=True),
            "response": rng.normal(4 + intercepts[clinic] + (1 + slopes[clinic]) * dose, 0.8),
            "level": rng.normal(np.sin(age / 6), 0.3),
        }
    )
