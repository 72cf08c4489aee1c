"""A disk or a bucket in memory, with unflushed data, torn writes and errors."""

import errno
import io
from contextlib import nullcontext, suppress
from pathlib import Path

from tune_policies.storage.store import Item, Store, temporary_beside


class File:
    def __init__(self, data, unflushed_at=None):
        self.data, self.unflushed_at = data, unflushed_at


class Disk:
    """Folders are dicts. A bucket flushes at once, has no empty folder, and is slower."""

    def __init__(self, world, name, is_bucket=False):
        self.world, self.name, self.is_bucket, self.top = world, name, is_bucket, {}
        self.locks = {}

    def find(self, path):
        node = self.top
        for part in path.split("/") if path else ():
            if type(node) is not dict or (node := node.get(part)) is None:
                return None
        return node

    def folder(self, path):
        node = self.top
        for part in path.split("/") if path else ():
            node = node.setdefault(part, {})
        return node

    def put(self, path, node):
        folder, _, name = path.rpartition("/")
        self.folder(folder)[name] = node

    def pop(self, path):
        folder, _, name = path.rpartition("/")
        node = (parent := self.find(folder) or {}).pop(name, None)
        if self.is_bucket and folder and not parent:
            self.pop(folder)
        return node

    def unflushed(self, data):
        return File(data, None if self.is_bucket else self.world.now)

    def files(self, path=""):
        """Each file below a folder, and each empty folder, by its path there."""

        def below(node, prefix):
            for name, inner in node.items():
                if type(inner) is dict and inner:
                    yield from below(inner, f"{prefix}{name}/")
                else:
                    yield f"{prefix}{name}{'/' * (type(inner) is dict)}", inner

        return dict(below(self.find(path) or {}, ""))

    def lose_power(self, since):
        """What was not flushed by then is missing, empty or zeros."""
        for path, file in self.files().items():
            if type(file) is File and file.unflushed_at is not None:
                if file.unflushed_at > since:
                    file.data = self.world.chance.choice([b"", bytes(len(file.data))])
                    if self.world.chance.random() < 0.3:
                        self.pop(path)
                file.unflushed_at = None


class SimulatedStore(Store):
    def __init__(self, disk, root=""):
        self.disk, self.root = disk, root

    @property
    def local(self):
        return None if self.disk.is_bucket else Path(f"/{self.disk.name}")

    def url(self, path=""):
        return f"{'sim://' if self.disk.is_bucket else '/'}{self.disk.name}/{self._full(path)}"

    def _full(self, path):
        return f"{self.root}/{path}" if self.root and path else self.root or path

    def _do(self, verb, path, change=None):
        world = self.disk.world
        fault = world.system.operation(
            f"{verb} {self.url(path)}", 0.1 if self.disk.is_bucket else 0.02
        )
        if change is not None and fault != "before":
            change()
            world.on_change()
        if fault:
            raise OSError(errno.EIO, "a simulated error")

    def open(self, path):
        self._do("read", path)
        if type(file := self.disk.find(self._full(path))) is not File:
            raise FileNotFoundError(self.url(path))
        return io.BytesIO(file.data)

    def write(self, path, data):
        disk = self.disk
        if not disk.is_bucket and disk.world.system.crash_after < 1:
            disk.put(self._full(temporary_beside(path)), File(data[:9]))
        # The record's own checksum stands for its bytes in the trace.
        self._do(f"write {data[-12:-3]}", path, lambda: disk.put(self._full(path), File(data)))

    def receive(self, path, source, name, size, progress):
        with source.open(name) as file:
            data = file.read(size + 1)
        for part in (data,) if self.disk.is_bucket else (data[: size // 2], data):
            self.create(path, part)
        progress(size)

    def create(self, path, data):
        self._do("create", path, lambda: self.disk.put(self._full(path), self.disk.unflushed(data)))

    def children(self, path=""):
        self._do("list", path)
        node = self.disk.find(self._full(path))
        return [Item(n, type(i) is dict) for n, i in node.items()] if type(node) is dict else []

    def walk(self, path):
        self._do("walk", path)
        if self.disk.find(self._full(path)) is None and not self.disk.is_bucket:
            raise FileNotFoundError(self.url(path))
        files = self.disk.files(self._full(path))
        return {name: len(file.data) if file else 0 for name, file in files.items()}

    def remove(self, path):
        self._do("remove", path, lambda: self.disk.pop(self._full(path)))

    def remove_folder(self, path):
        if self.disk.find(self._full(path)) is not None:
            for name in list(self.disk.files(self._full(path)))[1:]:
                self.remove(f"{path}/{name.rstrip('/')}")
            self.remove(path)

    def move(self, old, new):
        if self.disk.is_bucket:
            return super().move(old, new)
        return self._rename(old, new)

    def move_folder(self, old, new):
        self._rename(old, new)
        return True

    def _rename(self, old, new):
        def rename():
            if self.disk.find(self._full(old)) is None:
                raise FileNotFoundError(self.url(old))
            assert not self.disk.find(self._full(new)), f"{new} is in the way"
            self.disk.put(self._full(new), self.disk.pop(self._full(old)))

        self._do(f"rename {old} to", new, rename)

    def make_folder(self, path):
        if not self.disk.is_bucket:
            self.disk.world.system.check()
            self.disk.folder(self._full(path))

    def flush(self, path):
        def flush():
            if self.disk.find(self._full(path)) is None:
                raise FileNotFoundError(self.url(path))
            for file in self.disk.files(self._full(path)).values():
                with suppress(AttributeError):
                    file.unflushed_at = None

        if not self.disk.is_bucket:
            self._do("flush", path, flush)

    def lock(self, path):
        system = self.disk.world.system
        if self.disk.is_bucket:
            return nullcontext()
        return self.disk.locks.setdefault(system, system.lock())

    def version(self, path):
        self._do("version", path)
        return self.disk.find(self._full(path))

    def write_if(self, path, data, version):
        written = []

        def write():
            if not self.disk.is_bucket or self.disk.find(self._full(path)) is version:
                written.append(self.disk.put(self._full(path), File(data)))

        self._do(f"write {data[-12:-3]} if unchanged", path, write)
        return bool(written)

    def excludes_writers(self, path):
        return True

    def arrow(self, path):
        raise NotImplementedError
