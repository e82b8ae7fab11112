"""The support of a PyMC variable: the equivalent srmc support if there is one, otherwise PyMC's transform."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob import transforms
from pymc.pytensorf import constant_fold
from pymc.util import UNSET
from pytensor.graph import rewrite_graph
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle

from srmc.adapters.pymc_graphs import JaxFunction, copy_dims, drop_dims, find_used_inputs, freeze_graphs, make_input
from srmc.adapters.pymc_missing import is_partly_observed
from srmc.errors import InputError
from srmc.runtime.dtypes import use_dtype
from srmc.targets import supports
from srmc.types import Array

# A support, or a function that builds it from the values of the variables that it depends on.
SupportSpec = supports.Support | Callable[[dict[str, Any]], supports.Support]

# By class name, since `pymc.dims` has classes of its own, and importing it registers rewrites.
_EQUIVALENT_SUPPORTS = {
    "LogTransform": supports.positive,
    "LogOddsTransform": supports.interval(0, 1),
    # PyMC's transform repeats the density along the real line, which makes it improper.
    "CircularTransform": supports.periodic(-np.pi, np.pi),
}


@dataclass(frozen=True)
class TransformSupport(supports.Support):
    """The range of a PyMC transform."""

    transform_name: str
    shape: tuple[int, ...]  # Of the unconstrained coordinates.
    backward: JaxFunction
    forward: JaxFunction
    name: str  # The key of the variable in the argument of `backward` and `forward`.
    parent_values: dict[str, Array] | None = None  # Of the variables on which the transform depends.

    def bind_parents(self, parent_values: dict[str, Array]) -> "TransformSupport":
        return replace(self, parent_values=parent_values)

    def get_unconstrained_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.shape

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        results = self.backward((self.parent_values or {}) | {self.name: unconstrained})
        return results["value"], results["log_jacobian"]

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        unconstrained = self.forward((self.parent_values or {}) | {self.name: value})["unconstrained"]
        return value.__array_namespace__().asarray(jnp.asarray(unconstrained))

    def __repr__(self) -> str:
        return f"that of PyMC's {self.transform_name} transform"


class PackedCorrelations(supports.Support):
    """The upper triangle of a correlation matrix. PyMC 5's interval transform ignores positive definiteness."""

    MATRIX_SUPPORT = supports.Constrained("corr_matrix")

    def __init__(self, entry_count: int) -> None:
        self.order = (1 + math.isqrt(1 + 8 * entry_count)) // 2
        self._unconstrain = jax.jit(self._compute_unconstrained)  # Eager mode compiles each operation separately.

    def constrain(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        matrix, log_jacobian = self.MATRIX_SUPPORT.constrain(unconstrained)
        return matrix[self._build_index()], log_jacobian

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        return value.__array_namespace__().asarray(self._unconstrain(value))

    def _build_index(self) -> tuple[Any, ...]:
        """Return new index arrays: JAX reuses its copy of a NumPy array even in a trace with another dtype."""
        return (..., *np.triu_indices(self.order, 1))

    def _compute_unconstrained(self, value: Array) -> Array:
        upper = jnp.zeros((*value.shape[:-1], self.order, self.order)).at[self._build_index()].set(value)
        return self.MATRIX_SUPPORT.unconstrain(upper + upper.mT + jnp.eye(self.order))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return "the upper triangles of positive definite correlation matrices"


def get_distribution(variable: TensorVariable) -> TensorVariable:
    """Return the plain random variable that underlies a `pymc.dims` variable or a partly observed one."""
    if is_partly_observed(variable):
        return variable.owner.inputs[0]
    if (tensor := drop_dims(variable)) is variable:
        return variable
    lowered: Any = rewrite_graph(tensor, include=("lower_xtensor",), clone=True)
    while isinstance(lowered.owner.op, DimShuffle):
        lowered = lowered.owner.inputs[0]
    return lowered


def _get_default_transform(variable: TensorVariable) -> transforms.Transform | None:
    """Return the transform that PyMC assigns to `variable`. Its public API gives that only through a model."""
    scratch_model = pm.Model(model=None)
    scratch_model.create_value_var(variable, default_transform=UNSET, transform=UNSET)
    return scratch_model.rvs_to_transforms[variable]


def has_default_transform(variable: TensorVariable, transform: transforms.Transform | None) -> bool:
    """Return whether `transform` preserves the support of the distribution of `variable`."""
    if transform is None:
        return True
    default = _get_default_transform(get_distribution(variable))
    return default is not None and transform.name == default.name


def build_continuous_support(
    name: str, variable: TensorVariable, transform: transforms.Transform | None, inputs: dict[str, TensorVariable]
) -> SupportSpec:
    """Return the support of `variable`, whose parameters are graphs of `inputs`."""
    distribution, parameters = get_distribution(variable), variable.owner.inputs
    op = distribution.owner.op
    if is_partly_observed(variable):
        return _get_missing_entry_support(variable, inputs)
    if isinstance(op, LKJCorrRV) and has_default_transform(variable, transform):
        # PyMC 6 has a Cholesky factor, and a transform under which the tails are polynomial.
        if op.ndim_supp == 1:
            return PackedCorrelations(inputs[name].type.shape[-1])
        return supports.Constrained("corr_cholesky")
    if transform is None and drop_dims(variable) is variable:
        transform = _get_default_transform(variable)  # Without one, the support would have hard boundaries.
    if transform is None and isinstance(op, pm.Wishart):
        return supports.Constrained("positive_definite")
    if (support := _find_builtin_support(transform, parameters, inputs)) is not None:
        return support
    assert transform is not None
    forward = transform.forward(copy_dims(inputs[name], variable), *parameters)
    (frozen_forward,) = freeze_graphs([forward])
    shape = tuple(map(int, constant_fold([frozen_forward.shape])[0]))
    unconstrained = make_input(forward.dtype, shape)
    value = transform.backward(copy_dims(unconstrained, forward), *parameters)
    value = value if drop_dims(value) is value else value.transpose(*variable.type.dims)
    log_jacobian = pt.sum(drop_dims(transform.log_jac_det(copy_dims(unconstrained, forward), *parameters)))
    backward = JaxFunction(inputs | {name: unconstrained}, {"value": value, "log_jacobian": log_jacobian})
    support = TransformSupport(transform.name, shape, backward, JaxFunction(inputs, {"unconstrained": forward}), name)
    return support.bind_parents if backward.inputs.keys() - {name} else support


def _find_builtin_support(
    transform: transforms.Transform | None, parameters: list[TensorVariable], inputs: dict[str, TensorVariable]
) -> supports.Support | None:
    if transform is None:
        return supports.real
    if type(transform).__module__.startswith("pymc.") and type(transform).__name__ in _EQUIVALENT_SUPPORTS:
        return _EQUIVALENT_SUPPORTS[type(transform).__name__]
    if isinstance(transform, transforms.IntervalTransform):
        bounds = _evaluate_constants([pt.as_tensor(bound) for bound in transform.get_a_and_b(parameters)[:2]], inputs)
        if bounds and all(np.isfinite(bound).all() or np.isinf(bound).all() for bound in bounds):
            return supports.interval(*bounds)
    return None


def _get_missing_entry_support(variable: TensorVariable, inputs: dict[str, TensorVariable]) -> supports.Support:
    """Return the support of missing entries. PyMC assigns them no transform, even if their distribution is bounded."""
    distribution, mask = variable.owner.inputs
    transform = _get_default_transform(distribution)
    support = _find_builtin_support(transform, distribution.owner.inputs, inputs) or supports.real
    if not isinstance(support, supports.Interval):
        return support
    mask = constant_fold(freeze_graphs([mask]))[0]
    bounds = (
        None if bound is None else np.broadcast_to(bound, mask.shape)[mask] for bound in (support.low, support.high)
    )
    return supports.Interval(*bounds)


def move_inside_supports(
    initial_values: dict[str, np.ndarray], support_by_name: dict[str, SupportSpec], explicit_names: set[str]
) -> dict[str, np.ndarray]:
    """Return `initial_values` with the entries that lie on a bound moved to 0 in unconstrained space.

    PyMC's initial point can lie on a bound, as for a Student t truncated at its mean. An `initval` outside the support,
    for a variable in `explicit_names`, is left unchanged and reported later.
    """
    init: dict[str, np.ndarray] = {}
    with use_dtype(float), np.errstate(all="ignore"):
        for name, support in support_by_name.items():
            support = support(init) if callable(support) else support
            value = np.asarray(initial_values[name])
            if not isinstance(support, supports.Discrete):
                unconstrained = support.unconstrain(value.astype(float))
                is_invalid_initval = name in explicit_names and np.isnan(unconstrained).any()
                if not np.isfinite(unconstrained).all() and not is_invalid_initval:
                    value = np.asarray(support.constrain(jnp.where(np.isfinite(unconstrained), unconstrained, 0))[0])
            init[name] = value
    return init


def build_discrete_support(
    name: str, variable: TensorVariable, inputs: dict[str, TensorVariable]
) -> supports.Discrete | None:
    """Return the support of `variable`, whose parameters are graphs of `inputs`, or None if its range is unknown."""
    if not (bounds := _list_bounds(variable)):
        return None
    if not (constant_bounds := _evaluate_constants([pt.as_tensor(bound) for bound in bounds], inputs)):
        raise InputError(f"The range of the discrete variable {name} depends on other variables. Use a fixed range.")
    low, high = min(map(np.min, constant_bounds[::2])), max(map(np.max, constant_bounds[1::2]))
    return supports.build_integer_support(np.ceil(low), high) if np.isfinite(low) else None


def _list_bounds(variable: TensorVariable) -> list[Any]:
    """Return the lower and the upper bound of each component of a mixture in turn, or nothing if any is unknown."""
    node = get_distribution(variable).owner
    op = node.op
    if isinstance(op, pm.Mixture):
        components = [*map(_list_bounds, node.inputs[2:])]  # After the generator and the weights.
        return [bound for bounds in components for bound in bounds] if all(components) else []
    if isinstance(op, TruncatedRV):
        low, high = node.inputs[-2:]
        # All other discrete distributions are nonnegative.
        return [low if isinstance(op.base_rv_op, pm.DiscreteUniform) else pt.maximum(low, 0), high]
    family = next((family for family in _RANGE_FUNCTIONS if isinstance(op, family)), None)
    return [*_RANGE_FUNCTIONS[family](*op.dist_params(node))] if family else []


_RANGE_FUNCTIONS: dict[type, Callable[..., Any]] = {
    pm.Bernoulli: lambda p: (0, 1),
    pm.Categorical: lambda p: (0, p.shape[-1] - 1),
    pm.DiscreteUniform: lambda lower, upper: (lower, upper),
    pm.Binomial: lambda n, p: (0, n),
    pm.BetaBinomial: lambda n, alpha, beta: (0, n),
    pm.DiracDelta: lambda value: (value, value),
    pm.Poisson: lambda *_: (0, np.inf),
    pm.NegativeBinomial: lambda *_: (0, np.inf),
    pm.Geometric: lambda *_: (1, np.inf),
    pm.HyperGeometric: lambda success_count, failure_count, n: (0, pt.minimum(success_count, n)),
}


def _evaluate_constants(graphs: list[TensorVariable], inputs: dict[str, TensorVariable]) -> list[np.ndarray] | None:
    """Return the values of `graphs`, or None if any depends on `inputs`."""
    folded = constant_fold(freeze_graphs(graphs), raise_not_constant=False)
    symbolic = [value for value in folded if isinstance(value, TensorVariable)]
    return None if find_used_inputs(symbolic, inputs) else [np.asarray(value) for value in folded]
