"""Fetching a checkpoint into a local folder."""

import hashlib
import os
import secrets
from contextlib import suppress

from tune_policies.core.records.types import METADATA, Entry, File
from tune_policies.errors import StorageError
from tune_policies.experiment import envelope
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.copying import copy_files
from tune_policies.experiment.reader.lookup import ATTEMPTS
from tune_policies.experiment.reader.origin import Origin
from tune_policies.storage import disk
from tune_policies.storage.local import LocalStore
from tune_policies.storage.store import Progress, Store, no_progress
from tune_policies.text import cause, log

_RECEIPT = ".tune-policies-download"
_VERSIONS = ".versions"


def download(
    origin: Origin,
    folder: str | os.PathLike[str],
    progress: Progress,
    patterns: tuple[str, ...] = (),
) -> Origin:
    """Fetch a checkpoint, or the best that replaces it meanwhile.

    Returns the one that was fetched.
    """
    target, staging = _local(folder), f".download-{secrets.token_hex(4)}"
    if linked(folder):
        raise StorageError(
            f"{target.url()} is the link of an atomic download, and a reader may be using it. "
            "Pass atomic=True, or --atomic."
        )
    try:
        origin, files = _follow(origin, target.at(staging), progress, patterns)
        _install(target, staging, files)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot download into {target.url()}: {cause(error)}.") from error
    finally:
        target.remove_folder(staging)
    return origin


def link(
    origin: Origin, path: str | os.PathLike[str], progress: Progress, patterns: tuple[str, ...] = ()
) -> Origin:
    """Fetch into a new folder beside `path`, and move the symbolic link `path` there.

    If it leads to this checkpoint already, nothing is fetched.
    """
    target = check_link(path)
    versions = _versions(target)
    with versions.lock("lock"):
        previous = linked(path)
        files = [file for file in origin.entry.part(patterns).files if file.name != METADATA]
        is_same = previous is not None and previous.startswith(_label(origin, patterns))
        if previous and is_same and not mismatches(versions, previous, files):
            return origin
        versions.remove_folder("new")  # A kill may have left one.
        origin, _ = _follow(origin, versions.at("new"), progress, patterns)
        versions.flush("new")
        current = f"{_label(origin, patterns)}-{secrets.token_hex(4)}"
        os.rename(versions.path("new"), versions.path(current))
        disk.flush(versions.local)
        versions.path("link").unlink(missing_ok=True)
        versions.path("link").symlink_to(f"{versions.local.name}/{current}", True)
        if target.local.is_dir() and not target.local.is_symlink():
            target.local.rmdir()
        os.replace(versions.path("link"), target.local)
        disk.flush(target.local.parent)
        for item in versions.children():
            if item.is_folder and item.name not in (previous, current):
                versions.remove_folder(item.name)
    return origin


def check_link(path: str | os.PathLike[str]) -> LocalStore:
    target = _local(path)
    if not target.local.is_symlink() and target.children():
        raise StorageError(
            f"{target.url()} is a folder with files, and an atomic download needs that path for a "
            "symbolic link. Move the folder away, or name another path."
        )
    return target


def linked(path: str | os.PathLike[str]) -> str | None:
    """The name of the version folder that `path` links to, or None if `link` did not
    make `path`.
    """
    target = LocalStore(path, follow_links=True)
    if not target.local.is_symlink():
        return None
    leads = target.local.readlink()
    return leads.name if leads.parent.name == _versions(target).local.name else None


def _versions(target: LocalStore) -> LocalStore:
    outer, name = target.split()
    return outer.at(f".{name}{_VERSIONS}")


def _label(origin: Origin, patterns: tuple[str, ...]) -> str:
    entry = origin.entry.part(patterns)
    sizes = [(file.name, file.size) for file in entry.files]
    what = origin.store.url(entry.path), entry.trial_id, entry.metrics.get("time_total_s"), sizes
    return hashlib.sha256(ascii(what).encode()).hexdigest()[:16]


def _local(folder: str | os.PathLike[str]) -> LocalStore:
    if "://" in os.fspath(folder):
        raise ValueError("A download goes to a local folder. To copy to a URI, use a mirror.")
    target = LocalStore(folder, follow_links=True)
    if target.local.exists() and not target.local.is_dir():
        raise StorageError(f"{target.url()} is a file. Name a folder to download into.")
    return target


def _follow(
    origin: Origin, staging: LocalStore, progress: Progress, patterns: tuple[str, ...]
) -> tuple[Origin, list[File]]:
    for _ in range(ATTEMPTS):
        entry = origin.entry.part(patterns)
        try:
            return origin, _fetch(origin.store, entry, staging, progress)
        except Exception as error:  # A stream that is cut raises its client's own error.
            staging.remove_folder("")
            if (successor := origin.successor()) is None:
                raise StorageError(
                    f"Cannot download {origin.store.url(origin.entry.path)}: {cause(error)}."
                ) from error
            log.info("The best changed during the download, which starts again.")
            origin = successor
    raise StorageError(f"The best in {origin.store.url()} changes faster than it downloads.")


def _fetch(store: Store, entry: Entry, staging: LocalStore, progress: Progress) -> list[File]:
    source, files = store.at(entry.path), [f for f in entry.files if f.name != METADATA]
    try:
        copy_files(source, staging, files, progress)
    except FileNotFoundError:
        raise StorageError([*mismatches(source, "", files), "a file is missing"][0]) from None
    if found := mismatches(staging, "", files, no_progress):
        raise StorageError(found[0])
    if entry.selection:
        return files
    with suppress(FileNotFoundError):  # It may have been added since the checkpoint was recorded.
        staging.receive(METADATA, source, METADATA, 0, no_progress)
        files.append(File(METADATA, 0))
    return files


def _install(target: LocalStore, staging: str, files: list[File]) -> None:
    """Move the files in, and take out those of an earlier download that no one has changed.

    A receipt says which those are. It lies beside the folder, so that the folder holds only the
    model, or inside it where the folder above takes no writes.
    """
    outer, name = target.split()
    places = [(outer, f".{name}{_RECEIPT}"), (target, _RECEIPT)]
    names = {file.name for file in files}
    for place in places:
        earlier = envelope.unless_damaged(envelope.read, *place, lambda d: dict(d["files"])) or {}
        for old in sorted(earlier.keys() - names):
            if _stamp(target, old) == earlier[old]:
                _remove(target, old)
    for file in files:
        if file.is_folder:
            target.make_folder(file.name)
        else:
            target.move(f"{staging}/{file.name}", file.name)
    receipt = {"files": {name: _stamp(target, name) for name in sorted(names)}}
    try:
        envelope.write(*places[0], receipt)
    except OSError:
        envelope.write(*places[1], receipt)


def _stamp(target: LocalStore, name: str) -> list[int] | None:
    with suppress(OSError):
        found = target.path(name).stat()
        return [] if name.endswith("/") else [found.st_size, found.st_mtime_ns]
    return None


def _remove(target: LocalStore, name: str) -> None:
    path = target.path(name)
    with suppress(OSError):  # A folder that holds something else stays.
        if not name.endswith("/"):
            path.unlink()
            path = path.parent
        while path != target.local:
            path.rmdir()
            path = path.parent
