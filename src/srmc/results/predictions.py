"""Pointwise log likelihoods and predictions, for the fitted data or for new data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, Union

import jax
import numpy as np

from srmc.adapters.draws import Draws, derive_seed, flatten_draws
from srmc.diagnostics.problems import format_names
from srmc.errors import InputError
from srmc.recording.trace import Trace
from srmc.runtime.memory import require_memory
from srmc.targets import Model
from srmc.targets.layout import flatten_with_paths
from srmc.targets.native_program import NativeProgram
from srmc.targets.schema import Annotations

if TYPE_CHECKING:
    import pandas

MAX_DEFAULT_LOG_LIKELIHOOD_ELEMENTS = 2**23  # 64 MiB in float64.
LOG_LIKELIHOOD_NAME = "log_lik"  # The convention of Stan programs.
_NEEDS_ADAPTER = "a model from `srmc.from_numpyro`, `srmc.from_pymc` or `srmc.from_bambi` with observed variables"

NewData: TypeAlias = Union[Model, "pandas.DataFrame", None]


@dataclass(frozen=True)
class Predictions:
    trace: Trace
    model: Model | None  # The fitted one.
    saved_log_likelihood: Draws  # From the file of a loaded fit.

    @property
    def has_default_log_likelihood(self) -> bool:
        """Whether the fitted data have one, of a size that is exported by default."""
        is_small = self._count_values(None) <= MAX_DEFAULT_LOG_LIKELIHOOD_ELEMENTS
        return bool(self._get_stored_log_likelihood()) or (self.has_observations and is_small)

    @property
    def has_observations(self) -> bool:
        """Whether the model is present, and can predict its observations from the stored draws."""
        has_draws = set(self._parameter_names) <= set(self.trace.kept_names)
        return bool(self.model and self.model.log_likelihood and has_draws)

    def compute_log_likelihood(self, target: NewData = None) -> Draws:
        if target is None and (stored := self._get_stored_log_likelihood()):
            return {name: array.copy() for name, array in stored.items()}
        model = self._select_model(target)
        if isinstance(model.log_density, NativeProgram):
            if target is None or LOG_LIKELIHOOD_NAME not in model.log_density.output_layout.shapes:
                raise _build_error(f"a generated quantity named {LOG_LIKELIHOOD_NAME}, which `keep` must include")
            return {LOG_LIKELIHOOD_NAME: self._run_program(model, 0)[LOG_LIKELIHOOD_NAME]}
        if not model.log_likelihood:
            raise _build_error(_NEEDS_ADAPTER)
        draws = self._select_draws(model, allows_missing=False)
        with _report_invalid_data(target):
            return model.log_likelihood(draws)

    def draw(self, seed: int | None, target: NewData = None, draw_stride: int = 1) -> Draws:
        model = self._select_model(target)
        if isinstance(model.log_density, NativeProgram) and target is not None:
            return self._run_program(model, derive_seed(seed))
        if not model.predict:
            raise _build_error(_NEEDS_ADAPTER)
        draws = self._select_draws(model, allows_missing=True, draw_stride=draw_stride)
        with _report_invalid_data(target):
            predictions = model.predict(draws, derive_seed(seed))
        if not predictions:
            raise _build_error(_NEEDS_ADAPTER)
        return predictions

    def warn_if_stale(self, target: NewData) -> None:
        if isinstance(model := self.model if target is None else target, Model):
            model.warn_if_stale()

    @property
    def _parameter_names(self) -> list[str]:
        return jax.tree.leaves(self.trace.schema.tree_structure)

    def _get_stored_log_likelihood(self) -> Draws:
        trace = self.trace
        if self.model and self.model.log_likelihood:
            return {}
        if LOG_LIKELIHOOD_NAME in trace.kept_names and LOG_LIKELIHOOD_NAME in trace.schema.derived_dtypes:
            return {LOG_LIKELIHOOD_NAME: trace.get_draws()[LOG_LIKELIHOOD_NAME]}
        return self.saved_log_likelihood

    def _select_model(self, target: NewData) -> Model:
        pandas = sys.modules.get("pandas")
        if not isinstance(target, Model | None) and not (pandas and isinstance(target, pandas.DataFrame)):
            example = "`srmc.from_pymc(model)`"
            raise InputError(f"target must be the model on new data, such as {example}, got {target!r:.80}.")
        model = target if isinstance(target, Model) else self.model
        table = target.origin.table if isinstance(target, Model) else target
        if model is None or (table is not None and self.model is None):
            raise _build_error("the model, which a file does not hold: `srmc.load(path, target=...)`")
        if table is None:
            return model
        if not (self.model and self.model.origin.with_table):
            raise InputError("target can be a data frame or a Bambi model only if the fit is of a Bambi model.")
        if model.init.keys() != self.model.init.keys():
            raise InputError(f"target is another model: its parameters are {format_names(list(model.init))}.")
        return self.model.origin.with_table(table)

    def _select_draws(self, model: Model, allows_missing: bool, draw_stride: int = 1) -> Draws:
        """Return the draws of the parameters of `model`, or raise `InputError` if they mean something else there."""
        schema, init = self.trace.schema, flatten_with_paths(model.init)[0]
        fitted = [name for name in init if name in self._parameter_names]
        if missing := [name for name in fitted if name not in self.trace.kept_names]:
            raise _build_error(f"the draws of every parameter, and `keep` or `track` left out {missing[0]}")
        # An observed variable becomes a parameter if its data is omitted. Any other new name may be a renamed one.
        is_extension = len(fitted) == len(self._parameter_names)
        for name in (name for name in init if name not in fitted):
            if not (allows_missing and (is_extension or name in schema.annotations.observed)):
                raise InputError(f"The fit has no draws of {name}, a parameter of target. If it is data, pass it.")
        draws, annotations = self.trace.get_draws(), Annotations.from_model(model, {})
        fitted_coords = schema.annotations.coords
        for name in fitted:
            if np.shape(init[name]) != draws[name].shape[2:]:
                raise InputError(
                    f"{name} has shape {draws[name].shape[2:]} in the fit and {np.shape(init[name])} in target. New "
                    "data must keep the groups of the fitted data, and a latent variable for each row cannot be reused."
                )
            for dim in annotations.coords.keys() & fitted_coords.keys() & set(map(str, annotations.dims.get(name, ()))):
                if not np.array_equal(annotations.coords[dim], fitted_coords[dim]):
                    raise InputError(f"The coords of {dim}, a dimension of {name}, differ between the fit and target.")
        require_memory(8 * self._count_values(model) // draw_stride, "One number for each observation and draw")
        return {name: draws[name][:, ::draw_stride] for name in fitted}

    def _count_values(self, model: Model | None) -> int:
        """Over all draws, by default for the fitted observations."""
        row_count = sum(array.size for array in self.trace.schema.annotations.observed.values())
        if model and model.origin.table is not None:
            row_count = len(model.origin.table)
        elif model:
            new = [
                value for name, value in flatten_with_paths(model.init)[0].items() if name not in self._parameter_names
            ]
            row_count = sum(map(np.size, [*(model.observed or {}).values(), *new]))
        return self.trace.chain_count * (self.trace.step_count // self.trace.thin) * row_count

    def _run_program(self, model: Model, seed: int) -> Draws:
        """The transformed parameters and generated quantities of a Stan program, at each draw."""
        program = model.log_density
        assert isinstance(program, NativeProgram)
        rows, draw_shape = flatten_draws(self._select_draws(model, allows_missing=False))
        require_memory(8 * program.output_layout.size * int(np.prod(draw_shape)), "The program's outputs at each draw")
        positions = [program.unconstrain(dict(zip(rows, row, strict=True))) for row in zip(*rows.values(), strict=True)]
        counters = np.random.default_rng(seed).integers(2**32, size=len(positions))
        outputs = program.evaluate_outputs(np.array(positions), counters).reshape(*draw_shape, -1)
        return {name: array for name, array in program.output_layout.split(outputs).items() if name not in rows}


def _build_error(requirement: str) -> InputError:
    return InputError(f"Log likelihoods and predictions need {requirement}.")


@contextmanager
def _report_invalid_data(target: NewData) -> Iterator[None]:
    """New data meets its model only here, since it is never sampled."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        if target is None or isinstance(error, InputError):
            raise
        raise InputError(f"The model fails on the data of target. {type(error).__name__}: {error}") from error
