"""Train a small GAN and a WGAN on the 25 Gaussians, and plot the samples of each sampling method.

python examples/gan_25_gaussians.py [--out gan.png]    (requires Matplotlib)
"""

import argparse
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import srmc

CENTERS = np.array([(x, y) for x in range(-2, 3) for y in range(-2, 3)], float)
COMPONENT_SD = 0.05
HIDDEN_SIZE = 64
BATCH_SIZE = 128
GENERATOR_STEP_COUNT = 5000
DISCRIMINATOR_STEPS_PER_GENERATOR_STEP = 3
FINE_TUNING_STEP_COUNT = 4000  # Of the discriminator, with the generator frozen.
CALIBRATION_SAMPLE_COUNT = 10_000
PLOTTED_SAMPLE_COUNT = 3000

METHODS = {
    "Rejection (DRS)": srmc.gan.reject,
    "MH-GAN": srmc.gan.metropolis_hastings,
    "Langevin (DDLS)": partial(srmc.gan.refine, kernel=srmc.ULA(step_size=1e-4), steps=500),
    "refine": srmc.gan.refine,
}


def draw_real_samples(key, count):
    center_key, noise_key = jax.random.split(key)
    return jax.random.randint(center_key, (count, 2), -2, 3) + COMPONENT_SD * jax.random.normal(noise_key, (count, 2))


def draw_generated_samples(generator_layers, key, count):
    return apply_generator(generator_layers, jax.random.normal(key, (count, 2)))


def init_layers(rng, sizes):
    """He initialization. Only the input layer has nonzero biases, which spread its ReLU boundaries over the plane."""
    layers = []
    for input_size, output_size in pairwise(sizes):
        weights = rng.normal(0, np.sqrt(2 / input_size), (input_size, output_size))
        bias = rng.uniform(-1, 1, output_size) * (input_size == sizes[0])
        layers.append((np.float32(weights), np.float32(bias)))
    return layers


def apply_network(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def apply_generator(layers, z):
    return z + 0.3 * apply_network(layers, z)


def apply_discriminator(layers, x):
    return apply_network(layers, x)[..., 0]


def compute_discriminator_loss(layers, real, generated, key, is_wasserstein=False, penalty_weight=0.0):
    real_logits = apply_discriminator(layers, real)
    generated_logits = apply_discriminator(layers, generated)
    if is_wasserstein:
        loss = generated_logits - real_logits
    else:
        loss = jax.nn.softplus(generated_logits) + jax.nn.softplus(-real_logits)
    if not penalty_weight:
        return loss.mean()
    # Penalizing gradient norms above 1 makes a critic Lipschitz, and prevents mode collapse of a GAN's generator.
    interpolates = generated + jax.random.uniform(key, (len(real), 1)) * (real - generated)
    gradients = jax.grad(lambda x: apply_discriminator(layers, x).sum())(interpolates)
    gradient_norms = jnp.sqrt(jnp.sum(gradients**2, 1) + 1e-12)
    return jnp.mean(loss + penalty_weight * jax.nn.relu(gradient_norms - 1) ** 2)


def create_optimizer(learning_rate):
    return optax.adam(learning_rate, b1=0.5, b2=0.99)


def update_network(optimizer, compute_loss, training_state):
    """Take one optimizer step. `training_state` is the pair of the layers and the optimizer's state."""
    layers, optimizer_state = training_state
    updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(layers), optimizer_state)
    return optax.apply_updates(layers, updates), optimizer_state


def train_discriminator(optimizer, compute_loss, generator_layers, training_state, keys):
    """Take one optimizer step per key, and return the new training state."""

    def run_step(training_state, key):
        real_key, generated_key, penalty_key = jax.random.split(key, 3)
        real = draw_real_samples(real_key, BATCH_SIZE)
        generated = draw_generated_samples(generator_layers, generated_key, BATCH_SIZE)
        compute_batch_loss = partial(compute_loss, real=real, generated=generated, key=penalty_key)
        return update_network(optimizer, compute_batch_loss, training_state), None

    return jax.lax.scan(run_step, training_state, keys)[0]


@partial(jax.jit, static_argnames="is_wasserstein")
def train_adversarially(key, generator_layers, discriminator_layers, is_wasserstein):
    generator_optimizer = create_optimizer(optax.linear_schedule(2e-3, 0, GENERATOR_STEP_COUNT))
    discriminator_optimizer = create_optimizer(3e-3)
    compute_penalized_loss = partial(compute_discriminator_loss, is_wasserstein=is_wasserstein, penalty_weight=0.02)

    def run_step(states, keys):
        generator_state, discriminator_state = states
        discriminator_state = train_discriminator(
            discriminator_optimizer, compute_penalized_loss, generator_state[0], discriminator_state, keys[1:]
        )

        def compute_generator_loss(layers):
            generated = draw_generated_samples(layers, keys[0], BATCH_SIZE)
            logits = apply_discriminator(discriminator_state[0], generated)
            return jnp.mean(-logits if is_wasserstein else jax.nn.softplus(-logits))

        generator_state = update_network(generator_optimizer, compute_generator_loss, generator_state)
        return (generator_state, discriminator_state), None

    initial_states = (
        (generator_layers, generator_optimizer.init(generator_layers)),
        (discriminator_layers, discriminator_optimizer.init(discriminator_layers)),
    )
    keys = jax.random.split(key, (GENERATOR_STEP_COUNT, 1 + DISCRIMINATOR_STEPS_PER_GENERATOR_STEP))
    (generator_layers, _), (discriminator_layers, _) = jax.lax.scan(run_step, initial_states, keys)[0]
    return generator_layers, discriminator_layers


