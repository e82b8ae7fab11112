import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats
from statistical_assertions import assert_within_mcse

import srmc

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHOOLS = json.loads((EXAMPLES / "schools.json").read_text())
MODEL_SOURCE = """\
import jax.numpy as jnp

init = {"σ": 0.0, "=b": 0.0, "chain": 0.0}

def log_density(x, data):
    return -0.5 * (jnp.sum((data["y"] - x["σ"]) ** 2) + x["=b"] ** 2 + x["chain"] ** 2)
"""
SAMPLE_COMMAND = "sample model.py --data data.json --seed 0"


@pytest.fixture
def run_command(run_command):
    """Add a model and its data to the directory."""
    Path("model.py").write_text(MODEL_SOURCE, encoding="utf-8")
    Path("data.json").write_text('{"y": [1.5, 2.5]}')
    Path("data.csv").write_text("y\n1.5\n2.5\n")
    np.savez("data.npz", y=[1.5, 2.5])
    return run_command


def compute_schools_means():
    """Return the posterior means of mu and tau, with the effects and mu marginalized in closed form."""
    y, sigma = np.array(SCHOOLS["y"]), np.array(SCHOOLS["sigma"])
    tau = np.arange(0.005, 300, 0.01)
    weights = 1 / (sigma**2 + tau[:, None] ** 2)
    precision = weights.sum(1) + 1 / 25
    mu = weights @ y / precision
    likelihood = np.sqrt(weights.prod(1) / precision) * np.exp((precision * mu**2 - weights @ y**2) / 2)
    return np.average([mu, tau], 1, likelihood * stats.cauchy.pdf(tau, 0, 5))


