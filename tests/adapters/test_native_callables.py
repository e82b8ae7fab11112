import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from statistical_assertions import assert_within_mcse

import srmc

numba = pytest.importorskip("numba")
pytestmark = pytest.mark.usefixtures("fast_compilation")

MEAN = np.array([1.0, -2.0])


@numba.njit
def compute_value(x):
    return -0.5 * np.sum((x - MEAN) ** 2)


@numba.njit
def compute_gradient(x):
    return MEAN - x


@numba.njit
def compute_both(x):
    return compute_value(x), compute_gradient(x)


@numba.cfunc("float64(int32, CPointer(float64))")
def compute_c_value(n, x):
    return compute_value(numba.carray(x, n))


@numba.cfunc("float64(int32, CPointer(float64), CPointer(float64))")
def compute_c_both(n, x, gradient):
    for index in range(n):
        gradient[index] = MEAN[index] - x[index]
    return compute_value(numba.carray(x, n))


@pytest.mark.parametrize(
    ("fn", "gradient"),
    [
        (compute_value, compute_gradient),
        (compute_both, True),
        (compute_value, None),
        (compute_c_both, True),
        (compute_c_value.ctypes, compute_c_both.ctypes),
        (compute_c_value, None),
    ],
)
def test_a_native_function_samples_its_density_without_python(fn, gradient):
    log_density = srmc.from_callable(fn, gradient)
    target = srmc.targets.Target.from_model(srmc.Model(log_density, np.zeros(2)))
    assert target.backend == (gradient is not None, True, True)
    assert not target.log_density.graph.host_callbacks
    assert log_density(np.zeros(2)) == -2.5
    assert_within_mcse(*srmc.sample(log_density, np.zeros(2), seed=0).estimate(), MEAN)


def test_a_c_function_receives_the_leaves_in_order_and_inside_their_supports():
    log_density = srmc.from_callable(compute_c_both, gradient=True)
    fit = srmc.sample(log_density, {"b": 1.0, "a": 0.0}, support={"b": srmc.positive}, seed=0)
    truncated_mean = 1 + np.exp(-0.5) / np.sqrt(2 * np.pi) / 0.8413447460685429
    assert_within_mcse(*fit.estimate(lambda x: jnp.stack([x["b"], x["a"]])), [truncated_mean, -2])


def test_an_exception_in_a_numba_function_propagates_and_does_not_outlive_its_run():
    @numba.njit
    def compute_or_raise(x):
        if x[0] > 3:
            raise ZeroDivisionError("too far")
        return compute_both(x)

    with pytest.raises(ZeroDivisionError, match="too far"):
        srmc.sample(srmc.from_callable(compute_or_raise, True), np.zeros(2), seed=0)
    assert not srmc.sample(srmc.from_callable(compute_both, True), np.zeros(2), seed=0).problems


def test_a_numba_gradient_of_the_wrong_shape_is_refused():
    log_density = srmc.from_callable(compute_value, numba.njit(lambda x: x[:1]))
    with pytest.raises(srmc.InputError, match="shape of x"):
        srmc.sample(log_density, np.zeros(2))


def test_a_numba_function_with_data_goes_through_python():
    log_density = srmc.from_callable(numba.njit(lambda x, y: (-0.5 * np.sum((x - y) ** 2), y - x)), True)
    assert_within_mcse(*srmc.sample(log_density, np.zeros(2), data=MEAN, seed=0).estimate(), MEAN)


def test_unsafe_functions_get_one_thread():
    parallel = numba.njit(lambda x: (-0.5 * np.sum(x * x), -x), parallel=True)
    for log_density in srmc.from_callable(parallel, True), srmc.from_callable(compute_c_both, True, thread_safe=False):
        assert not srmc.targets.Target.from_model(srmc.Model(log_density, np.zeros(2))).backend.is_thread_safe


def test_an_unsafe_function_is_serialized_across_threads():
    buffer = np.zeros(2)

    @ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.POINTER(ctypes.c_double))
    def read_back(n, x):
        buffer[:] = x[:n]
        time.sleep(1e-3)
        return buffer[0]

    log_density = srmc.from_callable(read_back, thread_safe=False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda value: log_density(np.full(2, value)), range(20))) == list(range(20))


def test_a_c_function_with_another_signature_is_refused():
    single = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int, ctypes.POINTER(ctypes.c_double))(lambda n, x: 0)
    for fn, gradient in (single, None), (compute_c_value, True), (compute_c_both, None), (compute_c_value, print):
        with pytest.raises(srmc.InputError, match="argtypes"):
            srmc.from_callable(fn, gradient)


def test_a_saved_run_recognizes_its_function_at_another_address(tmp_path):
    fit = srmc.sample(srmc.from_callable(compute_both, True), np.zeros(2), seed=0)
    fit.save(path := tmp_path / "fit.nc")
    same, other = numba.njit(compute_both.py_func), numba.njit(lambda x: compute_both(x + 0.01))
    assert np.array_equal(srmc.load(path, target=srmc.from_callable(same, True)).extend(9).draws, fit.extend(9).draws)
    with pytest.raises(srmc.InputError, match="another model"):
        srmc.load(path, target=srmc.from_callable(other, True))
