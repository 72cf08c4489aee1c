"""Tables and progress bars."""

import sys
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tune_policies.stores.store import Progress
from tune_policies.text import printable, size

_BAR = 24
_QUIET_S = 0.5  # Work that is over by then shows no bar.


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def table(rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> list[str]:
    """Aligned lines. The columns in `right` hold numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return gap + cell if index in right else cell + gap

    return ["  ".join(pad(*pair) for pair in enumerate(row)).rstrip() for row in cells]


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Progress]:
    """Counts bytes on standard error, if that is a terminal."""
    done, drawn, due = 0, False, time.monotonic() + _QUIET_S

    def advance(count: int) -> None:
        nonlocal done, drawn, due
        done += count
        if time.monotonic() < due or not sys.stderr.isatty():
            return
        drawn, due, line = True, time.monotonic() + 0.1, size(done)
        if total:
            filled = min(done * _BAR // total, _BAR)
            line = f"[{'#' * filled:.<{_BAR}}] {size(min(done, total))} of {size(total)}"
        print(f"\r{label} {line}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
