"""The call site of an equation. It distinguishes a default argument from an explicit one, which the jaxpr does not."""

import dis
from pathlib import Path
from types import CodeType

import jax
from jax.extend.core import JaxprEqn

_JAX_DIRECTORY = str(Path(jax.__file__).parent / "_src")


def get_jax_callers(equation: JaxprEqn) -> list[str]:
    """Return the names of the JAX functions between the equation and the code that called JAX, innermost first."""
    return [code.co_name for code, _ in _get_frames(equation) if _is_jax_code(code)]


def get_keyword_names(equation: JaxprEqn) -> tuple[str, ...]:
    """Return the names of the keyword arguments in the call into JAX that issued the equation."""
    frames = _get_frames(equation)
    if not frames:
        return ()
    code, offset = frames[-1]
    # CPython loads the names as a constant tuple directly before the call. Python 3.11 puts PRECALL in between.
    *_, load, call = (
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.offset <= offset and instruction.opname not in ("PRECALL", "EXTENDED_ARG")
    )
    if load.opname == "KW_NAMES" or (load.opname, call.opname) == ("LOAD_CONST", "CALL_KW"):
        return tuple(code.co_consts[load.arg or 0])
    return ()


def _get_frames(equation: JaxprEqn) -> list[tuple[CodeType, int]]:
    """Return (code, instruction offset) from the innermost frame to the first one outside JAX."""
    traceback = equation.source_info.traceback
    frames: list[tuple[CodeType, int]] = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    for index, (code, _) in enumerate(frames):
        if not _is_jax_code(code):
            return frames[: index + 1]
    return []


def _is_jax_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_JAX_DIRECTORY)
