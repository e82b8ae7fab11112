import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import call_without_warnings, get_problem_kinds
from scipy import stats
from statistical_assertions import assert_mean, assert_within_mcse

import srmc
from srmc.adapters.stan_data import convert_data, dump_data
from srmc.adapters.stan_source import StanSource
from srmc.adapters.stan_variables import parse_names
from srmc.cli.main import main
from srmc.engine.native_loop import round_up_dimension

pytest.importorskip("stanli")
pytestmark = pytest.mark.usefixtures("fast_compilation")

EXAMPLES = Path(__file__).parents[2] / "examples"
COUNTS = """
data { int N; array[N] int y; }
parameters { real<lower=0> rate; }
transformed parameters { real log_rate = log(rate); }
model { target += gamma_lpdf(rate | 2, 1) + poisson_lpmf(y | rate); }  // Not y ~ poisson(rate).
generated quantities {
  real noise = normal_rng(0, 1);
  vector[N] log_lik;
  for (n in 1:N) log_lik[n] = poisson_lpmf(y[n] | rate);
}
"""
DATA = {"N": 3, "y": [1, 4, 2]}
POSTERIOR = stats.gamma(9, scale=1 / 4)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build_model(source, data=None, **options):
        path = tmp_path_factory.mktemp("stan") / "model.stan"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return srmc.from_stan(path, data, **options)

    return build_model


@pytest.fixture(scope="module")
def fit(build):
    return srmc.sample(build(COUNTS, DATA), seed=0)


def test_draws_match_the_conjugate_posterior(fit):
    assert list(fit.draws) == ["rate", "log_rate", "noise", "log_lik"]
    assert_within_mcse(*fit.estimate(lambda x: x["rate"]), POSTERIOR.mean())
    assert_within_mcse(*fit.estimate(lambda x: x["rate"] ** 2), POSTERIOR.moment(2))
    np.testing.assert_allclose(fit.draws["log_rate"], np.log(fit.draws["rate"]), atol=1e-14)
    assert fit.result.repellence.is_repelled


def test_random_quantities_are_new_at_every_draw(fit):
    assert (np.diff(fit.draws["rate"]) == 0).any()
    assert len(np.unique(fit.draws["noise"])) >= 3999  # A seed has 32 bits.
    assert stats.kstest(fit.draws["noise"].ravel(), "norm").pvalue > 1e-3


def test_log_lik_is_the_log_likelihood_even_without_the_model(fit, tmp_path):
    expected = stats.poisson.logpmf(DATA["y"], fit.draws["rate"][..., None])
    fit.save(tmp_path / "fit.nc")
    for source in fit, srmc.load(tmp_path / "fit.nc"):
        np.testing.assert_allclose(source.to_datatree()["log_likelihood"]["log_lik"], expected)
    fit.report(tmp_path / "fit.html")
    assert "log_rate" in (tmp_path / "fit.html").read_text(encoding="utf-8")


def test_a_checkpoint_continues_exactly_and_only_with_its_model(build, fit, tmp_path):
    path = tmp_path / "checkpoint.nc"
    srmc.sample(build(COUNTS, DATA), seed=0, draws=700, checkpoint=path)
    extended = srmc.load(path, target=build(COUNTS, DATA)).extend(300)
    jax.tree.map(np.testing.assert_array_equal, extended.draws, fit.draws)
    with pytest.raises(srmc.InputError, match="another data set"):
        srmc.load(path, target=build(COUNTS, DATA | {"y": [1, 4, 3]}))
    with pytest.raises(srmc.InputError, match="another model"):
        srmc.load(path, target=build(COUNTS.replace("normal_rng(0, 1)", "normal_rng(0, 2)"), DATA))


def test_keep_derived_and_track_see_the_generated_quantities(build, fit):
    model, derive = build(COUNTS, DATA), lambda x: {"total": x["log_lik"].sum() + x["noise"]}
    kept = srmc.sample(model, seed=0, derived=derive, keep=["total"])
    np.testing.assert_allclose(kept.draws["total"], fit.draws["log_lik"].sum(2) + fit.draws["noise"], atol=1e-12)
    assert_within_mcse(*srmc.sample(model, seed=0, track=lambda x: x["rate"]).estimate(), POSTERIOR.mean())


