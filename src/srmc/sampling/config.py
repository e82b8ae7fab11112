"""The arguments of `sample` that determine the draws, and their validation."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np

from srmc.errors import InputError
from srmc.kernels import Kernel
from srmc.kernels.discrete import DiscreteKernel
from srmc.recording.result import RunResult
from srmc.recording.trace import MAX_STEPS_PER_CHAIN
from srmc.repellence.base import RepellenceConfig
from srmc.sampling.stopping import Precision
from srmc.targets.layout import flatten_with_paths, has_path_prefix, unflatten_from_paths
from srmc.targets.parameters import to_numeric_array
from srmc.targets.schema import VariableSchema
from srmc.tempering.config import TemperingConfig
from srmc.transforms import Transform
from srmc.types import PyTree
from srmc.validation import require_integer

MAX_CHAIN_COUNT = 100_000  # Each is initialized in Python, which takes seconds for this many.


@dataclass(frozen=True)
class SamplerConfig:
    """Everything but the model and the length of the run. A checkpoint resumes only with an equal one."""

    chain_count: int
    warmup_step_count: int | None
    seed: int | None
    kernel: Kernel | None  # Of the continuous parameters. None selects the default, here and in the next field.
    discrete_kernels: dict[str, DiscreteKernel | None]
    repellence: RepellenceConfig | None
    tempering: TemperingConfig | None  # Without its reference.
    has_reference: bool
    kept_names: list[str]
    thin: int
    precision: Precision | None
    dtype: str
    start_digest: str
    reparameterize: bool = True


def require_counts(
    chains: int, draws: int, warmup: int | None, seed: int | None, thin: int, until: Precision | None
) -> None:
    for name, count in [("chains", chains), ("draws", draws), ("thin", thin)]:
        require_integer(name, count)
    if isinstance(seed, jax.Array):
        raise InputError("seed must be an integer such as 0, not a JAX key.")
    for name, optional_count in [("warmup", warmup), ("seed", seed)]:
        if optional_count is not None:
            require_integer(name, optional_count, minimum=0)
    if thin > min(draws, until.max_draws if until else draws):
        raise InputError(f"thin={thin} would keep none of the draws.")
    if chains > MAX_CHAIN_COUNT:
        raise InputError(f"chains must be at most {MAX_CHAIN_COUNT:,}, got {chains:,}.")
    if warmup and warmup > MAX_STEPS_PER_CHAIN:
        raise InputError(f"warmup must be at most {MAX_STEPS_PER_CHAIN:,}, got {warmup:,}.")


def parse_dtype(dtype: object) -> str:
    try:
        name = np.dtype(dtype).name  # type: ignore[call-overload]
    except TypeError:
        name = None
    if name not in ("float32", "float64"):
        raise InputError(f'dtype must be "float64" or "float32", got {dtype!r}.')
    return name


def parse_keep(keep: Iterable[str] | None, is_tracking: bool) -> list[str] | None:
    """The requested prefixes of names, or None for all."""
    if keep is None:
        return [] if is_tracking else None
    return list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]


def select_kept_names(prefixes: list[str] | None, schema: VariableSchema, is_tracking: bool) -> list[str]:
    names = list(schema.output_layout.shapes)
    if is_tracking and not schema.tracked_layout.size:
        raise InputError("track must return at least one number.")
    if prefixes is None:
        return names
    if not (prefixes or is_tracking) or not all(any(has_path_prefix(name, p) for name in names) for p in prefixes):
        raise InputError(f"keep must list some of {', '.join(names)}, got {prefixes!r}.")
    kept_names = [name for name in names if any(has_path_prefix(name, prefix) for prefix in prefixes)]
    if conflicts := [name for name in kept_names if name in schema.tracked_layout.shapes]:
        raise InputError(f"{conflicts[0]!r} is both kept and a name that track returns. Rename one.")
    return kept_names


def split_starts(starts: PyTree, chain_count: int | None) -> tuple[PyTree, int]:
    """Return the first chain's point, and the number of chains."""
    leaves, structure = flatten_with_paths(starts)
    arrays = {name: to_numeric_array(name, leaf) for name, leaf in leaves.items()}
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or lengths & {(), (0,)} or (chain_count is not None and lengths != {(chain_count,)}):
        shapes = {name: array.shape for name, array in arrays.items()}
        length = "" if chain_count is None else f" of length chains={chain_count}"
        raise InputError(f"Every array in starts needs the same leading chain axis{length}, but they are {shapes}.")
    return unflatten_from_paths(structure, {name: array[0] for name, array in arrays.items()}), lengths.pop()[0]


def compute_start_digest(positions: np.ndarray, warm_start: RunResult | None, transform: Transform | None) -> str:
    arrays = [positions, *([warm_start.preconditioner.scale] if warm_start else []), *jax.tree.leaves(transform)]
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()
