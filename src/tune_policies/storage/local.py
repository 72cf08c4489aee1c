"""A folder on this machine.

It may be someone else's experiment, so no symbolic link in it leads the package anywhere else.
A link to a folder is never followed, and a link to a file only if that file is in this folder.
"""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

from tune_policies.errors import StorageError
from tune_policies.runtime.threads import MANY_FILES
from tune_policies.storage import disk
from tune_policies.storage.disk import retrying
from tune_policies.storage.store import CHUNK, Item, Progress, Store, pump, temporary_beside
from tune_policies.text import Once

_once = Once()


class LocalStore(Store):
    def __init__(self, root: str | os.PathLike[str], *, follow_links: bool = False) -> None:
        """`root` may itself be a link. `follow_links` is for a folder that a user downloads to."""
        self.root = Path(os.path.abspath(os.path.expanduser(root))).as_posix()
        self._follows_links = follow_links
        # The folders that the user has named, innermost first. Only these may be links.
        self._named: tuple[str, ...] = (self.url(),)

    def split(self) -> tuple["LocalStore", str]:
        outer, name = super().split()
        if self.url() in self._named:
            outer._named = (*self._named, outer.url())
        return outer, name

    @property
    def local(self) -> Path:
        return Path(self.root)

    def path(self, path: str) -> Path:
        return Path(self._entry(path))

    def url(self, path: str = "") -> str:
        parts = path.replace(os.sep, "/").split("/")
        if ".." in parts or any(os.path.splitdrive(part)[0] for part in parts):
            raise StorageError(f"{path!r} leads outside {self.local}.")
        return os.path.normpath(os.path.join(self.root, *parts))

    def _entry(self, path: str) -> str:
        """The full path of something to move, replace or delete, which may itself be a link."""
        full = above = self.url(path)
        while not self._follows_links and above not in self._named:
            above, before = os.path.dirname(above), above
            if above == before:
                break
            self._refuse_link(above)
        return full

    def _folder(self, path: str) -> str:
        """The full path of a folder to look into, or of a file to write into."""
        self._refuse_link(full := self._entry(path))
        return full

    def _refuse_link(self, full: str) -> None:
        if not self._follows_links and full not in self._named and os.path.islink(full):
            raise StorageError(
                f"{full} is a symbolic link, and tune-policies follows no link to a folder, and "
                f"none that leads out of {self._named[-1]}. Replace it with a copy"
            )

    def _is_inside(self, link: str) -> bool:
        target = Path(os.path.realpath(link))
        return any(target.is_relative_to(os.path.realpath(folder)) for folder in self._named)

    def open(self, path: str) -> IO[bytes]:
        full = self._entry(path)
        try:
            mode = os.lstat(full).st_mode
            if stat.S_ISLNK(mode) and not (self._is_inside(full) and os.path.isfile(full)):
                self._refuse_link(full)
            elif stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                raise StorageError(f"{full} is a pipe or a device, and not a file")
            return retrying(lambda: open(full, "rb"))
        except NotADirectoryError as error:
            raise FileNotFoundError(self.url(path)) from error

    def write(self, path: str, data: bytes) -> None:
        target, temporary = self._entry(path), self.url(temporary_beside(path))
        try:
            with _create(temporary) as file:
                file.write(data)
            disk.flush(temporary)
            if not disk.rename(temporary, target):
                # A mounted bucket shows the file only once it is closed.
                with _create(self._folder(path)) as file:
                    file.write(data)
                os.unlink(temporary)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        disk.flush(os.path.dirname(target))

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        self._copy(path, source, name, size, progress, lambda chunk: None)

    def receive_hashed(self, path: str, source: Store, size: int, progress: Progress) -> str | None:
        digest = hashlib.sha256()
        was_read = self._copy(path, source, path, size, progress, digest.update)
        return digest.hexdigest() if was_read else None

    def _copy(
        self,
        path: str,
        source: Store,
        name: str,
        size: int,
        progress: Progress,
        see: Callable[[bytes], object],
    ) -> bool:
        """Returns whether `see` has had all `size` bytes. A reflink reads none."""
        with source.open(name) as reader, _create(self._folder(path)) as writer:
            if size > CHUNK and source.local is not None and disk.clone(reader, writer):
                progress(size)
                return False
            pump(reader, lambda chunk: (writer.write(chunk), see(chunk)), progress)
            return writer.tell() == size

    def move(self, old: str, new: str) -> None:
        _make(os.path.dirname(self._entry(new)))
        if not disk.rename(self._entry(old), self.url(new)):
            with self.open(old) as reader, _create(self._folder(new)) as writer:
                shutil.copyfileobj(reader, writer)
            os.unlink(self.url(old))

    def move_folder(self, old: str, new: str) -> bool:
        return disk.rename(self._entry(old), self._entry(new))

    def is_hard_link(self, path: str) -> bool:
        return self.has(path) and os.lstat(self.url(path)).st_nlink > 1

    def has(self, path: str) -> bool:
        return os.path.lexists(self._entry(path))

    def children(self, path: str = "") -> list[Item]:
        items, folder = [], self._folder(path)
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
            for item in found:
                if item.is_symlink() and os.path.isdir(item) and not self._follows_links:
                    _once.warn(item.path, "%s is a link to a folder, and is skipped.", item.path)
                    continue
                with suppress(FileNotFoundError):
                    is_folder = item.is_dir(follow_symlinks=self._follows_links)
                    modified = None if is_folder else item.stat(follow_symlinks=False).st_mtime
                    items.append(Item(item.name, is_folder, modified))
        return items

    def walk(self, path: str) -> dict[str, int]:
        """The size of each file.

        A link that is not followed is listed as a file, so that no copy silently lacks it.
        """
        top, sizes = self._folder(path), {}
        for at, folders, names in os.walk(top, onerror=_raise):
            prefix = f"{os.path.relpath(at, top).replace(os.sep, '/')}/" if at != top else ""
            for name in (*names, *folders):
                found = os.lstat(full := os.path.join(at, name))
                if stat.S_ISLNK(found.st_mode) and self._is_inside(full) and os.path.isfile(full):
                    found = os.stat(full)
                if not stat.S_ISDIR(found.st_mode):
                    sizes[prefix + name] = found.st_size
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
        _make(self._folder(path))

    def flush(self, path: str) -> None:
        top = self._folder(path)
        found = os.walk(top, onerror=_raise)
        paths = [os.path.join(at, name) for at, _, names in found for name in (*names, "")]
        if len(paths) < MANY_FILES or not disk.flush_file_system(top):
            for one in (*filterfalse(os.path.islink, paths), os.path.dirname(top)):
                disk.flush(one)

    def arrow(self, path: str) -> tuple[Any, str]:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem(), Path(self._folder(path)).as_posix()

    def lock(self, path: str) -> AbstractContextManager[bool]:
        _make(os.path.dirname(self._folder(path)))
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
        os.unlink(file)  # Mountpoint for S3 overwrites a file only if a mount option allows that.
    return open(file, "wb")


def _make(folder: str) -> None:
    if not os.path.isdir(folder):
        _make(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        disk.flush(os.path.dirname(folder))


def _raise(error: OSError) -> None:
    raise error
