import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from srmc.targets.discontinuity_check import choose_directions


@given(st.integers(0, 2**32 - 1), st.sampled_from([-1, 1]))
def test_a_truncated_tail_is_probed_among_hundreds_of_coordinates(seed, sign):
    """It shifts the mean score by less than chance does."""
    rng = np.random.default_rng(seed)
    positions, axis = rng.normal(size=(300, 4000)), rng.integers(300)
    positions[axis] = sign * stats.truncnorm(-np.inf, 2.6).rvs(4000, random_state=rng)
    directions = choose_directions(positions, -positions, -positions.mean(1))
    assert np.any(directions[:, axis] == sign)
