"""A Python log density with no gradient: its prior, its blobs, and its calls in batches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from srmc.adapters.blobs import BlobCache, name_blobs, split_result
from srmc.adapters.callables import UserFunction, make_traceable, to_scalar
from srmc.errors import InputError
from srmc.runtime.workers import Pool, Workers, require_pool, split_range
from srmc.targets.batch_density import BatchDensity, Values
from srmc.targets.data import Data
from srmc.targets.layout import flatten_with_paths, unflatten_from_paths
from srmc.targets.model import Model
from srmc.targets.model_tracer import ModelTracer
from srmc.targets.numpy_functions import NumpyFunction
from srmc.targets.scipy_distributions import ScipyPrior
from srmc.types import PyTree


class CallOptions(NamedTuple):
    """The arguments of `srmc.from_callable`."""

    function: UserFunction
    prior: ScipyPrior | None
    pool: Pool | int | None
    is_vectorized: bool
    blob_names: Sequence[str] | None

    @classmethod
    def from_arguments(
        cls, function: UserFunction, prior: PyTree, pool: PyTree, vectorized: bool, blobs: PyTree
    ) -> Self:
        pool = int(pool) if isinstance(pool, np.integer) else pool
        require_pool(pool)
        if not isinstance(vectorized, bool):
            raise InputError(f"vectorized must be True or False, got {vectorized!r}.")
        names = [blobs] if isinstance(blobs, str) else blobs
        is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        if not (names is None or (is_list and 0 < len(names) == len(set(names)))):
            raise InputError(f"blobs must be a list of distinct names, got {blobs!r}.")
        return cls(function, None if prior is None else ScipyPrior.from_argument(prior), pool, vectorized, names)

    @property
    def is_special(self) -> bool:
        """Whether any option differs from its default."""
        return self.pool is not None or bool(self.prior or self.is_vectorized or self.blob_names)


class PythonDensity(BatchDensity):
    def __init__(self, options: CallOptions) -> None:
        self.options, self.has_pool = options, options.pool is not None
        functools.update_wrapper(self, options.function, updated=())  # The signature says whether it takes data.

    def __call__(self, x: PyTree, *data: PyTree) -> PyTree:
        return make_traceable(self.options.function, self._compute_value, None)(x, *data)

    def bind(self, tracer: ModelTracer) -> Model:
        prior = self.options.prior
        if prior and prior.marginals.keys() != tracer.init.keys():
            raise InputError(
                f"prior names {', '.join(prior.marginals)}, but the parameters are {', '.join(tracer.init)}."
            )
        for name, marginals in prior.marginals.items() if prior else ():
            shape = tracer.init[name].shape
            if marginals.shape not in ((), shape):
                raise InputError(
                    f"The prior of {name} has shape {marginals.shape}, but its initial value has shape {shape}."
                )
        if tracer.parameters.discrete:  # They need a kernel, which makes one call at a time.
            return tracer.model
        density = _BoundDensity(self.options, tracer)
        return replace(tracer.model, log_density=density, derived=density.build_derived(tracer))

    def _compute_value(self, x: PyTree, *data: PyTree) -> PyTree:
        """For one point, outside a target or within a larger JAX function. Blobs are dropped."""
        function, prior, _, is_vectorized, _ = self.options
        leaves, tree_structure = flatten_with_paths(x)
        values = {name: np.array(leaf)[None] for name, leaf in leaves.items()}
        batch = unflatten_from_paths(tree_structure, values)
        log_prior = prior.compute_log_density(values)[0] if prior else 0.0
        if log_prior == -np.inf:
            return log_prior
        return log_prior + to_scalar(split_result(function(batch if is_vectorized else x, *data))[0])


class _BoundDensity(PythonDensity):
    def __init__(self, options: CallOptions, tracer: ModelTracer) -> None:
        super().__init__(options)
        self._tree_structure, self._shapes = tracer.parameters.tree_structure, tracer.parameters.layout.shapes
        self._workers = Workers(_bind_data(options.function, tracer.data), options.pool)
        self._cache: BlobCache | None = None
        values = {name: value[None].astype(tracer.dtype) for name, value in tracer.init.items()}
        ((value, blobs),) = self._call_function(values, is_local=True)
        if np.isfinite(value) and (blobs or options.blob_names):
            self._cache, self.has_blobs = BlobCache(name_blobs(blobs, options.blob_names), options.blob_names), True
            self._cache.store(_build_keys(values)[0], value, blobs)

    def bind(self, tracer: ModelTracer) -> Model:
        return tracer.model

    def evaluate(self, values: Values, is_local: bool = False) -> np.ndarray:
        cache, count = self._cache, len(next(iter(values.values())))
        keys = _build_keys(values) if cache else []
        is_finite = np.all([np.isfinite(array).reshape(count, -1).all(1) for array in values.values()], 0)
        log_priors = self.options.prior.compute_log_density(values) if self.options.prior else np.zeros(count)
        results, rows = np.where(is_finite, 0, np.nan), []
        for row in np.flatnonzero(is_finite & (log_priors != -np.inf)).tolist():
            if entry := cache and cache.find(keys[row]):
                results[row] = entry[0]
            else:
                rows.append(row)
        selected = {name: array[rows] for name, array in values.items()}
        for row, (value, blobs) in zip(rows, self._call_function(selected, is_local), strict=True):
            if cache:
                cache.store(keys[row], value, blobs)
            elif blobs and np.isfinite(value):
                raise InputError("A function with blobs needs an `init` at which it is finite, and returns them.")
            results[row] = value
        return results + log_priors

    def draw_prior(self, rng: np.random.Generator, count: int) -> Values | None:
        return self.options.prior.draw(rng, count, self._shapes) if self.options.prior else None

    def release_workers(self) -> None:
        self._workers.release()

    def build_derived(self, tracer: ModelTracer) -> UserFunction | None:
        """The model's `derived`, with the blobs."""
        if not (cache := self._cache):
            return tracer.model.derived
        if names := cache.layout.shapes.keys() & self._shapes.keys():
            raise InputError(f"The blob {min(names)!r} is already the name of a parameter.")
        if tracer.model.derived:
            raise InputError("With blobs, pass `derived` to `srmc.sample` rather than to `srmc.Model`.")

        def find_blobs(x: PyTree) -> dict[str, np.ndarray]:
            self.evaluate(values := self._build_batch(x), is_local=True)
            entry = cache.find(_build_keys(values)[0])
            return cache.layout.split(entry[1] if entry else np.full(cache.layout.size, np.nan))

        example = {name: value.astype(tracer.dtype) for name, value in tracer.init.items()}
        return NumpyFunction("blobs", find_blobs, unflatten_from_paths(self._tree_structure, example), tracer.dtype)

    def _compute_value(self, x: PyTree, *data: PyTree) -> float:
        if not (self.options.is_special or self._cache):  # A batch of one would triple the overhead.
            return to_scalar(self._workers.call_locally(x))
        return float(self.evaluate(self._build_batch(x), is_local=True)[0])

    def _build_batch(self, x: PyTree) -> Values:
        leaves = flatten_with_paths(x)[0]
        return {name: np.asarray(leaves[name])[None] for name in self._shapes}

    def _call_function(self, values: Values, is_local: bool) -> list[tuple[float, Sequence[object]]]:
        """Return the log likelihood and the blobs at each point."""
        count, workers, is_vectorized = len(next(iter(values.values()))), self._workers, self.options.is_vectorized
        chunks = split_range(count, 1 if is_local else workers.count)
        parts: Sequence[slice | int] = chunks if is_vectorized else range(count)
        arguments = [
            unflatten_from_paths(self._tree_structure, {name: array[part].copy() for name, array in values.items()})
            for part in parts
        ]
        results = [*map(workers.call_locally, arguments)] if is_local else workers.map(arguments)
        if is_vectorized:
            pairs = zip(results, chunks, strict=True)
            results = [row for result, chunk in pairs for row in _split_rows(result, chunk.stop - chunk.start)]
        return [(to_scalar(value), blobs) for value, blobs in map(split_result, results)]


