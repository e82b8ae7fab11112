"""A hard input gives a correct result, or a message with the cause, its location and a suggested fix.

"Correct" means within 5 MCSEs. About 110 values are tested this way, so with calibrated MCSEs the probability of any
false positive is below 1 in 300.
"""

import json
import re
import tracemalloc

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import srmc
from benchmarks.reliability.common import Model
from benchmarks.reliability.hard_models import (
    HARD_MODELS,
    NOISE,
    agrees_with_truth,
    location_log_density,
    normal_log_density,
)
from benchmarks.reliability.healthy_models import CLOSED_FORM_MODELS
from srmc.cli.main import main
from srmc.runtime import compilation

pytestmark = pytest.mark.usefixtures("fast_compilation")

SEED = 1

# For each model, the patterns that the message of its `InputError` must contain.
EXPECTED_ERRORS = {
    "NaN around the initial position": ["nan", "rate = -50", r"Check rate\.", "support="],
    "returns a vector": [r"shape \(3,\)", r"jnp\.sum"],
    "calls NumPy": ["NumPy", "jax.numpy"],
    "calls if": ["`if`", r"jnp\.where"],
    "NaN in the data": ["NaN", r"y\W*2", "drop or fill"],
    "labels from 1": ["index 3", "size 3", "count from 0"],
    "masked data": ["masked", r"y\W*1", "unmasked"],
}

# For each model, the kind of its problem, followed by the patterns that the message must contain.
EXPECTED_PROBLEMS = {
    "NaN gradient below 0": ["nan_gradient", "gradient is NaN", "level = -", r"jnp\.where"],
    "flat": ["improper", r"\(unused \+1\)", "prior"],
    "flat above 0": ["improper", "unused", "prior"],
    "only a + b identified": ["improper", "unidentified", r"a \+1, b -1\)", "prior"],
    "(n, 1) minus (n,)": ["broadcast", r"\(20, 1\)", r"\(20,\)", "ravel"],
}


def assert_correct(model, fit):
    summary = fit.summary()
    assert agrees_with_truth(model, summary), fit
    if all("mean" in statistics for statistics in model.truth.values()):
        rows = summary.loc[list(model.truth)]
        assert (rows["mean_error"] < 0.1 * rows["sd"]).all(), "the MCSE of a mean exceeds 0.1 sd"


def assert_matches(message, *patterns):
    for pattern in patterns:
        assert re.search(pattern, message), f"{pattern!r} does not match: {message}"


def assert_problem(fit, kind, *patterns):
    messages = dict(fit.problems)
    assert kind in messages, fit
    assert_matches(messages[kind], *patterns)


@pytest.mark.parametrize(
    "name",
    [
        "NaN at the initial position",
        "-inf at one chain's initial position",
        "integer initial position",
        "initial position at the mode",
        "initial position at the tip of a cone",
        "scales 1e-6 and 1e6",
        "N(1e8, 1)",
        "N(1e8, 1) from 0",
        "int8 data that overflows",
        "a parameter-dependent bound",
        "while_loop",
        "warmup=0",
        "warmup=1",
        "warmup=19",
        "a constant diagonal",
    ],
)
def test_result_is_correct_without_problems(name):
    fit = HARD_MODELS[name].sample(seed=SEED)
    assert not fit.problems, fit
    assert_correct(HARD_MODELS[name], fit)


@pytest.mark.parametrize("name", EXPECTED_ERRORS)
def test_error_states_cause_and_fix(name):
    with pytest.raises(srmc.InputError) as exception_info:
        HARD_MODELS[name].sample(seed=SEED)
    assert_matches(str(exception_info.value), *EXPECTED_ERRORS[name])


@pytest.mark.parametrize("name", EXPECTED_PROBLEMS)
def test_problem_states_cause_and_fix(name):
    assert_problem(HARD_MODELS[name].sample(seed=SEED), *EXPECTED_PROBLEMS[name])


def test_unbounded_density_is_reported_as_improper():
    assert_problem(Model(jnp.sum, np.zeros(3)).sample(seed=SEED), "improper", "diverged to", "sign")


