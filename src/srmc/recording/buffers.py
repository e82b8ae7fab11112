"""Buffers of bounded size.

Appending returns a new buffer that shares the preallocated array. It writes only beyond the filled part, so the earlier
buffer stays valid. Use `copy` before appending to one buffer twice.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np


@dataclass(frozen=True)
class ThinnedBuffer:
    """Keeps every `stride`-th step, and doubles the stride whenever it would exceed `max_length`.

    Its content depends only on the steps appended, and not on the chunks that they came in.
    """

    array: np.ndarray  # (column, chain, capacity)
    stride: int = 1
    max_length: int | None = None
    step_count: int = 0

    @property
    def filled(self) -> np.ndarray:
        return self.array[..., : self.step_count // self.stride]

    def compute_length(self, step_count: int) -> int:
        """The capacity that this many steps need."""
        return min(step_count // self.stride, self.max_length or step_count)

    def copy(self) -> Self:
        return replace(self, array=self.filled.copy())

    def reserve(self, step_count: int) -> Self:
        """Allocate for this many steps in total."""
        capacity = self.compute_length(step_count)
        return self._reallocate(self.filled, capacity, self.stride) if capacity > self.array.shape[2] else self

    def append(self, chunk: np.ndarray, columns: np.ndarray | slice = slice(None)) -> Self:
        buffer, step_count = self, self.step_count + chunk.shape[2]
        while self.max_length and step_count // buffer.stride > self.max_length:
            buffer = buffer._reallocate(buffer.filled[..., 1::2], self.array.shape[2], 2 * buffer.stride)
        kept = chunk[..., (-self.step_count - 1) % buffer.stride :: buffer.stride][columns]
        start = self.step_count // buffer.stride
        buffer.array[..., start : start + kept.shape[2]] = kept
        return replace(buffer, step_count=step_count)

    def _reallocate(self, content: np.ndarray, capacity: int, stride: int) -> Self:
        array = np.empty((*self.array.shape[:2], capacity), self.array.dtype)
        array[..., : content.shape[2]] = content
        return replace(self, array=array, stride=stride)


class RunningSums(NamedTuple):
    """Cumulative sums at evenly spaced steps, whose differences are batch sums."""

    buffer: ThinnedBuffer
    total: np.ndarray  # (column, chain)

    @classmethod
    def create(cls, column_count: int, chain_count: int, max_batch_count: int) -> Self:
        buffer = ThinnedBuffer(np.empty((column_count, chain_count, 0)), max_length=max_batch_count)
        return cls(buffer, np.zeros((column_count, chain_count)))

    @np.errstate(all="ignore")
    def append(self, chunk: np.ndarray) -> Self:
        """`chunk` is overwritten."""
        # Summing strictly in order gives bit-identical results for any chunk boundaries.
        chunk[..., 0] += self.total
        return self._replace(buffer=self.buffer.append(np.cumsum(chunk, 2, out=chunk)), total=chunk[..., -1].copy())

    @np.errstate(all="ignore")
    def compute_batch_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums (column, chain, batch) and the steps in each batch. The last batch takes the remainder."""
        cumulative = self.buffer.filled.copy()
        cumulative[..., -1] = self.total
        sizes = np.full(cumulative.shape[2], self.buffer.stride)
        sizes[-1] += self.buffer.step_count - sizes.sum()
        return np.diff(cumulative, prepend=0), sizes
