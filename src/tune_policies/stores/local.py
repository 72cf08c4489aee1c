"""A folder on this machine."""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from tune_policies.errors import StorageError
from tune_policies.stores.store import Item, Progress, Store, pump

_T = TypeVar("_T")

TEMPORARY = ".tmp"
_FICLONE = 0x40049409


def is_held_open(error: BaseException) -> bool:
    """Whether Windows refused because another program, often a scanner, has the file open."""
    return getattr(error, "winerror", None) in (5, 32)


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


def _sync(path: Path) -> None:
    if sys.platform == "win32":  # It flushes only files, and only those open for writing.
        if path.is_dir():
            return
        descriptor = os.open(path, os.O_RDWR)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _clone(source: IO[bytes], target: IO[bytes]) -> bool:
    """Share the blocks until either file is edited, on a disk that can."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.ioctl(target.fileno(), _FICLONE, source.fileno())
            return True
    return False


def _raise(error: OSError) -> None:
    raise error


class LocalStore(Store):
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(root))).as_posix()

    @property
    def local(self) -> Path:
        return Path(self.root)

    def path(self, path: str) -> Path:
        full = self.local.joinpath(*path.split("/"))
        if ".." in full.parts or not full.is_relative_to(self.local):
            raise StorageError(f"{path!r} leads outside {self.local}.")
        return full

    def url(self, path: str = "") -> str:
        return str(self.path(path))

    def open(self, path: str) -> IO[bytes]:
        try:
            return retrying(lambda: self.path(path).open("rb"))
        except NotADirectoryError as error:
            raise FileNotFoundError(self.url(path)) from error

    def write(self, path: str, data: bytes) -> None:
        target = self.path(path)
        self._make(target.parent)
        temporary = target.with_name(f"{secrets.token_hex(4)}{TEMPORARY}")
        try:
            temporary.write_bytes(data)
            _sync(temporary)
            retrying(lambda: os.replace(temporary, target))
        except OSError:
            with suppress(OSError):
                temporary.unlink()
            raise
        _sync(target.parent)

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        target = self.path(path)
        self._make(target.parent)
        with source.open(name) as reader, target.open("wb") as writer:
            if source.local is not None and _clone(reader, writer):
                progress(size)
            else:
                pump(reader, writer.write, progress)

    def children(self, path: str = "") -> list[Item]:
        items = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path(path)) as found:
            for item in found:
                with suppress(FileNotFoundError):
                    modified = None if item.is_dir() else item.stat().st_mtime
                    items.append(Item(item.name, modified is None, modified))
        return items

    def walk(self, path: str) -> dict[str, int]:
        top = self.path(path)
        files = [Path(at, name) for at, _, names in os.walk(top, onerror=_raise) for name in names]
        return {file.relative_to(top).as_posix(): file.stat().st_size for file in files}

    def remove(self, path: str) -> None:
        target = self.path(path)
        retrying(lambda: target.unlink(missing_ok=True))
        with suppress(OSError):  # As on S3, a folder goes with its last file.
            target.parent.rmdir()

    def remove_folder(self, path: str) -> None:
        target = self.path(path)
        if target.is_symlink():
            target.unlink()
        elif target.exists():
            retrying(lambda: shutil.rmtree(target))

    def make_folder(self, path: str) -> None:
        self._make(self.path(path))

    def flush(self, path: str) -> None:
        top = self.path(path)
        for folder, _, names in os.walk(top, onerror=_raise):
            for name in (*names, ""):
                _sync(Path(folder, name))
        _sync(top.parent)

    def arrow(self, path: str) -> tuple[Any, str]:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem(), self.path(path).as_posix()

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)
