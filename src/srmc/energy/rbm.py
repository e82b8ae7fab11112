"""Restricted Boltzmann machines. The constants are empirical."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from srmc.energy.arguments import validate_parameter
from srmc.errors import InputError
from srmc.kernels import Gibbs
from srmc.runtime.dtypes import use_dtype
from srmc.runtime.memory import require_memory
from srmc.targets.model import Model
from srmc.targets.supports import binary
from srmc.types import Array
from srmc.validation import require_in_range, require_integer

MOMENTUM, WEIGHT_DECAY = 0.5, 1e-4  # Per training step.
INITIAL_WEIGHT_SD = 0.01
MIN_INITIAL_PROBABILITY = 1e-3  # Of either value of a visible unit, so that its initial bias is finite.
TRAINING_BYTES_PER_ELEMENT = 32  # Of the weights and the activations, for the memory check.

Layers: TypeAlias = Mapping[str, Array]  # With the keys "visible" and "hidden".
Parameters: TypeAlias = Mapping[str, Array]  # With the keys "weights", "visible_bias" and "hidden_bias".
_TrainingState: TypeAlias = tuple[Parameters, Parameters, jax.Array]  # Parameters, velocity and persistent chains.


class RBM(Model):
    """p(v, h) ∝ exp(visible_bias·v + hidden_bias·h + v·weights·h). Draws have binary "visible" and "hidden" arrays."""

    def __init__(self, weights: ArrayLike, visible_bias: ArrayLike = 0.0, hidden_bias: ArrayLike = 0.0) -> None:
        shape = np.shape(weights)
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"weights must be shaped (visible, hidden), got {shape}.")
        visible_count, hidden_count = shape
        parameters = {
            "weights": validate_parameter("weights", weights, shape),
            "visible_bias": validate_parameter("visible_bias", visible_bias, shape[:1]) + np.zeros(visible_count),
            "hidden_bias": validate_parameter("hidden_bias", hidden_bias, shape[1:]) + np.zeros(hidden_count),
        }
        init = {"visible": np.zeros(visible_count, int), "hidden": np.zeros(hidden_count, int)}
        kernel = {
            "visible": Gibbs(conditionals=_compute_visible_log_odds),
            "hidden": Gibbs(conditionals=_compute_hidden_log_odds),
        }
        super().__init__(_compute_log_density, init, parameters, binary, kernel)

    def free_energy(self, visible: ArrayLike) -> np.ndarray:
        """Return the negative unnormalized log probability of `visible` (..., visible), marginalizing the hidden."""
        log_odds = _compute_hidden_log_odds({"visible": np.asarray(visible)}, self.data)
        return -(visible @ self.data["visible_bias"]) - np.logaddexp(0, log_odds).sum(-1)

    def encode(self, visible: ArrayLike) -> np.ndarray:
        """Return the probability that each hidden unit is 1, given `visible`."""
        return _compute_sigmoid(_compute_hidden_log_odds({"visible": np.asarray(visible)}, self.data))

    def decode(self, hidden: ArrayLike) -> np.ndarray:
        """Return the probability that each visible unit is 1, given `hidden`."""
        return _compute_sigmoid(_compute_visible_log_odds({"hidden": np.asarray(hidden)}, self.data))

    @classmethod
    def train(
        cls,
        examples: ArrayLike,
        hidden: int,
        *,
        steps: int = 5000,
        batch: int = 100,
        rate: float = 0.05,
        seed: int | None = None,
    ) -> "RBM":
        """Fit by persistent contrastive divergence (Tieleman 2008).

        Args:
            examples: binary values or their probabilities, shaped (example, visible).
            hidden: the number of hidden units.
            batch: the number of examples per step, and of persistent chains.
            rate: the initial learning rate, which decays linearly to zero.
        """
        for name, count in [("hidden", hidden), ("steps", steps), ("batch", batch)]:
            require_integer(name, count)
        if seed is not None:
            require_integer("seed", seed, minimum=0)
        require_in_range("rate", rate)
        examples = np.asarray(examples)
        is_matrix = examples.ndim == 2 and examples.size and examples.dtype.kind in "biuf"
        if not (is_matrix and examples.min() >= 0 and examples.max() <= 1):
            raise InputError("examples must be shaped (example, visible), with every element from 0 to 1.")
        require_memory(TRAINING_BYTES_PER_ELEMENT * (hidden + batch) * (examples.shape[1] + batch), "Training")
        rng = np.random.default_rng(seed)
        means = np.clip(examples.mean(0, dtype=float), MIN_INITIAL_PROBABILITY, 1 - MIN_INITIAL_PROBABILITY)
        initial_parameters = {
            "weights": rng.normal(0, INITIAL_WEIGHT_SD, (len(means), hidden)),
            "visible_bias": np.log(means / (1 - means)),
            "hidden_bias": np.zeros(hidden),
        }
        with use_dtype("float32"):
            chains = examples[rng.integers(len(examples), size=batch)].astype(np.float32)
            key = jax.random.key(rng.integers(2**31), impl="philox4x32")
            return cls(**jax.device_get(_run_training(key, initial_parameters, chains, examples, steps, rate)))


def _compute_log_density(x: Layers, parameters: Parameters) -> Array:
    return x["visible"] @ parameters["visible_bias"] + _compute_hidden_log_odds(x, parameters) @ x["hidden"]


def _compute_visible_log_odds(x: Layers, parameters: Parameters) -> Array:
    return x["hidden"] @ parameters["weights"].T + parameters["visible_bias"]


def _compute_hidden_log_odds(x: Layers, parameters: Parameters) -> Array:
    return x["visible"] @ parameters["weights"] + parameters["hidden_bias"]


def _compute_sigmoid(log_odds: Array) -> np.ndarray:
    return (1 + np.tanh(log_odds / 2)) / 2


def _compute_moments(visible: jax.Array, parameters: Parameters) -> tuple[Parameters, jax.Array]:
    """Return the mean sufficient statistic of each parameter, and the probabilities of the hidden units."""
    hidden = jax.nn.sigmoid(_compute_hidden_log_odds({"visible": visible}, parameters))
    products = visible.T @ hidden / len(visible)
    return {"weights": products, "visible_bias": visible.mean(0), "hidden_bias": hidden.mean(0)}, hidden


def _update_velocity(velocity: Array, data_moment: Array, model_moment: Array, parameter: Array) -> Array:
    return MOMENTUM * velocity + data_moment - model_moment - WEIGHT_DECAY * parameter


@jax.jit
def _run_training(
    key: jax.Array, parameters: Parameters, chains: jax.Array, examples: jax.Array, step_count: int, rate: float
) -> Parameters:
    def run_step(index: jax.Array, state: _TrainingState) -> _TrainingState:
        parameters, velocity, chains = state
        batch_key, hidden_key, visible_key = jax.random.split(jax.random.fold_in(key, index), 3)
        example_indices = jax.random.randint(batch_key, chains.shape[:1], 0, len(examples))
        data_moments, _ = _compute_moments(examples[example_indices].astype(float), parameters)
        model_moments, hidden_probabilities = _compute_moments(chains, parameters)
        hidden = jax.random.bernoulli(hidden_key, hidden_probabilities).astype(float)
        visible_log_odds = _compute_visible_log_odds({"hidden": hidden}, parameters)
        velocity = jax.tree.map(_update_velocity, velocity, data_moments, model_moments, parameters)
        learning_rate = rate * (1 - index / step_count)
        parameters = jax.tree.map(lambda value, change: value + learning_rate * change, parameters, velocity)
        chains = jax.random.bernoulli(visible_key, jax.nn.sigmoid(visible_log_odds)).astype(float)
        return parameters, velocity, chains

    initial_state = parameters, jax.tree.map(jnp.zeros_like, parameters), chains
    return jax.lax.fori_loop(0, step_count, run_step, initial_state)[0]
