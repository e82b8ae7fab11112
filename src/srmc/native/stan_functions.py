"""BridgeStan's C interface as `NativeFunction`s. They pass no error pointer, so Stan allocates no message.

They are written in LLVM, since importing Numba would take longer than a small model's run.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from llvmlite import ir

from srmc.codegen.arrays import C_INT, INDEX, WORD_BYTE_COUNT, ArrayBuilder
from srmc.codegen.program import load_function
from srmc.native.function import NativeFunction, get_address

if TYPE_CHECKING:
    from bridgestan import StanModel

NULL = INDEX(0)
# Those of SplitMix64 (Steele, Lea and Flood 2014).
HASH_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
HASH_SHIFT = 32


def is_thread_safe(model: "StanModel") -> bool:
    return "STAN_THREADS=true" in model.model_info()


def bind_log_density(model: "StanModel", identity: bytes) -> NativeFunction:
    """Maps an unconstrained position to the log density and its gradient, or to -inf and zeros if Stan rejects it."""
    size, addresses = 1 + model.param_unc_num(), _get_addresses(model, "bs_log_density_gradient")
    closure = load_function(_build_log_density).address, model.model, size, *addresses
    return NativeFunction(closure, size, model, identity, is_thread_safe(model))


def bind_outputs(model: "StanModel", identity: bytes, is_random: bool) -> NativeFunction:
    """Maps a position and a counter to the row of all outputs. Those of a block that fails are NaN."""
    size = model.param_num(include_tp=True, include_gq=True)
    # Seeding a generator takes 10 µs, so a program that never draws from one shares it between all calls.
    rng = None if is_random else model.new_rng(0)
    addresses = _get_addresses(model, "bs_param_constrain", "bs_rng_construct", "bs_rng_destruct")
    closure = (
        load_function(_build_outputs).address,
        model.model,
        1 + model.param_unc_num(),
        size,
        rng.ptr if rng else 0,
    )
    return NativeFunction((*closure, *addresses), size, (model, rng), identity, is_thread_safe(model))


def _get_addresses(model: "StanModel", *names: str) -> list[int]:
    return [get_address(getattr(model.stanlib, name)) for name in names]


def _build_log_density() -> ir.Module:
    builder = ArrayBuilder.create_entry()
    closure, position, output = builder.function.args
    _, model, size, compute_gradient = builder.read_words(closure, 4)
    drops_constants = has_jacobian = C_INT(1)
    gradient = builder.add(output, INDEX(WORD_BYTE_COUNT))
    arguments = model, drops_constants, has_jacobian, position, output, gradient, NULL
    with builder.if_then(_has_failed(builder, builder.call_address(compute_gradient, C_INT, arguments))):
        builder.fill_floats(output, size, 0.0)
        builder.fill_floats(output, INDEX(1), -math.inf)
    return builder.finish()


def _build_outputs() -> ir.Module:
    builder = ArrayBuilder.create_entry()
    closure, position, output = builder.function.args
    _, model, input_size, size, shared_rng, constrain, construct_rng, destruct_rng = builder.read_words(closure, 8)

    def constrain_with(rng: ir.Value, blocks: tuple[tuple[int, int], ...] = ((1, 1), (1, 0), (0, 0))) -> None:
        """Request the transformed parameters and the generated quantities, and after each failure one block fewer."""
        builder.fill_floats(output, size, math.nan)
        status = builder.call_address(constrain, C_INT, (model, *map(C_INT, blocks[0]), position, output, rng, NULL))
        if blocks[1:]:
            with builder.if_then(_has_failed(builder, status)):
                constrain_with(rng, blocks[1:])

    with builder.if_else(builder.icmp_unsigned("==", shared_rng, NULL)) as (if_random, otherwise):
        with if_random:
            # The seed is a hash of the input, so that it depends on neither the thread nor the order of the calls.
            rng = builder.call_address(construct_rng, INDEX, (_hash_words(builder, position, input_size), NULL))
            constrain_with(rng)
            builder.call_address(destruct_rng, ir.VoidType(), [rng])
        with otherwise:
            constrain_with(shared_rng)
    return builder.finish()


def _hash_words(builder: ArrayBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    state = builder.allocate((), np.dtype(np.uint64))
    builder.write(state, [], INDEX(0))
    with builder.count_to(count) as index:
        value = builder.add(state.read([]), builder.load(builder.locate_element(address, INDEX, index)))
        for multiplier in HASH_MULTIPLIERS:
            value = builder.mul(builder.xor(value, builder.lshr(value, INDEX(HASH_SHIFT))), INDEX(multiplier))
        builder.write(state, [], value)
    return builder.trunc(builder.lshr(state.read([]), INDEX(HASH_SHIFT)), C_INT)


def _has_failed(builder: ArrayBuilder, status: ir.Value) -> ir.Value:
    return builder.icmp_signed("!=", status, C_INT(0))
