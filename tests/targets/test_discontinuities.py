"""Steep decreases that no draw crosses, at which Stein's identity holds in expectation but not in a finite run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate
from statistical_assertions import assert_within_mcse

import srmc

LOCATIONS = {"penalty": -1.5, "hinge": -2.0, "sigmoid": -2.0, "searchsorted": 0.0}
INACTIVE_LOCATION = -1000.0


def compute_log_density(x, locations):
    """A standard normal with one term at each of `locations`. As data, they let all tests share compiled programs."""
    penalty = jnp.where(x > locations["penalty"], 0.0, -100.0)
    hinge = -50 * jnp.maximum(locations["hinge"] - x, 0)
    sigmoid = jax.nn.log_sigmoid(30 * (x - locations["sigmoid"]))
    step = jnp.array([0.0, 0.2])[jnp.searchsorted(jnp.atleast_1d(locations["searchsorted"]), x)]
    return penalty + hinge + sigmoid + step - x**2 / 2


def build_locations(active_term=None):
    return {term: np.array(LOCATIONS[term] if term == active_term else INACTIVE_LOCATION) for term in LOCATIONS}


@pytest.fixture(scope="module")
def normal_fit(seed):
    return srmc.sample(compute_log_density, 0.0, data=build_locations(), seed=seed)


@pytest.mark.parametrize("term", LOCATIONS)
def test_the_mean_is_within_its_mcse(term, seed):
    locations = build_locations(term)
    grid = np.linspace(-8, 8, 160_001)
    density = np.exp(np.asarray(jax.jit(compute_log_density)(grid, locations), float))
    expected_mean = integrate.trapezoid(grid * density) / integrate.trapezoid(density)
    fit = srmc.sample(compute_log_density, 0.0, data=locations, seed=seed)
    assert_within_mcse(*fit.estimate(), expected_mean)


def test_an_unobserved_event_has_a_positive_mcse(normal_fit):
    value, mcse = normal_fit.estimate(lambda x: x > 7)
    assert value == 0
    assert 2 * mcse == 3 / 4000


def test_modifying_the_data_in_place_does_not_affect_the_fit(seed):
    locations = build_locations()
    fit = srmc.sample(compute_log_density, 0.0, data=locations, seed=seed)
    locations["hinge"][...] = 5
    assert fit.extend(100).estimate().value == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("index", [3, -99])
def test_an_out_of_bounds_index_in_an_estimate_raises_input_error(normal_fit, index):
    with pytest.raises(srmc.InputError, match=f"index {index} is out of bounds"):
        normal_fit.estimate(lambda x: jnp.full(3, x)[np.array([0, index])])
