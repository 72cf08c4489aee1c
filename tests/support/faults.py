"""Making this process's own file operations fail, by way of Python's audit hooks."""

import os
import sys
from contextlib import contextmanager

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "shutil.rmtree"}
_active = []


def _hook(event, args):
    if _active and (event in _CHANGES or event == "open"):
        writes = event != "open" or args[2] & (os.O_WRONLY | os.O_CREAT)
        paths = " ".join(os.fsdecode(arg) for arg in args[:2] if isinstance(arg, str | os.PathLike))
        _active[-1](event if writes else "read", paths.replace(os.sep, "/"))


sys.addaudithook(_hook)


@contextmanager
def injected(fault):
    """Call `fault(event, paths)` before each file operation. It fails the operation by raising."""
    _active.append(fault)
    try:
        yield
    finally:
        _active.remove(fault)


def held_open(code):
    """The error that Windows gives for a file that another program has open."""
    error = PermissionError(13, "The file is being used by another process")
    error.winerror = code
    return error