def test_every_kind_of_variable_keeps_its_shape_and_element_order(build):
    model = build(
        """
        data { matrix[2, 3] m; }
        parameters {
          matrix[2, 3] a; array[2] vector<lower=0>[3] b; array[2] simplex[3] s; real<lower=a[1, 1]> c;
          vector[0] empty;
        }
        model {
          for (i in 1:2) { a[i] ~ normal(m[i], 1); b[i] ~ gamma(m[i], 1); s[i] ~ dirichlet(m[i]'); }
          c - a[1, 1] ~ exponential(1);
        }
        generated quantities { matrix[3, 2] transposed = a'; }
        """,
        {"m": (m := np.arange(2.0, 8).reshape(2, 3))},
    )
    fit = call_without_warnings(srmc.sample, model, {"a": m, "c": 2.5}, seed=0)
    for name, expected in {"a": m, "b": m, "s": m / m.sum(1, keepdims=True), "c": 3}.items():
        assert_within_mcse(*fit.estimate(lambda x, name=name: x[name]), expected)
    np.testing.assert_array_equal(fit.draws["transposed"], fit.draws["a"].swapaxes(2, 3))
    starts = {name: fit.draws[name][:, 0] for name in model.init}
    options = {"kernel": srmc.HMC(step_size=1e-12, steps=1), "warmup": 0, "draws": 1, "repellence": None}
    first = call_without_warnings(srmc.sample, model, starts=starts, **options)
    for name, expected in starts.items():
        np.testing.assert_allclose(first.draws[name][:, 0], expected, atol=1e-9)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.randoms())
def test_names_in_any_order_give_row_major_arrays(shape, random):
    names = [".".join(["x", *(str(i + 1) for i in index)]) for index in np.ndindex(*shape)]
    shuffled = random.sample(names, len(names))
    layout, order = parse_names(shuffled)
    assert layout.shapes == {"x": tuple(shape)}
    assert [shuffled[index] for index in order] == names


def test_tuples_and_complex_numbers_have_names_and_shapes():
    layout, order = parse_names(["t.1:1", "t.1:2.1", "t.2:1", "t.2:2.1", "z.1.real", "z.1.imag"])
    assert layout.shapes == {"t:1": (2,), "t:2": (2, 1), "z": (1, 2)}
    assert order.tolist() == [0, 2, 1, 3, 4, 5]
    assert json.loads(dump_data(convert_data({"t": [(1, [0.5])], "z": 1j}, None))) == {
        "t": [{"1": 1, "2": [0.5]}],
        "z": [0, 1],
    }


def test_declarations_are_read_through_comments_and_includes(tmp_path):
    (tmp_path / "sizes.stan").write_text("int<lower=0> N, K; // int M;")
    text = """functions { real f(data real x) { return x; } } /* data { int a; } */
        data {
          #include sizes.stan
          array[N, max(K, 2)] vector<lower=min({1, 2}), upper=(N > 1)>[K + 1] v; cov_matrix[K] S;
          complex_vector[N] z; array[N] tuple(real, array[2] int) t; real<lower=0>x;
        }
        transformed data { int b = 1; }"""
    expected = {
        "N": [],
        "K": [],
        "v": ["N", "max(K, 2)", "K + 1"],
        "S": ["K", "K"],
        "z": ["N", "2"],
        "t": None,
        "x": [],
    }
    assert StanSource.from_text(text, tmp_path).parse_data_declarations() == expected


def test_data_must_have_its_declared_shape_and_only_declared_data_is_read(build):
    source = """data { int N; matrix[N + 1, 2] x; real high; } parameters { real<upper=high> y; }
        model { target += x[1, 2] - y^2; }"""
    x = np.arange(6.0).reshape(3, 2)
    data = {"N": 2, "x": tuple(map(tuple, x)), "high": np.inf, "missing": [np.nan], "ragged": [[1], [1, 2]]}
    assert build(source, data).log_density({"y": 0.0}) == 1
    for wrong in x.T, x.ravel():
        with pytest.raises(srmc.InputError, match=r"x in the data has shape .* declares \(3, 2\)"):
            build(source, data | {"x": wrong})


