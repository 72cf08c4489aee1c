"""Fetching a checkpoint, or the members of a group, and checking the files."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from tune_policies.core.records.types import METADATA, Entry
from tune_policies.errors import StorageError
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.copying import copy_files
from tune_policies.experiment.reader.download_folder import DownloadFolder
from tune_policies.experiment.reader.lookup import ATTEMPTS
from tune_policies.experiment.reader.origin import Origin
from tune_policies.storage import disk
from tune_policies.storage.local import LocalStore
from tune_policies.storage.store import Progress, Store, no_progress
from tune_policies.text import cause, log

_VERSIONS = ".versions"

# The checkpoints of one download, each by its subfolder. A single one has the subfolder "".
Parts = Mapping[str, Origin]


def of_group(members: Iterable[Origin]) -> Parts:
    return {
        f"trial-{quote(member.entry.trial_id, safe='')}": member._replace(reread=None)
        for member in members
    }


def download(
    parts: Parts,
    folder: str | os.PathLike[str],
    progress: Progress,
    patterns: tuple[str, ...] = (),
    *,
    atomic: bool = False,
) -> Parts:
    """Returns what was fetched, which for a best may be the one that has replaced it meanwhile."""
    if atomic:
        return _link(parts, check_link(folder), progress, patterns)
    target = _local(folder)
    if linked(folder):
        raise StorageError(
            f"{target.url()} is the link of an atomic download, and a reader may be using it. "
            "Pass atomic=True, or --atomic."
        )
    try:
        with DownloadFolder(target.local) as place:
            parts = _fetch_all(parts, place.staging, progress, patterns)
            place.install(_label(parts, patterns))
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot download into {target.url()}: {cause(error)}.") from error
    return parts


def _link(parts: Parts, target: LocalStore, progress: Progress, patterns: tuple[str, ...]) -> Parts:
    """Fetch into a new folder beside the symbolic link `target`, and move the link there.

    If it leads to these checkpoints already, nothing is fetched.
    """
    versions = _versions(target)
    with versions.lock("lock"):
        previous = linked(target.local)
        if (previous or "").startswith(_label(parts, patterns)) and not any(
            mismatches(versions.at(previous or ""), name, origin.entry.part(patterns).files)
            for name, origin in parts.items()
        ):
            return parts
        versions.remove_folder("new")  # A killed download may have left this folder.
        parts = _fetch_all(parts, versions.at("new"), progress, patterns)
        versions.flush("new")
        current = f"{_label(parts, patterns)}-{secrets.token_hex(4)}"
        os.rename(versions.path("new"), versions.path(current))
        disk.flush(versions.local)
        versions.path("link").unlink(missing_ok=True)
        versions.path("link").symlink_to(Path(versions.local.name, current), True)
        if target.local.is_dir() and not target.local.is_symlink():
            target.local.rmdir()
        os.replace(versions.path("link"), target.local)
        disk.flush(target.local.parent)
        for item in versions.children():
            if item.is_folder and item.name not in (previous, current):
                with suppress(OSError):  # A reader may have a file open. The next move tries again.
                    versions.remove_folder(item.name)
    return parts


def check_link(path: str | os.PathLike[str]) -> LocalStore:
    """Refuse a path that cannot become the symbolic link of an atomic download."""
    target = _local(path)
    if target.local.is_symlink():
        return target
    if target.children():
        raise StorageError(
            f"{target.url()} is a folder with files, and an atomic download needs that path for a "
            "symbolic link. Move the folder away, or name another path."
        )
    target.local.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=target.local.parent) as probe:
        try:
            for name in ("new", "old"):
                Path(probe, name).symlink_to(".", True)
            os.replace(Path(probe, "new"), Path(probe, "old"))
        except OSError as error:
            raise StorageError(
                f"An atomic download replaces a symbolic link, which is not possible in "
                f"{target.local.parent}: {cause(error)}. That is usual on Windows. Leave out "
                "atomic=True or --atomic, and load the model once the download has returned."
            ) from None
    return target


def linked(path: str | os.PathLike[str]) -> str | None:
    """The name of the version folder that `path` links to, or None if no atomic
    download made `path`.
    """
    target = LocalStore(path, follow_links=True)
    if not target.local.is_symlink():
        return None
    leads = target.local.readlink()
    return leads.name if leads.parent.name == _versions(target).local.name else None


def _versions(target: LocalStore) -> LocalStore:
    outer, name = target.split()
    return outer.at(f".{name}{_VERSIONS}")


def _label(parts: Parts, patterns: tuple[str, ...]) -> str:
    """A short text that is the same for two downloads only if they fetch the same files."""

    def describe(origin: Origin) -> str:
        entry = origin.entry.part(patterns)
        sizes = [(file.name, file.size) for file in entry.files]
        url = origin.store.url(entry.path)
        return ascii((url, entry.trial_id, entry.metrics.get("time_total_s"), sizes))

    text = "".join(name + describe(origin) for name, origin in parts.items())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _local(folder: str | os.PathLike[str]) -> LocalStore:
    if "://" in os.fspath(folder):
        raise ValueError("A download goes to a local folder. To copy to a URI, use a mirror.")
    target = LocalStore(folder, follow_links=True)
    if target.local.exists() and not target.local.is_dir():
        raise StorageError(f"{target.url()} is a file. Name a folder to download into.")
    return target


def _fetch_all(
    parts: Parts, staging: LocalStore, progress: Progress, patterns: tuple[str, ...]
) -> Parts:
    return {name: _follow(one, staging.at(name), progress, patterns) for name, one in parts.items()}


def _follow(
    origin: Origin, staging: LocalStore, progress: Progress, patterns: tuple[str, ...]
) -> Origin:
    """Fetch a checkpoint, or the best that replaces it meanwhile, and return which it was."""
    for _ in range(ATTEMPTS):
        entry = origin.entry.part(patterns)
        try:
            _fetch(origin.store, entry, staging, progress)
            return origin
        except Exception as error:  # A stream that is cut raises its client's own error.
            staging.remove_folder("")
            if (successor := origin.successor()) is None:
                raise StorageError(
                    f"Cannot download {origin.store.url(origin.entry.path)}: {cause(error)}."
                ) from error
            log.info("The best changed during the download, which starts again.")
            origin = successor
    raise StorageError(f"The best in {origin.store.url()} changes faster than it downloads.")


def _fetch(store: Store, entry: Entry, staging: LocalStore, progress: Progress) -> None:
    source, files = store.at(entry.path), [f for f in entry.files if f.name != METADATA]
    try:
        copy_files(source, staging, files, progress)
    except FileNotFoundError:
        raise StorageError([*mismatches(source, "", files), "a file is missing"][0]) from None
    if found := mismatches(staging, "", files, no_progress):
        raise StorageError(found[0])
    if not entry.selection:
        with suppress(FileNotFoundError):  # It may have been added since the record was written.
            staging.receive(METADATA, source, METADATA, 0, no_progress)
