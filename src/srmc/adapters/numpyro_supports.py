"""The support and the initial value of a latent NumPyro site."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from srmc.adapters.numpyro_sites import Site, get_base_constraint, unwrap_distribution
from srmc.errors import InputError
from srmc.targets import supports


def compute_initial_value(site: Site) -> jax.Array:
    """Return the image of 0 in unconstrained space, around which NumPyro also initializes, or the lowest integer."""
    name = site["name"]
    constraint = site["fn"].support
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    family = type(unwrap_distribution(site)[-1]).__name__
    if family == "Delta":
        raise InputError(f"{name} has a Delta distribution. Record it with `numpyro.deterministic` instead.")
    base_constraint = get_base_constraint(constraint)
    if _is_integer_range(base_constraint):
        return jnp.broadcast_to(jnp.asarray(getattr(base_constraint, "lower_bound", 0), int), shape)
    if constraint.is_discrete:
        raise InputError(
            f"The latent site {name} is {family}, but each entry of a discrete latent site must range over "
            "consecutive integers. Observe it, or marginalize it."
        )
    try:
        transform = dist.biject_to(constraint)
    except NotImplementedError:
        raise InputError(
            f"NumPyro has no bijection to the support of {name}, {constraint}. Use `handlers.reparam`."
        ) from None
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def convert_constraint(constraint: constraints.Constraint) -> supports.Support:
    base = get_base_constraint(constraint)
    low = getattr(base, "lower_bound", -np.inf)
    high = getattr(base, "upper_bound", np.inf)
    if isinstance(base, type(constraints.boolean)):
        return supports.build_integer_support(0, 1)
    if _is_integer_range(base):
        return supports.build_integer_support(low, high)
    if isinstance(base, type(constraints.circular)):
        return supports.periodic(low, high)
    if isinstance(
        base, constraints.interval | constraints.greater_than | constraints.less_than | type(constraints.real)
    ):
        return supports.interval(low, high)
    return supports.as_support(constraint)  # type: ignore[return-value]


def _is_integer_range(constraint: constraints.Constraint) -> bool:
    return isinstance(
        constraint, constraints.integer_interval | constraints.integer_greater_than | type(constraints.boolean)
    )
