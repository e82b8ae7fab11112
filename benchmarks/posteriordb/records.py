"""The results of a study, in an append-only file of JSON lines. A later record replaces one with the same key."""

import json
from contextlib import suppress
from pathlib import Path

# The kinds of record. A comparison has a `timeout`, a `seed_count` and `runs`, the first of which is cold.
PROFILE, REFERENCE, SURVEY, COMPARISON = "profile", "reference", "survey", "comparison"


class Records:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[tuple[str, str, str], dict] = {}
        if path.exists():
            for line in path.read_text(encoding="utf-8").splitlines():
                with suppress(json.JSONDecodeError):  # An interrupted write.
                    key, record = json.loads(line)
                    self._records[tuple(key)] = record

    def get(self, kind: str, posterior: str, sampler: str = "") -> dict | None:
        return self._records.get((kind, posterior, sampler))

    def get_samplers(self) -> list[str]:
        return [*dict.fromkeys(sampler for kind, _, sampler in self._records if kind == COMPARISON)]

    def append(self, record: dict, kind: str, posterior: str, sampler: str = "") -> None:
        self._records[kind, posterior, sampler] = record
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            # The leading newline ends any line that an interruption left incomplete.
            file.write("\n" + json.dumps([(kind, posterior, sampler), record]))
