"""Capturing a checkpoint in a trial's process: as a snapshot in memory, or as a
folder on the node.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from pyarrow import fs

from tune_policies.worker.staging import Staging

Save: TypeAlias = Callable[[Path], object]
Snapshot: TypeAlias = Callable[[], Save]


def take_snapshot(snapshot: Snapshot, name: str) -> Save:
    """Call the user's snapshot function, which the error calls `name`, and return its writer."""
    write = snapshot()
    if not callable(write):
        raise TypeError(
            f"{name} must copy the state and return a function that writes the copy into a "
            f"folder, as State.snapshot does. It returned {type(write).__name__}."
        )
    return write


def stage(save: Save, *, may_link: bool = True) -> Staging:
    """Run a save function into a new folder on the node's own disk."""
    staging = Staging()
    try:
        save(staging.folder)
        if may_link:
            staging.copy_links()
    except BaseException as error:
        is_full = isinstance(error, RuntimeError) and staging.is_disk_full()
        staging.remove()
        if is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir()) from error
        raise
    return staging


def stage_copy(source: Path) -> Staging:
    """Copy a folder that the script may write into again.

    pyarrow does it, as it does for Tune: with many small files, that is several times as fast as
    Python's own copy.
    """
    local = fs.LocalFileSystem()
    return stage(
        lambda folder: fs.copy_files(os.path.abspath(source), str(folder), local, local),
        may_link=False,
    )


def spill(save: Save) -> Save:
    """Write a state that does not fit in memory to the node's disk.

    Returns a writer that copies it.
    """
    staging = stage(save)
    return lambda folder: shutil.copytree(staging.folder, folder, dirs_exist_ok=True)
