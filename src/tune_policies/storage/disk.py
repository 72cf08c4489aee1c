"""What operating systems and mounted buckets do differently."""

import ctypes
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, TypeVar

_T = TypeVar("_T")

_FICLONE = 0x40049409
_SYNC_PART = 4 * 2**20
_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE, _WRITE and _WAIT_AFTER.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_OWN_FILE_SYSTEMS = {
    "apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "ntfs", "overlay", "tmpfs",
    "xfs", "zfs",
}  # fmt: skip


def is_held_open(error: BaseException) -> bool:
    """Whether Windows refused because another program, often a scanner, has the file open."""
    code = getattr(error, "winerror", None)
    # open() goes through the C library, which reports it as a plain refusal.
    is_refusal = isinstance(error, PermissionError) and sys.platform.startswith("win")
    return code in (5, 32) or (code is None and is_refusal)


def retrying(action: Callable[[], _T]) -> _T:
    """Retry briefly while another program has the file open. The caller deals with longer waits."""
    for pause in (0.01, 0.05, 0.2):
        try:
            return action()
        except OSError as error:
            if not is_held_open(error):
                raise
        time.sleep(pause)
    return action()


def rename(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> bool:
    """Rename, or return False where the file system cannot.

    Mountpoint for S3 renames nothing (ENOSYS). gcsfuse renames no folder (ENOTSUP), or only a
    small one (EMFILE).
    """
    try:
        retrying(lambda: os.replace(old, new))
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EXDEV, errno.EMFILE):
            raise
        return False
    return True


@contextmanager
def locked(path: str | os.PathLike[str], *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock that the system frees when its process dies. Gives False if it has none.

    That is where the disk has no locks, as NFS without its lock daemon, or, unless it is to
    `wait`, where another process has this one.
    """
    with ExitStack() as stack:
        try:
            if sys.platform == "win32":
                from filelock import FileLock

                stack.enter_context(FileLock(path, thread_local=False, blocking=wait))
            else:  # Some releases of filelock take "no locks" for "not yet", and wait for ever.
                import fcntl

                file = stack.enter_context(open(path, "ab"))
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            has_it = True
        except OSError as error:
            if wait and error.errno not in (*_UNSUPPORTED, errno.ENOLCK, errno.EACCES, errno.EPERM):
                raise
            has_it = False
        yield has_it


def flush(path: str | os.PathLike[str]) -> None:
    flags = os.O_RDONLY
    # Windows flushes only files, and only those that are open for writing.
    if sys.platform == "win32":
        if os.path.isdir(path) or not os.stat(path).st_mode & stat.S_IWRITE:
            return
        flags = os.O_RDWR
    descriptor = retrying(lambda: os.open(path, flags))
    try:
        _flush_in_parts(descriptor, os.path.dirname(os.path.abspath(path)))
        os.fsync(descriptor)
        if sys.platform == "darwin":  # On macOS, fsync stops at the drive's own cache.
            import fcntl

            with suppress(OSError):  # Network disks refuse this call.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _flush_in_parts(descriptor: int, folder: str) -> None:
    """Send a large file to the disk a little at a time, so that Tune's loop can get in between.

    Tune's TensorBoard logger syncs its own file at every result. Behind a whole checkpoint in the
    disk's queue and cache, that wait holds up every trial.
    """
    if sys.platform != "linux" or (size := os.fstat(descriptor).st_size) <= _SYNC_PART:
        return
    write_out = ctypes.CDLL(None, use_errno=True).sync_file_range
    write_out.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    for offset in range(0, size, _SYNC_PART):
        if write_out(descriptor, offset, _SYNC_PART, _WRITE_AND_WAIT):
            # Linux reports a failed write once, so the fsync that follows would not see it.
            if (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise OSError(code, os.strerror(code), folder)
            return
        flush(folder)  # This empties the disk's own cache.


def flush_file_system(path: str) -> bool:
    """Flush the whole disk in one call, where the system can. That is faster for many files."""
    if sys.platform != "linux":
        return False
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return bool(ctypes.CDLL(None).syncfs(descriptor) == 0)
    finally:
        os.close(descriptor)


def clone(source: IO[bytes], target: IO[bytes]) -> bool:
    """Make a reflink, which shares blocks until either file is edited.

    Returns False if the disk cannot.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.ioctl(target.fileno(), _FICLONE, source.fileno())
            return True
    return False


@lru_cache(maxsize=16)
def is_own(path: str) -> bool:
    """Whether a path is on a disk of this machine, and not on a network disk or a bucket."""
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [
        one for one in psutil.disk_partitions(all=True) if real.is_relative_to(one.mountpoint)
    ]
    # The innermost mount counts, and of several on one folder the last.
    mount = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
    return bool(mount and mount.fstype.lower() in _OWN_FILE_SYSTEMS and "remote" not in mount.opts)


def move_files(source: Path, target: Path) -> None:
    """Move a folder's files into another folder of the same disk, or raise `OSError`.

    Each gets the mode and the group that a new file would get there.
    """
    for parent, _, names in os.walk(source):
        folder = target / os.path.relpath(parent, source)
        folder.mkdir(parents=True, exist_ok=True)
        if sys.platform == "linux" and "system.posix_acl_default" in os.listxattr(folder):
            raise OSError(errno.ENOTSUP, "A moved file would not inherit the folder's access list.")
        usual = folder.stat()
        for file in (Path(parent, name) for name in names):
            if file.stat().st_gid != usual.st_gid:
                shutil.chown(file, group=usual.st_gid)
            file.chmod(usual.st_mode & 0o666)
            file.replace(folder / file.name)
