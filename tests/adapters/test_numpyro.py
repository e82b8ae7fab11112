import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from compiled import jit
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats
from statistical_assertions import assert_within_mcse

import srmc
from srmc.targets import Target

pytestmark = pytest.mark.usefixtures("fast_compilation")


def model_with_handlers(y):
    scale = sample("scale", dist.HalfCauchy(1))
    with handlers.reparam(config={"level": LocScaleReparam(0)}):
        level = sample("level", dist.Normal(1, scale))
    floor = sample("floor", dist.TruncatedNormal(low=level))
    proportions = sample("proportions", dist.Dirichlet(jnp.ones(3)))

    def step(previous, _):
        return previous + sample("path", dist.Uniform(-1, scale)), previous

    path = scan(step, floor, None, length=3)[1]
    numpyro.factor("tilt", -proportions[0] * numpyro.param("weight", 2.0))
    with handlers.scale(scale=0.5), handlers.mask(mask=np.array([True, False, True])):
        sample("y", dist.Normal(path), obs=y)


def test_the_log_density_matches_numpyro(rng, use_float64):
    y = jnp.array([0.25, 1, 2], jnp.float32)
    target = Target.from_model(srmc.from_numpyro(model_with_handlers, y))
    positions = rng.normal(size=(4, target.schema.dimension))
    expected = jax.vmap(
        lambda flat_position: (
            -potential_energy(model_with_handlers, (y,), {}, target.schema.unconstrained_layout.split(flat_position))
        )
    )
    np.testing.assert_allclose(target.evaluate(positions)[0], jit(expected)(positions))
    assert [*target.schema.derived_dtypes] == ["level"]
    assert [*target.schema.annotations.observed] == ["y"]


def test_entries_that_obs_mask_leaves_unused_are_proper(use_float64):
    def model():
        with plate("row", 2):
            sample("y", dist.Normal(), obs=jnp.array([1.0, 0.0]), obs_mask=np.array([True, False]))

    converted = srmc.from_numpyro(model)
    assert jit(converted.log_density)({"y_unobserved": np.array([3.0, 2.0])}) == pytest.approx(
        stats.norm.logpdf([1, 2, 3]).sum()
    )
    assert converted.reference is not None


def test_each_entry_keeps_its_own_range(use_float64):
    converted = srmc.from_numpyro(lambda: sample("k", dist.DiscreteUniform(0, np.array([1, 4]), validate_args=False)))
    values = [jit(converted.log_density)({"k": np.array(k)}) for k in ([1, 4], [2, 4])]
    assert values == pytest.approx([-np.log(10), -np.inf])


def test_an_angle_is_embedded_in_the_plane():
    assert Target.from_model(srmc.from_numpyro(lambda: sample("angle", dist.VonMises(3, 2)))).schema.dimension == 2


def test_the_evidence_uses_the_prior_as_reference(seed):
    model = srmc.from_numpyro(lambda: sample("y", dist.Normal(sample("die", dist.DiscreteUniform(3, 6))), obs=5.2))
    fit = srmc.sample(model, tempering=srmc.ParallelTempering(rungs=4), chains=2, seed=seed)
    assert_within_mcse(*fit.log_evidence, np.log(stats.norm.pdf(5.2, [3, 4, 5, 6]).mean()))
    assert fit.log_evidence.error < 0.1
    assert fit._target.reference.is_uniform == np.False_, "the default reference replaced the prior"


@pytest.mark.parametrize("prior", [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal().mask(False)])
def test_an_improper_prior_gives_no_reference(prior):
    assert srmc.from_numpyro(lambda: sample("y", dist.Normal(sample("x", prior)), obs=1.0)).reference is None


def subsampled_model():
    with plate("row", 10, subsample_size=3):
        sample("x", dist.Normal())


def self_dependent_model():
    scan(lambda previous, _: (sample("x", dist.Uniform(previous, previous + 1)), None), 0.0, None, length=3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (3, "model function"),
        (lambda: sample("y", dist.Normal(), obs=1.0), "nothing to sample"),
        (lambda: sample("n", dist.Multinomial(3, np.ones(2) / 2)), "n is Multinomial"),
        (lambda: sample("k", dist.Binomial(sample("n", dist.Binomial(5, 0.5)), 0.5)), "k depends on n"),
        (lambda: sample("v", dist.ProjectedNormal(jnp.ones(3))), "support of v"),
        (lambda: sample("y", dist.Normal(sample("x", dist.Normal())), obs=np.array([1, np.nan])), "y contain NaN"),
        (lambda: 1 if sample("x", dist.Normal()) > 0 else 0, "jnp.where"),
        (subsampled_model, "subsample"),
        (self_dependent_model, "x depends on x"),
        (
            lambda: jax.lax.fori_loop(0, 2, lambda _, y: y * sample("x", dist.Normal()), np.float32(1)),
            "mixes float32 and float64",
        ),
    ],
)
def test_invalid_models_are_rejected(model, message):
    with pytest.raises(srmc.InputError, match=message):
        srmc.from_numpyro(model)


def weighted_model():
    with handlers.scale(scale=0.25):
        rate = sample("rate", dist.Gamma(3, 1))
        sample("bounded", dist.Uniform(0, rate))
        scan(lambda previous, _: (sample("step", dist.Exponential(previous)), None), rate, None, length=2)
    with plate("row", 2), handlers.scale(scale=np.array([0.5, 3])):
        sample("simplex", dist.Dirichlet(jnp.ones(3)))
        with handlers.mask(mask=np.array([True, False])):
            sample("handler_masked", dist.HalfNormal(jnp.ones(3)).to_event(1))
    sample("method_masked", dist.HalfNormal().mask(False))

    def step(previous, _):
        with handlers.scale(scale=2):
            return sample("inner", dist.Beta(2, 1 + previous)), None

    scan(step, rate, None, length=2)


def test_scale_and_mask_weight_the_jacobian_as_in_numpyro(rng, use_float64):
    target = Target.from_model(srmc.from_numpyro(weighted_model))
    positions = rng.normal(size=(3, target.schema.dimension))
    expected = jax.vmap(
        lambda flat_position: (
            -potential_energy(weighted_model, (), {}, target.schema.unconstrained_layout.split(flat_position))
        )
    )
    np.testing.assert_allclose(jit(jax.vmap(target.log_density))(positions), jit(expected)(positions))


def test_the_mean_of_a_scaled_gamma_matches_numpyro():
    model = srmc.from_numpyro(handlers.scale(lambda: sample("x", dist.Gamma(3, 1)), 0.25))
    log_x = np.linspace(-30, 6, 361)
    density = np.exp(Target.from_model(model).evaluate(log_x[:, None])[0])
    assert np.average(np.exp(log_x), weights=density) == pytest.approx(3)  # Gamma(0.75, 0.25)


def test_unused_obs_mask_entries_are_not_scaled(use_float64):
    def model():
        with plate("row", 2), handlers.scale(scale=0.25):
            sample("y", dist.HalfCauchy(), obs=jnp.array([1.0, 0.5]), obs_mask=np.array([True, False]))

    observed, unused, missing = stats.halfcauchy.logpdf([1, 3, 2])
    value = Target.from_model(srmc.from_numpyro(model)).evaluate(np.log([[3, 2]]))[0].item()
    assert value == pytest.approx(0.25 * (observed + missing + np.log(2)) + unused + np.log(3))
