"""Figure 5: the MSE of the sample mean against ε, the finite-difference step of the proposal gradient."""

import sys

from experiments import command, means
from experiments.means import report_results as report_results

ALPHA = 1
EPSILONS = 1e-5, 0.1, ALPHA


def build_rules(setup):
    return {f"ε = {epsilon:g}": setup.build_rule(ALPHA, "difference", epsilon=epsilon) for epsilon in EPSILONS}


def run_experiment(options):
    return means.run_sweep(options.quick, build_rules)


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
