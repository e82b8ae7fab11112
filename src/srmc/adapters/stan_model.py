"""A Stan program as a `Model`, through BridgeStan's C interface, which stanli also implements."""

import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import bridgestan
import numpy as np

from srmc.adapters.stan_data import convert_data, dump_data, require_shape
from srmc.adapters.stan_source import StanSource, read_source
from srmc.adapters.stan_variables import build_unconstrained_layout, infer_support, parse_names
from srmc.errors import InputError
from srmc.native.function import NativeFunction, serialize_calls
from srmc.native.stan_functions import bind_log_density, bind_outputs, is_thread_safe
from srmc.runtime.native_calls import NativeCall
from srmc.targets.model import Model
from srmc.targets.native_program import NativeProgram
from srmc.types import PyTree

INIT_RADIUS, MAX_INIT_ATTEMPT_COUNT = 2.0, 100  # Stan's defaults.
SUPPORT_PROBE_OFFSETS, SUPPORT_PROBE_JITTER = (-0.3, 0.0, 0.3), 0.1  # In unconstrained units. Empirical.
MAX_COMPILED_SOURCE_COUNT = 16  # Kept in memory.
_UNSUPPORTED = re.compile("unsupported|malformed|requires the MIR interpreter")  # In stanli's messages.

_library_digests: dict[Path, bytes] = {}  # Of the libraries that this process has loaded.


def convert_stan_model(path: Path, data: PyTree, seed: int) -> Model:
    try:
        program = (_compile_source if path.suffix.lower() == ".stan" else _load_library)(path, data, seed)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except RuntimeError as error:
        message = str(error).strip().replace("'string'", repr(path.name))
        advice = "\nstanli cannot run this program. Pass a library that BridgeStan has compiled from it."
        raise InputError(f"{path}: {message}{advice if _UNSUPPORTED.search(message) else ''}") from None
    return Model(program, program.init)


@lru_cache(MAX_COMPILED_SOURCE_COUNT)
def _compile_without_includes(text: str) -> str:
    import stanli

    return str(stanli.stan_to_mir(text))


def _compile_source(path: Path, data: PyTree, seed: int) -> "StanProgram":
    import stanli

    if "\0" in (text := read_source(path)):
        raise InputError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.")
    has_include = "#include" in text
    compiled = stanli.stan_to_mir(text, include_paths=[path.parent]) if has_include else _compile_without_includes(text)
    source = StanSource.from_text(text, path.parent)
    declarations = source.parse_data_declarations()
    entries = convert_data(data, declarations)
    data_text = dump_data(entries)

    def construct(text: str) -> bridgestan.StanModel:
        return stanli.bridgestan_model(stan_code=text, data=data_text, seed=seed)

    def evaluate_size(expression: str) -> int:
        if (size := np.ravel(entries.get(expression, int(expression) if expression.isdecimal() else ()))).size == 1:
            return int(size[0])
        model = construct(f"{source.truncate('data')} generated quantities {{ int srmc_size = {expression}; }}")
        return int(model.param_constrain(np.zeros(0), include_gq=True, rng=model.new_rng(0))[0])

    def bind_prefix(last_block: str) -> NativeFunction:
        return bind_outputs(construct(source.truncate(last_block)), b"", is_random=False)

    for name, sizes in declarations.items():
        if sizes is not None:
            require_shape(name, entries[name], tuple(map(evaluate_size, sizes)))
    model = stanli.bridgestan_model(mir=compiled, data=data_text, seed=seed)
    blocks = filter(source.has_block, ["transformed parameters", "parameters"])
    prefixes = [cache(partial(bind_prefix, block)) for block in blocks]
    return StanProgram(model, hashlib.sha256(compiled.encode()).digest(), f"{seed},{data_text}", source.code, prefixes)


def _load_library(path: Path, data: PyTree, seed: int) -> "StanProgram":
    data_text = dump_data(convert_data(data, None))
    digest = hashlib.sha256(path.read_bytes()).digest()
    if _library_digests.get(path.resolve(), digest) != digest:
        raise InputError(f"{path} has changed, but this process cannot unload its old code. Restart Python.")
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Any version with the symbols serves.
            model = bridgestan.StanModel(path, data_text, seed=seed, warn=False)
    except AttributeError as error:
        raise InputError(f"{path} is not a library of BridgeStan {bridgestan.__version__}: {error}.") from None
    finally:
        _library_digests[path.resolve()] = digest
    return StanProgram(model, digest, f"{seed},{data_text}")


