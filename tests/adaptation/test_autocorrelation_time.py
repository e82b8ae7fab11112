import numpy as np
import pytest

from srmc.adaptation.base import compute_max_autocorrelation_time
from srmc.recording.records import RecordBatch, build_record_layout


@pytest.mark.parametrize("stride", [1, 3])
def test_one_slow_coordinate_among_many_sets_the_autocorrelation_time(stride, rng):
    layout, correlation = build_record_layout(200, 0, 0, 0), 0.8
    records = RecordBatch(rng.normal(size=(layout.size, 4, 2000)), layout, stride)
    series = records["position"][137]
    for index in range(1, len(records)):
        series[:, index] += correlation * series[:, index - 1]
    series += 100 * np.arange(4)[:, None]  # Chains in different modes are not slow.
    expected = stride * (1 + correlation) / (1 - correlation)
    assert compute_max_autocorrelation_time(records) == pytest.approx(expected, rel=0.4)
