"""A small energy model of grayscale images, trained by denoising score matching (Vincent 2011)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

NOISE_SD = 0.25  # The model is of the images plus Gaussian noise of this standard deviation.
HIDDEN_SIZE = 128
BATCH_SIZE = 128


def log_density(x, layers):
    """A network with a bounded gradient, plus a Gaussian term that makes the density proper."""
    hidden = x
    for weights, bias in layers[:-1]:
        hidden = jax.nn.silu(weights @ hidden + bias)
    return (layers[-1] @ hidden - 0.5 * x @ x) / NOISE_SD**2


@jax.jit
def denoise_images(images, layers):
    """Return the conditional mean of the clean images, by Tweedie's formula. `images` is shaped (image, pixel)."""
    scores = jax.vmap(jax.grad(log_density), (0, None))(images, layers)
    return images + NOISE_SD**2 * scores


def train_network(images, step_count):
    rng = np.random.default_rng(0)
    hidden_layers = [
        (rng.normal(0, input_size**-0.5, (HIDDEN_SIZE, input_size)), np.zeros(HIDDEN_SIZE))
        for input_size in (images.shape[1], HIDDEN_SIZE)
    ]
    output_weights = rng.normal(0, HIDDEN_SIZE**-0.5, HIDDEN_SIZE)
    layers = jax.tree.map(np.float32, [*hidden_layers, output_weights])
    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, step_count))

    def compute_loss(layers, batch, noise):
        return jnp.mean((denoise_images(batch + NOISE_SD * noise, layers) - batch) ** 2)

    @jax.jit
    def update_layers(layers, optimizer_state, batch, noise):
        gradient = jax.grad(compute_loss)(layers, batch, noise)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(layers, updates), optimizer_state

    optimizer_state = optimizer.init(layers)
    for batch_indices in rng.integers(len(images), size=(step_count, BATCH_SIZE)):
        batch = images[batch_indices]
        noise = rng.standard_normal(batch.shape, np.float32)
        layers, optimizer_state = update_layers(layers, optimizer_state, batch, noise)
    return jax.device_get(layers)
