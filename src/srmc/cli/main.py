"""The `srmc` command."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import srmc
from srmc.cli.advice import recommend_options
from srmc.cli.arguments import DEFAULT_ROW_COUNT, KERNELS, build_parser
from srmc.cli.column_use import find_coded_columns
from srmc.cli.csv_output import write_csv
from srmc.cli.formula import build_formula_model
from srmc.cli.missing_values import build_with_missing_values, fill_missing_cells
from srmc.cli.model_file import Data, ModelFile, add_model_location, is_text_column
from srmc.data_files import read_data
from srmc.diagnostics.problems import format_names
from srmc.errors import InputError, SamplingWarning
from srmc.runtime.atomic_write import require_writable
from srmc.targets.columns import TextColumn
from srmc.types import PyTree
from srmc.validation import require_package

EXIT_SUCCESS = 0
EXIT_WRITE_ERROR = 1
EXIT_INVALID_INPUT = 2  # As in argparse.
EXIT_PROBLEMS_FOUND = 3
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as in a shell.


def run() -> None:
    """Run the command and exit the process with its status."""
    # Exclude the many objects that imports create from every garbage collection, including the one at exit.
    gc.freeze()
    exit_status = main()
    gc.freeze()
    sys.exit(exit_status)


def main(arguments: list[str] | None = None) -> int:
    """Run the command with `arguments`, by default those of the process, and return the exit status."""
    options = build_parser().parse_args(arguments)
    commands = {"sample": _run_sample_command, "summary": _run_summary_command, "report": _run_report_command}
    try:
        return commands[options.command](options)
    except BrokenPipeError:  # A reader such as `head` closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_WRITE_ERROR
    except (InputError, OSError) as error:
        print(f"srmc: {recommend_options(str(error))}", file=sys.stderr)
        return EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_WRITE_ERROR
    except KeyboardInterrupt:
        print("srmc: interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED


def _run_sample_command(options: argparse.Namespace) -> int:
    _validate_sample_options(options)
    until = None if options.precision is None else srmc.Precision(options.precision, max_seconds=options.max_seconds)
    data = read_data(options.data) if options.data else None
    with _locate_model_errors(options.model, data), warnings.catch_warnings(action="ignore", category=SamplingWarning):
        model, namespace = _build_model(options, data)
        fit = srmc.sample(
            model,
            kernel=_build_kernel(options) or namespace.get("kernel"),
            derived=namespace.get("derived"),
            repellence=None if options.no_repellence else srmc.Repellence(),
            reparameterize=not options.no_reparameterize,
            tempering=srmc.ParallelTempering(namespace.get("reference")) if options.tempering else None,
            until=until,
            **{name: getattr(options, name) for name in ("chains", "draws", "warmup", "seed", "thin", "keep")},
            checkpoint=options.checkpoint,
            progress=options.progress,
        )
    try:
        if options.out and options.out.suffix.lower() == ".csv":
            write_csv(options.out, _build_draw_columns(fit))
        elif options.out:
            fit.save(options.out)
        if options.report:
            fit.report(options.report)
    finally:
        exit_status = _write_summary(fit, options)
    return EXIT_INTERRUPTED if any(problem.kind == "interrupted" for problem in fit.problems) else exit_status


def _run_summary_command(options: argparse.Namespace) -> int:
    _validate_output_paths({"--table": (options.table, ".csv")}, [options.file])
    return _write_summary(srmc.load(options.file), options)


def _run_report_command(options: argparse.Namespace) -> int:
    fit = srmc.load(options.file)
    output_path = options.out or options.file.with_suffix(".html")
    require_writable(output_path, [options.file])
    try:
        fit.report(output_path)
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    _print_escaped(f"{recommend_options(fit.verdict)}\nWrote {output_path}")
    return EXIT_PROBLEMS_FOUND if fit.problems else EXIT_SUCCESS


def _validate_sample_options(options: argparse.Namespace) -> None:
    outputs = {
        "--checkpoint": (options.checkpoint, ""),
        "--out": (options.out, ".nc .csv"),
        "--table": (options.table, ".csv"),
        "--report": (options.report, ".html .htm"),
    }
    _validate_output_paths(outputs, [path for path in (options.model, options.data) if path])
    for name, required in [
        ("max_seconds", "precision"),
        ("formula", "data"),
        ("family", "formula"),
        ("link", "formula"),
        ("target_accept", "kernel"),
        ("step_size", "kernel"),
    ]:
        if getattr(options, name) is not None and getattr(options, required) is None:
            raise InputError(f"--{name.replace('_', '-')} needs --{required}, which was not given.")
    if options.drop_missing and not (options.data and options.data.suffix.lower() in (".csv", ".tsv")):
        raise InputError("--drop-missing needs a .csv or .tsv file as --data.")
    if options.report:
        require_package("matplotlib")


def _validate_output_paths(outputs: dict[str, tuple[Path | None, str]], inputs: list[Path]) -> None:
    """`outputs` has each option's path, and its allowed suffixes if they are restricted."""
    options_by_path: dict[Path, str] = {}
    for option, (path, suffixes) in outputs.items():
        if path is None:
            continue
        require_writable(path, inputs)
        if (other := options_by_path.setdefault(path.resolve(), option)) != option:
            raise InputError(
                f"{option} would overwrite the {other.removeprefix('--')} file. Give them different paths."
            )
        if suffixes and path.suffix.lower() not in suffixes.split():
            raise InputError(f"{option} must end in {' or '.join(suffixes.split())}, got {path.name}.")


