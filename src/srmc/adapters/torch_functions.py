"""PyTorch functions and modules as host callbacks, with gradients from autograd."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from srmc.adapters.callables import make_traceable
from srmc.errors import InputError
from srmc.runtime.callbacks import HostCallback
from srmc.targets.layout import map_leaves
from srmc.types import PyTree


def build_log_density(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a log density that JAX can trace and differentiate."""

    def compute_value(*arguments: PyTree) -> PyTree:
        with torch.no_grad():
            return _to_numpy(function(*[map_leaves(_to_tensor, argument) for argument in arguments]))

    def compute_value_and_gradient(*arguments: PyTree) -> tuple[PyTree, PyTree]:
        x, *data = [map_leaves(_to_tensor, argument) for argument in arguments]
        tensors, structure = jax.tree.flatten(x)
        float_tensors = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        with torch.enable_grad():
            result = function(x, *data)
        value = _to_numpy(result)
        if np.size(value) != 1:
            return value, None  # `make_traceable` reports the invalid value.
        gradients = iter(_compute_gradients(result, float_tensors))
        leaves = [_to_numpy(next(gradients)) if tensor.requires_grad else None for tensor in tensors]
        return value, jax.tree.unflatten(structure, leaves)

    return make_traceable(getattr(function, "forward", function), compute_value, compute_value_and_gradient)


def apply_module(name: str, module: torch.nn.Module, x: jax.Array) -> jax.Array:
    """Apply `module` to one traced input. A copy in evaluation mode and in the dtype of `x` runs on batches."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    frozen_module = copy.deepcopy(module).to(getattr(torch, x.dtype.name)).eval().requires_grad_(False)
    device = next((tensor.device for tensor in frozen_module.parameters()), None)

    def to_batch(array: np.ndarray, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(array).reshape(-1, *shape).to(device)

    probe_output = frozen_module(to_batch(np.zeros((2, *x.shape), x.dtype), x.shape))
    if not isinstance(probe_output, torch.Tensor) or probe_output.shape[:1] != (2,):
        raise InputError(f"{name} must return one tensor with the batch along its first axis.")
    input_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    output_type = jax.ShapeDtypeStruct(tuple(probe_output.shape[1:]), x.dtype)

    def forward(inputs: np.ndarray) -> list[np.ndarray]:
        batch_shape = inputs.shape[: inputs.ndim - input_type.ndim]
        return [_to_numpy(frozen_module(to_batch(inputs, input_type.shape))).reshape(batch_shape + output_type.shape)]

    def backward(inputs: np.ndarray, cotangents: np.ndarray) -> list[np.ndarray]:
        with torch.enable_grad():
            batch = to_batch(inputs, input_type.shape).requires_grad_()
            outputs = frozen_module(batch.clone()).reshape(-1, *output_type.shape)
            total = (outputs * to_batch(cotangents, output_type.shape)).sum()
        return [_to_numpy(_compute_gradients(total, [batch])[0]).reshape(inputs.shape)]

    callback = HostCallback(forward, backward)
    call = partial(callback.call, is_batched=True)
    network = jax.custom_vjp(lambda handle, x: call(0, [output_type], handle, x)[0])
    network.defvjp(
        lambda *operands: (network(*operands), operands),
        lambda operands, cotangents: (None, *call(1, [input_type], *operands, cotangents)),
    )
    return network(callback.handle, x)


def _compute_gradients(result: torch.Tensor, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    if not getattr(result, "requires_grad", False):  # For example, a constant -inf outside the support.
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(result, tensors, materialize_grads=True)


def _to_tensor(leaf: object) -> object:
    return torch.from_numpy(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.number) else leaf


def _to_numpy(result: PyTree) -> PyTree:
    return result.numpy(force=True) if isinstance(result, torch.Tensor) else result
