"""An experiment made by Tune alone, read from Tune's own files.

A checkpoint's number is not its iteration, so a label comes only from a file that names the
checkpoint: the snapshot, a function's row in result.json or, up to Ray 2.6, the checkpoint's own
metadata. One with none of these has no score.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import Objective, iteration_of, timestamp_of
from tune_policies.experiment.reader.result_log import read_rows
from tune_policies.ray_compat import snapshot
from tune_policies.storage.store import Store, each


def read_plain_tune(store: Store, objective: Objective, only: str | None = None) -> list[Manifest]:
    """A manifest for each trial, or for the one in the folder `only`. Entries have no files yet."""
    trials = snapshot.read_all(store)
    needed = {trial.latest for trial in trials.values() if not trial.ended}
    run = layout.stand_in_run_id(store)

    def read(folder: str) -> Manifest:
        trial = trials.get(folder)
        names = sorted(layout.checkpoints_in(store, folder), key=lambda name: (len(name), name))
        paths = [layout.join(folder, name) for name in names]
        results = dict(trial.results) if trial else {}
        if not results.keys() >= set(paths):
            results = {**_rows(store, folder), **results}
        entries, trial_id = [], trial.trial_id if trial else _logged_id(store, folder)
        for path in paths:
            result = results.get(path) or snapshot.result_in_old_checkpoint(store, path)
            entry = Entry.label(path, trial_id, result, [objective], sequence=0)
            entries.append(replace(entry, reasons=(Why.RESUME_POINT(),) if path in needed else ()))
        return Manifest(
            run=run,
            folder=folder,
            trial_id=trial_id,
            objectives=(objective,),
            entries=tuple(entries),
            ended=trial is not None and trial.ended,
        )

    return _in_order_of_time(each(store, read, [only] if only else layout.trial_folders(store)))


def read_plain_train(store: Store, objective: Objective) -> Manifest | None:
    """A run of Ray Train alone, as one trial."""
    if (results := snapshot.read_train(store)) is None:
        return None
    name, present = store.split()[1], {item.name for item in store.children() if item.is_folder}
    entries = tuple(
        Entry.label(path, name, result, [objective], sequence=iteration_of(result))
        for path, result in results.items()
        if path in present
    )
    run = layout.stand_in_run_id(store)
    return Manifest(run=run, folder="", trial_id=name, objectives=(objective,), entries=entries)


def _in_order_of_time(manifests: list[Manifest]) -> list[Manifest]:
    entries = [entry for manifest in manifests for entry in manifest.entries]
    entries.sort(key=lambda entry: timestamp_of(entry.metrics))
    numbered = {entry.path: replace(entry, sequence=n) for n, entry in enumerate(entries)}
    return [
        replace(manifest, entries=tuple(numbered[entry.path] for entry in manifest.entries))
        for manifest in manifests
        if manifest.entries
    ]


def _logged_id(store: Store, folder: str) -> str:
    """The trial's id, from its log.

    A checkpoint's metadata will not do, since RLlib calls every trial "default" there.
    """
    with closing(read_rows(store, folder)) as rows:
        return str(next(rows, {}).get("trial_id", folder))


def _rows(store: Store, folder: str) -> dict[str, Mapping[str, Any]]:
    """A function's results, by checkpoint. Where a number was used twice, the later row counts."""
    named = ((row.get("checkpoint_dir_name"), row) for row in read_rows(store, folder))
    return {layout.join(folder, name): row for name, row in named if isinstance(name, str)}
