"""Tables, CSV and progress bars."""

import csv
import io
import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from tune_policies.core.records.plain import to_json
from tune_policies.storage.store import Progress
from tune_policies.text import printable

_QUIET_S = 0.5  # No progress bar is shown for work that ends within this delay.


class Answer(NamedTuple):
    """A command's answer twice: as data for --json, and as lines for people."""

    data: Any
    lines: list[str]
    ok: bool = True


def show(answer: Answer, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(to_json(answer.data), indent=2, allow_nan=False), flush=True)
    else:
        print(*map(printable, answer.lines), sep="\n", flush=True)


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


def as_csv(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    columns, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    cells: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows(map(_cell, line) for line in cells)
    return text.getvalue().splitlines()


def _cell(value: object) -> object:
    """A value for CSV.

    Text that begins like a formula gets an apostrophe first, so that no spreadsheet runs it.
    """
    if isinstance(value, list | dict):
        return printable(json.dumps(value, ensure_ascii=False))
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Progress]:
    """Counts bytes and files on standard error, if that is a terminal."""
    with tqdm(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        delay=_QUIET_S,
        disable=None,
        leave=False,
        miniters=0,
    ) as bar:
        files = 0

        def advance(count: int) -> None:
            nonlocal files
            if not count:
                files += 1
                bar.set_postfix_str(f"{files} files", refresh=False)
            bar.update(count)

        yield advance
