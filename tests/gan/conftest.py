import jax.numpy as jnp
import numpy as np
import pytest

from srmc import gan


@pytest.fixture(scope="session")
def gaussian_target():
    """N(0, 1) reweighted into N(1, 1/4)."""
    return gan.latent_target(lambda z: z, lambda x: jnp.log(2) - 1.5 * x**2 + 4 * x - 2, latent_shape=())


@pytest.fixture(scope="session")
def build_piecewise_target():
    """The targets share compiled programs. Each logit interpolates six knots, and is -inf below `min_x`."""

    def build_target(knots, values, min_x=-100):
        table = np.array([knots, values, [min_x] * 6], np.float32)

        def compute_logit(x):
            knots, values, min_xs = jnp.asarray(table, x.dtype)
            return jnp.where(x > min_xs[0], jnp.interp(x, knots, values), -jnp.inf)

        return gan.latent_target(lambda z: z, compute_logit, ())

    return build_target


@pytest.fixture(scope="session")
def bimodal_target(build_piecewise_target):
    """Narrow, nonsmooth, well-separated modes at -1 and 1. The upper one has three quarters of the mass."""
    lower_mode_logits = np.array([-80, 0, -20])
    return build_piecewise_target(
        [-5, -1, -1e-3, 1e-3, 1, 5], np.r_[lower_mode_logits, lower_mode_logits[::-1] + np.log(3)]
    )
