"""Recognizes the model and the kernels of a stored run.

The digests of their traced graphs decide where they can. They cannot for a Python callback, for a file that has none,
or after an upgrade of a library, which may change the graph of an unchanged model. Then the functions must reproduce
the stored draws, and the log density at probe positions around them.
"""

import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from srmc.engine.state import ChainPosition, SamplerState
from srmc.kernels import Density, Kernel
from srmc.kernels.base import is_built_in
from srmc.kernels.discrete import DiscreteDensity
from srmc.recording.trace import Trace
from srmc.runtime.batching import map_in_batches
from srmc.runtime.compilation import hash_own_source
from srmc.runtime.devices import is_on_cpu
from srmc.runtime.dtypes import use_dtype
from srmc.storage.reproduction import compute_bound_allowance, find_mismatches, reproduces_draws
from srmc.targets import Target
from srmc.targets.layout import Layout
from srmc.targets.reparameterization import apply_transform
from srmc.targets.schema import VariableSchema
from srmc.tracing.digest import Digest
from srmc.tracing.fingerprint import hash_array
from srmc.tracing.traced_function import TracedFunction, trace_function
from srmc.types import PyTree

# These are part of the format: a file's probe values are compared at positions that they generate.
WIDE_PROBE_COUNT, MAX_WIDE_PROBE_SCALE = 256, 3
PROBE_BATCH_MAX_ELEMENTS = 2**21
PROBE_SCALES, PROBE_CHAIN_COUNT = (1, 3, -3), 4  # Of the chains' whitened positions.
PROBE_MAX_ELEMENTS = 2**14  # Beyond this, only the first chain gives probes.
_MODEL_DIFFERENCE = "model: its log density, reference, transform, derived or tracked quantities differ"


@dataclass(frozen=True)
class TargetFingerprint:
    init: dict[str, np.ndarray]  # `load` rebuilds the target with it.
    data_digest: str
    probe_positions: np.ndarray
    probe_values: np.ndarray
    model_digest: str | None = None  # Files of format 1 lack this field and the following ones.
    kernel_digest: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # Of the libraries that were imported.
    wide_probe_moments: np.ndarray | None = None  # The mean and sd of the draws, which give the wide probes.
    wide_probe_values: np.ndarray | None = None  # The log density there.

    @classmethod
    def compute(cls, target: Target, sampler: SamplerState, trace: Trace) -> Self:
        target = apply_transform(target, sampler.transform)
        probes, moments, wide_values = _select_probes(target, sampler), None, None
        if target.schema.dimension and trace.has_examined_records:
            positions = sampler.preconditioner.unwhiten(trace.get_examined_records().get_vectors("position"))
            # A callback may raise at positions that the chains never reached, which must not prevent saving.
            with suppress(Exception), np.errstate(all="ignore"):
                moments = np.array([positions.mean((0, 1)), positions.std((0, 1))])
                wide_values = _evaluate_wide_probes(target, moments, probes[0])
        digests = _compute_model_digest(target).value.hex(), _compute_kernel_digest(target, sampler)
        values = _evaluate_probes(target, probes)
        return cls(
            target.init, _compute_data_digest(target), probes, values, *digests, _get_versions(), moments, wide_values
        )

    def find_model_difference(self, target: Target, sampler: SamplerState, trace: Trace) -> str | None:
        """Return the end of a sentence that begins "made with another", or None if `target` is that of the run."""
        if _get_layouts(trace.schema) != _get_layouts(target.schema):
            return "model: the names or shapes of its parameters, derived or tracked quantities differ"
        target = apply_transform(target, sampler.transform)
        if (values := _evaluate_probes(target, self.probe_positions)).shape != self.probe_values.shape:
            return "value of `tempering`"
        if _compute_data_digest(target) != self.data_digest:
            return "data set"
        digest = _compute_model_digest(target)
        is_equal = digest.value.hex() == self.model_digest
        if not is_equal and self._has_same_versions():
            return _MODEL_DIFFERENCE
        allowance = compute_bound_allowance(target, self.probe_positions, self.probe_values)
        if find_mismatches(values, self.probe_values, target.dtype, allowance).any():
            return _MODEL_DIFFERENCE
        if is_equal and digest.is_complete:
            return None
        is_reproduced = self._matches_wide_probes(target) and reproduces_draws(target, sampler.preconditioner, trace)
        return None if is_reproduced else _MODEL_DIFFERENCE

    def find_kernel_difference(self, target: Target, sampler: SamplerState) -> str | None:
        """`sampler` must have the user's kernels, and `target` its transform."""
        if self._has_same_versions() and _compute_kernel_digest(target, sampler) != self.kernel_digest:
            return "value of `kernel`: its code, metric or conditionals differ"
        return None

    def has_init(self, target: Target) -> bool:
        return all(np.array_equal(self.init.get(name, ()), value) for name, value in target.init.items())

    def _has_same_versions(self) -> bool:
        current = _get_versions()
        return bool(self.versions) and all(current.get(name, old) == old for name, old in self.versions.items())

    def _matches_wide_probes(self, target: Target) -> bool:
        if self.wide_probe_moments is None or self.wide_probe_values is None:
            return True
        values = _evaluate_wide_probes(target, self.wide_probe_moments, self.probe_positions[0])
        return not find_mismatches(values, self.wide_probe_values, target.dtype).any()


