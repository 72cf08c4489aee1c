"""Taking stock of an experiment's folder after a restart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tune_policies.errors import RecordError
from tune_policies.records import codec, layout
from tune_policies.records.checksums import mismatches
from tune_policies.records.types import Entry, Manifest
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import TEMPORARY
from tune_policies.stores.store import Store, each
from tune_policies.text import log


@dataclass(frozen=True)
class Found:
    """A trial's folder. The manifest names only whole checkpoints."""

    manifest: Manifest
    present: frozenset[str]  # Every checkpoint folder that is there, whole or not.
    stored: Manifest | None  # The manifest as it is on storage.


def scan(store: Store, run: str, objectives: Sequence[Objective]) -> dict[str, Found]:
    """What a run left, by folder. Only temporary files are deleted here."""
    _clear_temporaries(store, "")
    _clear_temporaries(store, "", f"{layout.RUNS}/{run}")
    # A best is recorded before its manifest, so after a crash its own record may be the only one.
    bests = _bests(store, run, objectives)

    def look(folder: str) -> Found | None:
        present = frozenset(layout.checkpoints_in(store, folder))
        stored = _manifest(store, folder, run)
        here = [entry for entry in bests if layout.folder_of(entry.path) == folder]
        if stored is None and not present:
            return None
        # With no manifest to say which checkpoints this run made, none is its to delete.
        manifest = stored or Manifest(
            run=run,
            folder=folder,
            trial_id=here[0].trial_id if here else "",
            objectives=tuple(objectives),
            foreign=present,
        )
        entries = {entry.path: entry for entry in (*here, *manifest.entries)}
        whole, altered = [], set()
        for entry in entries.values():
            name = layout.name_of(entry.path)
            if found := mismatches(store, entry.path, entry.files):
                log.warning("%s no longer counts: %s.", store.url(entry.path), found[0])
                altered.add(name)
            else:
                whole.append(entry)
        if stored is not None:
            _clear_temporaries(store, folder)
        manifest = replace(
            manifest, entries=tuple(whole), foreign=(manifest.foreign | altered) & present
        )
        return Found(manifest, present, stored)

    folders = layout.trial_folders(store)
    return {found.manifest.folder: found for found in each(store, look, folders) if found}


def orphans(
    folder: str, present: frozenset[str] | set[str], manifest: Manifest | None
) -> list[str]:
    """The checkpoint folders that a run made and does not keep: half-written or half-deleted."""
    known = (
        {layout.name_of(e.path) for e in manifest.entries} | manifest.foreign if manifest else set()
    )
    return [layout.join(folder, name) for name in sorted(present - known)]


def _bests(store: Store, run: str, objectives: Sequence[Objective]) -> list[Entry]:
    entries = []
    for record in (layout.BEST, *(layout.best_record(goal.metric) for goal in objectives[1:])):
        try:
            best = codec.read_best(store, record)
        except RecordError as error:
            log.warning("%s", str(error))
            continue
        is_checkpoint = best and layout.checkpoint_number(layout.name_of(best.entry.path))
        if best is not None and best.run == run and is_checkpoint is not None:
            entries.append(best.entry)
    return entries


def _manifest(store: Store, folder: str, run: str) -> Manifest | None:
    try:
        return codec.read_manifest(store, folder, run)
    except RecordError as error:
        log.warning("%s No checkpoint that is now in that trial will be deleted.", str(error))
        return None


def _clear_temporaries(store: Store, folder: str, records: str = layout.RECORDS) -> None:
    records = layout.join(folder, records)
    for item in store.children(records):
        if item.name.endswith(TEMPORARY) and not item.is_folder:
            with suppress(OSError):
                store.remove(f"{records}/{item.name}")