def test_a_scale_without_a_prior_is_improper(build):
    model = build("parameters { real x; real<lower=0> s; } model { x ~ std_normal(); }")
    assert "improper" in get_problem_kinds(call_without_warnings(srmc.sample, model, seed=1))


def test_a_second_model_compiles_nothing(build, fit):
    events = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda event, _, **__: events.append(event))
    try:
        srmc.sample(build("parameters { vector[7] x; } model { x ~ std_normal(); }"), seed=0).summary()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if "backend_compile" in event or "mlir" in event]


@pytest.mark.parametrize(("dimension", "kernel"), [(17, srmc.NUTS()), (130, None), (3, srmc.MALA())])
def test_padding_changes_neither_the_target_nor_the_energy(build, dimension, kernel):
    model = build("data { int d; } parameters { vector[d] x; } model { x ~ normal(1, 2); }", {"d": dimension})
    fit = srmc.sample(model, kernel=kernel, draws=3000, seed=0)
    assert_within_mcse(*fit.estimate(lambda x: ((x["x"] - 1) ** 2).mean(), method="plain"), 4)
    if dimension != 3:
        kinetic_energy = fit.stats["energy"] + fit.stats["log_density"]
        assert kinetic_energy.mean() == pytest.approx(dimension / 2, rel=0.05)


def test_a_learned_map_samples_a_funnel(build):
    source = "parameters { real v; vector[5] x; } model { v ~ normal(0, 3); x ~ normal(0, exp(v / 2)); }"
    model = build(source)
    fit = call_without_warnings(srmc.sample, model, seed=0)
    assert "x scales with v" in fit.verdict
    assert_within_mcse(*fit.estimate(lambda x: x["v"] ** 2), 9)
    draw = {name: draws[0, 0] for name, draws in fit.draws.items()}
    assert fit.stats["log_density"][0, 0] == pytest.approx(model.log_density(draw))


def test_padded_dimensions():
    assert sorted({*map(round_up_dimension, range(1, 300))}) == [16, 32, 48, 64, 96, 128, 192, 256, 384]


def test_a_rejected_point_is_a_rejected_proposal_and_is_reported(build):
    model = build('parameters { real x; } model { if (x < -1) reject("below minus one"); x ~ std_normal(); }')
    fit = call_without_warnings(srmc.sample, model, seed=0)
    assert fit.draws["x"].min() >= -1
    assert_within_mcse(*fit.estimate(lambda x: x["x"]), stats.truncnorm(-1, np.inf).mean())
    assert "below minus one" in fit.verdict


def test_failed_generated_quantities_are_nan_and_keep_the_parameters(build):
    model = build(
        """parameters { real x; } model { x ~ std_normal(); }
        generated quantities { real y = x; if (x > 2) reject("far out"); }"""
    )
    fit = call_without_warnings(srmc.sample, model, seed=0)
    np.testing.assert_array_equal(np.isnan(fit.draws["y"]), fit.draws["x"] > 2)
    assert "not_finite" in get_problem_kinds(fit) and "far out" in fit.verdict


