"""The moves must be exact for any proposal, so these use a deliberately poor one."""

import numpy as np
import pytest
from scipy import special, stats
from statistical_assertions import assert_mean

from srmc.surrogate.link import Link
from srmc.surrogate.mixture import StudentMixture
from srmc.surrogate.moves import BLOCK_LENGTH, Chains, run_block
from srmc.surrogate.proposal import ModeProposal, Proposal, Thinning
from srmc.surrogate.regression import Regression
from srmc.surrogate.walls import Box

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def compute_log_density(positions):
    """The log of a Gamma(3), and the logit of a Beta(2, 5)."""
    log, logit = positions.T
    return 3 * log - np.exp(log) - np.log(2) + 2 * logit - 7 * np.logaddexp(0, logit) - special.betaln(2, 5)


def draw_exactly(rng, count):
    return np.c_[np.log(rng.gamma(3, size=count)), special.logit(rng.beta(2, 5, count))]


@pytest.fixture
def proposal(rng):
    """Its modes overlap, and have different links, wrong walls and wrong estimates of their own integrals."""
    modes = []
    for shift, counts, log_mean in (-0.5, [1, 2], -2.0), (0.7, [0, 2], -0.3):
        points = draw_exactly(rng, 300) + shift
        link = Link(np.array(counts), np.median(points, 0))
        linked = link.apply(points)[0]
        regression = Regression.fit(linked, stats.norm.logpdf(points, shift).sum(1), linked, None, rng)
        walls = Box(np.array([0.0, -np.inf]), np.array([np.inf, 0.5]))
        modes.append(
            ModeProposal(link, walls, StudentMixture.fit(linked, 3, rng), regression, Thinning(1, -1, -2, log_mean))
        )
    return Proposal(modes, np.log([0.3, 0.7]))


@pytest.mark.parametrize("local_period", [2, BLOCK_LENGTH])
def test_a_block_leaves_the_target_invariant(proposal, local_period, rng):
    starts = draw_exactly(rng, 6000)
    values = compute_log_density(starts)
    chains = Chains(starts, values, values - proposal.compute_log_density(starts))
    states = run_block(compute_log_density, proposal, local_period, chains, range(BLOCK_LENGTH), rng).states.positions
    assert 0.3 < np.mean(states[0] != starts) < 1
    for positions in states[0], states[-1]:  # After one local move, and after all moves.
        rate, fraction = np.exp(positions[:, 0]), special.expit(positions[:, 1])
        assert_mean(np.c_[rate, rate**2, fraction, fraction**2], [3, 12, 2 / 7, 3 / 28])


def test_the_density_and_its_integral_are_those_of_the_draws(proposal, rng):
    draws, integrals, innovations = zip(*(proposal.draw(rng, 200) for _ in range(150)), strict=True)
    weights = [np.exp(compute_log_density(each) - proposal.compute_log_density(each)).mean() for each in draws]
    assert abs(np.mean(integrals) - 1) > 0.1, "the estimates in the proposal are wrong"
    assert_mean(np.mean(integrals) * np.array(weights), 1)
    assert_mean(np.concatenate(innovations), 0)
