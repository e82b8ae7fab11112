"""Kill checkpointed runs at random times, resume them, and check that they are bit-identical to uninterrupted runs.

Then test a full disk, a truncated file, and a file that srmc did not write.
"""

import multiprocessing
import resource
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import xarray

import srmc
from benchmarks.harness import build_argument_parser, format_counts, print_table, run_in_subprocess
from benchmarks.reliability.healthy_models import build_logistic_regression
from srmc.storage import checkpoints

STEP_COUNT = 3000  # For warm-up, and again for sampling.
STARTING, WARM_UP, SAMPLING, SAVING, DONE = range(5)
PHASES = {WARM_UP: "warm-up", SAMPLING: "sampling", SAVING: "saving"}

# Child processes are forked from a server that has done the slow imports but has never initialized JAX.
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["benchmarks.reliability.healthy_models", "h5netcdf", "h5py", "xarray"])


def sample(seed: int, checkpoint: Path | None = None, draws: int = STEP_COUNT) -> srmc.Fit:
    return build_logistic_regression(1000).sample(warmup=STEP_COUNT, draws=draws, seed=seed, checkpoint=checkpoint)


def serialize_fit(fit: srmc.Fit) -> list:
    arrays = [fit.draws, *fit.unconstrained, *fit.stats.values(), fit.summary().to_numpy()]
    return [*(array.tobytes() for array in arrays), fit.gradients, fit.verdict]


def sample_and_save_often(seed: int, checkpoint: Path, phase) -> None:
    """Run in a child process. The parent reads the shared value `phase` after it kills the child."""
    checkpoints.MIN_SECONDS_BETWEEN_CHECKPOINTS = 0.02
    checkpoints.MAX_SAVING_TIME_FRACTION = 0.7
    write_run = checkpoints.write_run

    def write_and_report(path, saved):
        # The first save also loads compiled programs, so the parent's timer starts after it.
        phase.value = STARTING if phase.value == STARTING else SAVING
        write_run(path, saved)
        if saved.result.is_finished:
            phase.value = DONE
        else:
            phase.value = SAMPLING if saved.result.trace.step_count else WARM_UP

    checkpoints.write_run = write_and_report
    sample(seed, checkpoint)


def run_child(seed: int, checkpoint: Path, seconds: float | None) -> int:
    """Start or resume a run, kill it `seconds` after its first save, and return the phase in which it ended."""
    phase = FORKSERVER_CONTEXT.RawValue("i", STARTING)
    child = FORKSERVER_CONTEXT.Process(target=sample_and_save_often, args=(seed, checkpoint, phase))
    child.start()
    while phase.value == STARTING and child.is_alive():
        time.sleep(0.002)
    child.join(seconds)
    child.kill()
    child.join()
    if child.exitcode > 0 or phase.value == STARTING:
        raise RuntimeError(f"The run with seed {seed} failed to start or to resume.")
    return phase.value


def build_kill_rows(kill_count: int, directory: Path):
    rng = np.random.default_rng(0)
    phases = []
    is_identical = []
    sample(0, draws=10)  # Fill the compilation cache, which the child processes share.
    for seed in count():
        start_time = time.perf_counter()
        uninterrupted = sample(seed)
        max_delay = (time.perf_counter() - start_time) / 2
        checkpoint = directory / f"{seed}.nc"
        previous_kill_count = len(phases)
        while True:
            timeout = rng.uniform(0, max_delay) if len(phases) < kill_count else None
            phase = run_child(seed, checkpoint, timeout)
            if phase == DONE:
                break
            phases.append(PHASES[phase])
        is_identical.append(serialize_fit(srmc.load(checkpoint)) == serialize_fit(uninterrupted))
        yield (
            seed,
            len(phases) - previous_kill_count,
            format_counts(phases[previous_kill_count:]),
            "yes" if is_identical[-1] else "**NO**",
        )
        if len(phases) == kill_count:
            break
    yield "**All**", kill_count, format_counts(phases), f"{sum(is_identical)} of {len(is_identical)}"


def get_outcome(action, path: Path) -> tuple[str, str]:
    """Return what `action(path)` raises or reports, and whether the files in the directory of `path` are unchanged."""

    def read_files() -> dict[Path, bytes]:
        return {file: file.read_bytes() for file in path.parent.iterdir()}

    original_files = read_files()
    outcome = "**NO ERROR**"
    try:
        for kind, message in getattr(action(path), "problems", ()):
            outcome = f"problem {kind}: {message}".replace(str(path), path.name)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}".replace(str(path), path.name)
    return outcome, "yes" if read_files() == original_files else "**NO**"


def run_with_full_disk(path: Path) -> list[tuple[str, ...]]:
    fit = srmc.load(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2,) * 2)
    return [
        ("full disk, checkpoint", *get_outcome(lambda path: sample(0, path, draws=STEP_COUNT + 100), path)),
        ("full disk, `save`", *get_outcome(fit.save, path)),
    ]


def build_invalid_file_rows(valid_path: Path):
    yield from run_in_subprocess(run_with_full_disk, valid_path)
    yield "another seed's checkpoint", *get_outcome(lambda path: sample(1, path), valid_path)
    content = valid_path.read_bytes()
    path = valid_path.with_name("bad.nc")
    for name, write in {
        "truncated to half": lambda: path.write_bytes(content[: len(content) // 2]),
        "last byte removed": lambda: path.write_bytes(content[:-1]),
        "empty": lambda: path.write_bytes(b""),
        "text": lambda: path.write_text("a,b\n1,2\n"),
        "netCDF not written by srmc": lambda: xarray.Dataset({"a": ("i", [1.0])}).to_netcdf(path, engine="h5netcdf"),
    }.items():
        write()
        yield f"{name}, checkpoint", *get_outcome(lambda path: sample(0, path), path)
        yield f"{name}, `load`", *get_outcome(srmc.load, path)


def main() -> None:
    options = build_argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        header = ["Seed", "Kills", "Killed during", "Bit-identical"]
        print_table("Kills", header, build_kill_rows(6 if options.quick else 50, Path(directory)))
        print_table(
            "Write errors and invalid files",
            ["Case", "Outcome", "Files unchanged"],
            build_invalid_file_rows(Path(directory) / "0.nc"),
        )


if __name__ == "__main__":
    main()
