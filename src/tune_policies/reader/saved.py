"""A stored checkpoint, as users get it."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.records.checksums import mismatches
from tune_policies.records.types import Entry, File
from tune_policies.rules.arguments import Mode
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import LocalStore, retrying
from tune_policies.stores.store import Progress, Store, each, no_progress
from tune_policies.text import cause, log

if TYPE_CHECKING:
    from ray.tune import Checkpoint

_ATTEMPTS = 50


class Origin(NamedTuple):
    store: Store
    objective: Objective
    entry: Entry
    reread: Callable[[], Entry] | None = None  # For a best: what its record says now.


@dataclass
class SavedCheckpoint:
    """A checkpoint on storage, with the result that it was saved for.

    `best()` and `ranking()` make these. In `config` and `metrics`, a value that JSON cannot hold
    is a short description.
    """

    origin: InitVar[Origin]
    score: float = field(init=False)
    metric: str = field(init=False)
    mode: Mode = field(init=False)
    trial_id: str = field(init=False)
    iteration: int = field(init=False)
    config: Mapping[str, Any] = field(init=False)
    metrics: Mapping[str, Any] = field(init=False, repr=False)
    path: str = field(init=False)

    def __post_init__(self, origin: Origin) -> None:
        self._origin = origin
        entry, score = origin.entry, origin.entry.score(origin.objective)
        if score is None:
            raise NoCheckpointError(f"{origin.store.url(entry.path)} has no score.")
        self.score, self.metric, self.mode = score, origin.objective.metric, origin.objective.mode
        self.trial_id, self.iteration = entry.trial_id, entry.iteration
        self.config, self.metrics = entry.config, entry.metrics
        self.path = origin.store.url(entry.path)

    @property
    def checkpoint(self) -> "Checkpoint":
        """The same folder as Ray's own type. This imports Ray."""
        from ray.tune import Checkpoint

        filesystem, path = self._origin.store.arrow(self._origin.entry.path)
        return Checkpoint(path, filesystem)

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Put the files directly in `folder`, once all are checked, and return it.

        If this came from `best()` and a better checkpoint replaces it meanwhile, the download
        starts again and this object changes with it: afterwards it describes the files.
        """
        origin = download(self._origin, folder, no_progress)
        self.__post_init__(origin)
        return LocalStore(folder).local


def download(origin: Origin, folder: str | os.PathLike[str], progress: Progress) -> Origin:
    """Fetch a checkpoint, following its record. Returns the one that was fetched."""
    if "://" in os.fspath(folder):
        raise ValueError("A download goes to a local folder. To copy to a URI, use a mirror.")
    target, staging = LocalStore(folder), f".download-{secrets.token_hex(4)}"
    if target.local.exists() and not target.local.is_dir():
        raise StorageError(f"{target.url()} is a file. Name a folder to download into.")
    for _ in range(_ATTEMPTS):
        try:
            target.make_folder(staging)
            _fetch(origin, target.at(staging), progress)
            for file in origin.entry.files:
                _move(target, f"{staging}/{file.name}", file.name)
            return origin
        except Exception as error:  # A stream that is cut raises its client's own error.
            current = origin.reread() if origin.reread else origin.entry
            if current.path == origin.entry.path:
                raise StorageError(
                    f"Cannot download {origin.store.url(origin.entry.path)}: {cause(error)}."
                ) from error
            log.info("The best changed during the download, which starts again.")
            origin = origin._replace(entry=current)
        finally:
            target.remove_folder(staging)
    raise StorageError(f"The best in {origin.store.url()} changes faster than it downloads.")


def _fetch(origin: Origin, staging: LocalStore, progress: Progress) -> None:
    source = origin.store.at(origin.entry.path)

    def fetch(file: File) -> None:
        try:
            staging.receive(file.name, source, file.name, file.size, progress)
        except FileNotFoundError:
            raise StorageError(f"{file.name} is missing") from None

    each(source, fetch, origin.entry.files)
    if found := mismatches(staging, "", origin.entry.files, no_progress):
        raise StorageError(found[0])


def _move(store: LocalStore, old: str, new: str) -> None:
    store.path(new).parent.mkdir(parents=True, exist_ok=True)
    retrying(lambda: os.replace(store.path(old), store.path(new)))
