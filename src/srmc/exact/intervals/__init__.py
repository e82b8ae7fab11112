"""Interval arithmetic on a traced function, with outward rounding."""

from srmc.exact.intervals.interpreter import compute_upper_bound

__all__ = ["compute_upper_bound"]
