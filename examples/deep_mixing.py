"""The mixing of Gibbs sampling at each depth of a stack of RBMs (Bengio, Mesnil, Dauphin and Rifai 2013).

    python -m examples.deep_mixing DIRECTORY FIGURE.png

DIRECTORY contains binary MNIST, as for examples/digits.py. Classes are model-labeled. Noise alone also changes labels,
so the control flips hidden units of the depth-1 chains at random. A depth mixes better only if it is above that curve.
"""

import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np

import srmc
from examples import digits

HIDDEN_SIZES = 256, 192, 128
CHAIN_COUNT, SWEEP_COUNT, THIN = 32, 1000, 10
FLIP_PROBABILITIES = 0.03, 0.06, 0.1, 0.15
IMAGE_WIDTH = 28
PLOTTED_CHAIN_COUNT, PLOTTED_DRAW_COUNT = 3, 14

images, labels = digits.load_mnist(sys.argv[1])
training_images = images[: -digits.HELD_OUT_COUNT]
held_out_images = images[-digits.HELD_OUT_COUNT :].astype(np.float32)
predict_probabilities = digits.train_classifier(training_images, labels[: -digits.HELD_OUT_COUNT])
rng = np.random.default_rng(0)


def decode_images(stack, hidden):
    for rbm in reversed(stack):
        hidden = rbm.decode(hidden)
    return (hidden > 0.5).astype(np.float32)


def evaluate_samples(name, samples):
    """Print and return two means over chains, with their standard errors.

    They are the Jaccard distance in percent to the nearest held-out image, and the number of classes visited.
    """
    intersections = samples @ held_out_images.T
    unions = samples.sum(-1, keepdims=True) + held_out_images.sum(1) - intersections
    distances = 100 * (1 - (intersections / unions).max(-1))
    class_counts = [len(set(chain_labels)) for chain_labels in predict_probabilities(samples).argmax(-1)]
    measures = np.array([distances.mean(1), class_counts])
    mean = measures.mean(1)
    error = measures.std(1, ddof=1) / CHAIN_COUNT**0.5
    print(f"{name}: distance {mean[0]:.1f} ± {error[0]:.1f}%, {mean[1]:.1f} ± {error[1]:.1f} classes")
    return mean, error


def plot_samples(axes, samples, label):
    stride = samples.shape[1] // PLOTTED_DRAW_COUNT
    tiles = samples[:PLOTTED_CHAIN_COUNT, ::stride][:, :PLOTTED_DRAW_COUNT]
    tiles = tiles.reshape(PLOTTED_CHAIN_COUNT, PLOTTED_DRAW_COUNT, IMAGE_WIDTH, IMAGE_WIDTH).swapaxes(1, 2)
    axes.imshow(tiles.reshape(PLOTTED_CHAIN_COUNT * IMAGE_WIDTH, -1), cmap="gray_r")
    axes.set(ylabel=label, xticks=[], yticks=[])


warnings.simplefilter("ignore", srmc.SamplingWarning)  # Slow mixing is expected here.
figure = plt.figure(figsize=(9, 3.6), layout="constrained")
panels = figure.subplot_mosaic([[index, "measures"] for index in range(len(HIDDEN_SIZES))], width_ratios=[1.6, 1])
settings = {"repellence": None, "warmup": 0, "draws": SWEEP_COUNT, "thin": THIN, "keep": ["hidden"], "seed": 0}
stack = []
training_inputs = training_images
initial_inputs = held_out_images[:CHAIN_COUNT]
for layer_index, hidden_size in enumerate(HIDDEN_SIZES):
    label = f"depth {layer_index + 1}"
    rbm = srmc.energy.RBM.train(training_inputs, hidden_size, seed=layer_index)
    stack.append(rbm)
    starts = {"visible": rng.random(initial_inputs.shape) < initial_inputs, "hidden": rbm.encode(initial_inputs) > 0.5}
    hidden = srmc.sample(rbm, starts=starts, **settings).draws["hidden"]
    samples = decode_images(stack, hidden)
    mean, error = evaluate_samples(label, samples)
    panels["measures"].errorbar(*mean, xerr=2 * error[0], yerr=2 * error[1], fmt="o", label=label)
    plot_samples(panels[layer_index], samples, label)

    if layer_index == 0:
        control_means = [mean]
        for probability in FLIP_PROBABILITIES:
            noisy_hidden = hidden ^ (rng.random(hidden.shape) < probability)
            control_mean, _ = evaluate_samples(f"noise {probability}", decode_images(stack, noisy_hidden))
            control_means.append(control_mean)
        panels["measures"].plot(*np.transpose(control_means), ".-", color="gray", label="depth 1 with noise")

    training_inputs = rbm.encode(training_inputs)
    initial_inputs = rbm.encode(initial_inputs)

panels["measures"].set(xlabel="Jaccard distance to held-out images, %", ylabel=f"classes in {SWEEP_COUNT:,} sweeps")
panels["measures"].legend()
figure.savefig(sys.argv[2], dpi=80)
