"""The gradient of a log density, in the mode of differentiation that its graph supports."""

from collections.abc import Callable

import jax

from srmc.errors import InputError
from srmc.tracing.traced_function import HashableJaxpr, TracedFunction


def compute_value_and_score(
    log_density: Callable[[jax.Array], jax.Array], position: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the log density and its gradient, in reverse mode if possible."""
    try:
        return jax.value_and_grad(log_density)(position)
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        if HashableJaxpr(jax.make_jaxpr(log_density)(position).jaxpr).uses_primitive("while"):
            # A `while_loop` has no reverse-mode derivative.
            return log_density(position), jax.jacfwd(log_density)(position)
        raise InputError(f"JAX cannot differentiate the log density: {error}") from error


@jax.custom_jvp
def call_with_score(log_density: TracedFunction, position: jax.Array) -> jax.Array:
    """Call `log_density` so that either mode can differentiate it with respect to `position`."""
    return log_density(position)


@call_with_score.defjvp
def _differentiate(primals: tuple[TracedFunction, jax.Array], tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value, score = compute_value_and_score(*primals)
    return value, (score * tangents[1]).sum()
