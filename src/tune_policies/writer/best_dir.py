"""The plain `best/` folder beside the records, on a local disk.

A new one is built aside and swapped in by two renames. So `best/` never holds a mix of two
checkpoints, and is absent only for the instant between the renames.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from tune_policies.errors import RecordError
from tune_policies.records import codec, layout
from tune_policies.records.checksums import mismatches
from tune_policies.records.types import Entry
from tune_policies.stores.local import LocalStore, retrying
from tune_policies.stores.store import Progress
from tune_policies.text import log


class Marker(NamedTuple):
    """Says that `best/` is the package's own, and which checkpoint it holds."""

    run: str
    path: str | None  # None during the swap.


def read_marker(store: LocalStore) -> Marker | None:
    return codec.read(store, layout.BEST_DIR_MARKER, lambda d: Marker(d["run"], d["path"]))


def refresh(store: LocalStore, run: str, entry: Entry, progress: Progress, *, link: bool) -> None:
    """Make `best/` hold the files of `entry`, which is a checkpoint in the same store."""
    marker, staging = _trusted_marker(store), _staging(run)
    _put_back(store, run)
    store.remove_folder(staging)
    if marker == (run, entry.path) and not mismatches(store, layout.BEST_DIR, entry.files):
        return
    try:
        _stage(store, f"{staging}/new", entry, progress, link)
        if marker is None and os.path.lexists(store.path(layout.BEST_DIR)):
            aside = f"{layout.BEST_DIR}-before-{run}"
            _rename(store, layout.BEST_DIR, aside)
            log.warning(
                "%s was not made by tune-policies, so it was moved to %s.",
                store.url(layout.BEST_DIR),
                store.url(aside),
            )
        codec.write(store, layout.BEST_DIR_MARKER, {"run": run, "path": None})
        with suppress(FileNotFoundError):
            _rename(store, layout.BEST_DIR, f"{staging}/old")
        _rename(store, f"{staging}/new", layout.BEST_DIR)
        codec.write(store, layout.BEST_DIR_MARKER, {"run": run, "path": entry.path})
    finally:
        _put_back(store, run)
        store.remove_folder(staging)


def remove(store: LocalStore, run: str) -> None:
    """Delete `best/` if this run made it."""
    marker = _trusted_marker(store)
    if marker is not None and marker.run == run:
        store.remove_folder(layout.BEST_DIR)
        store.remove(layout.BEST_DIR_MARKER)


def _staging(run: str) -> str:
    return f"{layout.RECORDS}/swap-{run}"


def _trusted_marker(store: LocalStore) -> Marker | None:
    try:
        return read_marker(store)
    except RecordError as error:
        log.warning("%s", str(error))
        return None


def _put_back(store: LocalStore, run: str) -> None:
    """Undo a swap that stopped halfway."""
    old = f"{_staging(run)}/old"
    if store.path(old).exists() and not store.path(layout.BEST_DIR).exists():
        _rename(store, old, layout.BEST_DIR)


def _stage(store: LocalStore, folder: str, entry: Entry, progress: Progress, link: bool) -> None:
    store.make_folder(folder)
    for file in entry.files:
        source, target = f"{entry.path}/{file.name}", f"{folder}/{file.name}"
        if link:
            store.make_folder(layout.folder_of(target))
            with suppress(OSError):  # Not every disk has links.
                os.link(store.path(source), store.path(target))
                continue
        store.receive(target, store, source, file.size, progress)
    store.flush(folder)


def _rename(store: LocalStore, old: str, new: str) -> None:
    retrying(lambda: os.rename(store.path(old), store.path(new)))
