"""Compile without LLVM's optimizations, which halves the compilation time of a sampler's loop.

The library requests optimization level 1, which takes precedence over `jax_disable_most_optimizations`.
"""

import jax

compile_optimized = jax.stages.Lowered.compile


def compile_unoptimized(lowered, compiler_options=None, **keywords):
    """A replacement for `jax.stages.Lowered.compile`."""
    return compile_optimized(lowered, (compiler_options or {}) | {"xla_backend_optimization_level": 0}, **keywords)
