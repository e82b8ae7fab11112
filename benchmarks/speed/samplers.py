"""Each sampler on a model of the suite, in the form that `benchmarks.worker` times."""

import time
from collections.abc import Callable

from benchmarks import baselines
from benchmarks.worker import Collect


def prepare_baseline(baseline: str, name: str, data: dict) -> Callable[[int], Collect]:
    draw = baselines.prepare(baseline, name, data)

    def run(seed: int) -> Collect:
        draws = draw(seed)
        return lambda: {"draws": draws}

    return run


def prepare_srmc(name: str, data: dict) -> Callable[[int], Collect]:
    from benchmarks import measure

    def run(seed: int) -> Collect:
        fit = measure.sample(name, data, seed=seed)
        draws = dict(fit.draws)

        def collect() -> dict:
            start_time = time.perf_counter()
            estimates = measure.get_summary_estimates(fit.summary())
            return {"draws": draws, "summary_seconds": time.perf_counter() - start_time} | estimates

        return collect

    return run
