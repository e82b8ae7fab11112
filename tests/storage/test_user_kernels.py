"""Saved runs whose kernel contains user code."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_same_run, call_without_warnings, get_problem_kinds, standard_normal
from stored_runs import UniformWalk

import srmc
from srmc.types import Scalar

pytestmark = pytest.mark.usefixtures("fast_compilation")


@jax.tree_util.register_dataclass
@dataclass
class AcceptanceSum:
    acceptance: Scalar


class WalkMemory(NamedTuple):
    step_count: Scalar
    nested: AcceptanceSum


def create_kernel(base_factor):
    class AdaptiveWalk(UniformWalk):
        def init(self, point):
            return super().init(point)._replace(memory=WalkMemory(0.0, AcceptanceSum(0.0)))

        def step(self, key, state, density):
            step_size, memory = state.step_size, state.memory
            factor = base_factor + memory.nested.acceptance / (1 + memory.step_count)
            state, info = super().step(key, state._replace(step_size=step_size * factor), density)
            memory = WalkMemory(memory.step_count + 1, AcceptanceSum(memory.nested.acceptance + info.acceptance))
            return state._replace(step_size=step_size, memory=memory), info

    return AdaptiveWalk()


def test_kernel_memory_is_restored_and_code_is_identified(tmp_path):
    path = tmp_path / "run.nc"
    arguments = {"target": standard_normal, "init": 0.0, "warmup": 50, "seed": 0}
    fit = call_without_warnings(srmc.sample, **arguments, kernel=create_kernel(1.0), draws=50, checkpoint=path)
    with pytest.raises(srmc.InputError, match="another value of `kernel`"):
        srmc.sample(**arguments, kernel=create_kernel(2.0), draws=50, checkpoint=path)
    assert_same_run(
        call_without_warnings(srmc.sample, **arguments, kernel=create_kernel(1.0), draws=50, checkpoint=path), fit
    )
    fit.save(path)
    loaded = srmc.load(path, target=standard_normal, kernel=create_kernel(1.0))
    assert_same_run(call_without_warnings(loaded.extend, 20), call_without_warnings(fit.extend, 20))


def test_metric_is_identified_and_problems_survive_loading(tmp_path):
    def sample_funnel(precision):
        kernel = srmc.RiemannHMC(lambda x: jnp.array([precision, jnp.exp(-x[0])]))
        return call_without_warnings(
            srmc.sample, funnel_log_density, np.zeros(2), kernel=kernel, seed=0, checkpoint=path
        )

    def funnel_log_density(x):
        return -(x[0] ** 2) / 18 - 0.5 * (x[1] ** 2 * jnp.exp(-x[0]) + x[0])

    path = tmp_path / "run.nc"
    fit = sample_funnel(0.6)
    assert "funnel" not in get_problem_kinds(fit)
    assert srmc.load(path).text() == fit.text()
    assert_same_run(sample_funnel(0.6), fit)
    with pytest.raises(srmc.InputError, match="another value of `kernel`"):
        sample_funnel(0.7)