@pytest.mark.parametrize("seed", [0, 3])
def test_float32_rounding_is_not_reported_as_hard_boundary(seed):
    fit = HARD_MODELS["N(1e8, 1) in float32"].sample(seed=seed)
    assert_problem(fit, "precision", "float32", "far", "float64")
    assert not dict(fit.problems).keys() & {"wall", "nan_gradient"}, fit


@pytest.mark.parametrize("name", ["Exp(1) with -inf", "half-normal with -inf"])
def test_hard_boundary_is_reported_and_unbiased(name):
    fit = HARD_MODELS[name].sample(seed=SEED)
    assert_problem(fit, "wall", "rate = -", "support=")
    assert_correct(HARD_MODELS[name], fit)


@pytest.mark.parametrize(
    ("name", "kind", "patterns"),
    [
        ("stop_gradient", "wrong_gradient", ["x = ", "stop_gradient"]),
        ("floor", "jump", ["x = "]),
        ("discontinuity", "jump", ["x = 0.5"]),
    ],
)
def test_result_is_correct_or_has_problem(name, kind, patterns):
    fit = HARD_MODELS[name].sample(seed=SEED)
    if fit.problems:
        assert_problem(fit, kind, *patterns)
    else:
        assert_correct(HARD_MODELS[name], fit)


def test_a_funnel_without_a_learned_map_is_reported():
    assert_problem(HARD_MODELS["Neal's funnel"].sample(seed=SEED, reparameterize=False), "funnel", r"\bv sets")


@pytest.mark.parametrize(("name", "extra_seeds"), [("Cauchy", [12]), ("Student t(2)", [17, 18])])
def test_heavy_tails_give_quantiles_and_no_mean_mcse(name, extra_seeds):
    fit = HARD_MODELS[name].sample(seed=SEED)
    assert_problem(fit, "heavy_tails", "wide", "may not exist", "quantiles")
    assert np.isnan(fit.estimate().error["wide"])
    assert_correct(HARD_MODELS[name], fit)
    for seed in extra_seeds:
        assert_problem(HARD_MODELS[name].sample(seed=seed), "heavy_tails")


def test_gamma_with_small_shape_is_not_heavy_tailed():
    fit = Model(lambda x: -0.9 * jnp.log(x) - x, 1.0).sample(support=srmc.positive, seed=0)
    assert "heavy_tails" not in dict(fit.problems), fit


def test_frozen_chains_warn_once_and_have_nan_mcse():
    model = HARD_MODELS["frozen chains"]
    with pytest.warns(srmc.SamplingWarning, match="frozen") as warnings:
        fit = srmc.sample(model.log_density, model.init, seed=SEED, **model.options)
    assert len(warnings) == 1
    assert_problem(fit, "frozen", "All chains", "step_size")
    assert np.isnan(fit.estimate().error).all()
    assert fit.summary().filter(like="_error").isna().all(axis=None)


def test_scores_detect_nonstationary_single_chain():
    model = Model(lambda x: normal_log_density(x["slow"]), {"slow": 10.0})
    fit = model.sample(chains=1, kernel=srmc.MALA(step_size=0.01), warmup=200, seed=SEED)
    assert_problem(fit, "not_converged", "slow", "scores", "longer warm-up")


@pytest.mark.parametrize(
    ("name", "kernel"), [("logistic", srmc.NUTS()), ("Gumbel", None)], ids=["antithetic", "skewed"]
)
@pytest.mark.usefixtures("optimized_compilation")
def test_mcse_matches_error_across_seeds(name, kernel):
    model = CLOSED_FORM_MODELS[name]
    pairs = np.array(
        [model.get_errors_and_mcses(model.sample(kernel=kernel, seed=seed).summary()) for seed in range(20)]
    )
    errors, mcses = pairs.reshape(-1, 5, 2).T  # Each is shaped (statistic, seed × coordinate).
    sample_size = errors.shape[1]
    false_positive_rate = 1e-4  # Per statistic.
    min_ratio, max_ratio = np.array(stats.chi2(sample_size).interval(1 - false_positive_rate)) / sample_size
    ratios = np.mean(errors**2, 1) / np.mean(mcses**2, 1)
    assert np.all(ratios < max_ratio), ratios
    assert ratios[3] > min_ratio, ratios
    # The MCSEs of the outer quantiles ignore the repellence from the tails, which gains up to a factor of 4 more.
    assert np.all(ratios[[2, 4]] > min_ratio / 4), ratios
    # The MCSEs of the mean and the sd include a term for unseen mass, so they exceed the error.
    assert np.all(ratios[:2] > 0.01), ratios


