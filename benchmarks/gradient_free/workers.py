"""The speed-up from a pool of workers, and the share of a run's time that is spent outside the likelihood."""

import argparse
import time
from functools import partial

import srmc
from benchmarks.gradient_free.problems import PROBLEMS


def call_slowly(log_likelihood, seconds, sleeps, x):
    """The whole call takes `seconds`: of wall time if it `sleeps`, and otherwise of this thread's processor time."""
    clock = time.perf_counter if sleeps else time.thread_time
    end_time, value = clock() + seconds, log_likelihood(x)
    if sleeps:
        time.sleep(max(end_time - clock(), 0))
    while clock() < end_time:
        pass
    return value


def time_run(name: str, seconds: float, sleeps: bool, pool: int | None) -> tuple[float, int]:
    problem = PROBLEMS[name]()
    start_time = time.perf_counter()
    model = srmc.from_callable(
        partial(call_slowly, problem.log_likelihood, seconds, sleeps), prior=problem.priors, pool=pool
    )
    fit = srmc.sample(model, seed=0)
    return time.perf_counter() - start_time, fit.gradients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["overhead", "two", "sleep"])
    parser.add_argument("--problems", nargs="+", default=["spectrum"], choices=PROBLEMS)
    parser.add_argument("--sleep", type=float, default=0.2, help="seconds per call")
    arguments = parser.parse_args()
    for name in arguments.problems:
        if arguments.study == "overhead":
            seconds, call_count = time_run(name, 0.001, False, None)
            print(f"{name}: {call_count} calls in {seconds:.1f} s, overhead {1 - 0.001 * call_count / seconds:.0%}")
        elif arguments.study == "two":
            parallel, serial = (time_run(name, 0.01, False, pool)[0] for pool in (2, None))
            print(f"{name}: {serial:.1f} s alone, {parallel:.1f} s with two workers, {serial / parallel:.2f} times")
        else:  # One worker needs at least the sum of the calls' times.
            seconds, call_count = time_run(name, arguments.sleep, True, 32)
            print(f"{name}: {seconds:.1f} s with 32 workers, {arguments.sleep * call_count / seconds:.1f} times")


if __name__ == "__main__":
    main()
