import numpy as np
import pytest
from statistical_assertions import assert_within_mcse

import srmc
from srmc.targets import Target

torch = pytest.importorskip("torch")


def test_values_and_scores_come_from_autograd(rng):
    def log_density(x, data):
        sd, _, mu = x.values()
        return torch.distributions.Normal(mu, sd).log_prob(data["y"]).sum()

    y, init = rng.normal(size=5), {"sd": 1.0, "unused": np.zeros(2), "mu": 0.0}
    target = Target.from_model(srmc.Model(srmc.from_torch(log_density), init, {"y": y}, {"sd": srmc.positive}))
    with torch.no_grad():
        (value,), (score,) = target.evaluate(np.array([[np.log(2), 0, 0, 1]]))
    z = (y - 1) / 2
    assert value == pytest.approx(-0.5 * z @ z - 2.5 * np.log(2 * np.pi) - 4 * np.log(2))
    assert score == pytest.approx([z @ z - 4, 0, 0, z.sum() / 2])


def test_gan_modules_in_training_mode_are_evaluated_as_frozen_copies(seed):
    generator = torch.nn.Sequential(torch.nn.BatchNorm1d(2, eps=1e-12), torch.nn.Dropout())
    generator[0].running_var[:] = 0.25
    logit = torch.nn.Linear(2, 1)
    logit.load_state_dict({"weight": torch.tensor([[0.5, -0.25]]), "bias": torch.zeros(1)})
    target = srmc.gan.latent_target(generator, logit, latent_shape=2)
    np.testing.assert_allclose(target.generate(np.ones((7, 2))), 2)

    fit = srmc.sample(target, draws=150, chains=2, warmup=150, seed=seed)
    value, error = fit.estimate()
    assert_within_mcse(value, error + 1e-6, [1, -0.5])
    assert generator.training
    assert generator[0].num_batches_tracked == 0
    assert logit.weight.dtype == torch.float32
    assert logit.weight.grad is None
