"""Checks that each model's PyMC and NumPyro versions have the suite's log density, up to a constant."""

import jax
import numpy as np
import pymc as pm
from numpyro.infer.util import log_density
from pymc.model.transform.conditioning import remove_value_transforms

from benchmarks import measure, suite
from benchmarks.baselines import numpyro_models, pymc_models


def check_densities(name: str, data: dict) -> None:
    model = suite.model(name)
    with pm.Model() as pymc_model:
        getattr(pymc_models, name)(data)
    # Jitter in PyMC's unconstrained space gives points inside the supports.
    constrain = pymc_model.compile_fn(
        pymc_model.replace_rvs_by_values([pymc_model[key] for key in model.init]), inputs=pymc_model.value_vars
    )
    initial_point = pymc_model.initial_point()
    rng = np.random.default_rng(0)
    points = []
    for _ in range(5):
        jittered = {key: value + rng.uniform(-1, 1, value.shape) for key, value in initial_point.items()}
        points.append(dict(zip(model.init, constrain(jittered), strict=True)))

    expected = np.array([model.log_density(point, data) for point in points])
    densities = {
        "PyMC": remove_value_transforms(pymc_model).compile_logp(),
        "NumPyro": lambda point: log_density(getattr(numpyro_models, name), (data,), {}, point)[0],
    }
    for library, density in densities.items():
        difference_range = np.ptp(np.array([density(point) for point in points]) - expected)
        if not difference_range < 1e-6 + 1e-12 * np.abs(expected).max():
            raise SystemExit(
                f"{name}: {library}'s log density differs from the suite's, by up to {difference_range:.3g}"
            )


def main() -> None:
    options = measure.build_suite_parser(__doc__).parse_args()
    jax.config.update("jax_enable_x64", True)
    for name in options.models:
        check_densities(name, suite.model(name).load(options.data))
        print(f"{name}: the densities agree", flush=True)


if __name__ == "__main__":
    main()
