"""Bambi's own predictions and log likelihood, from our draws, must match those of the converted model."""

import re
from pathlib import Path

import numpy as np
import pytest
from models import call_without_warnings
from statistical_assertions import assert_mean_of_draws, assert_within_mcse

import srmc
from benchmarks.adapters.bambi_models import MODELS, simulate_table
from srmc.cli.main import main

bambi = pytest.importorskip("bambi")
pytestmark = pytest.mark.filterwarnings("ignore:The intercept is omitted")

TABLE = simulate_table(120, clinic_count=5)
OTHER_MODELS = {
    "text response": ("treatment[drug] ~ age", "bernoulli"),
    "categorical": ("treatment ~ age + (dose|clinic)", "categorical"),
    "distributional": (bambi.Formula("height ~ scale(age) + (treatment|clinic)", "sigma ~ dose"), "t"),
}


def test_the_intercept_is_that_of_least_squares(seed):
    priors = {"Intercept": bambi.Prior("Flat"), "age": bambi.Prior("Flat")}
    model = bambi.Model("height ~ age", TABLE, priors=priors)
    table = srmc.sample(srmc.from_pymc(model), seed=seed).summary(["age", "Intercept"])
    assert_within_mcse(table["mean"], table["mean_error"], np.polyfit(TABLE["age"], TABLE["height"], 1))
    with pytest.raises(srmc.InputError, match=r"srmc\.from_bambi"):
        srmc.from_pymc(model.backend.model)


@pytest.mark.parametrize("name", MODELS | OTHER_MODELS)
def test_bambi_reads_the_draws_as_the_model_does(name, seed):
    formula, family = (MODELS | OTHER_MODELS)[name]
    model = bambi.Model(formula, TABLE, family=family)
    fit = call_without_warnings(srmc.sample, srmc.from_bambi(model), draws=100, reparameterize=False, seed=seed)
    ((response, expected),) = fit.log_likelihood().items()
    rows = TABLE[10:40]
    # Bambi would fit other knots and scales to these rows alone.
    for target in rows, srmc.from_bambi(bambi.Model(formula, rows, family=family)):
        np.testing.assert_allclose(fit.log_likelihood(target)[response], expected[..., 10:40], atol=1e-9)
    old, new = (
        fit.posterior_predictive(seed + index, target=each)[response] for index, each in enumerate([None, rows])
    )
    assert_mean_of_draws(new - old[..., 10:40], 0)


def test_the_prior_of_the_intercept_and_the_effects_is_bambis(seed):
    normal, scale = bambi.Prior("Normal", mu=1, sigma=2), bambi.Prior("Uniform", lower=1, upper=3)
    priors = {"Intercept": normal, "dose": normal, "1|clinic": bambi.Prior("Normal", mu=0, sigma=scale)}
    target = srmc.from_bambi(bambi.Model("height ~ dose + (1|clinic)", TABLE, priors=priors))
    exact = srmc.prior_predictive(target, draws=4000, seed=seed)
    chains = srmc.sample(srmc.Model(target.origin.log_prior, target.init, support=target.support), seed=seed).draws
    for draws in exact, chains:
        assert_mean_of_draws(draws["Intercept"], 1 - TABLE["dose"].mean())
        assert_mean_of_draws(draws["1|clinic"] ** 2, 13 / 3)


def test_interpret_takes_the_fit(seed):
    model = bambi.Model("response ~ dose + (1|clinic)", TABLE)
    fit = call_without_warnings(srmc.sample, srmc.from_bambi(model), draws=200, seed=seed)
    assert "1|clinic[clinic 03]" in fit.summary().index
    result = bambi.interpret.slopes(model, fit.to_arviz(), "dose", {"clinic": ["clinic 03"]})
    np.testing.assert_allclose(getattr(result, "summary", result)["estimate"], fit.draws["dose"].mean(), rtol=1e-5)
    assert bambi.interpret.plot_predictions(model, fit.to_arviz(), "dose") is not None


def test_the_command_takes_a_formula_and_drops_incomplete_rows(tmp_path, capsys):
    table = TABLE.assign(dose=TABLE["dose"].where(TABLE.index != 3), visits=np.nan)
    table.rename(columns={"response": "réponse"}).to_csv(tmp_path / "data.csv", sep=";", decimal=",", index=False)
    command = [
        "sample",
        "--formula",
        "réponse ~ dose + (1|clinic)",
        "--data",
        str(tmp_path / "data.csv"),
        "--seed",
        "0",
    ]
    assert main(command) == 2
    assert "column 'dose', line 5. Fill them in, or pass --drop-missing" in capsys.readouterr().err
    main([*command, "--drop-missing"])
    model = bambi.Model("response ~ dose + (1|clinic)", TABLE.drop(3))
    expected = call_without_warnings(srmc.sample, srmc.from_bambi(model), seed=0).text()
    assert capsys.readouterr().out.split("\n\n")[0] == expected.split("\n\n")[0]


def test_a_model_file_gets_text_and_keeps_rows_with_unused_blanks(tmp_path, capsys):
    TABLE.assign(age=TABLE["age"].where(TABLE.index > 50)).to_csv(tmp_path / "data.csv", index=False)
    source = "import bambi, pandas\nmodel = lambda data: bambi.Model('height ~ treatment', pandas.DataFrame(data))"
    (tmp_path / "model.py").write_text(source)
    main(["sample", str(tmp_path / "model.py"), "--data", str(tmp_path / "data.csv"), "--drop-missing"])
    stdout, stderr = capsys.readouterr()
    assert "treatment[surgery]" in stdout
    assert "Dropped" not in stderr


def test_a_fractional_count_is_refused():
    with pytest.raises(srmc.InputError, match="integer response"):
        srmc.from_bambi(bambi.Model("dose ~ age", TABLE, family="poisson"))


def test_the_worked_analysis_runs(tmp_path, monkeypatch):
    pytest.importorskip("statsmodels")
    page = (Path(__file__).parents[2] / "docs/analysis.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), names)
    assert names["fit"].problems == []
    np.testing.assert_array_equal(names["saved"].posterior["1|firm"], names["fit"].draws["1|firm"])
