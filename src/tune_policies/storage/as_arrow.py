"""A bucket as a read-only pyarrow file system, for settings that pyarrow's own client lacks."""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pyarrow import PythonFile, fs

from tune_policies.errors import StorageError
from tune_policies.storage.s3_settings import S3Settings
from tune_policies.storage.store import Store


def as_arrow(make: Callable[[S3Settings], Store], settings: S3Settings, bucket: str) -> Any:
    return fs.PyFileSystem(_Handler(make, replace(settings, prefix=""), bucket))


class _Handler(fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(
        self, make: Callable[[S3Settings], Store], settings: S3Settings, bucket: str
    ) -> None:
        self._arguments, self._store, self._start = (
            (make, settings, bucket),
            make(settings),
            len(bucket) + 1,
        )

    def __reduce__(self) -> Any:
        return _Handler, self._arguments

    def get_type_name(self) -> str:
        return "s3"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [fs.FileInfo(path, self._kind(path)) for path in paths]

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        top = selector.base_dir.rstrip("/")
        found = {}
        for name, size in self._store.walk(top[self._start :]).items():
            if not name.endswith("/"):
                found[name] = fs.FileInfo(f"{top}/{name}", fs.FileType.File, size=size)
            while name := posixpath.dirname(name):
                found[name] = fs.FileInfo(f"{top}/{name}", fs.FileType.Directory)
        return [found[name] for name in sorted(found) if selector.recursive or "/" not in name]

    def open_input_stream(self, path: str) -> Any:
        return PythonFile(self._store.open(path[self._start :]).__enter__(), "r")

    def open_input_file(self, path: str) -> Any:
        from pyarrow import BufferReader

        return BufferReader(self._store.read(path[self._start :]))

    def _kind(self, path: str) -> Any:
        folder, name = posixpath.split(path[self._start :].rstrip("/"))
        for item in self._store.children(folder):
            if item.name == name:
                return fs.FileType.Directory if item.is_folder else fs.FileType.File
        return fs.FileType.NotFound

    def _refuse(self, *args: Any, **kwargs: Any) -> None:
        raise StorageError("With these storage_options, a Checkpoint can only be read.")

    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
    delete_file = move = copy_file = open_output_stream = open_append_stream = _refuse
