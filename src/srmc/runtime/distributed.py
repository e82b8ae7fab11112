"""Collective operations of a `jax.distributed` job. Every process must make the same calls in the same order."""

from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

# Each message length compiles a program, so messages are padded to a few lengths. Both values are empirical.
MIN_MESSAGE_BYTES = 64
MESSAGE_SIZE_STEP_COUNT = 16  # A length is a multiple of the next power of 2 divided by this.
SEED_BYTES = 64  # Four times the entropy pool of NumPy's `SeedSequence`.


class LostProcess(RuntimeError):
    """Another process of the job has stopped."""


def all_gather(arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Return each array stacked over the processes along a new first axis. Shapes must match across processes."""
    local_arrays = [np.asarray(array) for array in arrays]
    if jax.process_count() == 1:
        return [array[None] for array in local_arrays]
    from jax.experimental.multihost_utils import process_allgather

    end_offsets = np.cumsum([array.nbytes for array in local_arrays])
    byte_count = int(end_offsets[-1])
    alignment = max(MIN_MESSAGE_BYTES, 2 ** byte_count.bit_length() // MESSAGE_SIZE_STEP_COUNT)
    padding = bytes(-byte_count % alignment)
    message = np.frombuffer(b"".join([*(array.tobytes() for array in local_arrays), padding]), np.uint8)
    try:
        messages = process_allgather(message)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        raise LostProcess(
            "Another process of this job has stopped. Restart all processes: with `checkpoint=`, the same call resumes."
        ) from error
    parts = np.split(messages, end_offsets, 1)
    return [
        part.copy().view(array.dtype).reshape(len(messages), *array.shape)
        for array, part in zip(local_arrays, parts, strict=False)
    ]


def any_process(*flags: bool) -> list[bool]:
    """Return whether each flag is true on any process, so that all processes take the same branch."""
    return [bool(gathered.any()) for gathered in all_gather(flags)]


def broadcast_seed(seed: int | None) -> np.random.SeedSequence:
    """Return the seed sequence of process 0."""
    seed_sequence = np.random.SeedSequence(seed)
    if jax.process_count() == 1:
        return seed_sequence
    entropy = cast(int, seed_sequence.entropy) % 2 ** (8 * SEED_BYTES)
    (gathered,) = all_gather([np.frombuffer(entropy.to_bytes(SEED_BYTES), np.uint8)])
    return np.random.SeedSequence(int.from_bytes(gathered[0].tobytes()))
