"""Assign a kernel to each parameter."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from srmc.engine.executor import Executor
from srmc.errors import InputError
from srmc.kernels import DiscreteMALA, Gibbs, Kernel
from srmc.kernels.discrete import DiscreteKernel
from srmc.kernels.discrete.counts import CountGibbs
from srmc.modes.relabeling import relabel_one_hot
from srmc.runtime.batching import map_in_batches
from srmc.targets.conditionals import check_conditionals
from srmc.targets.layout import has_path_prefix
from srmc.targets.supports import MAX_CATEGORY_COUNT
from srmc.targets.target import Target, compute_relaxed_gradient

MAX_GIBBS_EVALUATION_COUNT = 256  # Per sweep. Empirical: beyond it, an informative gradient is faster.
PROBE_COUNT = 32


class KernelAssignment(NamedTuple):
    """None selects the default."""

    continuous: Kernel | None
    discrete: dict[str, DiscreteKernel | None]


def assign_kernels(target: Target, requested: Kernel | Mapping[str, Kernel] | None) -> KernelAssignment:
    discrete, names = target.parameters.discrete, list(target.parameters.layout.shapes)
    if not isinstance(requested, Mapping):
        compatible = [name for name in names if (name in discrete) == isinstance(requested, DiscreteKernel)]
        requested = {} if requested is None else dict.fromkeys(compatible or names, requested)
    continuous_kernels: dict[str, Kernel] = {}
    discrete_kernels: dict[str, DiscreteKernel | None] = dict.fromkeys(discrete)
    for prefix, kernel in requested.items():
        if not (matches := [name for name in names if has_path_prefix(name, prefix)]):
            raise InputError(f"kernel names {prefix!r}, but the parameters are {', '.join(names)}.")
        for name in matches:
            if not isinstance(kernel, Kernel) or (name in discrete) != isinstance(kernel, DiscreteKernel):
                example = "discrete kernel such as srmc.Gibbs()" if name in discrete else "kernel such as srmc.NUTS()"
                raise InputError(f"Given its support, {name} needs a {example}, not {kernel!r}.")
            if isinstance(kernel, DiscreteKernel):
                discrete_kernels[name] = kernel
            else:
                continuous_kernels[name] = kernel
    for name, support in target.parameters.counts.items():
        kernel = discrete_kernels[name] or Gibbs()
        if type(kernel) is not Gibbs or kernel.has_declared_conditionals:
            raise InputError(f"{kernel!r} takes at most {MAX_CATEGORY_COUNT:,} values, and {name} has more. Omit it.")
        discrete_kernels[name] = CountGibbs(max_value=support.level_count - 1)
    first = next(iter(continuous_kernels.values()), None)
    if any(kernel != first or vars(kernel) != vars(first) for kernel in continuous_kernels.values()):
        raise InputError("The continuous parameters are updated together, so they need the same kernel.")
    if first and first.uses_gradient and not target.backend.has_gradient:
        raise InputError(f"{type(first).__name__} needs a gradient. Give `srmc.from_callable` one, or omit `kernel`.")
    return KernelAssignment(first, discrete_kernels)


def choose_discrete_kernel(
    executor: Executor, name: str, requested: DiscreteKernel | None, position: np.ndarray, rng: np.random.Generator
) -> DiscreteKernel:
    """Check the conditionals that the user has declared, or choose the default kernel."""
    target, kernel = executor.get_target(), requested or Gibbs()
    conditionals = executor.get_conditionals(name, kernel)
    if kernel.has_declared_conditionals:
        check_conditionals(target, name, jax.device_get(conditionals), position, rng)
    elif requested is None and conditionals is None and _should_use_gradient_proposal(target, name, position, rng):
        return DiscreteMALA()
    return kernel


def _should_use_gradient_proposal(target: Target, name: str, position: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether a Gibbs sweep is expensive, and the gradient predicts the effect of changing one variable."""
    support, layout = target.parameters.discrete[name], target.parameters.flat_layout
    parameter_slice, (_, count) = layout.slices[name], layout.shapes[name]
    if not support.is_relaxed or count * (support.level_count - 1) <= MAX_GIBBS_EVALUATION_COUNT or count < PROBE_COUNT:
        return False
    probes = np.tile(position, (PROBE_COUNT + 1, 1))
    for probe, index in zip(probes[1:], rng.choice(count, PROBE_COUNT, replace=False), strict=True):
        column = probe[parameter_slice].reshape(layout.shapes[name])[:, index : index + 1]
        column[:] = relabel_one_hot(column)
    try:
        gradient = map_in_batches(compute_relaxed_gradient, target.log_density, position[None].astype(target.dtype))[0]
    except InputError:
        return False
    log_densities = target.evaluate(probes)[0]
    with np.errstate(invalid="ignore"):
        changes = log_densities[1:] - log_densities[0]
        errors = changes - (probes[1:] - position)[:, parameter_slice] @ gradient[parameter_slice]
        return bool(np.abs(errors).mean() < min(1, np.abs(changes).mean() / 2))
