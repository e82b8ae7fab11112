"""Each sampler on stanli's gradient, with its default warm-up, in the form that `benchmarks.worker` times.

`run(posterior, names, seed)` goes from the Stan file and the data to the draws of all outputs. Its `collect` returns
the variables in `names`, as arrays (chain, draw, ...).
"""

import ctypes
import time
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.baselines import CHAIN_COUNT, DRAW_COUNT
from benchmarks.posteriordb.database import Posterior, load_data
from benchmarks.worker import Collect, Prepare

Run = Callable[[Posterior, list[str], int], Collect]

SRMC = "srmc"
WALNUTS_WARMUP_COUNT = 1000  # Its default maximum.
PROFILE_POINT_COUNT, PROFILE_RADIUS = 9, 0.5  # The radius is in unconstrained units.


@cache
def compile_program(path: Path) -> str:
    """srmc compiles a program once in a process, so its peers do too."""
    import stanli

    return stanli.stan_to_mir(path.read_text(encoding="utf-8"))


def prepare_srmc(keyword_arguments: str = "") -> Run:
    """`keyword_arguments` is Python source for `srmc.sample`, such as "repellence=None, kernel=srmc.NUTS()"."""
    import srmc

    options = {"chains": CHAIN_COUNT, "draws": DRAW_COUNT, "progress": False}
    options |= eval(f"dict({keyword_arguments})", {"srmc": srmc})

    def run(posterior: Posterior, names: list[str], seed: int) -> Collect:
        fit = srmc.sample(srmc.from_stan(posterior.program_path, load_data(posterior)), seed=seed, **options)
        draws = dict(fit.draws)

        def collect() -> dict:
            result = {
                "draws": {name: np.asarray(draws[name]) for name in names if name in draws},
                "divergent_fraction": float(np.mean(fit.stats["divergent"])),
                "gradients": int(fit.gradients),
                "problems": [(problem.kind, problem.quantities) for problem in fit.problems],
            }
            if posterior.reference_path:
                start_time = time.perf_counter()
                summary = fit.summary()
                result["summary_seconds"] = time.perf_counter() - start_time
                result["summary"] = summary[["mean", "mean_error", "sd", "sd_error"]].to_dict()
            return result

        return collect

    return run


def prepare_nutpie(is_low_rank: bool) -> Run:
    import nutpie
    import stanli
    from nutpie.compile_stan import CompiledStanModel

    library = nutpie._lib.StanLibrary(stanli._runtime_lib_path())

    def run(posterior: Posterior, names: list[str], seed: int) -> Collect:
        code = posterior.program_path.read_text(encoding="utf-8")
        # stanli's runtime is a BridgeStan library that reads the program from this entry of the data.
        program = {"build_id": stanli.build_id(), "mir": compile_program(posterior.program_path), "name": "model"}
        data = load_data(posterior) | {"__stanli": program}
        model = CompiledStanModel(dims={}, _coords={}, code=code, data=data, library=library, model=None).with_data()
        trace = nutpie.sample(
            model,
            chains=CHAIN_COUNT,
            draws=DRAW_COUNT,
            seed=seed,
            low_rank_modified_mass_matrix=is_low_rank,
            save_warmup=False,
            progress_bar=False,
        )
        return lambda: {
            "draws": {name: trace.posterior[name].to_numpy() for name in names if name in trace.posterior},
            "divergent_fraction": float(trace.sample_stats["diverging"].mean()),
        }

    return run


def prepare_stanli() -> Run:
    import stanli

    def run(posterior: Posterior, names: list[str], seed: int) -> Collect:
        model = stanli.Model(mir=compile_program(posterior.program_path), data=load_data(posterior), seed=seed)
        fit = model.sample(chains=CHAIN_COUNT, samples=DRAW_COUNT, seed=seed, refresh=0)
        return lambda: {
            "draws": {name: fit.draws(name) for name in names if name in fit.variables},
            "divergent_fraction": float(fit["divergent__"].mean()),
        }

    return run


def prepare_walnutpie() -> Run:
    import stanli
    import walnutpie

    def run(posterior: Posterior, names: list[str], seed: int) -> Collect:
        chains = walnutpie.walnuts_stan(
            stanli.bridgestan_model(mir=compile_program(posterior.program_path), data=load_data(posterior)),
            num_chains=CHAIN_COUNT,
            seed=seed,
            # Equal limits disable its early stopping.
            min_warmup_iter=WALNUTS_WARMUP_COUNT,
            max_warmup_iter=WALNUTS_WARMUP_COUNT,
            min_sampling_iter=DRAW_COUNT,
            max_sampling_iter=DRAW_COUNT,
        )
        return lambda: {
            "draws": {
                name: np.stack([chain[name] for chain in chains]) for name in names if name in chains[0].parameters
            },
            "divergent_fraction": 0.0,  # It reports none.
        }

    return run


def prepare_profiler() -> Callable[[Posterior], Collect]:
    """Constructs a posterior without sampling it, for its parameters and the cost of its gradient."""
    import stanli

    # BridgeStan's Python client would add more time than a cheap gradient takes.
    compute_gradient = ctypes.CDLL(str(stanli._runtime_lib_path())).bs_log_density_gradient

    def run(posterior: Posterior) -> Collect:
        if not posterior.program_path.exists():
            raise FileNotFoundError(f"The checkout has no {posterior.program_path.name}.")
        model = stanli.bridgestan_model(posterior.program_path, data=load_data(posterior))
        position, gradient = ((ctypes.c_double * model.param_unc_num())() for _ in range(2))
        arguments = ctypes.c_void_p(model.model), True, True, position, (ctypes.c_double * 1)(), gradient, None
        rng, seconds = np.random.default_rng(0), []
        for _ in range(PROFILE_POINT_COUNT):
            position[:] = rng.uniform(-PROFILE_RADIUS, PROFILE_RADIUS, len(position))
            seconds.append(min(timeit.repeat(partial(compute_gradient, *arguments), number=1, repeat=3)))
        return lambda: {
            "dimension": model.param_unc_num(),
            "parameters": [*dict.fromkeys(name.partition(".")[0] for name in model.param_names())],
            "gradient_seconds": float(np.median(seconds)),
        }

    return run


PEERS: dict[str, Prepare] = {
    "nutpie": partial(prepare_nutpie, is_low_rank=False),
    "nutpie-lowrank": partial(prepare_nutpie, is_low_rank=True),
    "stanli": prepare_stanli,
    "walnutpie": prepare_walnutpie,
}
