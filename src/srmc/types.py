"""Type aliases."""

from typing import Any, TypeAlias

import jax
import numpy as np

# A state holds NumPy arrays between calls of a compiled program, and JAX arrays within one.
Array: TypeAlias = jax.Array | np.ndarray
Scalar: TypeAlias = Array | float
# A nested container whose structure a user or a plug-in defines.
PyTree: TypeAlias = Any
