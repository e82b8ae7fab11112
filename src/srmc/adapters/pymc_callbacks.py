"""PyTensor graphs that JAX cannot evaluate or differentiate, compiled by PyTensor and called through a callback."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
from pymc.pytensorf import compile as compile_graph
from pytensor.gradient import NullTypeGradError
from pytensor.tensor import TensorVariable

from srmc.adapters.callables import make_traceable
from srmc.runtime.callbacks import HostCallback


class CallbackFunction:
    """A traceable function of one array for each of `inputs`. `example_inputs` holds valid values for them.

    With `is_log_density`, the only output is a scalar, which has a gradient if PyTensor can derive one.
    """

    def __init__(
        self,
        inputs: list[TensorVariable],
        outputs: list[TensorVariable],
        example_inputs: list[np.ndarray],
        is_log_density: bool,
    ) -> None:
        self.inputs, self.is_log_density = inputs, is_log_density
        self.evaluate = self._compile_outputs(outputs)
        self.example_results = [] if is_log_density else self.evaluate(*example_inputs)
        self.value_and_gradient = self._compile_gradient(outputs[0]) if is_log_density else None

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        if self.is_log_density:
            log_density = make_traceable(
                self.evaluate, lambda x: self.evaluate(*x.values())[0], self.value_and_gradient
            )
            return [log_density({f"input_{index}": array for index, array in enumerate(arrays)})]
        shapes = [jax.ShapeDtypeStruct(result.shape, jnp.result_type(float)) for result in self.example_results]
        callback = HostCallback(self.evaluate)
        results = callback.call(0, shapes, callback.handle, *arrays)
        return [
            result.astype(jax.dtypes.canonicalize_dtype(example.dtype))
            for result, example in zip(results, self.example_results, strict=True)
        ]

    def _compile_outputs(self, outputs: list[TensorVariable]) -> Callable[..., list[np.ndarray]]:
        function = compile_graph(self.inputs, outputs, on_unused_input="ignore")
        return lambda *arrays: function(
            *(np.asarray(array, variable.dtype) for array, variable in zip(arrays, self.inputs, strict=True))
        )

    def _compile_gradient(self, output: TensorVariable) -> Callable[..., Any] | None:
        continuous_inputs = {
            f"input_{index}": variable
            for index, variable in enumerate(self.inputs)
            if variable.dtype.startswith("float")
        }
        try:
            gradients: Any = pytensor.grad(output, [*continuous_inputs.values()], disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError):
            return None
        function = self._compile_outputs([output, *gradients])

        def compute_value_and_gradient(x: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray | None]]:
            value, *gradients = function(*x.values())
            return value, dict.fromkeys(x) | dict(zip(continuous_inputs, gradients, strict=True))

        return compute_value_and_gradient
