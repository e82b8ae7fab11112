"""Figure 4: the MSE of the sample mean against ρ, the decay exponent of the history's step size."""

import sys

from experiments import command, means
from experiments.means import report_results as report_results

ALPHA = 1
DECAYS = 0.6, 0.8, 1


def build_rules(setup):
    return {f"ρ = {decay}": setup.build_rule(ALPHA, decay=decay) for decay in DECAYS}


def run_experiment(options):
    return means.run_sweep(options.quick, build_rules)


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
