"""Call a user's network on one point, and validate its inputs and outputs. The constants are empirical."""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.errors import InputError
from srmc.gan.batching import BatchedFunction
from srmc.tracing.user_functions import accepts_argument_count, call_user_function

PROBE_COUNT = 64  # Points at which a network's outputs are checked.
PROBE_SCALES = (1, 3, -3, 30, -30)  # Multiples of those points. Far from the data, a logit leaves [0, 1].

Network = Callable[..., ArrayLike]  # A JAX function of one point, or a `torch.nn.Module`.


def call_network(name: str, network: Network, point: jax.Array) -> jax.Array:
    if "torch" in sys.modules and isinstance(network, sys.modules["torch"].nn.Module):
        from srmc.adapters.torch_functions import apply_module

        return apply_module(name, network, point)
    try:
        result = call_user_function(name, network, point)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        advice = "Its input has no batch axis. Wrap a network that needs one as `lambda x: network(x[None])[0]`."
        if point.dtype == np.float64 and "float32" in str(error):
            advice = 'For float32 weights, pass `dtype="float32"` to `srmc.sample`, and leave JAX\'s 64-bit mode off.'
        raise InputError(f"{name} failed on one point of shape {point.shape}: {error}\n{advice}") from error
    if not isinstance(result, jax.Array | np.ndarray | np.number | int | float) or jnp.iscomplexobj(result):
        raise InputError(f"{name} must return one real array, got {result!r}.")
    return jnp.asarray(result)


def call_scalar_network(name: str, network: Network, point: jax.Array) -> jax.Array:
    result = call_network(name, network, point)
    if result.size != 1:
        raise InputError(f"{name} must return a scalar for one sample, got shape {result.shape}.")
    return result.reshape(()).astype(jnp.result_type(float))


def require_network(name: str, network: object) -> None:
    if not callable(network) or not accepts_argument_count(network, 1):
        raise InputError(f"{name} must be a function of one point, with its weights bound, got {network!r}.")


def validate_samples(name: str, value: ArrayLike) -> np.ndarray:
    """Return a data set as a finite array, with samples along the first axis."""
    try:
        samples = np.asarray(value)
    except ValueError:
        samples = np.asarray(None)
    if samples.dtype.kind not in "biuf" or samples.ndim == 0 or not samples.size:
        raise InputError(f"{name} must be an array of real numbers, with at least one sample along its first axis.")
    if not np.isfinite([samples.min(), samples.max()]).all():
        raise InputError(f"{name} contains NaN or infinite values. Remove those samples.")
    return samples


def validate_logits(logits: np.ndarray) -> np.ndarray:
    """Return `logits` as float64. A logit of -inf excludes a sample, while NaN and +inf raise `InputError`."""
    is_valid = logits < np.inf
    if not is_valid.all():
        raise InputError(
            f"logit returned {logits[~is_valid][0]}. If it is computed from a probability, which can round to 1, "
            "pass the discriminator's output before its sigmoid instead."
        )
    return logits.astype(float)


def require_logit_range(name: str, compute_scores: BatchedFunction, samples: np.ndarray) -> None:
    """Raise `InputError` if the scores look like probabilities. As logits, they would limit weight ratios to e."""
    probes = samples[:PROBE_COUNT].astype(compute_scores.dtype)
    scores = compute_scores(np.concatenate([scale * probes for scale in PROBE_SCALES]))
    scores = scores[~np.isnan(scores)]
    if len(scores) and 0 <= scores.min() < scores.max() <= 1:
        raise InputError(
            f"{name} returns only values between 0 and 1, which appear to be probabilities. Pass the discriminator's "
            "output before its sigmoid, which is log(p / (1 - p)). If the values are logits, subtract 1 from "
            "them: a constant offset does not change the target."
        )
