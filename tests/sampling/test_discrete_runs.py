"""Runs on discrete and mixed targets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_bit_identical, assert_same_run, call_without_warnings, get_problem_kinds
from statistical_assertions import assert_coverage, assert_within_mcse, compute_variance_ratio_lower_bound

import srmc
from benchmarks.discrete.exact import enumerate_states
from srmc import InputError

pytestmark = pytest.mark.usefixtures("fast_compilation")

FIELDS = np.linspace(-1, 1, 6)


def spin_chain_log_density(x):
    return 0.6 * x[1:] @ x[:-1] + FIELDS @ x


def sample_spin_chain(**options):
    return srmc.sample(spin_chain_log_density, np.zeros(6), support=srmc.binary, **options)


def mixed_log_density(x):
    return -0.5 * (x["y"] - x["label"]) ** 2 + x["indicators"].sum() * x["y"] / 10


MIXED_ARGUMENTS = {
    "target": mixed_log_density,
    "init": {"label": 0, "y": 0.0, "indicators": [0, 1]},
    "support": {"label": srmc.categorical(3), "indicators": srmc.binary},
    "kernel": {"indicators": srmc.GWG()},
    "seed": 0,
}


@pytest.fixture(scope="module")
def marginals():
    states, probabilities = enumerate_states(spin_chain_log_density, (6,))
    return probabilities @ states


@pytest.mark.usefixtures("optimized_compilation")
def test_repellence_reduces_variance_tenfold_with_coverage(marginals, seed):
    baseline_errors = sample_spin_chain(chains=64, repellence=None, seed=seed).draws.mean(1) - marginals
    repellent_errors = sample_spin_chain(chains=64, seed=seed).draws.mean(1) - marginals
    assert compute_variance_ratio_lower_bound(baseline_errors, repellent_errors) > 10
    value, mcse = np.swapaxes([sample_spin_chain(seed=100 * seed + i).estimate() for i in range(30)], 0, 1)
    assert_coverage(value, mcse, marginals)


def test_until_with_track(marginals, seed):
    fit = sample_spin_chain(track=lambda x: x, until=srmc.Precision(3e-4), seed=seed)
    value, mcse = fit.estimate()
    assert fit.draws is None
    assert (mcse < 3e-4 / 2).all()
    assert_within_mcse(value, mcse, marginals)


def test_summary_of_binary_variables(marginals, seed):
    summary = sample_spin_chain(seed=seed).summary()
    assert_within_mcse(summary["sd"], summary["sd_error"], np.sqrt(marginals * (1 - marginals)))
    np.testing.assert_array_equal(summary["q50"], marginals > 0.5)


def test_mixed_run_saves_extends_and_resumes(tmp_path):
    fit = call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=300)
    expected = call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=500)
    fit.save(tmp_path / "run.nc")
    loaded = srmc.load(tmp_path / "run.nc", target=mixed_log_density)
    assert_same_run(loaded, fit)
    assert_same_run(call_without_warnings(loaded.extend, 200), expected)
    assert [array.dtype.kind for array in loaded.draws.values()] == ["i", "f", "i"]
    assert fit.unconstrained.draws.shape == (4, 300, 1)
    call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=300, checkpoint=tmp_path / "checkpoint.nc")
    assert_same_run(
        call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=500, checkpoint=tmp_path / "checkpoint.nc"),
        expected,
    )


def test_keep_and_thin_select_same_draws():
    expected = call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=300)
    subset = call_without_warnings(srmc.sample, **MIXED_ARGUMENTS, draws=300, keep=["indicators"], thin=3)
    assert_bit_identical(subset.draws, {"indicators": expected.draws["indicators"][:, 2::3]})
    assert list(subset.summary().index) == ["indicators[0]", "indicators[1]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": [0, 2]}, "integers from 0 to 1"),
        ({"init": [0.5, 1]}, "integers"),
        ({"init": [-1, 1], "support": srmc.categorical(3)}, "from 0 to 2"),
        ({"kernel": srmc.NUTS()}, "discrete kernel"),
        ({"kernel": srmc.Gibbs(), "support": None}, "NUTS"),
        ({"kernel": {"y": srmc.Gibbs()}}, "kernel names 'y'"),
        ({"kernel": srmc.GWG(), "support": srmc.categorical(3)}, "one_hot=True"),
        ({"target": lambda x: -jnp.inf * (1 + x.sum())}, "state with nonzero probability"),
        ({"kernel": srmc.Gibbs(conditionals=lambda x: x[0])}, r"shape \(2,\)"),
        ({"kernel": srmc.Gibbs(conditionals=lambda x: 0 * x + 3)}, "disagree"),
        ({"kernel": srmc.Gibbs(conditionals=lambda x: x[::-1])}, "not independent"),
    ],
)
def test_invalid_discrete_argument_raises(options, message):
    with pytest.raises(InputError, match=message):
        srmc.sample(**{"target": lambda x: x[0] * x[1], "init": [0, 0], "support": srmc.binary, "seed": 0} | options)


def test_nearly_constant_variable_has_note_and_mcse(seed):
    fit = srmc.sample(lambda x: 60 * x[0], [0, 0], support=srmc.binary, seed=seed)
    assert "x[0] never moved" in fit.notes[0]
    assert 2 * fit.estimate().error[0] >= 3 / 4000


@pytest.mark.parametrize(
    ("log_density", "kind"),
    [
        (lambda x: jnp.where(x[0] == x[1], 0, -jnp.inf), "locked"),
        (lambda x: 60 * (x[0] == x[1]) * (x[1] == x[2]), "frozen"),
        (lambda x: x[0] * jnp.log(1 - x[1]) + jnp.where(x[1] * x[2] > 0, jnp.nan, 0), "nan_state"),
    ],
)
def test_immobile_variables_are_reported(log_density, kind, seed):
    assert kind in get_problem_kinds(
        call_without_warnings(srmc.sample, log_density, starts=np.zeros((4, 3)), support=srmc.binary, seed=seed)
    )


def test_quadratic_density_is_colored_automatically():
    def ring_log_density(x):
        return jnp.sum((x - 0.3) ** 2) + x @ jnp.roll(x, 1)

    options = {"init": np.zeros(30), "support": srmc.binary, "draws": 200, "seed": 0}
    automatic_fit = call_without_warnings(srmc.sample, ring_log_density, **options)
    explicit_kernel = srmc.Gibbs(
        conditionals=lambda x: 0.4 + jnp.roll(x, 1) + jnp.roll(x, -1),
        blocks=np.arange(30) % 2,
        edges=[(index, (index + 1) % 30) for index in range(30)],
    )
    assert (automatic_fit.stats["gradients"] == 2).all()
    assert_bit_identical(
        automatic_fit.draws,
        call_without_warnings(srmc.sample, ring_log_density, kernel=explicit_kernel, **options).draws,
    )


def test_one_hot_labels_are_updated_in_one_block(rng, seed):
    y = rng.normal(size=40)
    centers = np.array([-1.0, 0, 2])
    log_likelihoods = -0.5 * (y[:, None] - centers) ** 2
    fit = srmc.sample(
        lambda z: jnp.sum(z * log_likelihoods), np.zeros(40), support=srmc.categorical(3, one_hot=True), seed=seed
    )
    assert (fit.stats["gradients"] == 1).all()
    assert_within_mcse(*fit.estimate(), np.asarray(jax.nn.softmax(log_likelihoods)) @ np.arange(3))


def test_many_variables_use_gradient_proposal(seed):
    def log_density(x):
        return x.sum() - jnp.tanh(x.mean())

    fit = call_without_warnings(srmc.sample, log_density, np.zeros(300), support=srmc.binary, draws=50, seed=seed)
    assert fit.stats["gradients"].mean() < 100