def _may_contain(code: str | None, *tokens: str) -> bool:
    return code is None or any(token in code for token in tokens)


class StanProgram(NativeProgram):
    """A constructed model.

    Args:
        inputs: the text of its seed and data.
        code: its source without comments and strings, if that is known.
        prefixes: bind the outputs of the program without its last blocks. stanli runs every block whichever outputs are
            requested, so a failure in one would also lose the parameters.
    """

    def __init__(
        self,
        model: bridgestan.StanModel,
        digest: bytes,
        inputs: str,
        code: str | None = None,
        prefixes: Sequence[Callable[[], NativeFunction]] = (),
    ) -> None:
        if not model.param_unc_num():
            raise RuntimeError("The program has no parameters to sample.")
        self._model, self._prefixes = model, prefixes
        self.may_drop_constants = _may_contain(code, "~", "_lupdf", "_lupmf")
        self.data_digest = hashlib.sha256(inputs.encode()).hexdigest()
        self.attributes = NativeCall(is_thread_safe=is_thread_safe(model))
        self.log_density = bind_log_density(model, digest)
        self.outputs = bind_outputs(model, digest, is_random=_may_contain(code, "_rng"))
        self.output_layout, self.output_order = parse_names(model.param_names(include_tp=True, include_gq=True))
        self._parameters = parse_names(model.param_names())
        self.unconstrained_layout = build_unconstrained_layout(model.param_unc_names(), self._parameters.layout)

        rng = np.random.default_rng(0)
        position = self._find_valid_position(rng)
        offsets = rng.uniform(0, SUPPORT_PROBE_JITTER, (len(SUPPORT_PROBE_OFFSETS), len(position)))
        probes = np.r_[[position], position + offsets + np.array(SUPPORT_PROBE_OFFSETS)[:, None]]
        values = self.output_layout.split(self.evaluate_outputs(probes))
        coordinates = self.unconstrained_layout.split(probes)
        self.init = {name: values[name][0].copy() for name in coordinates}
        self.supports = {name: infer_support(coordinates[name][1:], values[name][1:]) for name in coordinates}

    def __call__(self, values: dict[str, np.ndarray]) -> float:
        return float(self.evaluate(self.unconstrain(values)[None])[0, 0])

    def unconstrain(self, values: dict[str, np.ndarray]) -> np.ndarray:
        layout, order = self._parameters
        row = np.empty(layout.size)
        row[order] = np.concatenate([np.ravel(values[name]) for name in layout.shapes])
        try:
            position = np.asarray(self._model.param_unconstrain(row))
        except RuntimeError as error:
            raise InputError(f"Stan refuses the initial values: {str(error).strip()}") from None
        for name, coordinates in self.unconstrained_layout.split(position).items():
            if not np.isfinite(coordinates).all():
                raise InputError(
                    f"The initial value of {name} is {values[name]}, which is not strictly inside its bounds."
                )
        return position

    def repair_outputs(self, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        for bind_prefix in self._prefixes:
            if (has_failed := np.isnan(rows[:, 0])).any():
                size = bind_prefix().output_size  # Reordering keeps the columns of each variable together.
                rows[has_failed, :size] = bind_prefix().map_rows(inputs[has_failed])[:, self.output_order[:size]]
        return rows

    def get_error_message(self, position: np.ndarray) -> str | None:
        position = np.ascontiguousarray(position, float)
        try:
            with serialize_calls(not self.attributes.is_thread_safe):
                self._model.log_density_gradient(position)
            self._model.param_constrain(position, include_tp=True, include_gq=True, rng=self._model.new_rng(0))
        except RuntimeError as error:
            return " ".join(str(error).split())
        return None

    def _find_valid_position(self, rng: np.random.Generator) -> np.ndarray:
        """Return a position with a finite density and gradient, or else the origin."""
        position = origin = np.zeros(self.unconstrained_layout.size)
        for _ in range(MAX_INIT_ATTEMPT_COUNT):
            if np.isfinite(self.evaluate(position[None])).all():
                return position
            position = rng.uniform(-INIT_RADIUS, INIT_RADIUS, len(origin))
        return origin
