"""The paths of records and checkpoints in an experiment or a mirror.

`docs/format.md` shows the layout. A few functions here list such paths in the store that they are
given.
"""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime, timezone

from tune_policies import runtime
from tune_policies.storage.store import Store

RECORDS = "policies"
BEST_DIR = "best"
BEST = f"{RECORDS}/best.json"
BEST_DIR_MARKER = f"{RECORDS}/best-dir.json"
RUN = f"{RECORDS}/run.json"
RUNS = f"{RECORDS}/runs"
LOCK = f"{RECORDS}/lock"
STATUS = f"{RECORDS}/status.json"
PROMOTIONS = f"{RECORDS}/promotions"
LEFTOVERS = f"{RECORDS}/leftovers"
STOP_REQUEST = f"{RECORDS}/stop.json"
USER_FILES = "user-files"

RUN_ID = re.compile(r"[0-9a-z-]+")
CHECKPOINT = re.compile(r"checkpoint_(\d{6,})")


def new_id() -> str:
    """A new id for a run or a promotion. Ids sort by the time at which they were made."""
    now = datetime.fromtimestamp(runtime.unix_time(), timezone.utc)
    return f"{now:%Y%m%d-%H%M%S%f}-{runtime.token(2)}"


def stand_in_run_id(store: Store) -> str:
    """The id for a ranking that no run made, such as that of an experiment of Tune alone."""
    return f"tune-{tag(store.url())}"


def tag(metric: str) -> str:
    """A short hash that stands for a metric in a file name, since the metric could be any text."""
    return hashlib.sha256(metric.encode(errors="backslashreplace")).hexdigest()[:8]


def best_record(metric: str | None = None) -> str:
    """The record of the first policy's best, or of a later policy's by its metric."""
    return BEST if metric is None else f"{RECORDS}/best-{tag(metric)}.json"


def of_run(run: str, record: str) -> str:
    """A run's own copy of a record, which a later run leaves alone."""
    return f"{RUNS}/{run}/{record.removeprefix(f'{RECORDS}/')}"


def manifest(run: str) -> str:
    return f"{RECORDS}/kept-{run}.json"


def page(run: str, name: str) -> str:
    return f"{RECORDS}/pages/{run}-{name}.json"


def best_records(store: Store, folder: str) -> list[str]:
    """The names of the records of a best in a folder, whatever their metrics."""
    names = (item.name for item in store.children(folder))
    return sorted(name for name in names if re.fullmatch(r"best(-[0-9a-f]{8})?\.json", name))


def runs_in(store: Store) -> list[str]:
    """Every run that an experiment's folder or a mirror has records of."""
    return sorted(item.name for item in store.children(RUNS) if item.is_folder)


def run_of_manifest(name: str) -> str | None:
    match = re.fullmatch(rf"kept-({RUN_ID.pattern})\.json", name)
    return match[1] if match else None


def checkpoint_name(number: int) -> str:
    return f"checkpoint_{number:06d}"


def checkpoint_number(name: str) -> int | None:
    """The number in a name that Tune gives a checkpoint, else None."""
    match = CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def number_after(names: Iterable[str]) -> int:
    """The first checkpoint number above those in use."""
    return max((n + 1 for n in map(checkpoint_number, names) if n is not None), default=0)


def checkpoints_in(store: Store, folder: str) -> set[str]:
    items = store.children(folder)
    return {i.name for i in items if i.is_folder and checkpoint_number(i.name) is not None}


def trial_folders(store: Store) -> list[str]:
    """Every folder of an experiment that could be a trial's."""
    items = store.children()
    return sorted(
        item.name
        for item in items
        if item.is_folder and item.name not in (RECORDS, BEST_DIR, USER_FILES)
    )


def folder_of(path: str) -> str:
    """The trial folder of a checkpoint's path in its experiment."""
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
