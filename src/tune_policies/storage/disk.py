"""What operating systems and mounted buckets do differently."""

import ctypes
import errno
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TypeVar

_T = TypeVar("_T")

_FICLONE = 0x40049409
_SYNC_PART = 4 * 2**20
_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE, _WRITE and _WAIT_AFTER.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def is_held_open(error: BaseException) -> bool:
    """Whether Windows refused because another program, often a scanner, has the file open."""
    code = getattr(error, "winerror", None)
    # open() goes through the C library, which reports it as a plain refusal.
    is_refusal = isinstance(error, PermissionError) and sys.platform.startswith("win")
    return code in (5, 32) or (code is None and is_refusal)


def retrying(action: Callable[[], _T]) -> _T:
    """Outwait a program that holds a file for a moment. Longer waits are the caller's."""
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
    if sys.platform == "win32":  # It flushes only files, and only those open for writing.
        if os.path.isdir(path):
            return
        flags = os.O_RDWR
    descriptor = retrying(lambda: os.open(path, flags))
    try:
        _flush_in_parts(descriptor, os.path.dirname(os.path.abspath(path)))
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There fsync stops at the drive's own cache.
            import fcntl

            with suppress(OSError):  # Network disks refuse it.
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
    """Share the blocks until either file is edited, on a disk that can."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.ioctl(target.fileno(), _FICLONE, source.fileno())
            return True
    return False


def copy(source: str, target: str) -> None:
    """A reflink where the disk has them, and otherwise a copy inside the kernel."""
    with open(source, "rb") as reader, open(target, "wb") as writer:
        if clone(reader, writer):
            return
    shutil.copyfile(source, target)
