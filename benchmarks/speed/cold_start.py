"""Seconds from the command to a printed summary, for srmc and for scripts of NumPyro, PyMC and nutpie.

Each runs with empty caches, and with caches that a different model has filled. Keep the machine otherwise idle.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import measure, suite
from benchmarks.harness import print_table
from benchmarks.worker import build_cache_environment

ROOT = Path(__file__).parents[2]
READ_DATA = "import json, numpy; data = {k: numpy.array(v) for k, v in json.load(open('{name}.json')).items()}\n"
PYMC_MODEL = """
import pymc
from benchmarks.baselines import pymc_models
with pymc.Model() as model:
    pymc_models.{name}(data)
"""
NUMPYRO_SCRIPT = """
import jax, numpyro
from benchmarks.baselines import numpyro_models
numpyro.set_host_device_count(4)
numpyro.enable_x64()
mcmc = numpyro.infer.MCMC(
    numpyro.infer.NUTS(numpyro_models.{name}), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
)
mcmc.run(jax.random.key(0), data)
mcmc.print_summary()
"""
PYMC_SCRIPT = PYMC_MODEL + "print(pymc.stats.summary(pymc.sample(model=model, chains=4, progressbar=False, {options})))"
SCRIPTS = {
    "srmc, PyMC model": PYMC_MODEL,
    "NumPyro": NUMPYRO_SCRIPT,
    "PyMC": PYMC_SCRIPT.replace("{options}", "cores=2"),
    "nutpie": PYMC_SCRIPT.replace("{options}", "nuts_sampler='nutpie'"),
}
STAN_REGRESSION = """
data { int N; vector[N] kid_score; vector[N] mom_iq; }
parameters { real a; real b; real<lower=0> sigma; }
model { kid_score ~ normal(a + b * mom_iq, sigma); }
"""
SAMPLE_COMMAND = "-m", "srmc", "sample", "--seed", "0"


def time_python(arguments: list, directory: Path, cache_name: str) -> float:
    """An installed package has its bytecode, so the first of these runs writes that of the source tree."""
    environment = build_cache_environment(f"{directory}/{cache_name}") | {"PYTHONDONTWRITEBYTECODE": ""}
    environment["PYTHONPATH"] = f"{ROOT}:{environment.get('PYTHONPATH', '')}"
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True)
    if not process.stdout:
        raise RuntimeError(process.stderr.decode())
    return time.perf_counter() - start_time


def build_arguments(sampler: str, name: str, directory: Path) -> list:
    if sampler == "srmc, Stan program":
        return [*SAMPLE_COMMAND, f"{name}.stan", "--data", f"{name}_stan.json"]
    if sampler == "srmc, JAX model":
        return [*SAMPLE_COMMAND, suite.model(name).__file__, "--data", f"{name}.json"]
    (directory / "script.py").write_text((READ_DATA + SCRIPTS[sampler]).replace("{name}", name))
    return [*SAMPLE_COMMAND, "script.py"] if sampler.startswith("srmc") else ["script.py"]


def measure_sampler(sampler: str, names: list[str], directory: Path) -> list[str]:
    """Each model is run with empty caches, and then the other one with the caches that it has left."""
    seconds = {}
    for first, second in names, names[::-1]:
        seconds[first, True] = time_python(build_arguments(sampler, first, directory), directory, "cache")
        seconds[second, False] = time_python(build_arguments(sampler, second, directory), directory, "cache")
        shutil.rmtree(directory / "cache", ignore_errors=True)
    return [sampler, *(f"{seconds[name, is_empty]:.1f}" for is_empty in (True, False) for name in names)]


def write_inputs(directory: Path, names: list[str], data_directory: Path) -> None:
    data = {
        name: {key: value.tolist() for key, value in suite.model(name).load(data_directory).items()} for name in names
    }
    for name in names:
        (directory / f"{name}.json").write_text(json.dumps(data[name]))
    shutil.copy(ROOT / "examples" / "schools.stan", directory)
    shutil.copy(ROOT / "examples" / "schools.json", directory / "schools_stan.json")
    (directory / "kidiq.stan").write_text(STAN_REGRESSION)
    (directory / "kidiq_stan.json").write_text(json.dumps(data["kidiq"] | {"N": len(data["kidiq"]["mom_iq"])}))


def main() -> None:
    parser = measure.build_suite_parser(__doc__)
    samplers = ["srmc, Stan program", "srmc, JAX model", *SCRIPTS]
    parser.add_argument("--samplers", nargs="+", choices=samplers, default=samplers)
    options, names = parser.parse_args(), ["kidiq", "schools"]
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name), names, options.data)
        time_python([*SAMPLE_COMMAND, "--help"], directory, "unused")
        print(f"Importing JAX: {time_python(['-c', 'import jax; print(0)'], directory, 'unused'):.1f} s")
        header = [
            "Sampler",
            *(f"{state}: {name}" for state in ("Empty caches", "Filled by the other") for name in names),
        ]
        print_table("Cold start", header, (measure_sampler(each, names, directory) for each in options.samplers))


if __name__ == "__main__":
    main()
