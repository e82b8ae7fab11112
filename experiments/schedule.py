"""Figure 6: a fixed α against an adaptive one, which increases as n / (C + n / α)."""

import sys

from experiments import command, figures, means, runs

ALPHAS = 0.5, 1, 2, 5


def build_rules(setup):
    """The rising schedule has the authors' C = 1,000. The frozen one stops at 0.8 α, at the end of the burn-in."""
    rules = {}
    for alpha in ALPHAS:
        schedules = {
            "frozen": {"schedule": "adaptive", "ramp": setup.burn_in / (4 * alpha), "freeze_after": setup.burn_in},
            "rising": {"schedule": "adaptive"},
            "fixed": {},
        }
        for name, settings in schedules.items():
            rules[f"{name}, α = {alpha}"] = setup.build_rule(alpha, **settings)
    return rules


def run_experiment(options):
    return means.run_sweep(options.quick, build_rules)


def plot_mse_ratios(axes, curves):
    ratios = {name: means.estimate_mse_ratio(curves[runs.BASE], curve) for name, curve in curves.items()}
    for schedule, color in zip(("fixed", "rising", "frozen"), figures.PUBLISHED_COLORS[1:], strict=False):
        label = f"{runs.PUBLISHED}, {schedule}"
        alphas = [alpha for alpha in ALPHAS if f"{label}, α = {alpha}" in ratios]
        if alphas:
            values, errors = zip(*(ratios[f"{label}, α = {alpha}"] for alpha in alphas), strict=True)
            axes.errorbar(alphas, values, errors, color=color, marker="o", label=label)
    for name in runs.BASE, runs.DEFAULT:
        value, error = ratios[name]
        color = figures.ARM_COLORS[name]
        axes.axhline(value, color=color, label=name)
        axes.axhspan(value - error, value + error, color=color, alpha=0.2, linewidth=0)


def report_results(results):
    means.print_mse_ratios(results)
    figure, (panels,) = figures.create_panels(1, len(results), height=3, width=2.9)
    for axes, (setup_name, curves) in zip(panels, results.items(), strict=True):
        plot_mse_ratios(axes, curves)
        axes.set(title=setup_name, xlabel="α", yscale="log", ylim=(0.03, 100), xticks=ALPHAS)
    panels[0].set_ylabel("MSE ratio")
    figures.add_legend(figure, panels[0])
    return figure


if __name__ == "__main__":
    command.run_command(sys.modules[__name__])
