"""Runs a `SamplerState` on a target. It holds what is not state: caches and measured times."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np

from srmc.engine.independence import IndependenceTransition
from srmc.engine.loop import ChainDriver, RateSchedule
from srmc.engine.native_loop import NativeLoop, supports_native_loop
from srmc.engine.placement import Placement
from srmc.engine.sampler_step import KernelKey, SamplerStep
from srmc.engine.state import ChainState, SamplerState
from srmc.kernels import Kernel
from srmc.recording.records import RecordBatch, build_full_layout
from srmc.runtime.dtypes import cast_floats, use_dtype
from srmc.targets import Target
from srmc.targets.conditionals import FullConditionals
from srmc.targets.reparameterization import apply_transform
from srmc.targets.schema import VariableSchema
from srmc.targets.target import EvaluationCounter
from srmc.types import PyTree


class Executor:
    def __init__(self, target: Target) -> None:
        self._target = replace(target, counter=EvaluationCounter())
        self._driver: ChainDriver | None = None
        self._token = object()
        self._prepared: dict[str | None, tuple[Kernel, Target, PyTree]] = {}  # By discrete parameter, or None.

    def get_target(self, sampler: SamplerState | None = None) -> Target:
        """The target in the coordinates of `sampler`'s transform. Its evaluations are counted."""
        if sampler is not None:
            self._target = apply_transform(self._target, sampler.transform)
        return self._target

    def collect_evaluations(self, sampler: SamplerState) -> SamplerState:
        """Move the count of the evaluations made outside the loop to `sampler`."""
        count, self._target.counter.count = self._target.counter.count, 0
        return replace(sampler, gradient_count=sampler.gradient_count + count)

    def get_conditionals(self, name: str, kernel: Kernel) -> FullConditionals | None:
        return self._prepare(name, kernel, lambda target: kernel.get_conditionals(target, name))  # type: ignore[attr-defined]

    def build_step(self, sampler: SamplerState) -> SamplerStep:
        target, transition, blocks = self.get_target(sampler), sampler.transition, sampler.blocks
        has_conditionals = transition.allows_conditionals(target)
        rules = [sampler.rule, *(block.rule for block in blocks)]
        return SamplerStep(
            KernelKey.create((sampler.kernel.get_cache_key(), *(block.kernel for block in blocks)), self._token),
            build_full_layout(target.schema).shapes["innovation"][0],
            target.log_density,
            target.compute_outputs,
            target.traced_transform,
            self._prepare(None, sampler.kernel, sampler.kernel.prepare),
            transition.prepare(target),
            [
                self.get_conditionals(block.name, block.kernel) if has_conditionals and not block.coupling else None
                for block in blocks
            ],
            cast_floats([block.coupling for block in blocks], target.dtype),
            *cast_floats((sampler.preconditioner, rules, transition, np.float64(sampler.target_accept)), target.dtype),
        )

    def run(
        self,
        sampler: SamplerState,
        step_count: int,
        compute_rates: RateSchedule = np.zeros_like,
        requires_outputs: bool = True,
    ) -> Iterator[tuple[SamplerState, RecordBatch]]:
        """Yield the state after each chunk of steps, with the chunk's records."""
        if isinstance(transition := sampler.transition, IndependenceTransition):
            stop = sampler.step_count + step_count
            while sampler.step_count < stop:
                sampler, records = transition.advance(self.get_target(sampler), sampler, stop - sampler.step_count)
                sampler = _count_steps(sampler, records)
                yield sampler, records
            return
        step, target = self.build_step(sampler), self._target
        self._driver = self._driver or ChainDriver(Placement(sampler.batch_count, target.dtype))
        indices = range(sampler.step_count, sampler.step_count + step_count)
        if supports_native_loop(target, step):
            loop = NativeLoop(self._driver, target, requires_outputs)
            chunks = loop.run(step, sampler.chains, indices, compute_rates)
        else:
            chunks = _run_traced(self._driver, target.schema, step, sampler.chains, indices, compute_rates)
        for chains, records in chunks:
            sampler = _count_steps(replace(sampler, chains=chains), records)
            yield sampler, records

    def _prepare(self, name: str | None, kernel: Kernel, prepare: Callable[[Target], PyTree]) -> PyTree:
        entry = self._prepared.get(name)
        if entry is None or entry[0] is not kernel or entry[1] is not self._target:
            with use_dtype(self._target.dtype):
                entry = self._prepared[name] = kernel, self._target, jax.device_put(prepare(self._target))
        return entry[2]


def _count_steps(sampler: SamplerState, records: RecordBatch) -> SamplerState:
    gradient_count = sampler.gradient_count + int(records["gradients"].sum(dtype=float))
    return replace(sampler, step_count=sampler.step_count + len(records), gradient_count=gradient_count)


def _run_traced(
    driver: ChainDriver,
    schema: VariableSchema,
    step: SamplerStep,
    chains: ChainState,
    indices: range,
    compute_rates: RateSchedule,
) -> Iterator[tuple[ChainState, RecordBatch]]:
    layout, statistics = build_full_layout(schema), step.transition.get_statistics_layout(schema)
    column_count = layout.size + (statistics.columns.size if statistics else 0)
    for state, array in driver.run(step, chains, indices, column_count, compute_rates):
        yield state, RecordBatch(array[: layout.size], layout, statistics=array[layout.size :])
