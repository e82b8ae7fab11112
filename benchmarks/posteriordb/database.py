"""Reads a checkout of github.com/stan-dev/posteriordb."""

import json
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Posterior:
    name: str
    program_path: Path
    data_path: Path
    reference_path: Path | None  # Of the reference draws, from which posteriordb also computes its summary statistics.


def read_zipped_json(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


@lru_cache(maxsize=1)
def load_data(posterior: Posterior) -> dict:
    """The result is cached, so only the time of a cold run includes reading the file."""
    return read_zipped_json(posterior.data_path)


def find_posteriors(checkout: Path) -> list[Posterior]:
    root = checkout.resolve() / "posterior_database"
    posteriors = []
    for path in sorted(root.glob("posteriors/*.json")):
        entry = json.loads(path.read_text(encoding="utf-8"))
        reference_path = root / f"reference_posteriors/draws/draws/{entry['reference_posterior_name']}.json.zip"
        posteriors.append(
            Posterior(
                entry["name"],
                root / f"models/stan/{entry['model_name']}.stan",
                root / f"data/data/{entry['data_name']}.json.zip",
                reference_path if reference_path.exists() else None,
            )
        )
    return posteriors
