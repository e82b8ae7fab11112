import jax.numpy as jnp
import models
import numpy as np
import pytest

import srmc

MARKUP = '</template></script><img src=x onerror="document.title=1">$_$ 均值'


@pytest.fixture(scope="session")
def edge_case_fit():
    """A short mixed run with markup for a name, and 10,000 derived quantities of which one is NaN."""

    def log_density(x):
        return -0.5 * (x[MARKUP] - x["bits"].sum()) ** 2

    def derived(x):
        return {"many": (x[MARKUP] + 100 * jnp.arange(10_000)).at[7777].set(jnp.nan)}

    init, support = {MARKUP: 0.0, "bits": np.zeros(2, int)}, {"bits": srmc.binary}
    return models.call_without_warnings(
        srmc.sample, log_density, init, support=support, derived=derived, chains=2, draws=12, seed=0
    )