def test_the_example_runs_in_its_own_process_and_gives_the_known_posterior(tmp_path, seed):
    command = [sys.executable, "-m", "srmc", "sample", EXAMPLES / "schools.py", "--data", EXAMPLES / "schools.json"]
    options = ["--seed", str(seed), "--out", "fit.nc", "--progress"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(
        command + options, cwd=tmp_path, env=ascii_only, capture_output=True, text=True, timeout=600
    )
    assert "1000/1000" in process.stderr
    assert "theta[7]" in process.stdout
    fit = srmc.load(tmp_path / "fit.nc")
    assert process.returncode == (3 if fit.problems else 0)
    assert_within_mcse(*fit.summary().loc[["mu", "tau"], ["mean", "mean_error"]].T.values, compute_schools_means())


def test_every_data_format_gives_the_same_output(run_command):
    status, stdout, stderr = first_result = run_command(SAMPLE_COMMAND)
    assert (status, stderr) == (0, "")
    assert stdout.endswith("Diagnostics: no problems found.\n")
    name, mean = stdout.splitlines()[1].split()[:2]
    assert (name, float(mean)) == ("σ", pytest.approx(2, abs=5e-4))
    assert (
        run_command(SAMPLE_COMMAND.replace("json", "csv"))
        == run_command(SAMPLE_COMMAND.replace("json", "npz"))
        == first_result
    )


@pytest.mark.parametrize(("options", "status"), [("", 0), ("--draws 2", 3)])
def test_summary_repeats_what_sample_printed(run_command, options, status):
    first_result = run_command(f"{SAMPLE_COMMAND} --out fit.nc {options}")
    assert first_result[0] == status
    assert run_command("summary fit.nc") == first_result


def test_csv_output_has_the_draws_and_escaped_names(run_command):
    run_command(f"{SAMPLE_COMMAND} --draws 30 --thin 3 --out fit.nc")
    run_command(f"{SAMPLE_COMMAND} --draws 30 --thin 3 --out fit.csv")
    table, draws = pandas.read_csv("fit.csv"), srmc.load("fit.nc").draws
    assert table.shape == (40, 5)
    assert not any(name.startswith("=") for name in table)
    np.testing.assert_array_equal(table.values[:, :2], list(np.ndindex(4, 10)))
    for name in ("σ", "chain"):
        np.testing.assert_allclose(table[name], draws[name].ravel(), rtol=0, atol=1e-14)


def test_options_reach_the_sampler(run_command):
    run_command(
        f"{SAMPLE_COMMAND} --chains 2 --draws 40 --warmup 50 --kernel mala --no-repellence --keep σ --out fit.nc"
    )
    fit = srmc.load("fit.nc")
    assert {name: array.shape for name, array in fit.draws.items()} == {"σ": (2, 40)}
    assert np.all(fit.stats["gradients"] == 1)


def test_an_unreachable_precision_is_reported_as_a_problem(run_command):
    status, stdout, _ = run_command(f"{SAMPLE_COMMAND} --precision 1e-15 --max-seconds 1e-9")
    assert status == 3
    assert "precision_not_reached" in stdout


def test_the_same_command_resumes_from_its_checkpoint(run_command):
    command_line = "sample model.py --data data.json --checkpoint run.nc"
    assert run_command(command_line) == run_command(command_line)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("sample absent.py", "absent.py"),
        ("sample model.py", "data"),
        ("sample model.py --data absent.json", "absent.json"),
        ("sample model.py --data model.py", "model.py"),
        ("sample data.json", "log_density"),
        ("sample data.npz", "data.npz"),
        ("sample model.py --data data.csv --out ./data.csv", "overwrite"),
        (f"{SAMPLE_COMMAND} --checkpoint model.py", "overwrite"),
        (f"{SAMPLE_COMMAND} --checkpoint run.csv --out run.csv", "overwrite the checkpoint"),
        (f"{SAMPLE_COMMAND} --out fit.txt", ".nc or .csv"),
        (f"{SAMPLE_COMMAND} --out absent/fit.nc", "Cannot write"),
        (f"{SAMPLE_COMMAND} --draws 0", "draws"),
        (f"{SAMPLE_COMMAND} --keep nothing", "keep"),
        (f"{SAMPLE_COMMAND} --precision 0", "precision"),
        (f"{SAMPLE_COMMAND} --max-seconds 1", "--precision"),
        ("summary absent.nc", "absent.nc"),
        ("summary data.csv", "data.csv"),
    ],
)
def test_invalid_input_exits_with_2_and_touches_no_file(run_command, command_line, message):
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == original_files


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("init =", "start =", "must define init"),
        ("data):", "data)", "line 5"),
        ("import jax.numpy", "import jax.mumpy", "line 1"),
        ('data["y"]', 'data["Y"]', "The data has 'y'"),
        ("jnp.sum", "__import__('numpy').exp", "line 6"),
    ],
)
def test_an_error_in_the_model_file_is_located(run_command, old, new, message):
    Path("model.py").write_text(MODEL_SOURCE.replace(old, new), encoding="utf-8")
    status, _, stderr = run_command(SAMPLE_COMMAND)
    assert status == 2
    assert message in stderr


def test_an_init_that_needs_data_names_the_option(run_command):
    Path("model.py").write_bytes((EXAMPLES / "schools.py").read_bytes())
    status, _, stderr = run_command("sample model.py")
    assert status == 2
    assert "--data" in stderr


def test_the_summary_is_printed_even_if_saving_fails(run_command, monkeypatch):
    def raise_disk_full(fit, path):
        raise OSError("No space left on device")

    monkeypatch.setattr(srmc.Fit, "save", raise_disk_full)
    status, stdout, stderr = run_command(f"{SAMPLE_COMMAND} --out fit.nc")
    assert status == 1
    assert "Diagnostics" in stdout
    assert "No space" in stderr


def test_an_interrupt_before_any_draw_exits_with_130(run_command):
    Path("model.py").write_text("raise KeyboardInterrupt")
    assert run_command(SAMPLE_COMMAND)[0] == 130


@pytest.mark.parametrize(
    ("command_line", "status"), [("--version", 0), ("sample --help", 0), ("", 2), (f"{SAMPLE_COMMAND} --x", 2)]
)
def test_usage_exit_statuses(run_command, command_line, status):
    with pytest.raises(SystemExit, match=str(status)):
        run_command(command_line)
