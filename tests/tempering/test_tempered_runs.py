"""Tempered and annealed runs. Each target and temperature count is compiled, so most tests fix `rungs`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from models import assert_same_run, call_without_warnings, get_problem_kinds
from statistical_assertions import assert_mean, assert_within_mcse

import srmc
from benchmarks.discrete.exact import enumerate_states
from benchmarks.tempering.models import Normal, build_bimodal_mixture
from srmc import InputError, ParallelTempering, TemperedTransitions
from srmc.energy import RBM, Ising, Potts, lattice

pytestmark = pytest.mark.usefixtures("fast_compilation")

BIMODAL = build_bimodal_mixture()
CONJUGATE_LOG_EVIDENCE = -np.log(4 * np.pi) / 2 - 1 / 4
METHOD_IDS = ["parallel tempering", "tempered transitions"]


def conjugate_log_density(x):
    return norm.logpdf(x) + norm.logpdf(1, x)


def hard_core_log_density(x):
    """Uniform on the binary vectors without adjacent ones."""
    return jnp.where(x[1:] @ x[:-1] > 0, -jnp.inf, 0.0)


class UnitUniform:
    """The uniform distribution on (-0.5, 0.5)."""

    def log_prob(self, x):
        return jnp.where(jnp.abs(x) < 0.5, 0.0, -jnp.inf)

    def sample(self, key):
        return jax.random.uniform(key) - 0.5


@pytest.mark.parametrize(
    "tempering", [ParallelTempering(rungs=8), TemperedTransitions(rungs=8, steps=20)], ids=METHOD_IDS
)
def test_mode_weights_from_minor_mode_initialization(tempering, seed):
    fit = srmc.sample(BIMODAL.model, tempering=tempering, seed=seed)
    value, mcse = fit.estimate(BIMODAL.compute_indicators)
    assert_within_mcse(value, mcse, BIMODAL.weights)
    assert mcse.max() < 0.005
    assert_within_mcse(*fit.log_evidence, 0)


def test_tempered_run_extends_and_resumes(tmp_path):
    path = tmp_path / "run.nc"
    options = {"tempering": ParallelTempering(rungs=8), "seed": 0}
    expected = call_without_warnings(srmc.sample, BIMODAL.model, draws=300, **options)
    call_without_warnings(srmc.sample, BIMODAL.model, draws=200, checkpoint=path, **options)
    extended = call_without_warnings(srmc.load(path, target=BIMODAL.model).extend, 100)
    resumed = call_without_warnings(srmc.sample, BIMODAL.model, draws=300, checkpoint=path, **options)
    for fit in extended, resumed:
        assert_same_run(fit, expected)
        assert fit.log_evidence == expected.log_evidence
    with pytest.raises(InputError, match="tempering"):
        srmc.sample(BIMODAL.model, checkpoint=path, seed=0)


def test_low_round_trip_count_is_reported(seed):
    fit = call_without_warnings(srmc.sample, BIMODAL.model, tempering=ParallelTempering(rungs=8), draws=20, seed=seed)
    assert "few_trips" in get_problem_kinds(fit)


def test_untempered_run_reports_missed_mode(seed):
    fit = call_without_warnings(srmc.sample, BIMODAL.model, [-2.0, 0], seed=seed)
    assert get_problem_kinds(fit)[0] == "missed_mode"
    assert "tempering" in fit.problems[0].message
    with pytest.raises(InputError, match="tempering"):
        _ = fit.log_evidence


def test_replica_means_and_evidence_estimators(seed):
    tempering = ParallelTempering(Normal(1.0), rungs=5, jumps=False, keep_rungs=True)
    ladder = srmc.sample(conjugate_log_density, 0.0, tempering=tempering, chains=32, draws=300, seed=seed).ladder
    assert_mean(ladder.draws["x"].mean(1), ladder.betas / (1 + ladder.betas))
    assert_within_mcse(*ladder.stepping_stone, CONJUGATE_LOG_EVIDENCE)
    assert_within_mcse(*ladder.thermodynamic(), CONJUGATE_LOG_EVIDENCE)
    assert ladder.thermodynamic().error < ladder.stepping_stone.error


def test_partial_reference_wider_than_support(seed):
    def log_density(x):
        half_normal = jnp.where(x["truncated"] > 0, -(x["truncated"] ** 2) / 2, -jnp.inf)
        return -x["rate"] + half_normal + jnp.cos(x["angle"]) + x["indicator"]

    init = {"rate": 1.0, "truncated": 1.0, "angle": 0.0, "indicator": 0}
    support = {"rate": srmc.positive, "angle": srmc.periodic(-np.pi, np.pi), "indicator": srmc.binary}
    tempering = ParallelTempering(dict.fromkeys(("rate", "truncated", "angle"), Normal(2.0)), rungs=5)
    fit = call_without_warnings(
        srmc.sample, log_density, init, support=support, tempering=tempering, draws=1500, seed=seed
    )
    assert get_problem_kinds(fit) == ["wall"]
    assert_within_mcse(*fit.estimate(lambda x: jnp.array([x["rate"], x["truncated"]])), [1, np.sqrt(2 / np.pi)])
    assert_within_mcse(*fit.log_evidence, np.log(np.sqrt(np.pi / 2) * 2 * np.pi * np.i0(1) * (1 + np.e)))


@pytest.mark.parametrize(
    "tempering", [ParallelTempering(rungs=8, jumps=False), TemperedTransitions(rungs=8, steps=30)], ids=METHOD_IDS
)
def test_low_temperature_ising_matches_enumeration(tempering, seed):
    model = Ising(lattice(3, 3), 0.8, 0.05)
    states, probabilities = enumerate_states(lambda x: -model.energy(x), (3, 3))
    fit = srmc.sample(model, starts=np.zeros((32, 3, 3)), tempering=tempering, draws=500, seed=seed)
    assert_mean(fit.draws.mean((1, 2, 3)), probabilities @ states.mean((1, 2)))
    assert_within_mcse(*fit.log_evidence, -float(model.energy(states[0])) - np.log(probabilities[0]))


def test_annealing_estimates_rbm_log_evidence(seed):
    rbm = RBM([[2, -1], [-1, 2], [1, 1]], [-0.5, 0, 0.5], [-1, 0.5])
    result = srmc.anneal(rbm, particles=512, seed=seed)
    assert_within_mcse(*result.log_evidence, 5.27358109)
    assert result.draws["visible"].shape == (512, 3)


def test_reverse_annealing_with_zero_density_states(rng, seed):
    states, probabilities = enumerate_states(hard_core_log_density, (8,))
    exact_draws = rng.choice(states, 256, p=probabilities)
    result = srmc.anneal(hard_core_log_density, np.zeros(8), support=srmc.binary, reverse_from=exact_draws, seed=seed)
    assert_within_mcse(*result.log_evidence, np.log(55))


def test_annealing_reports_nan_density(seed):
    result = call_without_warnings(
        srmc.anneal, lambda x: x @ jnp.log(x / 2), np.ones(3), support=srmc.binary, seed=seed
    )
    assert "nan_state" in get_problem_kinds(result)


@pytest.mark.parametrize(("coupling", "expected_kinds"), [(0.6, ["missed_mode"]), (0.3, [])])
def test_untempered_ising_reports_missed_mode_in_ordered_phase(coupling, expected_kinds, seed):
    fit = call_without_warnings(srmc.sample, Ising(lattice(16, 16), coupling), starts=np.zeros((4, 16, 16)), seed=seed)
    assert get_problem_kinds(fit) == expected_kinds


@pytest.mark.parametrize("is_disordered", [False, True])
def test_loss_of_ordered_phase_is_reported(is_disordered, seed, monkeypatch):
    model = Potts(lattice(20, 20), 20, np.log(1 + np.sqrt(20)))
    one_hot = model.support.to_one_hot(np.arange(400) % 19 * is_disordered).ravel()
    monkeypatch.setattr("srmc.sampling.initialization.find_initial_positions", lambda *_: np.tile(one_hot, (2, 1)))
    tempering = ParallelTempering(rungs=2, scans=1)
    fit = call_without_warnings(
        srmc.sample, model, chains=2, tempering=tempering, repellence=None, warmup=6, draws=40, seed=seed
    )
    assert any("lost that phase" in problem.message for problem in fit.problems) == is_disordered


def test_label_coupled_to_continuous_parameter_reports_missed_mode(seed):
    def log_density(x):
        return -2 * (x["mean"] - jnp.array([-6.0, 0, 6])[x["label"]]) ** 2

    starts = {"label": np.zeros(4), "mean": np.full(4, -6.0)}
    fit = call_without_warnings(
        srmc.sample, log_density, starts=starts, support={"label": srmc.categorical(3)}, seed=seed
    )
    assert get_problem_kinds(fit) == ["missed_mode"]


def test_nan_density_at_low_beta_adds_note(seed):
    def log_density(x):
        return jnp.where(jnp.abs(x) > 8, jnp.nan, -(x**2) / 2)

    tempering = ParallelTempering(Normal(10.0), rungs=5, jumps=False)
    fit = srmc.sample(log_density, 0.0, tempering=tempering, seed=seed)
    match = re.search(r"NaN or \+inf at x = (\S+),", " ".join(fit.notes))
    assert abs(float(match[1])) >= 8
    assert_within_mcse(*fit.log_evidence, np.log(2 * np.pi) / 2)


def test_narrow_reference_is_reported_and_evidence_is_covered(seed):
    tempering = ParallelTempering(UnitUniform(), rungs=3)
    fit = call_without_warnings(srmc.sample, conjugate_log_density, 0.0, tempering=tempering, seed=seed)
    assert "reference" in get_problem_kinds(fit)
    assert_within_mcse(*fit.log_evidence, CONJUGATE_LOG_EVIDENCE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tempering": ParallelTempering(), "warmup": 0}, "warm-up"),
        ({"tempering": True}, "ParallelTempering"),
        ({"tempering": ParallelTempering("prior")}, "log_prob"),
        ({"tempering": ParallelTempering({"y": Normal(1.0)})}, "reference names 'y'"),
        ({"tempering": ParallelTempering(), "kernel": srmc.ULA()}, "unadjusted"),
    ],
)
def test_invalid_tempering_argument_raises(options, message):
    with pytest.raises(InputError, match=message):
        srmc.sample(conjugate_log_density, 0.0, **options)
