"""Parameter names and pytree structures survive `Fit.save` and `srmc.load`."""

from collections import namedtuple
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from models import assert_bit_identical, call_without_warnings, standard_normal

import srmc

pytestmark = pytest.mark.usefixtures("fast_compilation")

Pair = namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclass
class Line:
    slope: float
    offset: float


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def tree_log_density(x):
    return sum(map(standard_normal, jax.tree.leaves(x)))


def sample_and_save(init, path):
    fit = call_without_warnings(srmc.sample, tree_log_density, init, draws=20, seed=0)
    fit.save(path)
    return fit


def test_special_names_and_their_order_are_preserved(path):
    names = ["a/b", "σ", "chain", "draw", "a b", "a.b", "", "other"]
    fit = sample_and_save(dict.fromkeys(names, 0.0), path)
    loaded = srmc.load(path)
    assert_bit_identical(loaded.draws, fit.draws)
    assert loaded.summary().index.tolist() == names


@pytest.mark.parametrize(
    "init",
    [
        {"x": [0.0], "x_dim_0": 0.0, "empty": np.zeros(0)},
        {1: 0.0, 2: 0.0},
        {"layer": {"w": 0.0, "b": 0.0}},
        (0.0, 0.0),
        np.zeros(2),
    ],
    ids=str,
)
def test_structure_is_preserved(path, init):
    fit = sample_and_save(init, path)
    loaded = srmc.load(path)
    assert_bit_identical(loaded.draws, fit.draws)
    assert loaded.summary().index.tolist() == fit.summary().index.tolist()


def test_named_tuple_fields_are_preserved(path):
    fit = sample_and_save(Pair(0.0, 0.0), path)
    assert_bit_identical(srmc.load(path).draws.right, fit.draws.right)


def test_user_class_is_not_pickled_and_requires_init(path):
    fit = sample_and_save(Line(0.0, 0.0), path)
    assert_bit_identical(srmc.load(path).draws, vars(fit.draws))
    with pytest.raises(srmc.InputError, match="init"):
        srmc.load(path, target=tree_log_density)
    loaded = srmc.load(path, target=tree_log_density, init=Line(0.0, 0.0))
    assert isinstance(call_without_warnings(loaded.extend, 5).draws, Line)
