"""Folders on the node's own disk, for checkpoints that are not on storage yet."""

import errno
import os
import secrets
import shutil
import socket
import tempfile
import time
import weakref
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from pyarrow import fs

from tune_policies.storage import disk

# Where a run's driver is on another machine, its killed trials' folders are spared for this long.
_SPARED_S = 3600.0
_PROBE_BYTES = 2**20


def _this_machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _prefix() -> str:
    """Nodes may share a temporary directory but not its locks, so each names its own folders."""
    return f"tune-policies-held-{_this_machine()}-"


def new_channel() -> str:
    """A name for one start of a run, from which a node can tell whether the driver is alive."""
    return f"{_this_machine()}-{os.getpid()}-{secrets.token_hex(8)}"


class Staging:
    """A temporary folder for one checkpoint.

    Its process holds a lock on it, so a folder whose lock is free was left behind by a killed
    process.
    """

    def __init__(self) -> None:
        home = Path(tempfile.gettempdir(), _prefix() + secrets.token_hex(8))
        self._lock = ExitStack()
        self._lock.enter_context(disk.locked(f"{home}.lock"))
        self.folder = home / "checkpoint"
        self.remove = weakref.finalize(self, remove, self.folder, self._lock)
        home.mkdir(mode=0o700)
        self.folder.mkdir()

    def hold_for(self, channel: str) -> None:
        """Let the folder outlast this process, so that the run's driver can still store it."""
        self.folder.with_name(f"run-{channel}").touch()
        self.remove.atexit = False

    def keep(self) -> str:
        self.remove.detach()
        return keep(self.folder, self._lock)

    def copy_links(self) -> None:
        """Replace links with copies, since training may go on changing the files behind them."""
        for parent, folders, files in os.walk(self.folder):
            for path in (Path(parent, name) for name in (*folders, *files)):
                if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
                    copy = self.folder.with_name("copy")
                    (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
                    path.unlink()
                    copy.rename(path)

    def is_disk_full(self) -> bool:
        """Whether the disk refuses more. `torch.save` reports that as a plain `RuntimeError`."""
        try:
            self.folder.with_name("probe").write_bytes(bytes(_PROBE_BYTES))
        except OSError as error:
            return is_no_room(error)
        return False


def is_no_room(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def size_of(folder: Path) -> int:
    files = fs.LocalFileSystem().get_file_info(fs.FileSelector(str(folder), recursive=True))
    return sum(file.size or 0 for file in files)


def can_spare(held_bytes: int, trials_per_node: int) -> bool:
    """Whether one trial may hold so much in the temporary directory.

    The free room must be twice what all the node's trials would hold alike. Then each can make its
    next save and a copy of it, even if all do so at once.
    """
    return shutil.disk_usage(tempfile.gettempdir()).free >= 2 * held_bytes * trials_per_node


def remove(folder: Path, lock: ExitStack | None = None) -> None:
    """Delete a staging folder of this node."""
    # Unlike shutil, pyarrow does not take the GIL from the trial for each file.
    with suppress(OSError):
        fs.LocalFileSystem().delete_dir(str(folder.parent))
    _remove_lock(folder, lock)


def keep(folder: Path, lock: ExitStack | None = None) -> str:
    """Leave a staging folder for the user. Returns where it is, in words.

    Without its lock file, `remove_abandoned` does not find it.
    """
    _remove_lock(folder, lock)
    return f"{folder} on {socket.gethostname()}"


def remove_abandoned(ended: str = "") -> None:
    """Delete the folders that killed processes have left on this node, once no run needs them.

    `ended` is the channel of a run that is over, although its driver's process is still alive.
    """
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*.lock"):
        home = path.with_suffix("")
        # The owner of a folder may delete it at any moment.
        with ExitStack() as lock, suppress(OSError):
            if any(_may_be_running(mark, ended) for mark in home.glob("run-*")):
                continue
            # Without the lock, the folder is in use or another user's, or the disk has no locks.
            if lock.enter_context(disk.locked(path, wait=False)):
                remove(home / "checkpoint", lock)


def _may_be_running(mark: Path, ended: str) -> bool:
    if (channel := mark.name.removeprefix("run-")) == ended:
        return False
    machine, process, _ = channel.split("-")
    if machine == _this_machine():
        return psutil.pid_exists(int(process))
    return time.time() - mark.stat().st_mtime < _SPARED_S


def _remove_lock(folder: Path, lock: ExitStack | None) -> None:
    if lock is not None:
        lock.close()
    with suppress(OSError):
        os.unlink(f"{folder.parent}.lock")
