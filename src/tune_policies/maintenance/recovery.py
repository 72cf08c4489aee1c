"""Taking stock of an experiment's folder after a restart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tune_policies.errors import RecordError
from tune_policies.records import codec, layout
from tune_policies.records.checksums import flaws
from tune_policies.records.types import Entry, Ledger
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import TEMPORARY
from tune_policies.stores.store import Store, each
from tune_policies.text import log


@dataclass(frozen=True)
class Found:
    """A trial's folder. The ledger names only whole checkpoints."""

    ledger: Ledger
    present: frozenset[str]  # Every checkpoint folder that is there, whole or not.
    stored: Ledger | None  # The ledger as it is on storage.


def survey(store: Store, run: str, objectives: Sequence[Objective]) -> dict[str, Found]:
    """What a run left, by folder. Only temporary files are deleted here."""
    _clear_temporaries(store, "")
    _clear_temporaries(store, "", f"{layout.RUNS}/{run}")
    # A best is recorded before its ledger, so after a crash its own record may be the only one.
    bests = _bests(store, run, objectives)

    def look(folder: str) -> Found | None:
        present = frozenset(layout.checkpoints_in(store, folder))
        stored = _ledger(store, folder, run)
        here = [entry for entry in bests if layout.folder_of(entry.path) == folder]
        if stored is None and not present:
            return None
        # With no ledger to say which checkpoints this run made, none is its to delete.
        ledger = stored or Ledger(
            run=run,
            folder=folder,
            trial_id=here[0].trial_id if here else "",
            objectives=tuple(objectives),
            foreign=present,
        )
        entries = {entry.path: entry for entry in (*here, *ledger.entries)}
        whole, altered = [], set()
        for entry in entries.values():
            name = layout.name_of(entry.path)
            if found := flaws(store, entry.path, entry.files):
                log.warning("%s no longer counts: %s.", store.url(entry.path), found[0])
                altered.add(name)
            else:
                whole.append(entry)
        if stored is not None:
            _clear_temporaries(store, folder)
        ledger = replace(ledger, entries=tuple(whole), foreign=(ledger.foreign | altered) & present)
        return Found(ledger, present, stored)

    folders = layout.trial_folders(store)
    return {found.ledger.folder: found for found in each(store, look, folders) if found}


def strays(folder: str, present: frozenset[str] | set[str], ledger: Ledger | None) -> list[str]:
    """The checkpoint folders that a run made and does not keep: half-written or half-deleted."""
    known = {layout.name_of(e.path) for e in ledger.entries} | ledger.foreign if ledger else set()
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


def _ledger(store: Store, folder: str, run: str) -> Ledger | None:
    try:
        return codec.read_ledger(store, folder, run)
    except RecordError as error:
        log.warning("%s No checkpoint that is now in that trial will be deleted.", str(error))
        return None


def _clear_temporaries(store: Store, folder: str, records: str = layout.RECORDS) -> None:
    records = layout.join(folder, records)
    for item in store.children(records):
        if item.name.endswith(TEMPORARY) and not item.is_folder:
            with suppress(OSError):
                store.remove(f"{records}/{item.name}")
