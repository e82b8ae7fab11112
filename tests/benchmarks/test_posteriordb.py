import numpy as np
import pytest

from benchmarks.convergence import ESS_OPTIONS, MIN_ESS, arviz, measure_convergence
from benchmarks.posteriordb import references
from benchmarks.posteriordb.comparison import FAILED_SRMC_ESS, Comparison
from benchmarks.posteriordb.records import SURVEY, Records
from benchmarks.posteriordb.samplers import PEERS, SRMC
from benchmarks.worker import FINISHED, TIMEOUT

TIMEOUT_SECONDS = 10
TIMED_OUT_RUN = {"status": TIMEOUT}


def build_run(ess, seconds=1.0):
    times = {"seconds": seconds, "wall_seconds": seconds + 1}
    return {"status": FINISHED, "ess": ess, "r_hat": 1.0, "divergent_fraction": 0.0} | times


def build_comparison(is_cold=False, **runs_by_sampler):
    runs_by_sampler = dict.fromkeys((SRMC, *PEERS), [build_run(10)] * 4) | runs_by_sampler
    records = {
        key: {"timeout": TIMEOUT_SECONDS, "seed_count": 3, "runs": runs} for key, runs in runs_by_sampler.items()
    }
    return Comparison("posterior", records, is_cold)


def test_convergence_matches_arviz_over_all_parameters_and_ignores_constants():
    values = np.random.default_rng(0).normal(size=(4, 300, 60))
    values[:, 1:, :30] += values[:, :-1, :30]
    dataset = arviz.convert_to_dataset(values)
    expected_ess = min(arviz.ess(dataset, **options).x.min().item() for options in ESS_OPTIONS)
    result = measure_convergence(np.dstack([np.zeros((4, 300)), values]))
    assert result == pytest.approx({"ess": expected_ess, "r_hat": arviz.rhat(dataset).x.max().item()})


def test_a_timeout_favors_the_peer():
    assert build_comparison(stanli=[TIMED_OUT_RUN]).compute_ratio(SRMC) == pytest.approx(10 * TIMEOUT_SECONDS / MIN_ESS)
    assert build_comparison(srmc=[TIMED_OUT_RUN]).compute_ess_rate(SRMC) == pytest.approx(
        FAILED_SRMC_ESS / TIMEOUT_SECONDS
    )


def test_a_slow_run_is_measured_but_has_not_converged():
    comparison = build_comparison(stanli=[build_run(1000, 2 * TIMEOUT_SECONDS)])
    assert comparison.compute_ess_rate("stanli") == pytest.approx(500 / TIMEOUT_SECONDS)
    assert not comparison.has_converged("stanli")


def test_skipped_seeds_have_not_converged():
    assert not build_comparison(srmc=[build_run(1000), build_run(1000), TIMED_OUT_RUN]).has_converged(SRMC)


def test_compilation_past_the_timeout_fails_only_the_cold_run():
    runs = [build_run(1000, TIMEOUT_SECONDS + 1)] + [build_run(1000)] * 3
    assert build_comparison(srmc=runs).has_converged(SRMC)
    assert not build_comparison(is_cold=True, srmc=runs).has_converged(SRMC)


@pytest.mark.parametrize(
    ("mean", "problems", "expected"),
    [
        (0.01, [], "agrees"),
        (0.5, [], "wrong in silence"),
        (np.nan, [], "wrong in silence"),
        (0.5, [("heavy_tails", ["tau"])], "wrong in silence"),
        (0.5, [("heavy_tails", ["mu"])], "disagrees, and reports a problem"),
        (0.5, [("divergences", [])], "disagrees, and reports a problem"),
    ],
)
def test_a_problem_excuses_only_its_own_quantities(mean, problems, expected):
    reference = {"labels": ["mu"], "mean": [0.0], "sd": [1.0], "mean_error": [0.01], "sd_error": [0.01]}
    run = {"reported": reference | {"mean": [mean]}, "problems": problems}
    assert references.classify_agreement(run, reference, threshold=4) == expected


def test_a_reference_of_another_shape_is_detected():
    draws = {"theta": np.zeros((4, 10, 2))}
    assert references.select_series(draws, ["theta[1]", "theta[0]"]).shape == (2, 4, 10)
    assert references.select_series(draws, ["theta[0]"]) is None
    assert references.select_series(draws, ["mu"]) is None


def test_records_survive_an_interrupted_write(tmp_path):
    path = tmp_path / "records.jsonl"
    Records(path).append({"seconds": 1}, SURVEY, "first")
    path.write_text(path.read_text() + '\n[["survey", "sec')
    Records(path).append({"seconds": 2}, SURVEY, "second")
    assert [Records(path).get(SURVEY, name) for name in ("first", "second")] == [{"seconds": 1}, {"seconds": 2}]
