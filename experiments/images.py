"""The data, diversity measures and image grid of the two experiments on digits."""

import numpy as np

from examples import digits

DATA_FILE = "images/mnist_binary.npz"
CLASS_COUNT = 10
MIN_CLASS_FREQUENCY = 1e-10  # As in the paper.


def load_images(options):
    """Return square binary images and their labels. Quick mode uses ten random 8 × 8 patterns with noise."""
    if not options.quick:
        return digits.load_mnist(options.data)
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASS_COUNT, size=500)
    patterns = rng.random((CLASS_COUNT, 64)) < 0.4
    flip_mask = rng.random((500, 64)) < 0.05
    return (patterns[labels] ^ flip_mask).astype(np.uint8), labels


def count_classes_cumulatively(labels):
    """From `labels` (chain, draw), return the counts (draw, class) over all chains up to each draw."""
    one_hot = labels[..., None] == np.arange(CLASS_COUNT)
    return one_hot.sum(0).cumsum(0)


def compute_class_kl(counts):
    """Return KL(uniform ‖ class frequencies) along the last axis. Each class with a zero count adds about 2."""
    frequencies = np.maximum(counts / counts.sum(-1, keepdims=True), MIN_CLASS_FREQUENCY)
    return np.mean(np.log(1 / counts.shape[-1] / frequencies), -1)


def compute_vendi_score(probabilities):
    """Return the effective number of distinct rows of `probabilities` (chain, class), under cosine similarity."""
    unit_vectors = probabilities / np.linalg.norm(probabilities, axis=1, keepdims=True)
    eigenvalues = np.linalg.eigvalsh(unit_vectors.T @ unit_vectors / len(unit_vectors))
    eigenvalues = eigenvalues[eigenvalues > 0]
    return np.exp(-eigenvalues @ np.log(eigenvalues))


def plot_image_grid(axes, images, title):
    """Plot square `images`, shaped (row, column, pixel)."""
    row_count, column_count, pixel_count = images.shape
    width = round(pixel_count**0.5)
    tiles = images.reshape(row_count, column_count, width, width).swapaxes(1, 2)
    axes.imshow(tiles.reshape(row_count * width, column_count * width), "Greys", vmin=0, vmax=1)
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()
