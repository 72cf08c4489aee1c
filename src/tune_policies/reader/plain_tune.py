"""An experiment made by Tune alone, read from Tune's own files.

A checkpoint's number is not its iteration, so a label comes only from a file that names the
checkpoint: the snapshot, or a function's row in result.json. One with neither has no score.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tune_policies.errors import StorageError
from tune_policies.ray_compat import snapshot
from tune_policies.ray_compat.snapshot import SnapshotTrial
from tune_policies.records import layout
from tune_policies.records.types import RESUME_POINT, Entry, Manifest
from tune_policies.rules.scores import Objective, as_number
from tune_policies.stores.store import Store, each
from tune_policies.text import log


def read_stock(store: Store, objective: Objective, only: str | None = None) -> list[Manifest]:
    """A manifest for each trial, or for the one in the folder `only`. Entries have no files yet."""
    trials: dict[str, SnapshotTrial] = {}
    for item in snapshot.snapshots(store):
        try:
            trials.update(snapshot.read(store, item.name))
        except StorageError as error:
            log.warning("%s Checkpoints that only it names have no score.", str(error))
    needed = {trial.latest for trial in trials.values() if not trial.ended}
    run = layout.stand_in_run_id(store)

    def read(folder: str) -> Manifest:
        trial = trials.get(folder)
        names = sorted(layout.checkpoints_in(store, folder), key=lambda name: (len(name), name))
        paths = [layout.join(folder, name) for name in names]
        results = dict(trial.results) if trial else {}
        if not results.keys() >= set(paths):
            results = {**_rows(store, folder), **results}
        entries = []
        for path in paths:
            result = results.get(path, {})
            trial_id = trial.trial_id if trial else str(result.get("trial_id", folder))
            entry = Entry.label(path, trial_id, result, [objective], sequence=0)
            entries.append(replace(entry, reasons=(RESUME_POINT,) if path in needed else ()))
        return Manifest(
            run=run,
            folder=folder,
            trial_id=trial.trial_id if trial else folder,
            objectives=(objective,),
            entries=tuple(entries),
            ended=trial is not None and trial.ended,
        )

    return _in_order_of_time(each(store, read, [only] if only else layout.trial_folders(store)))


def _in_order_of_time(manifests: list[Manifest]) -> list[Manifest]:
    entries = [entry for manifest in manifests for entry in manifest.entries]
    entries.sort(key=lambda entry: as_number(entry.metrics.get("timestamp")) or 0)
    numbered = {entry.path: replace(entry, sequence=n) for n, entry in enumerate(entries)}
    return [
        replace(manifest, entries=tuple(numbered[entry.path] for entry in manifest.entries))
        for manifest in manifests
        if manifest.entries
    ]


def _rows(store: Store, folder: str) -> dict[str, Mapping[str, Any]]:
    """A function's results, by checkpoint. Where a number was used twice, the later row counts."""
    path = f"{folder}/result.json"
    try:
        lines = store.read(path).splitlines()
    except FileNotFoundError:
        return {}
    rows, bad = {}, []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
            if isinstance(name := row.get("checkpoint_dir_name"), str):
                rows[layout.join(folder, name)] = row
        except (ValueError, AttributeError):
            bad.append(number)
    if bad:
        log.warning(
            "%s: line %d is cut off or not JSON%s, and is left out.",
            store.url(path),
            bad[0],
            f" (as are {len(bad) - 1} more)" if len(bad) > 1 else "",
        )
    return rows
