"""Every name that the manual of version 0.1.0 shows. A program that uses them must keep working."""

import functools
import inspect

import pytest

import srmc
import srmc.estimators.methods
import srmc.estimators.thermodynamic

NAMES = {
    "": """sample load anneal estimate from_numpyro from_pymc from_callable from_torch real positive interval simplex
        ordered periodic binary categorical Kernel HMC NUTS MALA ULA UnderdampedLangevin RandomWalk Slice ManifoldMALA
        RiemannHMC Gibbs GWG DiscreteMALA Model Fit Estimate Problem Precision Repellence Repellence.published
        ParallelTempering TemperedTransitions InputError SamplingWarning LostProcess""",
    "Fit": """draws derived stats unconstrained verdict ladder log_evidence estimate summary text plot report extend
        save to_datatree log_likelihood posterior_predictive""",
    "TemperingSummary": "draws stepping_stone bridge thermodynamic",
    "kernels": """metropolis Point Info Density.at Density.value Density.rough_value Density.force Kernel.init
        Kernel.step Kernel.tune State.point State.step_size State.memory""",
    "repellence": "Repelled.init Repelled.step Repelled.tune",
    "estimators.methods": "Auto Plain Polynomial ZeroVariance ControlFunctional SemiExact BayesHermite RiemannSum",
    "estimators.thermodynamic": "log_evidence",
    "energy": "Ising Potts lattice RBM.train RBM.free_energy RBM.encode RBM.decode",
    "exact": """astar os_star accept_reject gaussian lipschitz gumbel_max top_k race ExactDraws AcceptedDraws
        BrokenBound OutOfBudget""",
    "gan": "calibrate latent_target refine reject metropolis_hastings LatentTarget.generate RedrawMALA Samples",
}
SAMPLE_ARGUMENTS = """target init starts data support kernel repellence tempering chains draws warmup seed derived
    keep thin tuning until track checkpoint progress dtype"""


@pytest.mark.parametrize("namespace", NAMES)
def test_the_names_exist(namespace):
    for name in NAMES[namespace].split():
        assert functools.reduce(getattr, f"{namespace}.{name}".strip(".").split("."), srmc) is not None


def test_the_arguments_and_the_results_keep_their_names(fit):
    assert set(SAMPLE_ARGUMENTS.split()) <= inspect.signature(srmc.sample).parameters.keys()
    assert [*fit.stats] == ["log_density", "acceptance", "divergent", "energy", "gradients", "step_size"]
    columns = [f"{name}{suffix}" for name in ("mean", "sd", "q5", "q50", "q95") for suffix in ("", "_error")]
    assert [*fit.summary()] == [*columns, "effective_draws", "tail_effective_draws", "r_hat"]
