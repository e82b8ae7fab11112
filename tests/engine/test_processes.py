"""Two processes on loopback with two virtual devices each, compared with one process with four."""

import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from statistical_assertions import assert_within_mcse

import srmc

TIMEOUT_SECONDS = 400
TESTS_DIRECTORY = Path(__file__).parents[1]

WORKER_SCRIPT = """
import os, sys, warnings
import jax

tests_directory, output_directory = sys.argv[1:3]
port, process_index, process_count = map(int, sys.argv[3:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 // process_count)
if process_count > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, process_count, process_index, coordinator_bind_address=address)

sys.path.append(tests_directory)
import numpy as np
import srmc
from unoptimized import compile_unoptimized

jax.stages.Lowered.compile = compile_unoptimized
warnings.simplefilter("ignore")

def log_density(x, rate):
    return (np.array([2.0, 5.0]) * x - rate * jax.numpy.exp(x)).sum()

def sample_model(rate=1.0, **options):
    return srmc.sample(log_density, np.zeros(2), data=rate, chains=8, **options)

checkpoint_options = {"seed": 1, "checkpoint": f"{output_directory}/checkpoint.nc"}
sample_model(draws=20, seed=0).save(f"{output_directory}/short-{process_count}-{process_index}.nc")
if process_count == 1:
    sample_model(draws=3000, **checkpoint_options).save(f"{output_directory}/resumed.nc")
    sample_model(draws=3000, seed=1).save(f"{output_directory}/uninterrupted.nc")
    sys.exit()

sample_model(until=srmc.Precision(0.002)).save(f"{output_directory}/long-{process_index}.nc")
try:
    sample_model(rate=1.0 + process_index)
except srmc.InputError as error:
    print(error)
sample_model(draws=500, **checkpoint_options)
if process_index == 1:
    os._exit(0)
try:
    sample_model(draws=3000, **checkpoint_options)
except srmc.LostProcess as error:
    print(error, flush=True)
os._exit(0)
"""


class JobResults(NamedTuple):
    fits: dict[str, srmc.Fit]  # By file stem.
    stdout: str  # Of process 0 of the distributed job.


def wait_for_stdout(process):
    try:
        return process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()


@pytest.fixture(scope="module")
def job_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def start_worker(process_index, process_count):
        arguments = map(str, (TESTS_DIRECTORY, output_directory, port, process_index, process_count))
        return subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, *arguments], stdout=subprocess.PIPE, text=True)

    workers = [start_worker(0, 2), start_worker(1, 2)]
    outputs = [wait_for_stdout(worker) for worker in workers]
    wait_for_stdout(start_worker(0, 1))
    return JobResults({path.stem: srmc.load(path) for path in output_directory.glob("*.nc")}, outputs[0])


def test_short_run_matches_single_process(job_results):
    expected = job_results.fits["short-1-0"].draws
    for process_index in range(2):
        np.testing.assert_allclose(job_results.fits[f"short-2-{process_index}"].draws, expected, rtol=0, atol=1e-9)


def test_unseeded_run_is_correct_and_equal_across_processes(job_results):
    fits = job_results.fits
    np.testing.assert_array_equal(fits["long-0"].draws, fits["long-1"].draws)
    assert_within_mcse(*fits["long-0"].estimate(), np.array([1, 25 / 12]) - np.euler_gamma)


def test_mismatched_data_across_processes_raises(job_results):
    assert "differ in their model, data" in job_results.stdout


def test_lost_process_raises_and_checkpoint_resumes(job_results):
    assert "Another process of this job has stopped" in job_results.stdout
    resumed, expected = job_results.fits["resumed"], job_results.fits["uninterrupted"]
    np.testing.assert_allclose(resumed.draws[:, :500], expected.draws[:, :500], atol=1e-6)
    value, mcse = resumed.estimate()
    expected_value, expected_mcse = expected.estimate()
    assert_within_mcse(value, np.hypot(mcse, expected_mcse), expected_value)
    assert resumed.draws.shape == (8, 3000, 2)
