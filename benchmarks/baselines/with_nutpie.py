"""nutpie on PyMC models, compiled by numba."""

import nutpie
import pymc as pm

from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT, pymc_models


def prepare(name, data, low_rank):
    with pm.Model() as model:
        getattr(pymc_models, name)(data)
    compiled = nutpie.compile_pymc_model(model, backend="numba")

    def draw(seed):
        trace = nutpie.sample(
            compiled,
            chains=CHAIN_COUNT,
            draws=DRAW_COUNT,
            seed=seed,
            low_rank_modified_mass_matrix=low_rank,
            save_warmup=False,
            progress_bar=False,
        )
        return {variable.name: trace.posterior[variable.name].to_numpy() for variable in model.free_RVs}

    return draw
