"""How much memory this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tune_policies.ray_compat import worker

# By a cgroup's controller, which is empty in version 2: the files of its limit and its use, and
# the line of memory.stat that counts the cache which the kernel drops first.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory() -> int:
    """Ray reads only the top cgroup. SLURM and systemd put their limits further down."""
    return min([worker.free_memory(), *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """The bytes left in each cgroup that this process is in, and in each above it."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, path in (line.split(":", 2) for line in lines):
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents) if controller in _NAMES else ():
            limit, used, cache = _NAMES[controller]
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # With no limit, there is no file, or "max".
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(stat.get(cache, 0))
