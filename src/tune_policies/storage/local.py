"""A folder on this machine."""

import errno
import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

from tune_policies.errors import StorageError
from tune_policies.runtime.threads import MANY_FILES
from tune_policies.storage import disk
from tune_policies.storage.disk import retrying
from tune_policies.storage.store import CHUNK, Item, Progress, Store, pump, temporary_beside


class LocalStore(Store):
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(root))).as_posix()

    @property
    def local(self) -> Path:
        return Path(self.root)

    def path(self, path: str) -> Path:
        return Path(self.url(path))

    def url(self, path: str = "") -> str:
        parts = path.replace(os.sep, "/").split("/")
        if ".." in parts or any(os.path.splitdrive(part)[0] for part in parts):
            raise StorageError(f"{path!r} leads outside {self.local}.")
        return os.path.normpath(os.path.join(self.root, *parts))

    def open(self, path: str) -> IO[bytes]:
        try:
            return retrying(lambda: open(self.url(path), "rb"))
        except NotADirectoryError as error:
            raise FileNotFoundError(self.url(path)) from error

    def write(self, path: str, data: bytes) -> None:
        target, temporary = self.url(path), self.url(temporary_beside(path))
        try:
            with _create(temporary) as file:
                file.write(data)
            disk.flush(temporary)
            if not disk.rename(temporary, target):
                with _create(target) as file:  # A mounted bucket shows it only once it is closed.
                    file.write(data)
                os.unlink(temporary)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        disk.flush(os.path.dirname(target))

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        with source.open(name) as reader, _create(self.url(path)) as writer:
            if size > CHUNK and source.local is not None and disk.clone(reader, writer):
                progress(size)
            else:
                pump(reader, writer.write, progress)

    def move(self, old: str, new: str) -> None:
        _make(os.path.dirname(self.url(new)))
        if not disk.rename(self.url(old), self.url(new)):
            with self.open(old) as reader, _create(self.url(new)) as writer:
                shutil.copyfileobj(reader, writer)
            os.unlink(self.url(old))

    def move_folder(self, old: str, new: str) -> bool:
        return disk.rename(self.url(old), self.url(new))

    def link(self, old: str, new: str) -> None:
        os.link(self.url(old), self.url(new))

    def has(self, path: str) -> bool:
        return os.path.lexists(self.url(path))

    def children(self, path: str = "") -> list[Item]:
        items = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.url(path)) as found:
            for item in found:
                with suppress(FileNotFoundError):
                    modified = None if item.is_dir() else item.stat().st_mtime
                    items.append(Item(item.name, modified is None, modified))
        return items

    def walk(self, path: str) -> dict[str, int]:
        top, sizes = self.url(path), {}
        for at, folders, names in os.walk(top, onerror=_raise):
            prefix = f"{os.path.relpath(at, top).replace(os.sep, '/')}/" if at != top else ""
            for name in names:
                sizes[prefix + name] = os.stat(os.path.join(at, name)).st_size
            if prefix and not folders and not names:
                sizes[prefix] = 0
        return sizes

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
        _make(self.url(path))

    def flush(self, path: str) -> None:
        top = self.url(path)
        found = os.walk(top, onerror=_raise)
        paths = [os.path.join(at, name) for at, _, names in found for name in (*names, "")]
        if len(paths) < MANY_FILES or not disk.flush_file_system(top):
            for one in (*paths, os.path.dirname(top)):
                disk.flush(one)

    def arrow(self, path: str) -> tuple[Any, str]:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem(), self.path(path).as_posix()

    def lock(self, path: str) -> AbstractContextManager[bool]:
        _make(os.path.dirname(self.url(path)))
        return disk.locked(self.url(path))

    def excludes_writers(self, path: str) -> bool:
        with self.lock(path) as locked:
            return locked


def _create(file: str) -> IO[bytes]:
    try:
        return retrying(lambda: open(file, "wb"))
    except FileNotFoundError:
        _make(os.path.dirname(file))
    except PermissionError as error:
        if error.errno != errno.EPERM or not os.path.isfile(file):
            raise
        os.unlink(file)  # Mountpoint for S3 overwrites only if it was mounted to.
    return open(file, "wb")


def _make(folder: str) -> None:
    if not os.path.isdir(folder):
        _make(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        disk.flush(os.path.dirname(folder))


def _raise(error: OSError) -> None:
    raise error
