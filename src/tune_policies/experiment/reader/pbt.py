"""The schedule of settings that produced a checkpoint, from the logs of Tune's PBT."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tune_policies.core.records.types import Entry
from tune_policies.storage.store import Store

Row = list[Any]  # The trial, its donor, both their iterations, the donor's config and the new one.


@dataclass(frozen=True)
class Schedule:
    # Each pair is an iteration, and the config from then on.
    changes: list[tuple[int, Mapping[str, Any]]]
    replay_file: str | None


def read_schedule(store: Store, entry: Entry) -> Schedule | None:
    """None if the experiment has no PBT log.

    PBT overwrites a trial's own file at each exploit, so for a checkpoint from before one the
    schedule comes from the experiment's log, and the file may be another trial's.
    """
    rows = _rows(store, "pbt_global.txt")
    if not rows:
        return None
    lineages: dict[str, list[Row]] = {}
    found: list[Row] = []
    for row in rows:
        lineage = lineages[row[0]] = [*lineages.get(row[1], ()), row]
        if row[3] < entry.iteration and _agree(row[5], entry.config):
            found = lineage
    if not found:
        return Schedule([(0, entry.config)], None)
    names = [item.name for item in store.children() if item.name.startswith("pbt_policy_")]
    names.sort(key=lambda name: name != f"pbt_policy_{entry.trial_id}.txt")
    replay = next((name for name in names if _replays(_rows(store, name), found, entry)), None)
    changes = [(0, found[0][4]), *((row[3], row[5]) for row in found)]
    return Schedule(changes, replay and store.url(replay))


def _replays(rows: list[Row], lineage: list[Row], entry: Entry) -> bool:
    later = rows[len(lineage) :]
    return rows[: len(lineage)] == lineage and all(row[3] >= entry.iteration for row in later)


def _agree(logged: Any, recorded: Any) -> bool:
    """Tune and the records describe an object differently, so only plain values are compared."""
    if isinstance(logged, Mapping) and isinstance(recorded, Mapping):
        return all(_agree(value, recorded.get(key)) for key, value in logged.items())
    return bool(logged == recorded) or (isinstance(recorded, str) and recorded.startswith("<"))


def _rows(store: Store, name: str) -> list[Row]:
    rows = []
    with suppress(FileNotFoundError, ValueError):  # A kill may have cut off the last line.
        for line in store.read(name).splitlines():
            if isinstance(row := json.loads(line), list) and len(row) == 6:
                rows.append(row)
    return rows
