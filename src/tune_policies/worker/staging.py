"""Folders on the node's own disk, for checkpoints that are not on storage yet."""

import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from tune_policies.storage import disk

_PREFIX = "tune-policies-held-"


class Staging:
    """Its process holds a lock on it, so a folder whose lock is free was left by a killed one."""

    def __init__(self) -> None:
        home = Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))
        lock = ExitStack()
        lock.enter_context(disk.locked(f"{home}.lock"))
        self.remove = weakref.finalize(self, _remove, home, lock)
        home.mkdir(mode=0o700)
        self.folder = home / "checkpoint"
        self.folder.mkdir()

    def copy_links(self) -> None:
        """A link would follow the file that training goes on changing. Tune's copy would not."""
        for parent, folders, files in os.walk(self.folder):
            for path in (Path(parent, name) for name in (*folders, *files)):
                if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
                    copy = self.folder.with_name("copy")
                    (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
                    path.unlink()
                    copy.rename(path)


def remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.lock"):
        with ExitStack() as lock:
            # Else it is in use or another user's, or the disk has no locks to tell by.
            if lock.enter_context(disk.locked(path, wait=False)):
                _remove(path.with_suffix(""), lock)


def _remove(home: Path, lock: ExitStack) -> None:
    shutil.rmtree(home, ignore_errors=True)
    lock.close()
    with suppress(OSError):
        os.unlink(f"{home}.lock")
