"""A folder on a pyarrow file system, which is how Tune reaches its own storage."""

import glob
import os
import posixpath
from contextlib import suppress
from typing import IO, Any, cast

from pyarrow import fs

from tune_policies.storage.fsspec_store import FsspecStore, schemes_of
from tune_policies.storage.local import LocalStore
from tune_policies.storage.s3_settings import host_of, uri_for
from tune_policies.storage.store import (
    OBJECT_STORES,
    Item,
    Progress,
    S3Object,
    Store,
    pump,
    with_empty_folders,
)


def from_arrow(filesystem: Any, root: str) -> Store:
    """The store for a folder as Ray names it."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return from_arrow(filesystem.base_fs, posixpath.join(filesystem.base_path, root))
    if isinstance(filesystem, fs.LocalFileSystem):
        return LocalStore(root)
    handler = getattr(filesystem, "handler", None)
    # pyarrow's handler reads a path as a pattern when it deletes. So for a path with pattern
    # characters, even a user's subclass of it is bypassed.
    is_pattern = isinstance(handler, fs.FSSpecHandler) and glob.escape(root) != root
    if handler is not None and (type(handler) is fs.FSSpecHandler or is_pattern):
        store = FsspecStore(handler.fs, root, f"{schemes_of(handler.fs)[0]}://{root}")
        store.has_uri = False
        return store
    return ArrowStore(filesystem, root)


class ArrowStore(Store):
    def __init__(self, filesystem: Any, root: str) -> None:
        self._fs = filesystem
        self.root = root.rstrip("/") or root
        self._scheme = "gs" if filesystem.type_name == "gcs" else filesystem.type_name
        self._has_folders = self._scheme not in OBJECT_STORES
        self.has_uri = self._scheme == "s3"
        self._endpoint: str | None = None
        self._given_endpoint = ""
        self._azure_account = ""
        if self._scheme == "abfs":
            self._azure_account = filesystem.__reduce__()[1][0]["account_name"]
        if isinstance(filesystem, fs.S3FileSystem):
            # pyarrow shows its settings only to pickle.
            settings = filesystem.__reduce__()[1][0]
            host = settings.get("endpoint_override") or ""
            if host and "://" not in host:
                host = f"{settings.get('scheme') or 'https'}://{host}"
            self._given_endpoint = host
            self._endpoint = (
                host or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL", "")
            )

    def url(self, path: str = "") -> str:
        if self._scheme == "s3":
            return uri_for(self._full(path), self._given_endpoint)
        if self._azure_account:  # In this form pyarrow and adlfs read it alike.
            container, _, name = self._full(path).partition("/")
            return f"abfs://{container}@{self._azure_account}.dfs.core.windows.net/{name}"
        return f"{self._scheme}://{self._full(path)}"

    def open(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], self._fs.open_input_stream(self._full(path), compression=None))

    def read(self, path: str, limit: int | None = None) -> bytes:
        # pyarrow asks for an object's size and its bytes in two requests, so a record that is
        # replaced between them comes back cut. Two equal readings are a whole one.
        data = super().read(path, limit)
        for _ in range(0 if self._has_folders else 5):
            previous, data = data, super().read(path, limit)
            if data == previous:
                break
        return data

    def write(self, path: str, data: bytes) -> None:
        def put(name: str) -> None:
            with self._create(name) as file:
                file.write(data)

        def move(old: str) -> None:
            try:
                self._fs.move(self._full(old), self._full(path))
            except NotImplementedError:  # Azure moves a blob only in a hierarchical namespace.
                self._fs.copy_file(self._full(old), self._full(path))
                self.remove(old)

        # On Azure, pyarrow empties a blob when it opens it, so a reader would find it empty.
        if self._has_folders or self._azure_account:
            self._write_by_move(path, data, put, move)
        else:
            put(path)

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        with source.open(name) as reader, self._create(path) as writer:
            pump(reader, writer.write, progress)

    def children(self, path: str = "") -> list[Item]:
        found = self._fs.get_file_info(fs.FileSelector(self._full(path), allow_not_found=True))
        return [
            Item(info.base_name, not info.is_file, info.mtime.timestamp() if info.mtime else None)
            for info in found
        ]

    def walk(self, path: str) -> dict[str, int]:
        top = self._full(path)
        found = self._fs.get_file_info(fs.FileSelector(top, recursive=True, allow_not_found=True))
        start = len(top.strip("/")) + 1
        named = {info.path.strip("/")[start:]: info for info in found}
        sizes = {name: info.size for name, info in named.items() if info.is_file}
        return with_empty_folders(sizes, named.keys() - sizes.keys())

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self._full(path))

    def remove_folder(self, path: str) -> None:
        if self._fs.get_file_info(self._full(path)).type != fs.FileType.NotFound:
            self._fs.delete_dir(self._full(path))

    def make_folder(self, path: str) -> None:
        if self._has_folders:
            self._fs.create_dir(self._full(path))

    def arrow(self, path: str) -> tuple[Any, str]:
        return self._fs, self._full(path)

    def s3_object(self, path: str) -> S3Object | None:
        if self._endpoint is None:
            return None
        bucket, _, key = self._full(path).partition("/")
        return S3Object(host_of(self._endpoint), bucket, key)

    def _create(self, path: str) -> Any:
        self.make_folder(posixpath.dirname(path))
        # By default pyarrow compresses a file whose name ends in .gz.
        return self._fs.open_output_stream(self._full(path), compression=None)
