"""The device on which JAX computes, and the settings that depend on it."""

from contextlib import AbstractContextManager, nullcontext

import jax


def get_default_device() -> jax.Device | str | None:
    """Return the user's `jax.default_device`, if any. Threads do not inherit it."""
    return jax.default_device.value


def is_on_cpu() -> bool:
    """Return whether the default device is a CPU, which runs chains sequentially. An accelerator vectorizes them."""
    device = get_default_device() or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def use_cpu(is_required: bool) -> AbstractContextManager[None]:
    """Return a context with a CPU as the default device, if `is_required`."""
    return jax.default_device(jax.local_devices(backend="cpu")[0]) if is_required and not is_on_cpu() else nullcontext()


def use_highest_matmul_precision() -> AbstractContextManager[None]:
    """Return a context for tracing. By default a GPU rounds the operands of a float32 matmul to three digits."""
    is_needed = not is_on_cpu() and jax.default_matmul_precision.value is None
    return jax.default_matmul_precision("highest") if is_needed else nullcontext()