def test_new_data_of_same_shape_does_not_compile(caplog):
    model = Model(location_log_density, {"mu": 0.0})
    model.sample(data={"y": NOISE[:10]}, seed=SEED)
    with jax.log_compiles():
        for seed, y in enumerate(NOISE[10:110].reshape(-1, 10)):
            assert model.sample(data={"y": y}, seed=seed).estimate().value["mu"] == pytest.approx(y.mean(), abs=0.05)
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_evicted_programs_are_freed(monkeypatch):
    def sample_and_count_executables(row_count):
        Model(location_log_density, {"mu": 0.0}).sample(data={"y": NOISE[:row_count]}, draws=50, seed=SEED)
        return len(jax.extend.backend.get_backend().live_executables())

    monkeypatch.setattr(compilation, "MAX_PROGRAMS_IN_MEMORY", 3)
    _, count_at_capacity, final_count = map(sample_and_count_executables, (11, 12, 13))
    assert final_count <= count_at_capacity


@pytest.mark.usefixtures("optimized_compilation")
def test_memory_does_not_grow_with_warmup_length():
    def measure_peak_bytes(warmup):
        tracemalloc.start()
        try:
            Model(normal_log_density, np.zeros(30_000)).sample(
                kernel=srmc.MALA(), chains=2, warmup=warmup, draws=4, seed=SEED
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Storing the positions of the 300 additional steps would take 144 MB.
    assert measure_peak_bytes(200) + 25e6 > measure_peak_bytes(500)


def test_request_exceeding_memory_raises():
    with pytest.raises(srmc.InputError) as exception_info:
        srmc.sample(normal_log_density, np.zeros(10_000), draws=10**8)
    assert_matches(str(exception_info.value), "100,000,000 draws", r"[\d,.]+ GB", "thin", "track")


def test_integer_overflow_in_data_raises():
    with pytest.raises(srmc.InputError) as exception_info:
        srmc.sample(location_log_density, {"mu": 0.0}, data={"y": [1, 2**70]})
    assert_matches(str(exception_info.value), r"y\W*1", "overflows", "float")


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run `srmc sample` on a normal with mean min(y). Returns the exit status, and stdout followed by stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text('init = 0.0\nlog_density = lambda x, data: -0.5 * (x - data["y"].min()) ** 2\n')

    def run_sample_command(y, *arguments):
        (tmp_path / "data.json").write_text(json.dumps({"y": y}))
        exit_status = main(["sample", "model.py", "--data", "data.json", "--seed", str(SEED), *arguments])
        return exit_status, "".join(capsys.readouterr())

    return run_sample_command


def test_inf_in_json_is_read_as_infinity(run_command):
    exit_status, output = run_command([3.0, "Inf"], "--out", "fit.nc")
    assert exit_status == 0, output
    assert srmc.load("fit.nc").estimate().value == pytest.approx(3.0, abs=0.1)


def test_null_in_json_fails_with_key_and_index(run_command):
    exit_status, output = run_command([3.0, None])
    assert exit_status != 0
    assert_matches(output, "null", r"y\W*1")


def test_output_path_cannot_overwrite_input(run_command, tmp_path):
    (tmp_path / "fit.nc").symlink_to("data.json")
    for output_name in ("data.json", "fit.nc"):
        exit_status, output = run_command([3.0], "--out", output_name)
        assert exit_status != 0
        assert json.loads((tmp_path / "data.json").read_text()) == {"y": [3.0]}
    assert_matches(output, "overwrite", "data.json")
