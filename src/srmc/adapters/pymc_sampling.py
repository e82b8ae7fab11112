"""PyTensor graphs, sampled by PyMC's forward samplers."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.random import Generator
from pymc.distributions.truncated import TruncatedRV
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import find_rng_nodes
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor import TensorVariable

from srmc.adapters.pymc_graphs import Snapshot, freeze_graphs
from srmc.runtime.threads import parallel_map

Function = Any  # PyTensor's compiled function, whose module differs between its versions.
CHUNK_COUNT, MIN_PARALLEL_ELEMENT_COUNT = 2, 2**23  # Empirical: each further chunk links the function again.
# Bounds are clipped to (largest float) ** this. Any exponent below 1/2 keeps their squares finite.
STUDENT_T_BOUND_EXPONENT = 0.4


@node_rewriter([TruncatedRV])
def _clip_student_t_bounds(graph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    """Clip the bounds. PyMC samples a truncated Student t by its CDF, which is NaN wherever t**2 is not finite."""
    if not isinstance(node.op.base_rv_op, pm.StudentT):
        return None
    bounds = []
    for bound in cast(list[TensorVariable], node.inputs[-2:]):
        limit = np.finfo(bound.dtype).max ** STUDENT_T_BOUND_EXPONENT if bound.dtype.startswith("float") else None
        bounds.append(bound if limit is None else pt.clip(bound, -limit, limit).astype(bound.dtype))
    return node.op.make_node(*node.inputs[:-2], *bounds).outputs


class ForwardSampler:
    """Samples in NumPy. PyTensor's JAX samplers cover fewer distributions, and its Categorical has incorrect logits."""

    def __init__(
        self, inputs: dict[str, TensorVariable], outputs: dict[str, TensorVariable], snapshot: Snapshot
    ) -> None:
        graph = FunctionGraph(outputs=freeze_graphs(list(outputs.values()), snapshot), copy_inputs=False)
        in2out(_clip_student_t_bounds, ignore_newtrees=True).rewrite(graph)
        self.inputs = inputs
        self.names = list(outputs)
        self.outputs = graph.outputs
        self.generators = find_rng_nodes(self.outputs)
        self.lock = threading.Lock()

    @cached_property
    def compiled_function(self) -> Function:
        return compile_graph([*self.inputs.values()], self.outputs, on_unused_input="ignore")

    def draw_rows(self, rows: Mapping[str, np.ndarray], count: int, rng: Generator) -> dict[str, np.ndarray]:
        """Sample once for each of the `count` rows of the inputs."""
        columns = [np.asarray(rows[name], variable.dtype) for name, variable in self.inputs.items()]

        def draw_chunk(function: Function, generators: list[SharedVariable], indices: range, rng: Generator) -> None:
            for generator, child_rng in zip(generators, rng.spawn(len(generators)), strict=True):
                generator.set_value(child_rng, borrow=True)
            for index in indices:
                values = function(*(column[index, ...] for column in columns))
                if not results:
                    results.extend(np.empty((count, *np.shape(value)), value.dtype) for value in values)
                for result, value in zip(results, values, strict=True):
                    result[index] = value

        results: list[np.ndarray] = []
        with self.lock:
            draw_chunk(self.compiled_function, self.generators, range(1), rng)
            # NumPy's generators release the GIL. The chunks do not depend on the cores, so neither do the draws.
            chunk_count = CHUNK_COUNT if sum(result.size for result in results) > MIN_PARALLEL_ELEMENT_COUNT else 1
            samplers = [(self.compiled_function, self.generators), *map(self._copy_function, range(1, chunk_count))]
            chunks = [range(1 + offset, count, chunk_count) for offset in range(chunk_count)]
            tasks = [*zip(samplers, chunks, rng.spawn(chunk_count), strict=True)]
            parallel_map(lambda task: draw_chunk(*task[0], *task[1:]), tasks)
        return dict(zip(self.names, results, strict=True))

    def _copy_function(self, seed: int) -> tuple[Function, list[SharedVariable]]:
        generators = [pytensor.shared(np.random.default_rng(seed)) for _ in self.generators]
        return self.compiled_function.copy(swap=dict(zip(self.generators, generators, strict=True))), generators
