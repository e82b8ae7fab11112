import itertools

import jax
import numpy as np
import pytest
from compiled import jit
from hypothesis import given
from hypothesis import strategies as st
from models import assert_same_run, call_without_warnings
from scipy import sparse
from statistical_assertions import assert_within_mcse

import srmc
from benchmarks.discrete.exact import compute_torus_energy, enumerate_states
from srmc.energy import RBM, Ising, Potts, lattice
from srmc.energy.graph import build_graph
from srmc.energy.neighbors import build_neighbor_tables, sum_over_neighbors
from srmc.targets.graph_coloring import color_graph

edge_lists = st.lists(
    st.tuples(st.integers(0, 29), st.integers(0, 29)).filter(lambda edge: edge[0] != edge[1]), min_size=1
)


@given(edge_lists)
def test_adjacent_sites_have_different_colors(edges):
    block_indices = color_graph(30, np.array(edges))
    assert block_indices.min() == 0
    assert all(block_indices[a] != block_indices[b] for a, b in edges)


def test_even_torus_has_two_colors():
    assert color_graph(48, lattice(6, 8).edges).max() == 1


def test_neighbor_sums_match_the_adjacency_matrix_with_a_high_degree_site(rng):
    edges = np.r_[np.c_[np.zeros(29, int), 1:30], [[3, 4], [4, 5], [4, 5]]]
    weights, values, matrix = rng.normal(size=len(edges)), rng.normal(size=32), np.zeros((32, 32))
    np.add.at(matrix, tuple(edges.T), weights)
    neighbors = build_neighbor_tables(build_graph(edges, 32), weights)
    assert sum(indices.size for indices, _ in neighbors["tables"]) <= 4 * len(edges)
    np.testing.assert_allclose(jit(sum_over_neighbors)(values, neighbors), (matrix + matrix.T) @ values, atol=1e-5)


def test_analytic_torus_energy_matches_enumeration():
    model = Ising(lattice(4, 4), 0.5)
    states, probabilities = enumerate_states(lambda x: -model.energy(x), (4, 4))
    with jax.enable_x64(True):
        assert probabilities @ np.asarray(jit(jax.vmap(model.energy))(states)) == pytest.approx(
            compute_torus_energy(4, 0.5)
        )


def test_mean_energy_of_a_32_by_32_torus_matches_the_analytic_value(seed):
    coupling = 0.4
    model = Ising(lattice(32, 32), coupling)
    fit = call_without_warnings(srmc.sample, model, track=model.energy, draws=3000, seed=seed)
    assert_within_mcse(*fit.estimate(), compute_torus_energy(32, coupling))


def test_potts_on_a_weighted_graph_matches_enumeration(rng, seed):
    matrix, field = np.triu(rng.uniform(-1, 1, (5, 5)), 1), rng.normal(0, 0.5, (5, 3))
    model = Potts(sparse.coo_array(matrix + matrix.T), 3, 0.8, field)
    states, probabilities = enumerate_states(
        lambda x: 0.8 * (matrix * (x[:, None] == x)).sum() + (jax.nn.one_hot(x, 3) * field).sum(), (5,), 3
    )
    assert_within_mcse(*srmc.sample(model, seed=seed).estimate(), probabilities @ states)


def test_large_tracked_model_saves_no_sites_and_can_be_extended(tmp_path):
    model = Ising(lattice(70, 70), 0.2)
    fit = srmc.sample(model, track=model.energy, draws=200, seed=0)
    fit.save(tmp_path / "run.nc")
    assert (tmp_path / "run.nc").stat().st_size < 4 * 200 * 70 * 70 / 2  # Half a byte per site and draw.
    assert_same_run(srmc.load(tmp_path / "run.nc", target=model, track=model.energy).extend(50), fit.extend(50))


def list_binary_states(size):
    return np.array(list(itertools.product([0, 1], repeat=size)))


SMALL_RBM = RBM([[2, -1], [-1, 2], [1, 1]], [-0.5, 0, 0.5], [-1, 0.5])


def test_rbm_normalizer_and_marginals_match_enumeration(seed):
    states = list_binary_states(3)
    assert np.logaddexp.reduce(-SMALL_RBM.free_energy(states)) == pytest.approx(5.27358109)
    value, mcse = srmc.sample(SMALL_RBM, seed=seed).estimate()
    assert_within_mcse(value["visible"], mcse["visible"], [0.417753, 0.756336, 0.852074])


def test_rbm_training_learns_the_patterns(rng, seed):
    patterns = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])
    model = RBM.train(patterns[rng.integers(2, size=400)] ^ (rng.random((400, 6)) < 0.05), 4, steps=3000, seed=seed)
    states = list_binary_states(6)
    probabilities = np.exp(-model.free_energy(patterns) - np.logaddexp.reduce(-model.free_energy(states)))
    assert probabilities.sum() > 0.55  # It is 0.74 in the data, and 0.03 for independent units.


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Ising(np.ones((3, 3))), "sparse matrix"),
        (lambda: Ising([[0, 0]]), "two different sites"),
        (lambda: Ising([[0, 5]], sites=3), "from 0 to 2"),
        (lambda: Ising(sparse.coo_array([[0, 1], [0, 0]])), "symmetric"),
        (lambda: Ising(lattice(3, 3), field=np.ones(4)), r"shape \(3, 3\)"),
        (lambda: Ising(lattice(3, 3), np.nan), "finite"),
        (lambda: lattice(10**6, 10**6), "GB"),
        (lambda: Potts(lattice(3), 1), "at least 2"),
        (lambda: RBM.train([[0, 255]], 2), "from 0 to 1"),
        (lambda: srmc.sample(SMALL_RBM, data={}), "defines its data"),
    ],
)
def test_invalid_arguments_raise_input_error(build, message):
    with pytest.raises(srmc.InputError, match=message):
        build()
