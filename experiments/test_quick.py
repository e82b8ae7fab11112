"""Smoke tests of every command in quick mode: `pytest experiments`. The runs are too short to test any claim."""

import importlib
import re

import numpy as np
import pytest
from PIL import Image

from experiments import command, images, runs, trap

MEAN_EXPERIMENTS = "accuracy", "decay", "epsilon", "schedule", "theory"
MULTIMODAL_EXPERIMENTS = "trap", "mixture", "classes", "sevens"


@pytest.mark.parametrize("name", MEAN_EXPERIMENTS + MULTIMODAL_EXPERIMENTS)
def test_command_writes_figure_and_reports_each_arm_with_standard_errors(name, tmp_path, capsys):
    figure_path = tmp_path / "figure.png"
    command.run_command(importlib.import_module(f"experiments.{name}"), ["--quick", "--figure", str(figure_path)])
    output = capsys.readouterr().out
    expected_arms = [runs.PUBLISHED, runs.DEFAULT]
    if name in MULTIMODAL_EXPERIMENTS:
        expected_arms += [runs.BASE, runs.TEMPERING]
    for arm in expected_arms:
        assert re.search(rf"^\| {arm}.*\| -?\d[^|]*\|$", output, re.MULTILINE), output
    assert "±" in output
    with Image.open(figure_path) as figure:
        assert len(figure.getcolors()) > 20


def test_run_exhausts_gradient_budget_and_cost_includes_thinned_steps():
    gradient_budget, thin = 500, 10
    settings = {"kernel": trap.KERNEL, "repellence": None, "warmup": 0, "thin": thin, "seed": 0}
    with pytest.warns(match="problem"):
        fit = runs.sample_with_budget(gradient_budget, trap.log_density, starts=trap.INITIAL_POSITION[None], **settings)
    cumulative_cost = runs.compute_cumulative_cost(fit, thin)
    assert len(fit.draws[0]) * thin <= gradient_budget <= cumulative_cost[-1]
    assert cumulative_cost[-1] == fit.gradients
    assert np.all(np.diff(cumulative_cost) == thin)


def test_diversity_measures_match_known_values():
    assert images.compute_vendi_score(np.eye(10)[np.arange(100) % 4]) == pytest.approx(4)
    assert images.compute_class_kl(np.full(10, 7)) == pytest.approx(0)
    expected_kl = np.log(0.1) - 0.9 * np.log(images.MIN_CLASS_FREQUENCY)
    assert images.compute_class_kl(np.eye(10)[0]) == pytest.approx(expected_kl)
    assert images.count_classes_cumulatively(np.array([[0, 1], [0, 0]]))[:, :2].tolist() == [[2, 0], [3, 1]]


def test_image_experiment_requires_data_option(capsys):
    with pytest.raises(SystemExit):
        command.run_command(importlib.import_module("experiments.sevens"), [])
    assert images.DATA_FILE in capsys.readouterr().err
