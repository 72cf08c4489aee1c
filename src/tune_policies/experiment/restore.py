"""Restoring a run: filling the core's index from storage, before any trial starts."""

from collections.abc import Sequence
from dataclasses import replace

from tune_policies.core.core import Core
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry
from tune_policies.core.restoring import Remembered
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.scores import Result, iteration_of, seconds_of, timestamp_of
from tune_policies.experiment.checksums import is_hashed, mismatches
from tune_policies.experiment.writer.inventory import Found, take_stock
from tune_policies.experiment.writer.writer import Writer
from tune_policies.storage.store import no_progress


def restore(
    core: Core,
    writer: Writer,
    trials: Sequence[Remembered],
    *,
    resumes_finished: bool = False,
    extensions: int = 0,
) -> None:
    """`trials` and `extensions` are what Tune's snapshot has."""
    found = take_stock(writer, core.index)
    recorded = [entry for there in found.values() for entry in there.manifest.entries]
    known = {one.trial.folder: one for one in trials}
    for folder, there in found.items():
        if folder in known:
            _adopt(core.index, writer, known[folder], there)
    # Queue the unfinished deletes before the core rewrites the manifests, so that those still list
    # them.
    writer.delete(path for there in found.values() for path in there.half_deleted)
    core.restored(trials, recorded, resumes_finished=resumes_finished, extensions=extensions)


def _adopt(index: CheckpointIndex, writer: Writer, known: Remembered, there: Found) -> None:
    """Enter the checkpoints that Tune has registered and the records lack, as after a start
    with no policy.
    """
    trial, folder = known.trial, there.manifest.folder
    if folder not in index.manifests:
        index.put(there.manifest)
    index.amend(folder, trial_id=trial.trial_id)
    index.identify(folder, trial.config)
    recorded = {entry.path: entry for entry in (there.stored.all_entries if there.stored else ())}
    present = {layout.join(folder, name) for name in there.present}.difference(there.half_deleted)
    for path, result in known.registered:
        if path not in present or (
            path in recorded and not _replaces(writer, result, recorded[path])
        ):
            continue
        if path in recorded:
            index.forget([path])
            writer.files.forget(path)
        entry = index.label(path, trial.trial_id, result, requested=False)
        # Of a function's checkpoints, only the one from after its return has no such key.
        at_end = trial.is_function and "checkpoint_dir_name" not in result
        index.admit(replace(entry, at_end=at_end))


def _replaces(writer: Writer, result: Result, entry: Entry) -> bool:
    """Whether Tune, running alone, has since saved another result into the entry's folder."""
    step, its_step = ((iteration_of(r), seconds_of(r)) for r in (result, entry.metrics))
    if step == its_step or not step[0] or timestamp_of(result) < timestamp_of(entry.metrics):
        return False
    return not is_hashed(entry.files) or bool(
        mismatches(writer.store, entry.path, entry.files, no_progress)
    )
