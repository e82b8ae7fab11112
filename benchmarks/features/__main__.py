"""The time of every feature at one size and at ten times that size, excluding compilation, on held-out models."""

import time
import warnings

from benchmarks.features import sampling, specialized, stored
from benchmarks.harness import build_argument_parser, print_table

FEATURES = sampling.FEATURES | specialized.FEATURES | stored.FEATURES


def time_second_call(function, *arguments):
    """Return the seconds and the result of a second call, which excludes compilation."""
    function(*arguments)
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def build_row(name):
    function, (size, unit), (label, baseline) = FEATURES[name]
    small_seconds, _ = time_second_call(function, size)
    large_seconds, result = time_second_call(function, 10 * size)
    seconds, factor = time_second_call(baseline, 10 * size, result)
    baseline_cell = f"{label}: {seconds * (factor or 1):.2g}"
    return (
        name,
        f"{size:,} {unit}",
        f"{small_seconds:.2g}",
        f"{large_seconds:.2g}",
        f"× {large_seconds / small_seconds:.1f}",
        baseline_cell,
    )


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of the feature names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [name for name in FEATURES if any(part in name for part in options.only)]
    header = ["Feature", "Size", "Seconds", "At 10× size", "Growth", "Baseline at 10× size"]
    print_table("Every feature", header, map(build_row, names[:1] if options.quick else names))


if __name__ == "__main__":
    main()
