"""Machine code that a compiled program calls with no Python and no GIL. Importing it does not import Numba."""

from srmc.native.function import NativeFunction, call_log_density, call_native

__all__ = ["NativeFunction", "call_log_density", "call_native"]