def test_print_reaches_python(build, capsys):
    build('transformed data { print("größe ", 3); } parameters { real x; } model { print("model"); x ~ std_normal(); }')
    assert capsys.readouterr().out.startswith("größe 3\nmodel\n")


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        ("parameters { real x } model { }", None, "(?s)model.stan.*line 1"),
        (COUNTS, {"N": 3}, "(?s)y.*The data has N"),
        (COUNTS, None, "(?s)N.*No data"),
        (COUNTS, DATA | {"y": [1, 2]}, "y"),
        (COUNTS, DATA | {"y": [1, 2, 2.5]}, "y"),
        (COUNTS, DATA | {"y": ["a", "b", "c"]}, "y in the data is not numeric"),
        (COUNTS, [3], "data must be a dict"),
        ('transformed data { reject("bad design"); } parameters { real x; }', None, "bad design"),
        ('parameters { real x; } model { reject("never valid"); }', None, "never valid"),
        ("generated quantities { real x = 1; }", None, "no parameters"),
        (COUNTS.encode("utf-16"), DATA, "UTF-8"),
    ],
)
def test_errors_have_their_text(build, source, data, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(build(source, data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": {"rate": -1.0}}, "refuses the initial"),
        ({"init": {"rate": 0.0}}, "rate.*strictly inside"),
        ({"init": {"rate": [1.0, 2.0]}}, "shape"),
        ({"init": {"log_rate": 0.0}}, "the parameters are rate"),
        ({"dtype": "float32"}, "float64"),
        ({"kernel": srmc.RiemannHMC()}, "no derivative"),
    ],
)
def test_invalid_arguments_are_refused(build, options, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.sample(build(COUNTS, DATA), **options)


def test_init_is_requested_if_every_default_is_rejected(build):
    model = build(
        "parameters { real x; } transformed parameters { real<lower=50> y = x; } model { x ~ normal(70, 1); }"
    )
    with pytest.raises(srmc.InputError, match="Pass `init`"):
        srmc.sample(model)
    assert_within_mcse(*srmc.sample(model, {"x": 69.0}, seed=0).estimate(lambda x: x["y"]), 70)


def test_files_and_arrays_as_users_have_them_give_one_model(build, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(DATA | {"source": "a survey"}), encoding="utf-8-sig")
    sources = f"\ufeff{COUNTS}".replace("\n", "\r\n"), f"// café\n{COUNTS}".encode("cp1252")
    models = [build(source, DATA) for source in sources]
    models += [build(COUNTS, data) for data in (tmp_path / "data.json", {"N": 3.0, "y": np.float32(DATA["y"])})]
    expected = POSTERIOR.logpdf(2) + np.log(2) + compute_log_evidence()
    np.testing.assert_allclose([model.log_density({"rate": 2.0}) for model in models], expected)


def test_a_file_that_is_not_a_library_is_refused(tmp_path):
    (tmp_path / "model.so").write_text("text")
    for name in "model.so", "missing.stan":
        with pytest.raises(srmc.InputError, match=f"Cannot read .*{name}"):
            srmc.from_stan(tmp_path / name)


def compute_log_evidence():
    return stats.gamma.logpdf(1, 2) + stats.poisson.logpmf(DATA["y"], 1).sum() - POSTERIOR.logpdf(1)


def test_the_evidence_is_withheld_if_constants_may_be_dropped(build):
    fit = srmc.sample(build(COUNTS, DATA), tempering=srmc.ParallelTempering(), seed=0)
    assert_within_mcse(*fit.log_evidence, compute_log_evidence())
    model = build("parameters { real x; } model { x ~ std_normal(); }")
    fit = srmc.sample(model, tempering=srmc.ParallelTempering(), seed=0)
    assert "log evidence" not in fit.text()
    for request in lambda: fit.log_evidence, lambda: srmc.anneal(model):
        with pytest.raises(srmc.InputError, match="drops constants"):
            request()


def test_the_command_samples_a_stan_program(capsys):
    assert (
        main(["sample", str(EXAMPLES / "schools.stan"), "--data", str(EXAMPLES / "schools.json"), "--seed", "1"]) == 0
    )
    assert "effect[7]" in capsys.readouterr().out


def test_generated_quantities_for_new_data(tmp_path, seed):
    (path := tmp_path / "line.stan").write_text(
        """data { int N; vector[N] x; vector[N] y; } parameters { real<lower=0> b; } model { y ~ normal(b * x, 1); }
        generated quantities { vector[N] log_lik = -square(y - b * x) / 2; real noise = normal_rng(0, 1); }"""
    )
    fit = srmc.sample(
        srmc.from_stan(path, {"N": 1, "x": [1.0], "y": [5.0]}), derived=lambda x: {"c": np.cos(x["log_lik"])}, seed=seed
    )
    np.testing.assert_allclose(fit.draws["c"], np.cos(fit.draws["log_lik"]))
    new = srmc.from_stan(path, {"N": 2, "x": [2.0, 3.0], "y": [0.0, 0.0]})
    expected = -np.square(fit.draws["b"][..., None] * [2, 3]) / 2
    np.testing.assert_allclose(fit.log_likelihood(new)["log_lik"], expected)
    assert_mean(fit.posterior_predictive(seed, target=new)["noise"].ravel() ** 2, 1)
