"""What the implementation of a log density permits."""

from typing import NamedTuple, Self

from srmc.tracing.traced_function import TracedFunction


class DensityBackend(NamedTuple):
    has_gradient: bool = True  # If not, every score is 0.
    runs_on_host: bool = False  # The compiled loop calls out of XLA, to code that may raise an exception.
    is_thread_safe: bool = True  # Batches of chains may evaluate the density concurrently.

    @classmethod
    def from_function(cls, log_density: TracedFunction) -> Self:
        callbacks, calls = log_density.graph.host_callbacks, log_density.graph.native_calls
        has_gradient = all(callback.has_gradient for callback in callbacks) and all(call.has_gradient for call in calls)
        # Python runs one call at a time, and no call may follow one that has raised.
        is_thread_safe = not callbacks and all(call.is_thread_safe for call in calls)
        return cls(has_gradient, bool(callbacks or calls), is_thread_safe)