@contextmanager
def _locate_model_errors(path: Path | None, data: Data | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise (add_model_location(error, path, data) if path else error) from None


def _build_model(options: argparse.Namespace, data: Data | None) -> tuple[srmc.Model, dict[str, PyTree]]:
    """Return the model, and the variables of its Python file."""
    if options.formula:
        family = options.family or "gaussian"
        return build_formula_model(options.formula, family, options.link, data or {}, options.drop_missing), {}
    file = ModelFile(options.model)
    if data is None:
        return file.build_model(None), file.namespace
    coded_names = find_coded_columns(file, fill_missing_cells(data))

    def build_model(data: Data) -> srmc.Model:
        names = [name for name in coded_names if is_text_column(data[name])]
        return file.build_model(data | {name: TextColumn.from_text(data[name]) for name in names})

    model = build_with_missing_values(build_model, data, options.drop_missing)
    if coded_names:
        print(f"The model gets text as integer codes, in sorted order: {format_names(coded_names)}.", file=sys.stderr)
    return model, file.namespace


def _build_kernel(options: argparse.Namespace) -> srmc.Kernel | None:
    settings = {name: value for name in ("target_accept", "step_size") if (value := getattr(options, name)) is not None}
    return KERNELS[options.kernel](**settings) if options.kernel else None


def _build_draw_columns(fit: srmc.Fit) -> dict[str, np.ndarray]:
    """Return the chain and draw indices, followed by one column per scalar element of the draws."""
    arrays = [array.reshape(*array.shape[:2], -1) for array in fit.result.trace.get_draws().values()]
    values = (column.ravel() for array in arrays for column in np.moveaxis(array, -1, 0))
    columns = dict(zip(fit.result.trace.kept_outputs.get_labels(), values, strict=True))
    index_columns = {}
    for name, index in zip(("chain", "draw"), np.indices(arrays[0].shape[:2]), strict=True):
        while name in columns:
            name += "_"
        index_columns[name] = index.ravel()
    return index_columns | columns


def _write_summary(fit: srmc.Fit, options: argparse.Namespace) -> int:
    max_rows = None if options.all else DEFAULT_ROW_COUNT
    selection = {name: getattr(options, name) for name in ("var_names", "hdi_prob", "quantiles")}
    try:
        text = fit.text(max_rows, **selection)
    except InputError:  # A misspelled name must not cost a whole run.
        _write_summary(fit, argparse.Namespace(**vars(options) | {"var_names": None}))
        raise
    _print_escaped(recommend_options(text))
    if options.table:
        table = fit.summary(**selection)
        write_csv(options.table, {"name": table.index.to_numpy(), **{name: table[name].to_numpy() for name in table}})
    return EXIT_PROBLEMS_FOUND if fit.problems else EXIT_SUCCESS


def _print_escaped(text: str) -> None:
    """Print `text`, with backslash escapes for the characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
