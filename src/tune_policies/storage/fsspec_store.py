"""A folder on any of fsspec's file systems.

Only the plainest calls are used. `exists`, `isdir` and `find` take a lost connection for a missing
file, and `rm` reads a path as a pattern. So may `mv`, which is why a move is read back.
"""

import posixpath
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import IO, Any, cast

from tune_policies.errors import StorageError
from tune_policies.storage.store import (
    OBJECT_STORES,
    Item,
    Progress,
    Store,
    each,
    pump,
    read_up_to,
    with_empty_folders,
)
from tune_policies.text import cause, redact

# Ray reads a checkpoint on several threads through one connection, and these then hang.
_ONE_AT_A_TIME = {"ftp", "sftp"}


def schemes_of(filesystem: Any) -> list[str]:
    protocol = filesystem.protocol
    return [protocol] if isinstance(protocol, str) else list(protocol)


def from_uri(uri: str, options: Mapping[str, Any]) -> Store:
    import fsspec

    filesystem, root = fsspec.core.url_to_fs(uri, **{**options, "skip_instance_cache": True})
    return FsspecStore(_closing(filesystem), root, redact(uri))


class FsspecStore(Store):
    def __init__(self, filesystem: Any, root: str, shown: str) -> None:
        """The store opens connections of its own with the settings of `filesystem`, since others
        may be using that.
        """
        self.root = root.rstrip("/") or root
        self._pattern, self._idle = filesystem, list[Any]()
        # A URI may spell the start of the path in its own way, as Azure's container@account does.
        self._prefix = shown.partition("?")[0].removesuffix("/") + "/"
        self._spelled = self.root.strip("/")  # The part of each path that the prefix stands for.
        while self._spelled:
            above, _, name = self._spelled.rpartition("/")
            if not self._prefix.endswith(f"/{name}/"):
                break
            self._prefix, self._spelled = self._prefix.removesuffix(f"{name}/"), above
        self._has_folders = OBJECT_STORES.isdisjoint(schemes_of(filesystem))

    def url(self, path: str = "") -> str:
        return self._prefix + self._full(path).lstrip("/").removeprefix(self._spelled).lstrip("/")

    def open(self, path: str) -> IO[bytes]:
        @contextmanager
        def opened() -> Iterator[IO[bytes]]:
            # This does not use `_client`, which would turn the caller's own errors into
            # StorageError.
            with self._connection() as fs, fs.open(self._full(path), "rb") as file:
                yield file

        return cast(IO[bytes], opened())

    def read(self, path: str, limit: int | None = None) -> bytes:
        with self._client() as fs, fs.open(self._full(path), "rb") as file:
            return read_up_to(file, limit)

    def write(self, path: str, data: bytes) -> None:
        def put(name: str) -> None:
            with self._client() as fs:
                fs.pipe_file(self._full(name), data)

        def move(old: str) -> None:
            with self._client() as fs, suppress(NotImplementedError):
                fs.mv(self._full(old), self._full(path))

        self.make_folder(posixpath.dirname(path))
        if self._has_folders:
            self._write_by_move(path, data, put, move)
        else:
            put(path)

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        self.make_folder(posixpath.dirname(path))
        with (
            source.open(name) as reader,
            self._client() as fs,
            fs.open(self._full(path), "wb") as writer,
        ):
            pump(reader, writer.write, progress)

    def children(self, path: str = "") -> list[Item]:
        return [Item(name, _is_folder(info), _modified(info)) for name, info in self._list(path)]

    def walk(self, path: str) -> dict[str, int]:
        tree = dict(self._tree(path))
        for name in (n for n, info in tree.items() if info["type"] == "link" or info.get("islink")):
            raise StorageError(
                f"{self.url(posixpath.join(path, name))} is a symbolic link, which could lead "
                "anywhere. Replace it with a copy"
            )
        sizes = {name: info["size"] for name, info in tree.items() if not _is_folder(info)}
        return with_empty_folders(sizes, tree.keys() - sizes.keys())

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), self._client() as fs:
            fs.rm_file(self._full(path))

    def remove_folder(self, path: str) -> None:
        tree = [(posixpath.join(path, name), _is_folder(info)) for name, info in self._tree(path)]
        each(self, self.remove, [inner for inner, is_folder in tree if not is_folder])
        if self._has_folders and self._exists(path):
            for folder in (*(inner for inner, is_folder in tree if is_folder), path):
                with suppress(FileNotFoundError), self._client() as fs:
                    fs.rmdir(self._full(folder))

    def make_folder(self, path: str) -> None:
        if not self._has_folders or self._exists(path):
            return
        outer, name = self.at(path).split()
        if name:
            outer.make_folder("")
        try:
            with self._client() as fs:
                fs.mkdir(self._full(path), create_parents=False)
        except OSError:
            if not self._exists(path):  # If it exists now, another thread has just made it.
                raise

    def arrow(self, path: str) -> tuple[Any, str]:
        from pyarrow.fs import FSSpecHandler, PyFileSystem

        if _ONE_AT_A_TIME.intersection(schemes_of(self._pattern)):
            raise StorageError(
                f"Ray's Checkpoint cannot read {self.url(path)}. Use download(folder) instead."
            )
        return PyFileSystem(FSSpecHandler(self._pattern)), self._full(path)

    def _exists(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._client() as fs:
            fs.info(self._full(path))
            return True
        return False

    def _list(self, path: str) -> list[tuple[str, Mapping[str, Any]]]:
        top, found = self._full(path), []
        with suppress(FileNotFoundError, NotADirectoryError), self._client() as fs:
            found = fs.ls(top, detail=True)
        # A listing may hold the folder itself.
        names = [info["name"].strip("/") for info in found]
        return [
            (posixpath.basename(name), info)
            for name, info in zip(names, found, strict=True)
            if name != top.strip("/")
        ]

    def _tree(self, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """All that is below a folder, with each folder after its contents."""
        for name, info in self._list(path):
            if _is_folder(info):
                below = self._tree(posixpath.join(path, name))
                yield from ((f"{name}/{inner}", its) for inner, its in below)
            yield name, info

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            with self._connection() as fs:
                yield fs
        except OSError:
            raise
        except Exception as error:
            raise StorageError(cause(error)) from error

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """Lend a connection to one thread, since SFTP, FTP and their like have one socket and no
        lock.
        """
        fs = None
        try:
            fs = self._borrow()
            yield fs
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception:
            # The server may have closed them all, as it does after hours with nothing to send.
            fs, self._idle[:] = None, []
            raise
        finally:
            if fs is not None:
                self._idle.append(fs)

    def _borrow(self) -> Any:
        try:
            fs = self._idle.pop()
        except IndexError:
            options = {**self._pattern.storage_options, "skip_instance_cache": True}
            fs = _closing(type(self._pattern)(*self._pattern.storage_args, **options))
        # A remembered listing would hide what a worker, or a running experiment, has just written.
        layer = fs
        while hasattr(layer, "invalidate_cache"):
            layer.invalidate_cache()
            layer = vars(layer).get("fs")
        return fs


def _closing(filesystem: Any) -> Any:
    """Close an SFTP connection when its file system is freed.

    Its own thread would keep it open for ever.
    """
    if "sftp" in schemes_of(filesystem) and (client := vars(filesystem).get("client")):
        weakref.finalize(filesystem, client.close)
    return filesystem


def _is_folder(info: Mapping[str, Any]) -> bool:
    return bool(info["type"] == "directory") and not info.get("islink")


def _modified(info: Mapping[str, Any]) -> float | None:
    when = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    if isinstance(when, datetime):
        return when.timestamp()
    return when if isinstance(when, int | float) else None
