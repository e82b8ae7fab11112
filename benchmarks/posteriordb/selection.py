"""Which posteriors the samplers are compared on. No rule here depends on a sampler's results."""

import os
from fnmatch import fnmatchcase

# The only posteriors that srmc may be tuned on. The last three are also models of `benchmarks.suite`.
DEVELOPMENT_SET = (
    "GLMM_Poisson_data-GLMM_Poisson_model",
    "Rate_4_data-Rate_4_model",
    "dugongs_data-dugongs_model",
    "eight_schools-eight_schools_centered",
    "eight_schools-eight_schools_noncentered",
    "gp_pois_regr-gp_pois_regr",
    "irt_2pl-irt_2pl",
    "mcycle_gp-accel_gp",
    "mcycle_splines-accel_splines",
    "mesquite-logmesquite",
    "pilots-pilots",
    "radon_mn-radon_county_intercept",
    "radon_mn-radon_hierarchical_intercept_centered",
    "radon_mn-radon_variable_intercept_slope_centered",
    "radon_mn-radon_variable_intercept_slope_noncentered",
    "rats_data-rats_model",
    "seeds_data-seeds_centered_model",
    "state_wide_presidential_votes-hierarchical_gp",
    "surgical_data-surgical_model",
    "diamonds-diamonds",
    "garch-garch11",
    "kidiq-kidscore_interaction",
)

# The posterior that represents each family of near-duplicates: the family's name pattern, and what varies within it.
FAMILIES = {
    "GLM_Poisson_Data-GLM_Poisson_model": ("GLM_*", "the likelihood of a polynomial trend in bird counts"),
    "Mt_data-Mt_model": ("M[0bt]_data-*_model", "the fixed effects of a capture-recapture model"),
    "Mh_data-Mh_model": ("M*h_data-*", "the fixed effects beside a capture-recapture model's random effects"),
    "Rate_4_data-Rate_4_model": ("Rate_*", "the number of binomial rates and observations"),
    "bball_drive_event_0-hmm_drive_0": ("bball_*", "the emissions of a hidden Markov model"),
    "dogs-dogs": ("dogs-*", "the learning model for one experiment"),
    "earnings-logearn_interaction": ("earnings-*", "the predictors and scaling of a linear regression"),
    "ecdc0401-covid19imperial_v2": ("ecdc*", "the version and the date of an epidemic model"),
    "kidiq-kidscore_interaction": ("kidiq*", "the predictors and scaling of a linear regression"),
    "low_dim_gauss_mix-low_dim_gauss_mix": ("low_dim_gauss_mix*", "the separation of two normal components"),
    "mesquite-logmesquite": ("mesquite-*", "the predictors and scaling of a linear regression"),
    "mnist_100-nn_rbm1bJ10": ("mnist*", "the size of a neural network and of its data"),
    "nes2000-nes": ("nes[12]*", "the election year"),
    "ovarian-logistic_regression_rhs": ("*-logistic_regression_rhs", "the data"),
    "radon_mn-radon_county_intercept": ("radon_*", "the data, the pooling and the parameterization"),
    "sblrc-blr": ("sblr?-blr", "the correlation of simulated predictors"),
    "seeds_data-seeds_centered_model": ("seeds_*", "the priors and the parameterization"),
    "three_men1-ldaK2": ("*-ldaK?", "the corpus and the number of topics"),
    "wells_data-wells_dist100_model": ("wells_*", "the predictors and scaling of a logistic regression"),
}

NOMINAL_GRADIENT_COUNT = 400_000  # 50 for each iteration of 4 chains, with 1,000 of warm-up and 1,000 draws.


def get_max_gradient_seconds(timeout: float) -> float:
    return timeout * os.cpu_count() / NOMINAL_GRADIENT_COUNT


def get_exclusion_reason(name: str, profile: dict, timeout: float) -> str | None:
    """Return why a posterior is only surveyed, or None if the samplers are compared on it."""
    if "gradient_seconds" not in profile:
        return "stanli did not construct it, or not within the timeout"
    if name in DEVELOPMENT_SET:
        return None
    for representative, (pattern, difference) in FAMILIES.items():
        if name != representative and fnmatchcase(name, pattern):
            return f"Differs from {representative} in {difference}"
    if profile["gradient_seconds"] > (max_seconds := get_max_gradient_seconds(timeout)):
        return f"A gradient takes over {1e6 * max_seconds:.0f} µs, so {NOMINAL_GRADIENT_COUNT:,} exceed the timeout"
    return None
