"""The learned reparameterization on JAX models: its gain over `reparameterize=False`, Neal's funnel, and scaling."""

import time

import numpy as np
from scipy import stats

from benchmarks.convergence import measure_convergence
from benchmarks.harness import build_argument_parser, format_number, print_table, run_in_subprocess
from benchmarks.reparameterization.models import STRUCTURES, build_funnel
from benchmarks.reparameterization.scaling import measure_hierarchy

STUDY_NAMES = ("structures", "funnel", "scaling")
FUNNEL_TRUTH = 0, 3, stats.norm(0, 3).ppf(0.01)


def measure_runs(model, seed_count, **options):
    """Return the geometric mean of the minimum ESS, and the median time, which excludes a run that compiled."""
    sizes, times = [], []
    for seed in range(seed_count):
        start_time = time.perf_counter()
        fit = model.sample(seed=seed, **options)
        times.append(time.perf_counter() - start_time)
        columns = [draws.reshape(*draws.shape[:2], -1) for draws in fit.draws.values()]
        sizes.append(measure_convergence(np.dstack(columns))["ess"])
    return stats.gmean(sizes), np.median(times)


def compare_structure(name, seed_count):
    model = STRUCTURES[name]()
    learned, affine = (measure_runs(model, seed_count, reparameterize=flag) for flag in (True, False))
    cells = (f"{format_number(size)} / {seconds:.2g}" for size, seconds in (learned, affine))
    return [name, *cells, f"{learned[0] / learned[1] / (affine[0] / affine[1]):.2g}"]


def check_funnel(dimension, seed_count):
    model = build_funnel(dimension)
    draws = [model.sample(seed=seed, keep="v").draws["v"] for seed in range(seed_count)]
    values = np.array([[each.mean(), each.std(), np.quantile(each, 0.01)] for each in draws])
    return [dimension, *map("{:.2f} ± {:.2f}".format, values.mean(0), stats.sem(values))]


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDY_NAMES, default=STUDY_NAMES)
    options = parser.parse_args()
    is_quick = options.quick
    if "structures" in options.only:
        rows = (compare_structure(name, 1 if is_quick else 3) for name in list(STRUCTURES)[: 1 if is_quick else None])
        print_table("Minimum ESS / seconds", ["Structure", "Default", "`reparameterize=False`", "Gain"], rows)
    if "funnel" in options.only:
        rows = (check_funnel(size, 2 if is_quick else 8) for size in ([10] if is_quick else [10, 100, 1000]))
        title = "The log variance of Neal's funnel, whose truth is {}, {} and {:.2f}".format(*FUNNEL_TRUTH)
        print_table(title, ["d", "Mean", "Sd", "1% quantile"], rows)
    if "scaling" in options.only:
        sizes, draw_count = ([2000], 50) if is_quick else ([10_000, 100_000], 250)
        rows = (run_in_subprocess(measure_hierarchy, size, draw_count) for size in sizes)
        print_table(f"A centered hierarchy, {draw_count} draws per chain", ["Effects", "ESS", "Seconds", "MB"], rows)


if __name__ == "__main__":
    main()
