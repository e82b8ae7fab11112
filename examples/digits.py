"""Binary MNIST, and a small classifier that labels sampled digits.

    python examples/digits.py DIRECTORY

prints the classifier's accuracy on held-out images. DIRECTORY contains images/mnist_binary.npz, with the binary images
`X` (image, 784) and the labels `y`. MNIST is by LeCun, Cortes and Burges.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

HIDDEN_SIZE = 128
BATCH_SIZE = 128
HELD_OUT_COUNT = 5000
FLIP_PROBABILITY = 0.02  # Per pixel in training, since sampled digits are noisier than handwritten ones.


def load_mnist(data_directory):
    """Return the binary images (image, 784) and their labels."""
    with np.load(Path(data_directory) / "images" / "mnist_binary.npz") as file:
        return file["X"], file["y"]


def train_classifier(images, labels, step_count=3000, seed=0):
    """Train a network with one hidden layer. Return a function from (..., pixel) to probabilities (..., class)."""
    rng = np.random.default_rng(seed)
    pixel_count = images.shape[1]
    class_count = int(labels.max()) + 1
    layers = [_init_layer(rng, pixel_count, HIDDEN_SIZE), _init_layer(rng, HIDDEN_SIZE, class_count)]
    optimizer = optax.adam(optax.linear_schedule(5e-3, 0, step_count))

    def compute_loss(layers, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(_compute_logits(layers, images), labels).mean()

    @jax.jit
    def update_layers(layers, optimizer_state, images, labels):
        gradient = jax.grad(compute_loss)(layers, images, labels)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(layers, updates), optimizer_state

    optimizer_state = optimizer.init(layers)
    flip_masks = rng.random((16 * BATCH_SIZE, pixel_count)) < FLIP_PROBABILITY
    for batch_indices in rng.integers(len(images), size=(step_count, BATCH_SIZE)):
        batch_masks = flip_masks[rng.integers(len(flip_masks), size=BATCH_SIZE)]
        noisy_images = np.abs(images[batch_indices].astype(np.float32) - batch_masks)
        batch_labels = labels[batch_indices].astype(np.int32)
        layers, optimizer_state = update_layers(layers, optimizer_state, noisy_images, batch_labels)
    return lambda images: np.asarray(_compute_probabilities(layers, np.asarray(images, np.float32)))


def _init_layer(rng, input_size, output_size):
    weights = rng.normal(0, input_size**-0.5, (input_size, output_size))
    return weights.astype(np.float32), np.zeros(output_size, np.float32)


def _compute_logits(layers, images):
    (hidden_weights, hidden_bias), (output_weights, output_bias) = layers
    return jax.nn.relu(images @ hidden_weights + hidden_bias) @ output_weights + output_bias


@jax.jit
def _compute_probabilities(layers, images):
    return jax.nn.softmax(_compute_logits(layers, images))


def main():
    images, labels = load_mnist(sys.argv[1])
    predict_probabilities = train_classifier(images[:-HELD_OUT_COUNT], labels[:-HELD_OUT_COUNT])
    predicted_labels = predict_probabilities(images[-HELD_OUT_COUNT:]).argmax(-1)
    accuracy = np.mean(predicted_labels == labels[-HELD_OUT_COUNT:])
    print(f"Accuracy on {HELD_OUT_COUNT:,} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
