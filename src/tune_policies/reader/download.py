"""Fetching a checkpoint into a local folder."""

import os
import secrets
from contextlib import suppress

from tune_policies.errors import StorageError
from tune_policies.files.checksums import METADATA, mismatches
from tune_policies.files.copying import copy_files
from tune_policies.reader.lookup import ATTEMPTS
from tune_policies.reader.origin import Origin
from tune_policies.records import envelope
from tune_policies.records.types import File
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import Progress, no_progress
from tune_policies.text import cause, log

_RECEIPT = ".tune-policies-download"


def download(origin: Origin, folder: str | os.PathLike[str], progress: Progress) -> Origin:
    """Fetch a checkpoint, following its record. Returns the one that was fetched."""
    if "://" in os.fspath(folder):
        raise ValueError("A download goes to a local folder. To copy to a URI, use a mirror.")
    target, staging = LocalStore(folder), f".download-{secrets.token_hex(4)}"
    if target.local.exists() and not target.local.is_dir():
        raise StorageError(f"{target.url()} is a file. Name a folder to download into.")
    for _ in range(ATTEMPTS):
        try:
            _install(target, staging, _fetch(origin, target.at(staging), progress))
            return origin
        except Exception as error:  # A stream that is cut raises its client's own error.
            if (successor := origin.successor()) is None:
                raise StorageError(
                    f"Cannot download {origin.store.url(origin.entry.path)}: {cause(error)}."
                ) from error
            log.info("The best changed during the download, which starts again.")
            origin = successor
        finally:
            target.remove_folder(staging)
    raise StorageError(f"The best in {origin.store.url()} changes faster than it downloads.")


def _fetch(origin: Origin, staging: LocalStore, progress: Progress) -> list[File]:
    source = origin.store.at(origin.entry.path)
    files = [file for file in origin.entry.files if file.name != METADATA]
    try:
        copy_files(source, staging, files, progress)
    except FileNotFoundError:
        raise StorageError([*mismatches(source, "", files), "a file is missing"][0]) from None
    if found := mismatches(staging, "", files, no_progress):
        raise StorageError(found[0])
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
