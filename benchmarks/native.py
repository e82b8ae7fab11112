"""What a call to Stan's gradient costs from compiled code, and what a second core gains.

python -m benchmarks.native
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import srmc
from srmc.native import call_log_density
from srmc.runtime.compilation import get_compiler_options

EXAMPLES = Path(__file__).parents[1] / "examples"
CALL_COUNT, REPEAT_COUNT = 200_000, 5
LOGISTIC = """
data { int N; int K; matrix[N, K] x; array[N] int y; }
parameters { vector[K] beta; }
model { beta ~ std_normal(); y ~ bernoulli_logit(x * beta); }
"""


def measure_seconds(function: Callable[[], object]) -> float:
    """The median of several calls, after one that compiles."""
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations[1:]))


def report_call_overhead() -> None:
    program = srmc.from_stan(EXAMPLES / "schools.stan", EXAMPLES / "schools.json").log_density
    positions = np.zeros((CALL_COUNT, program.unconstrained_layout.size))
    direct = measure_seconds(lambda: program.log_density.map_rows(positions)) / CALL_COUNT

    def ascend(position: jax.Array) -> jax.Array:
        compute_gradient = jax.grad(lambda x: call_log_density(program.log_density.address, x, program.attributes))
        return jax.lax.fori_loop(0, CALL_COUNT, lambda _, x: x + 1e-9 * compute_gradient(x), position)

    with jax.enable_x64():
        loop = jax.jit(ascend).lower(positions[0]).compile(get_compiler_options())
        compiled = measure_seconds(lambda: loop(positions[0]).block_until_ready()) / CALL_COUNT
    print(f"One gradient: {direct * 1e6:.2f} µs in a native loop, {compiled * 1e6:.2f} µs in an XLA loop")


def measure_costly_run() -> float:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 10))
    data = {"N": len(x), "K": x.shape[1], "x": x, "y": x.sum(1) / 3 > rng.logistic(size=len(x))}
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "logistic.stan").write_text(LOGISTIC)
        model = srmc.from_stan(path, data)
    return measure_seconds(lambda: srmc.sample(model, seed=0))


def report_scaling() -> None:
    """The process is pinned before it imports srmc, which counts the cores once."""
    seconds = []
    for core_count in 1, 2:
        cores = sorted(os.sched_getaffinity(0))[:core_count]
        code = (
            f"import os; os.sched_setaffinity(0, {cores}); import benchmarks.native as b; print(b.measure_costly_run())"
        )
        seconds.append(float(subprocess.check_output([sys.executable, "-c", code])))
    print("A costly model: {:.2f} s on one core, {:.2f} s on two, ratio {:.2f}".format(*seconds, np.divide(*seconds)))


if __name__ == "__main__":
    report_call_overhead()
    report_scaling()
