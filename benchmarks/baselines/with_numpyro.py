"""NumPyro's NUTS. `MCMC.run` recompiles for each seed, so the whole call is compiled here, once."""

import jax
from numpyro.infer import MCMC, NUTS

from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT, numpyro_models

WARMUP_STEP_COUNT = 1000  # The length in NumPyro's examples.


def prepare(name, data):
    def run_chain(key):
        mcmc = MCMC(
            NUTS(getattr(numpyro_models, name)),
            num_warmup=WARMUP_STEP_COUNT,
            num_samples=DRAW_COUNT,
            progress_bar=False,
        )
        mcmc.run(key, data)
        return mcmc.get_samples()

    run = jax.pmap(run_chain)  # One chain for each host device.
    return lambda seed: jax.device_get(run(jax.random.split(jax.random.key(seed), CHAIN_COUNT)))