def _select_probes(target: Target, sampler: SamplerState) -> np.ndarray:
    element_count = len(PROBE_SCALES) * PROBE_CHAIN_COUNT * len(target.initial_position)
    count = PROBE_CHAIN_COUNT if element_count <= PROBE_MAX_ELEMENTS else 1
    current = ChainPosition.from_states(sampler.chains.continuous, sampler.chains.discrete)
    z, one_hot_arrays = jax.tree.map(lambda leaf: leaf[:count], current)
    positions = [ChainPosition(scale * z, one_hot_arrays) for scale in (PROBE_SCALES if z.size else (1,))]
    if one_hot_arrays:  # Shifting the variables by one gives states that the chains may never visit.
        positions.append(ChainPosition(z, [np.roll(one_hot, 1, 2) for one_hot in one_hot_arrays]))
    return np.concatenate([sampler.get_flat_positions(position) for position in positions])


def _evaluate_probes(target: Target, probes: np.ndarray) -> np.ndarray:
    columns = [*target.evaluate(probes), target.evaluate_outputs(probes)]
    if target.reference:
        columns.append(
            map_in_batches(TracedFunction.__call__, target.reference.declared_log_prob, probes.astype(target.dtype))
        )
    return np.column_stack(columns)


def _evaluate_wide_probes(target: Target, moments: np.ndarray, template: np.ndarray) -> np.ndarray:
    """The log density at normal points that are wider than the draws, with the discrete part of `template`."""
    (mean, sd), values = moments, []
    generator = np.random.RandomState(0)  # NumPy never changes this stream.
    batch_count = min(1 + WIDE_PROBE_COUNT * len(template) // PROBE_BATCH_MAX_ELEMENTS, WIDE_PROBE_COUNT)
    for scales in np.array_split(np.linspace(1, MAX_WIDE_PROBE_SCALE, WIDE_PROBE_COUNT), batch_count):
        positions = np.tile(template, (len(scales), 1))
        positions[:, : len(mean)] = mean + scales[:, None] * sd * generator.standard_normal((len(scales), len(mean)))
        values.append(target.evaluate(positions)[0])
    return np.concatenate(values)


def _get_layouts(schema: VariableSchema) -> tuple[Layout, ...]:
    return schema.unconstrained_layout, schema.discrete_layout, schema.output_layout, schema.tracked_layout


def _get_versions() -> dict[str, str]:
    """Any library may contribute operations or constants to a graph, and so may the kind of device."""
    packages = {name: module for name, module in sys.modules.copy().items() if "." not in name and name[:1] != "_"}
    versions = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in packages.items()}
    versions["srmc"] = hash_own_source()
    versions["<device>"] = "cpu" if is_on_cpu() else jax.default_backend()
    return {name: str(version) for name, version in versions.items() if isinstance(version, str)}


