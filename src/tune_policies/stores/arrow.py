"""A folder on a pyarrow file system, which is how Tune reaches its own storage."""

import os
import posixpath
import secrets
from contextlib import suppress
from typing import IO, Any, cast

from pyarrow import fs

from tune_policies.stores.fsspec_store import FsspecStore, schemes_of
from tune_policies.stores.local import TEMPORARY, LocalStore
from tune_policies.stores.s3_settings import host_of, query_for
from tune_policies.stores.store import Item, Progress, S3Object, Store, pump

# These show a file only once it is whole.
_OBJECT_STORES = {"s3": "s3", "gcs": "gs", "abfs": "abfs"}


def from_arrow(filesystem: Any, root: str) -> Store:
    """The store for a folder as Ray names it."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return from_arrow(filesystem.base_fs, posixpath.join(filesystem.base_path, root))
    if isinstance(filesystem, fs.LocalFileSystem):
        return LocalStore(root)
    handler = getattr(filesystem, "handler", None)
    if handler is not None and type(handler) is fs.FSSpecHandler:
        return FsspecStore(handler.fs, root, f"{schemes_of(handler.fs)[0]}://{root}")
    return ArrowStore(filesystem, root)


class ArrowStore(Store):
    def __init__(self, filesystem: Any, root: str) -> None:
        self._fs = filesystem
        self.root = root.rstrip("/") or root
        self._scheme = _OBJECT_STORES.get(filesystem.type_name, filesystem.type_name)
        self._endpoint: str | None = None
        self._query = ""
        if isinstance(filesystem, fs.S3FileSystem):
            # pyarrow shows its settings only to pickle.
            settings = filesystem.__reduce__()[1][0]
            host = settings.get("endpoint_override") or ""
            if host and "://" not in host:
                host = f"{settings.get('scheme') or 'https'}://{host}"
            self._query = query_for(host)
            self._endpoint = (
                host or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL", "")
            )

    def url(self, path: str = "") -> str:
        return f"{self._scheme}://{self._full(path)}{self._query}"

    def open(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], self._fs.open_input_file(self._full(path)))

    def read(self, path: str) -> bytes:
        # pyarrow asks for an object's size and its bytes in two requests, so a record that is
        # replaced between them comes back cut. Two equal readings are a whole one.
        data = self._read(path)
        for _ in range(5 if self._fs.type_name in _OBJECT_STORES else 0):
            previous, data = data, self._read(path)
            if data == previous:
                break
        return data

    def _read(self, path: str) -> bytes:
        with self._fs.open_input_stream(self._full(path), compression=None) as file:
            return bytes(file.read())

    def write(self, path: str, data: bytes) -> None:
        direct = self._fs.type_name in _OBJECT_STORES
        temporary = posixpath.join(posixpath.dirname(path), secrets.token_hex(4) + TEMPORARY)
        with self._create(path if direct else temporary) as file:
            file.write(data)
        if not direct:
            self._fs.move(self._full(temporary), self._full(path))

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
        return {info.path.lstrip("/")[start:]: info.size for info in found if info.is_file}

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self._full(path))

    def remove_folder(self, path: str) -> None:
        if self._fs.get_file_info(self._full(path)).type != fs.FileType.NotFound:
            self._fs.delete_dir(self._full(path))

    def make_folder(self, path: str) -> None:
        if self._fs.type_name not in _OBJECT_STORES:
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
