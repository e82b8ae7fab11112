"""Reads posteriordb's zipped JSON files."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.posteriordb.database import read_zipped_json


def _read_json(data_directory, path: str):
    return read_zipped_json(Path(data_directory) / "posteriordb" / f"{path}.json.zip")


def load_data(data_directory, name: str, *fields: str) -> dict[str, np.ndarray]:
    """Return the named fields of a data set, as float arrays."""
    content = _read_json(data_directory, f"data/data/{name}")
    return {field: np.asarray(content[field], dtype=float) for field in fields}


def load_draws(data_directory, name: str) -> dict[str, np.ndarray]:
    """Return reference draws as (chain, draw, ...) arrays, with `b[1]`, `b[2]`, ... stacked into `b`."""
    chains = _read_json(data_directory, f"reference_posteriors/draws/draws/{name}")
    columns = defaultdict(list)
    for label in chains[0]:
        columns[label.partition("[")[0]].append(np.array([chain[label] for chain in chains]))
    return {key: parts[0] if key in chains[0] else np.stack(parts, axis=-1) for key, parts in columns.items()}