def _compute_data_digest(target: Target) -> str:
    if target.program:
        return target.program.data_digest
    digest = hashlib.sha256()
    for name, array in sorted(target.data.traced.items()):
        digest.update(repr((name, array.shape, array.dtype.str)).encode())
        digest.update(np.ascontiguousarray(array).data)
    scalars = {name: leaf for name, leaf in target.data.static.items() if isinstance(leaf, int | str | np.integer)}
    digest.update(repr(sorted((name, str(leaf)) for name, leaf in scalars.items())).encode())
    return digest.hexdigest()


def _compute_model_digest(target: Target) -> Digest:
    reference = target.reference and (target.reference.declared_log_prob, target.reference.declared_draw)
    return _hash_tree((target.log_density, target.compute_outputs, reference))


def _compute_kernel_digest(target: Target, sampler: SamplerState) -> str:
    """Of the user's code among the kernels. The settings of the built-in ones are stored as they are."""
    with use_dtype(target.dtype):
        parts = [prepared := jax.device_put(sampler.kernel.prepare(target))]
        # A kernel that cannot be traced without its real density is recognized by its repr alone.
        with suppress(Exception):
            if not is_built_in(sampler.kernel):
                parts.append(_trace_kernel(sampler.kernel, target, (target.schema.dimension,), prepared))
            for name, kernel, *_ in sampler.blocks:
                if kernel.has_declared_conditionals:
                    parts.append(kernel.get_conditionals(target, name))
                if not is_built_in(kernel):
                    parts.append(_trace_kernel(kernel, target, target.parameters.discrete_layout.shapes[name], None))
    return _hash_tree(parts).value.hex()


def _trace_kernel(kernel: Kernel, target: Target, shape: tuple[int, ...], prepared: PyTree) -> TracedFunction:
    """Trace `init`, `step` and `tune` on a placeholder density, since the target has a digest of its own."""

    def compute_log_density(position: jax.Array) -> jax.Array:
        return jnp.sum(jnp.sin(position))

    def take_step(_: list[jax.Array], arguments: tuple[jax.Array, ...]) -> list[jax.Array]:
        position, key_data, (rate, target_accept), discrete_part = arguments
        density: PyTree = Density(
            jax.value_and_grad(compute_log_density),
            prepared=prepared,
            get_flat_position=lambda position: jnp.concatenate([position, discrete_part]),
        )
        state = jax.tree.map(jnp.asarray, kernel.init(density.at(position)))
        density = density if len(shape) == 1 else DiscreteDensity(compute_log_density)
        state, info = kernel.step(jax.random.wrap_key_data(key_data, impl="philox4x32"), state, density)
        return jax.tree.leaves((state, info, kernel.tune(state, info, rate, target_accept)))

    discrete_size = len(target.initial_position) - target.schema.dimension
    position, tuning, discrete_part = (np.zeros(size, target.dtype) for size in (shape, 2, discrete_size))
    return trace_function(take_step, [], (position, np.zeros(2, np.uint32), tuning, discrete_part))


def _hash_tree(tree: PyTree) -> Digest:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TracedFunction))
    digests = [leaf.compute_digest() if isinstance(leaf, TracedFunction) else _hash_rounded(leaf) for leaf in leaves]
    value = hashlib.sha256(b"".join(digest.value for digest in digests)).digest()
    return Digest(value, all(digest.is_complete for digest in digests))


@np.errstate(over="ignore")
def _hash_rounded(array: PyTree) -> Digest:
    """The last bits of a computed array, such as the factor of a constant metric, depend on the processor."""
    return Digest(hash_array(np.asarray(array).astype(np.float32)), True)
