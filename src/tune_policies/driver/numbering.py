"""Keeping a trial's new checkpoints clear of the folders that exist or may be being written."""

from typing import Any

from ray.tune.experiment import Trial

from tune_policies.ray_compat import saves
from tune_policies.ray_compat.controller import Tune, folder_of
from tune_policies.records import layout
from tune_policies.retention.index import CheckpointIndex
from tune_policies.stores.store import Store
from tune_policies.text import Once, cause

# An actor that Tune has given up on may still write this many checkpoints: its own save and PBT's.
_UNSEEN_SAVES = 2
# Where a folder that was there before cannot be listed, its numbers are assumed to end below this.
_UNSEEN_HISTORY = 100_000


class Numbering:
    def __init__(self, tune: Tune, store: Store, index: CheckpointIndex) -> None:
        self._tune, self._store, self._index = tune, store, index
        self._older_folders = set(layout.trial_folders(store))
        self._reserved: dict[str, int] = {}  # By folder: the first number after its holds'.
        self._last_steps: list[tuple[str, int, Any]] = []
        self._once = Once()

    def started(self, trial: Trial) -> None:
        folder, index = folder_of(trial), self._index
        is_new = folder not in index.manifests
        index.open(folder, trial.trial_id)
        if is_new and folder in self._older_folders:
            self._inherit(folder)
        saves.skip_to(self._tune, trial, self._first_free(trial))
        if (number := saves.next_number(trial)) > index.manifests[folder].next_number:
            index.amend(folder, next_number=number)

    def reserve(self, path: str) -> None:
        folder, after = layout.folder_of(path), layout.number_after([layout.name_of(path)])
        self._reserved[folder] = max(self._reserved.get(folder, 0), after)

    def leave_gap(self, trial: Trial) -> None:
        """Keep the trial's next actor clear of any folder that its last may still be writing."""
        if (folder := folder_of(trial)) in self._index.manifests:
            used = max(self._first_free(trial), saves.next_number(trial))
            self._index.amend(folder, next_number=used + _UNSEEN_SAVES)

    def follow_last_step(self, trial: Trial) -> None:
        """A function is being stopped, and may store a checkpoint that the driver never sees."""
        if (step := saves.last_reported(trial)) is not None:
            self._last_steps.append((folder_of(trial), self._first_free(trial), step))

    def unreported(self) -> list[str]:
        """Once the actors are gone: the checkpoints that those last steps stored."""
        return [
            saved.path
            for folder, first_free, step in self._last_steps
            if isinstance(saved := saves.landed(step, 0), tuple)
            and layout.folder_of(saved.path) == folder
            and layout.number_after([layout.name_of(saved.path)]) > first_free
            and self._index.entry(saved.path) is None
        ]

    def _first_free(self, trial: Trial) -> int:
        manifest = self._index.manifests.get(folder := folder_of(trial))
        return max(manifest.next_number if manifest else 0, self._reserved.get(folder, 0))

    def _inherit(self, folder: str) -> None:
        """Another run has used this folder's name. Its checkpoints stay as they are."""
        try:
            foreign = frozenset(layout.checkpoints_in(self._store, folder))
            self._index.amend(folder, foreign=foreign, next_number=layout.number_after(foreign))
        except Exception as error:
            self._once.warn("list", "Could not list %s: %s.", self._store.url(), cause(error))
            self._index.amend(folder, next_number=_UNSEEN_HISTORY)
