"""Storage that is not the node's own disk, and whose writes a test can block or break."""

from pathlib import Path

from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from support.waiting import until


class Link(fs.FSSpecHandler):
    """The files in `folder` steer it, since it is used in the trials' processes."""

    def __init__(self, folder):
        super().__init__(LocalFileSystem(auto_mkdir=True))
        folder.mkdir(exist_ok=True)
        self.blocked, self.failures, self.log = (folder / n for n in ("blocked", "failures", "log"))
        self.log.touch()

    @property
    def options(self):
        return {"storage_filesystem": fs.PyFileSystem(self)}

    @property
    def begun(self):
        """The checkpoint number of each write that has begun."""
        return [int(Path(path).parent.name[-6:]) for path in self.log.read_text().splitlines()]

    def block(self):
        self.blocked.touch()
        return self

    def unblock(self):
        self.blocked.unlink(missing_ok=True)

    def fail(self, times):
        self.failures.write_text(str(times))
        return self

    def open_output_stream(self, path, metadata):
        stream = super().open_output_stream(path, metadata)
        if Path(path).parent.name.startswith("checkpoint_"):
            with self.log.open("a") as log:
                print(path, file=log)
            until(lambda: not self.blocked.exists(), timeout=200)
            if self.failures.exists() and (left := int(self.failures.read_text())):
                self.fail(left - 1)
                raise ConnectionResetError("the link is down")
        return stream
