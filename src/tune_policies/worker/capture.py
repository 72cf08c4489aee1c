"""A checkpoint taken at one moment: a snapshot in memory, or a folder on the node."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from tune_policies.worker.staging import Staging

Save: TypeAlias = Callable[[Path], object]
Snapshot: TypeAlias = Callable[[], Save]


def take_snapshot(snapshot: Snapshot, name: str) -> Save:
    write = snapshot()
    if not callable(write):
        raise TypeError(
            f"{name} must copy the state and return a function that writes the copy into a "
            f"folder, as State.snapshot does. It returned {type(write).__name__}."
        )
    return write


def stage(save: Save) -> Staging:
    staging = Staging()
    try:
        save(staging.folder)
        staging.copy_links()
    except BaseException:
        staging.remove()
        raise
    return staging


def spill(save: Save) -> Save:
    """In place of a snapshot that does not fit in memory: write it now, to the node's disk."""
    staging = stage(save)
    return lambda folder: shutil.copytree(staging.folder, folder, dirs_exist_ok=True)
