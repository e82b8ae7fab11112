"""A log density together with its initial values, data and supports."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

from srmc.errors import InputError
from srmc.targets.batch_density import BatchDensity
from srmc.types import PyTree

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class ModelOrigin:
    """What an adapter knows about the library's model, for predictions."""

    log_prior: Callable[[PyTree], PyTree] | None = None
    factor_names: tuple[str, ...] = ()  # Terms of the log density that are neither a prior nor an observation.
    find_changed_data: Callable[[], str | None] | None = None  # Names data that differs from the adapter's copy.
    # A formula's data frame, and the model that predicts another one's rows with the transformations fitted to it.
    table: "pandas.DataFrame | None" = None
    with_table: Callable[["pandas.DataFrame"], "Model"] | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """The result of the adapters, `srmc.energy` and `srmc.gan`. It supplies the arguments that `srmc.sample` omits.

    Attributes:
        reference: a normalized distribution to temper from, such as the prior.
        derived: as for `srmc.sample`, whose argument `derived` adds to these quantities.
        dims: by variable, a name or None for each of its axes.
        coords: by dimension, a label for each index along it.
        observed: the observations by name.
        log_likelihood: maps the draws by name, each shaped (chain, draw, ...), to such arrays by observed variable.
        predict: maps the draws and a seed to new observations, and to draws of any parameter that they lack.
    """

    log_density: Callable[..., PyTree]
    init: PyTree = None
    data: PyTree = None
    support: PyTree = None
    kernel: PyTree = None  # A kernel, or a mapping from names to kernels.
    reference: PyTree = None
    _: KW_ONLY
    derived: Callable[..., PyTree] | None = None
    dims: Mapping[str, Sequence[str | None]] | None = None
    coords: Mapping[str, Any] | None = None
    observed: Mapping[str, Any] | None = None
    log_likelihood: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    predict: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    origin: ModelOrigin = ModelOrigin()

    @classmethod
    def from_arguments(cls, target: "Model | Callable[..., PyTree]", **arguments: PyTree) -> Self:
        """Combine `target` with the other arguments of a call. Those that are not None override a model's fields."""
        if not isinstance(target, Model):
            return cls(target, **arguments)
        overrides = {name: value for name, value in arguments.items() if value is not None}
        for name in ("data", "support"):
            if name in overrides and not isinstance(target.log_density, BatchDensity):
                raise InputError(f"This target already defines its {name}, so omit `{name}=`.")
        if isinstance(target.init, Mapping) and isinstance(overrides.get("init"), Mapping):
            target.check_names("init", overrides["init"])
            overrides["init"] = {**target.init, **overrides["init"]}
        if isinstance(target.support, Mapping) and isinstance(overrides.get("support"), Mapping):
            overrides["support"] = {**target.support, **overrides["support"]}
        defaults = {name: getattr(target, name) for name in Model.__dataclass_fields__}
        return cls(**defaults | overrides)

    def warn_if_stale(self) -> None:
        if name := self.origin.find_changed_data and self.origin.find_changed_data():
            warnings.warn(
                f"The data {name} has changed since `srmc.from_pymc` copied it, and this call uses the old values. For "
                "the new ones, convert the model again: `fit.posterior_predictive(target=srmc.from_pymc(model))`.",
                stacklevel=2,
            )

    def check_names(self, label: str, values: PyTree) -> None:
        """Raise `InputError` if `values`, the argument `label`, has a key that is not a parameter."""
        if not (isinstance(self.init, Mapping) and isinstance(values, Mapping)):
            return
        if unknown_names := values.keys() - self.init.keys():
            names = ", ".join(map(str, self.init))
            raise InputError(f"{label} names {min(unknown_names, key=str)!r}, but the parameters are {names}.")