def wrap_without_gradient(options: CallOptions, reference: PyTree) -> PyTree:
    """Return a density, or a `Model` if there is a prior to supply the initial position and the supports."""
    density = PythonDensity(options)
    if not (prior := options.prior):
        return density
    init = {name: each.compute_median() for name, each in prior.marginals.items()}
    support = {name: each.get_support() for name, each in prior.marginals.items()}
    return Model(density, prior.build_tree(init), support=prior.build_tree(support), reference=reference)


def _bind_data(function: UserFunction, data: Data) -> UserFunction:
    if not data.is_present:
        return function
    return lambda x: function(x, data.rebuild([array.copy()[()] for array in data.traced.values()]))


def _build_keys(values: Values) -> list[bytes]:
    rows = np.concatenate([array.reshape(len(array), -1) for array in values.values()], 1, dtype=float)
    return [row.tobytes() for row in rows]


def _split_rows(result: object, count: int) -> list[object]:
    """A vectorized result is an array, a tuple of it and its blobs, or as in emcee a list with a tuple for each row."""
    if isinstance(result, list) and len(result) == count and all(isinstance(row, float | tuple) for row in result):
        return result
    leaves, tree_structure = flatten_with_paths(result)
    arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
    if not arrays or any(array.shape[:1] != (count,) for array in arrays.values()):
        shapes = ", ".join(str(array.shape) for array in arrays.values()) or repr(result)
        raise InputError(
            f"With vectorized=True the function must return one value for each of {count} points, got {shapes}."
        )
    return [
        unflatten_from_paths(tree_structure, {name: array[row] for name, array in arrays.items()})
        for row in range(count)
    ]
