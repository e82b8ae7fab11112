"""A rough count of a jaxpr's arithmetic, for decisions that must not depend on a clock. The constants are empirical."""

import math

from jax.extend.core import Jaxpr

from srmc.tracing.jaxprs import get_open_jaxpr, get_shape, iterate_nested_jaxprs

# In additions, per element. Any other primitive counts as 1.
WEIGHTS = dict.fromkeys(["exp", "log", "log1p", "expm1", "logistic", "tanh", "pow", "erf", "gather", "scatter-add"], 8)
WEIGHTS |= {"lgamma": 100, "broadcast_in_dim": 0, "reshape": 0, "convert_element_type": 0, "squeeze": 0}
ASSUMED_ITERATION_COUNT = 30  # Of a `while_loop`.


def count_operations(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, shapes = equation.primitive.name, [get_shape(atom) for atom in (*equation.invars, *equation.outvars)]
        if nested := [count_operations(get_open_jaxpr(each)) for each in iterate_nested_jaxprs(equation)]:
            total += max(nested) * (ASSUMED_ITERATION_COUNT if name == "while" else equation.params.get("length", 1))
        elif name in ("dot_general", "cholesky", "triangular_solve"):
            sizes = [math.prod(shape) for shape in shapes]
            total += math.sqrt(sizes[0] * sizes[-2] * sizes[-1])
        else:
            total += WEIGHTS.get(name, 1) * max(map(math.prod, shapes), default=0)
    return total
