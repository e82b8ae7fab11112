"""Apply any rule to any kernel, for a batch of chains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax

from srmc.kernels import Info, Kernel, Point, State
from srmc.repellence.base import RepellenceRule
from srmc.runtime.devices import is_on_cpu
from srmc.types import PyTree, Scalar


class BatchState(NamedTuple):
    """Every array has a leading chain axis."""

    states: State
    history: PyTree  # Of the rule.

    def with_states(self, **fields: PyTree) -> Self:
        return self._replace(states=self.states._replace(**fields))


@dataclass(frozen=True)
class Repelled:
    """A kernel's `init`, `step` and `tune`, with a leading chain axis. Without a rule it only batches."""

    kernel: Kernel
    rule: RepellenceRule | None

    def init(self, points: Point) -> BatchState:
        chain_count, xp = len(points.position), points.position.__array_namespace__()
        states = [self.kernel.init(Point(*(field[chain] for field in points))) for chain in range(chain_count)]
        history = self.rule.init_history(*points.position.shape) if self.rule else None
        return BatchState(jax.tree.map(lambda *leaves: xp.asarray(leaves), *states), history)

    def step(self, keys: jax.Array, batch: BatchState, density: Any, given: PyTree = None) -> tuple[BatchState, Info]:
        """If the chains differ in their density, `given` has an entry for each, and `density(entry)` builds it."""

        def step_chain(key: jax.Array, state: State, history: PyTree, entry: PyTree) -> tuple[State, Info]:
            untilted = density if given is None else density(entry)
            return self.kernel.step(key, state, self.rule.tilt_density(untilted, history) if self.rule else untilted)

        states, info = map_chains(step_chain, keys, *batch, given)
        if not self.rule:
            return BatchState(states, None), info
        if self.kernel.uses_gradient and self.rule.extra_gradient_count:
            info = info._replace(gradients=info.gradients + (info.gradients + 1) * self.rule.extra_gradient_count)
        history = self.rule.update_history(batch.history, states.point)
        return BatchState(states, self.rule.record_info(history, info)), info

    def tune(self, batch: BatchState, info: Info, rate: Scalar, target_accept: Scalar) -> BatchState:
        states = jax.vmap(self.kernel.tune, (0, 0, None, None))(batch.states, info, rate, target_accept)
        return batch._replace(states=states)


def map_chains(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    # A CPU core gains little from vectorizing, and would wait for the longest trajectory.
    if is_on_cpu():
        return jax.lax.map(lambda chain_arguments: function(*chain_arguments), arguments)
    return jax.vmap(function)(*arguments)