@jax.jit
def fine_tune_discriminator(key, generator_layers, discriminator_layers):
    """Fine-tune a discriminator or a critic as an unpenalized binary classifier, with the generator frozen."""
    optimizer = create_optimizer(optax.linear_schedule(3e-3, 0, FINE_TUNING_STEP_COUNT))
    keys = jax.random.split(key, FINE_TUNING_STEP_COUNT)
    training_state = discriminator_layers, optimizer.init(discriminator_layers)
    return train_discriminator(optimizer, compute_discriminator_loss, generator_layers, training_state, keys)[0]


def train_networks(kind, seed, cache=None):
    """Return the weights of a "GAN" or a "WGAN". If `cache` is a directory, load them from it or save them to it."""
    rng = np.random.default_rng(seed)
    generator_layers = init_layers(rng, [2, HIDDEN_SIZE, HIDDEN_SIZE, 2])
    discriminator_layers = init_layers(rng, [2, HIDDEN_SIZE, HIDDEN_SIZE, HIDDEN_SIZE, 1])
    cache_path = cache and Path(cache) / f"{kind}-{seed}.npz"
    if cache_path and cache_path.exists():
        tree_structure = jax.tree.structure((generator_layers, discriminator_layers, discriminator_layers))
        with np.load(cache_path) as file:
            networks = jax.tree.unflatten(tree_structure, file.values())
    else:
        training_key, fine_tuning_key = jax.random.split(jax.random.key(seed))
        generator_layers, discriminator_layers = train_adversarially(
            training_key, generator_layers, discriminator_layers, kind == "WGAN"
        )
        fine_tuned_layers = fine_tune_discriminator(fine_tuning_key, generator_layers, discriminator_layers)
        networks = generator_layers, discriminator_layers, fine_tuned_layers
        if cache_path:
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(cache_path, *jax.tree.leaves(networks))
    return jax.device_put(dict(zip(("generator", "as trained", "fine-tuned"), networks, strict=True)))


def build_calibrated_target(generator_layers, discriminator_layers, method="logistic"):
    real_key, generated_key = jax.random.split(jax.random.key(12345))
    real = draw_real_samples(real_key, CALIBRATION_SAMPLE_COUNT)
    generated = draw_generated_samples(generator_layers, generated_key, CALIBRATION_SAMPLE_COUNT)
    logit = srmc.gan.calibrate(partial(apply_discriminator, discriminator_layers), real, generated, method=method)
    return srmc.gan.latent_target(partial(apply_generator, generator_layers), logit, latent_shape=2)


def measure_quality(samples):
    """Return the fraction of samples within four sds of a center, their count per center, and their sd about it."""
    distances = np.linalg.norm(samples[:, None] - CENTERS, axis=2)
    nearest_distances = distances.min(1)
    is_high_quality = nearest_distances < 4 * COMPONENT_SD
    mode_counts = np.bincount(distances.argmin(1)[is_high_quality], minlength=len(CENTERS))
    within_mode_sd = np.sqrt(np.mean(nearest_distances[is_high_quality] ** 2) / 2)
    return is_high_quality.mean(), mode_counts, within_mode_sd


def compare_methods(target, panels):
    """Print the quality of the generator and of each method, and plot their samples in `panels`."""
    results = {name: method(target, PLOTTED_SAMPLE_COUNT, seed=0) for name, method in METHODS.items()}
    latents = target.reference.sample(jax.random.key(0), (PLOTTED_SAMPLE_COUNT,))
    samples_by_method = {"Generator": target.generate(latents)} | {name: results[name].draws for name in METHODS}
    for axes, (name, samples) in zip(panels, samples_by_method.items(), strict=True):
        fraction, mode_counts, sd = measure_quality(samples)
        status = ", not converged" if name in results and results[name].problems else ""
        print(f"  {name:16}{fraction:7.1%} high-quality, {np.count_nonzero(mode_counts)} modes, sd {sd:.3f}{status}")
        axes.plot(*samples.T, ".", markersize=1.5, markeredgewidth=0)
        axes.set(xlim=(-2.7, 2.7), ylim=(-2.7, 2.7), xticks=[], yticks=[], aspect="equal")
        axes.set_title(f"{name}: {fraction:.1%}", fontsize=10)


def main():
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="gan.png", help="the output path of the figure")
    parser.add_argument("--cache", metavar="DIRECTORY", help="a private directory that caches the trained weights")
    options = parser.parse_args()
    warnings.simplefilter("ignore", srmc.SamplingWarning)  # `compare_methods` prints the convergence status.

    networks = {kind: train_networks(kind, 0, options.cache) for kind in ("GAN", "WGAN")}
    cases = [("GAN", "fine-tuned"), ("WGAN", "as trained"), ("WGAN", "fine-tuned")]
    figure, grid = plt.subplots(len(cases), 1 + len(METHODS), figsize=(11, 7.2), layout="constrained")
    for (kind, stage), panels in zip(cases, grid, strict=True):
        title = f"{kind}, {'critic' if kind == 'WGAN' else 'discriminator'} {stage}"
        print(title)
        compare_methods(build_calibrated_target(networks[kind]["generator"], networks[kind][stage]), panels)
        panels[0].set_ylabel(title, fontsize=9)
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
