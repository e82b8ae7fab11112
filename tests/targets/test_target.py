from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import pytest
from models import call_without_warnings, standard_normal
from numpyro.distributions import constraints
from scipy import special
from statistical_assertions import assert_within_mcse

import srmc
from srmc.targets import Model, Target

Pair = namedtuple("Pair", "left right")


def test_value_and_score_include_the_jacobian():
    target = Target.from_model(Model(lambda x: -x, 1.0, support=srmc.positive))
    value, score = target.evaluate(np.array([[0.5]]))
    assert (value[0], score[0, 0]) == pytest.approx((0.5 - np.exp(0.5), 1 - np.exp(0.5)), rel=1e-14)


@pytest.mark.parametrize(
    ("init", "labels"),
    [
        (1, ["x"]),
        ([[1, 2]], ["x[0,0]", "x[0,1]"]),
        ({"z": 1.0, "a": [2.0, 3.0]}, ["z", "a[0]", "a[1]"]),
        ({"layer": {"w": 1.0, "b": 2.0}}, ["layer.w", "layer.b"]),
        ((1.0, np.array([2.0])), ["x.0", "x.1[0]"]),
        (Pair(1.0, {"a": 2.0}), ["left", "right.a"]),
    ],
)
def test_a_pytree_is_named_and_flattened_in_the_users_order(init, labels):
    target = Target.from_model(Model(lambda x: 0.0, init))
    assert target.schema.output_layout.get_labels() == labels
    assert target.initial_position.tolist() == list(range(1, len(labels) + 1))


def test_every_kind_of_support_gives_the_expected_means(seed):
    def log_density(x):
        angle = 2 * jnp.cos(x["angle"] - 3)  # It has mass on both sides of ±π.
        weights = jnp.log(x["weights"]) @ jnp.array([1.0, 2.0, 4.0])
        return angle + weights + sum(map(standard_normal, (x["center"], x["sorted"], x["pair"].left, x["pair"].right)))

    init = {"center": 0, "y": 0.5, "angle": 0, "weights": [0.2, 0.3, 0.5], "sorted": [0, 1], "pair": Pair(1, 0)}
    support = {
        "y": lambda x: srmc.interval(x["center"], x["center"] + 1),
        "angle": srmc.periodic(-np.pi, np.pi),
        "weights": srmc.simplex,
        "sorted": srmc.ordered,
        "pair.left": constraints.positive,
    }
    fit = call_without_warnings(srmc.sample, log_density, init, support=support, seed=seed)
    assert isinstance(fit.draws["pair"], Pair)
    assert list(fit.draws) == list(init)
    np.testing.assert_allclose(fit.draws["weights"].sum(-1), 1)

    def compute_statistics(x):
        return jnp.hstack([x["y"], x["y"] ** 2, jnp.cos(x["angle"] - 3), x["weights"], x["sorted"], x["pair"].left])

    mean_cosine, mean_maximum = special.i1(2) / special.i0(2), np.pi**-0.5
    expected = [0.5, 4 / 3, mean_cosine, 0.2, 0.3, 0.5, -mean_maximum, mean_maximum, 2**0.5 * mean_maximum]
    assert_within_mcse(*fit.estimate(compute_statistics), expected)


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_one_support_can_be_used_in_both_dtypes(dtypes):
    model = Model(lambda x: x, -1.0, support=srmc.interval(-np.inf, 0))
    for target in [Target.from_model(model, dtype=dtype) for dtype in dtypes]:
        assert target.evaluate(np.zeros((1, 1)))[0] == -1


def test_a_dependent_bound_has_its_width_in_the_jacobian():
    support = {"a": srmc.positive, "b": lambda x: srmc.interval(0, x["a"])}
    target = Target.from_model(Model(lambda x: 0.0, {"b": 1.0, "a": 2.0}, support=support))
    np.testing.assert_allclose(target.initial_position, [0, np.log(2)], atol=1e-15)
    value, score = target.evaluate(np.array([[0, np.log(6)]]))
    np.testing.assert_allclose([*value, *score[0]], [np.log(6 * 6 / 4), 0, 2], atol=1e-14)


@pytest.mark.parametrize(
    ("init", "support", "message"),
    [
        ({"a": -1.0}, {"a": srmc.positive}, "initial value of a"),
        ({"a": 0.0}, {"a": srmc.positive}, "strictly inside"),
        ({"a": [0.5, 0.6]}, {"a": srmc.simplex}, "initial value of a"),
        ({"a": [1.0, 0.0]}, {"a": srmc.ordered}, "initial value of a"),
        ({"a": 1.0}, {"a": srmc.simplex}, "axes"),
        ({"a": 1.0}, {"b": srmc.positive}, "'b'"),
        ({"a": 1.0}, {"a": "positive"}, "support of a"),
        ({"a": 1.0}, {"a": srmc.interval}, "support of a"),
        ({"a": 1.0}, {"a": constraints.boolean}, "continuous"),
        ({"a": 0.5}, {"a": srmc.interval([0, 0], 1)}, "shape"),
        ({"a": 0.5}, {"a": lambda x: 3}, "not a support"),
        ({"a": 0.5}, {"a": lambda x: srmc.interval(0, x["a"])}, "named before"),
        ({"a.b": 1.0, "a": {"b": 1.0}}, None, "both named"),
    ],
)
def test_an_invalid_support_or_initial_value_raises_input_error(init, support, message):
    with pytest.raises(srmc.InputError, match=message):
        Target.from_model(Model(lambda x: 0.0, init, support=support))
