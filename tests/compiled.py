"""`jax.jit` with srmc's compiler options, which halve the compilation and run times of a sampler's loop."""

from functools import partial

import jax

from srmc.runtime.compilation import get_compiler_options

jit = partial(jax.jit, compiler_options=get_compiler_options())
