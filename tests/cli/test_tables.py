"""Text, dates and missing cells of a CSV file, on their way to a model file."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from statistical_assertions import assert_within_mcse

import srmc
from srmc.cli.advice import recommend_options
from srmc.cli.arguments import build_parser
from srmc.data_files import read_data
from srmc.targets.columns import TextColumn

GROUP_MODEL = """
import jax.numpy as jnp
dims = {"a": "town"}
def init(data):
    return {"a": jnp.zeros(len(data["town"].labels))}
def log_density(x, data):
    return -0.5 * (x["a"] @ x["a"] + TOTAL((data["y"] - x["a"][data["town"]]) ** 2))
"""
TABLE = "town;y;unused\nZürich;1,5;\nBern;-3;1\nZürich;;2\nZürich;4,5;3\n"
COMMAND = "sample model.py --data data.csv --seed 0 --table table.csv"


def write_files(model, table=TABLE):
    Path("model.py").write_text(model, encoding="utf-8")
    Path("data.csv").write_text(table, encoding="utf-8")


def assert_group_means():
    table = pandas.read_csv("table.csv", index_col="name").loc[["a[Bern]", "a[Zürich]"]]
    assert_within_mcse(table["mean"], table["mean_error"], [-1.5, 2])


def test_missing_cells_are_named_and_can_be_dropped(run_command):
    write_files(GROUP_MODEL.replace("TOTAL", "jnp.sum"))
    status, _, stderr = run_command(COMMAND)
    assert status == 2
    assert "missing values in column 'y', line 4. Fill them in, or pass --drop-missing" in stderr
    status, _, stderr = run_command(f"{COMMAND} --drop-missing")
    assert (status, stderr.splitlines()[0]) == (0, "Dropped 1 of 4 rows, which lack y.")
    assert_group_means()


def test_missing_cells_reach_a_model_that_handles_them(run_command):
    masked = 'jnp.sum(~jnp.isnan(data["y"]) * (jnp.nan_to_num(data["y"])'
    write_files(GROUP_MODEL.replace('TOTAL((data["y"]', masked))
    assert run_command(COMMAND)[0] == 0
    assert_group_means()


@pytest.mark.parametrize("use", ['data["y"] > 0', 'data["y"] == 1.5', 'data["y"].astype(int)'])
def test_a_missing_cell_is_not_silently_compared_or_cast(run_command, use):
    write_files(GROUP_MODEL.replace('TOTAL((data["y"]', f"jnp.sum((({use})"))
    assert "column 'y', line 4" in run_command(COMMAND)[2]


def test_a_numpyro_plate_gets_the_labels_of_its_column(run_command):
    model = """
import numpyro, numpyro.distributions as dist
def model(town, y):
    with numpyro.plate("town", len(town.labels)):
        a = numpyro.sample("a", dist.Normal())
    numpyro.sample("y", dist.Normal(a[town]), obs=y)
"""
    write_files(model)
    assert run_command(f"{COMMAND} --drop-missing")[0] == 0
    assert_group_means()


@pytest.mark.parametrize(
    "indicator",
    ['pandas.Series(data["town"]).to_numpy() == "Bern"', 'data["town"] == 0', 'pandas.factorize(data["town"])[0]'],
)
def test_text_is_coded_only_if_the_model_needs_numbers(run_command, indicator):
    write_files(f"import pandas\ninit = 0.0\nlog_density = lambda x, data: -((x - ({indicator}) @ data['y']) ** 2)")
    run_command(f"{COMMAND} --drop-missing")
    assert_within_mcse(*pandas.read_csv("table.csv").loc[0, ["mean", "mean_error"]], -3)


def test_a_misspelled_name_still_writes_the_table(run_command):
    write_files(GROUP_MODEL.replace("TOTAL", "jnp.sum"))
    status, _, stderr = run_command(f"{COMMAND} --drop-missing --var-names b")
    assert status == 2
    assert "--var-names must be among a" in stderr
    assert_group_means()


def test_codes_compare_as_their_text():
    text = np.array(["m", "f", "m", "x"])
    column = TextColumn.from_text(text)
    assert (column + 1).tolist() == [2, 1, 2, 3]
    assert (column == "m").tolist() == [value == "m" for value in column] == [True, False, True, False]
    assert np.isin(column[1:], ["f", "x"]).tolist() == [True, False, True]
    assert (column == TextColumn.from_text(np.array(["m", "m", "m", "x"]))).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    "first, second",
    [("31/01/2024", "1/2/2024"), ("1/31/24", "2/1/24"), ("31.01.2024", "01.02.2024"), ("31-Jan-24", "1-Feb-24")],
)
def test_dates_become_iso(tmp_path, first, second):
    (tmp_path / "data.csv").write_text(f"day,y\n{first},1\n{second},2\n")
    assert read_data(tmp_path / "data.csv")["day"].tolist() == ["2024-01-31", "2024-02-01"]


def test_ambiguous_dates_are_named(tmp_path):
    (tmp_path / "data.csv").write_text("day,y\n01/01/2024,1\n01/02/2024,2\n")
    with pytest.raises(srmc.InputError, match="line 3 is ambiguous: 2024-02-01 or 2024-01-02"):
        len(read_data(tmp_path / "data.csv")["day"])


def test_the_diagnostics_recommend_only_options_that_exist(capsys):
    source = "".join(path.read_text(encoding="utf-8") for path in Path(srmc.__file__).parent.glob("diagnostics/*.py"))
    messages = re.findall(r'(?<!")"([^"\n]*`[^"\n]*)"(?!")', source)
    spans = set(re.findall("`([^`]+)`", recommend_options(" ".join(messages))))
    with pytest.raises(SystemExit):
        build_parser().parse_args(["sample", "--help"])
    usage = capsys.readouterr().out
    assert all(option in usage for span in spans for option in re.findall(r"--[\w-]+", span))
    assert not [span for span in spans if re.search(r"\w=|^fit\.|^(draws|thin|warmup|kernel|step_size)$", span)]
