"""The rows of a trial's result.json, one at a time."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from tune_policies.core.records import layout
from tune_policies.core.rules.scores import Objective, iteration_of, merit
from tune_policies.errors import StorageError
from tune_policies.storage.store import Store, each
from tune_policies.text import log, size

_MAX_LINE = 16_000_000
_BLOCK = 1 << 16


def read_rows(
    store: Store, folder: str, *, strict: bool = False, quiet: bool = False
) -> Generator[dict[str, Any], None, None]:
    """A line that is not a result is left out, with a warning.

    With `strict` it is an error, unless it is the last: a kill may have cut that off.
    """
    path, bad = layout.join(folder, "result.json"), list[int]()
    for number, line in enumerate(_lines(store, path), 1):
        if not line.strip():
            continue
        if bad and strict:
            raise StorageError(
                f"{store.url(path)} is damaged: line {bad[0]} is not JSON. "
                "Repair or delete that line."
            )
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            yield row
        else:
            bad.append(number)
    if bad and not quiet:
        more = f" (as are {len(bad) - 1} more)" if len(bad) > 1 else ""
        log.warning(
            "%s: line %d is cut off or not JSON%s, and is left out.", store.url(path), bad[0], more
        )


def best_logged(
    store: Store, folders: Sequence[str], goal: Objective
) -> tuple[float, str, int] | None:
    """The best score in these trials' logs, with its trial's id and its iteration."""

    def of(found: Iterable[tuple[float, str, int] | None]) -> tuple[float, str, int] | None:
        return max(filter(None, found), key=lambda one: merit(one[0], goal.mode), default=None)

    def read(folder: str) -> tuple[float, str, int] | None:
        return of(
            (score, str(row.get("trial_id", folder)), iteration_of(row))
            for row in read_rows(store, folder, quiet=True)
            if (score := goal.score(row, iteration_of(row))) is not None
        )

    return of(each(store, read, folders))


def _lines(store: Store, path: str) -> Iterator[bytes]:
    rest = bytearray()
    try:
        with store.open(path) as file:
            while block := file.read(_BLOCK):
                first, *lines = block.split(b"\n")
                rest += first
                if len(rest) > _MAX_LINE:
                    raise StorageError(f"{store.url(path)} has a line of over {size(_MAX_LINE)}.")
                if lines:
                    yield bytes(rest)
                    yield from lines[:-1]
                    rest = bytearray(lines[-1])
    except FileNotFoundError:
        return
    yield bytes(rest)
