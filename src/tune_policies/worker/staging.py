"""Folders on the node's own disk, for checkpoints that are not on storage yet."""

import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from pyarrow import fs

from tune_policies.storage import disk

_PREFIX = "tune-policies-held-"


class Staging:
    """A temporary folder for one checkpoint.

    Its process holds a lock on it, so a folder whose lock is free was left behind by a killed
    process.
    """

    def __init__(self) -> None:
        home = Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))
        lock = ExitStack()
        lock.enter_context(disk.locked(f"{home}.lock"))
        self.remove = weakref.finalize(self, _remove, home, lock)
        home.mkdir(mode=0o700)
        self.folder = home / "checkpoint"
        self.folder.mkdir()

    def copy_links(self) -> None:
        """Replace links with copies, since training may go on changing the files behind them."""
        for parent, folders, files in os.walk(self.folder):
            for path in (Path(parent, name) for name in (*folders, *files)):
                if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
                    copy = self.folder.with_name("copy")
                    (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
                    path.unlink()
                    copy.rename(path)


def remove_abandoned() -> None:
    """Delete the staging folders that killed processes have left on this node."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.lock"):
        with ExitStack() as lock:
            # Without the lock, the folder is in use or another user's, or the disk has no locks.
            if lock.enter_context(disk.locked(path, wait=False)):
                _remove(path.with_suffix(""), lock)


def _remove(home: Path, lock: ExitStack) -> None:
    # Unlike shutil, pyarrow does not take the GIL from the trial for each file.
    with suppress(OSError):
        fs.LocalFileSystem().delete_dir(str(home))
    lock.close()
    with suppress(OSError):
        os.unlink(f"{home}.lock")
