"""The plain `best/` folder beside the records, on a local disk.

A new one is built aside and swapped in by two renames. So `best/` never holds a mix of two
checkpoints, and is absent only for the instant between the renames. On a mounted bucket, which
renames no folder, it is emptied and then filled.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, File, Marker
from tune_policies.experiment import codec
from tune_policies.experiment.checksums import is_copy, list_files, mismatches
from tune_policies.experiment.copying import copy_files
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.user_files import spare_added
from tune_policies.runtime.threads import in_turn
from tune_policies.storage.store import Progress, Store
from tune_policies.text import log

_SWAP = "swap-"


def refresh(
    store: Store,
    run: str,
    entry: Entry,
    progress: Progress,
    *,
    link: bool = False,
    check: bool = True,
    cache: FileCache | None = None,
) -> None:
    """Make `best/` hold the files of `entry`, which is a checkpoint in the same store.

    Unless it is to `check`, one that is marked as holding them is left as it is, edits and all.
    Given the store's `cache`, the files are hashed in the same reading that copies them.
    """
    marker, staging = unless_damaged(codec.read_marker, store), f"{layout.RECORDS}/{_SWAP}{run}"
    _clear_swaps(store)
    is_named = marker is not None and (marker.run, marker.path) == (run, entry.path)
    if is_named and cache is not None:
        entry = cache.hashed(entry, progress)
    if (
        marker
        and is_named
        and (
            is_copy(store, layout.BEST_DIR, entry.files)
            if check and not link
            else not mismatches(store, layout.BEST_DIR, entry.files)
        )
    ):
        if marker.entry is None:
            codec.write_marker(store, Marker(run, entry.path, entry))
        return
    try:
        if cache is None:
            _stage(store, f"{staging}/new", entry, progress, link)
        else:
            entry = cache.copy(entry, store.at(f"{staging}/new"), progress)
        store.flush(f"{staging}/new")
        ours = entry.files if marker is None else _files_in_it(store, marker, entry.files)
        if marker is not None:
            spare_added(store, layout.BEST_DIR, ours)
        elif store.has(layout.BEST_DIR):
            aside = f"{layout.BEST_DIR}-before-{run}"
            _move_folder(store, layout.BEST_DIR, aside)
            log.warning(
                "%s was not made by tune-policies, so it was moved to %s.",
                store.url(layout.BEST_DIR),
                store.url(aside),
            )
        either = tuple({file.name: file for file in (*ours, *entry.files)}.values())
        codec.write_marker(store, Marker(run, None, replace(entry, files=either)))
        with suppress(FileNotFoundError):
            if not store.move_folder(layout.BEST_DIR, f"{staging}/old"):
                store.remove_folder(layout.BEST_DIR)
        _move_folder(store, f"{staging}/new", layout.BEST_DIR)
        codec.write_marker(store, Marker(run, entry.path, entry))
    finally:
        _clear_swaps(store)


def remove(store: Store, run: str, unless: Collection[str]) -> None:
    """Delete `best/` if this run made it, `unless` it holds one of these checkpoints."""
    _clear_swaps(store)
    marker = unless_damaged(codec.read_marker, store)
    if marker is not None and marker.run == run and marker.path not in unless:
        spare_added(store, layout.BEST_DIR, _files_in_it(store, marker, ()))
        store.remove_folder(layout.BEST_DIR)
        store.remove(layout.BEST_DIR_MARKER)


def _files_in_it(store: Store, marker: Marker, otherwise: tuple[File, ...]) -> tuple[File, ...]:
    """The first release's marker lists none. Its checkpoint, or the next, has the same names."""
    if marker.entry is not None:
        return marker.entry.files
    with suppress(FileNotFoundError):
        return list_files(store, marker.path) if marker.path else otherwise
    return otherwise


def _clear_swaps(store: Store) -> None:
    """Undo any swap that stopped halfway, and delete what it had built."""
    for item in store.children(layout.RECORDS):
        if item.name.startswith(_SWAP):
            old = f"{layout.RECORDS}/{item.name}/old"
            if store.has(old) and not store.has(layout.BEST_DIR):
                _move_folder(store, old, layout.BEST_DIR)
            store.remove_folder(layout.folder_of(old))


def _stage(store: Store, folder: str, entry: Entry, progress: Progress, link: bool) -> None:
    source, target = store.at(entry.path), store.at(folder)
    linked: set[str] = set()
    for parent in {layout.folder_of(file.name) for file in entry.files} if link else ():
        target.make_folder(parent)
    with suppress(OSError), in_turn(len(entry.files)):  # Not every disk has links.
        for file in entry.files if link else ():
            if not file.is_folder:
                store.link(f"{entry.path}/{file.name}", f"{folder}/{file.name}")
                linked.add(file.name)
    copy_files(source, target, entry.files, progress, linked)


def _move_folder(store: Store, old: str, new: str) -> None:
    if store.move_folder(old, new):
        return
    store.make_folder(new)
    for file in list_files(store, old):
        if file.is_folder:
            store.make_folder(f"{new}/{file.name}")
        else:
            store.move(f"{old}/{file.name}", f"{new}/{file.name}")
    store.remove_folder(old)
