"""Holding the checkpoints that an unedited function passes to `tune.report`."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tune_policies.core.messages import NOTES, Notes
from tune_policies.ray_compat import worker
from tune_policies.storage import disk
from tune_policies.worker import asking, holding
from tune_policies.worker.capture import stage


def intercept() -> None:
    """The driver calls this in a function's actor, before the function begins."""
    worker.wrap_report(_report)


def _report(real: worker.Report, metrics: Mapping[str, Any], checkpoint: Any) -> None:
    gate, notes = asking.received_gate(), None
    # With notes it comes from our own `report`, which has decided to write it.
    if gate and NOTES not in metrics and (within := asking.within(gate, metrics, own=True)):
        with suppress(
            OSError
        ):  # Such as a full disk. Tune then stores it, or raises its own error.
            notes = holding.hold_report(
                gate,
                within,
                lambda: stage(partial(copy_folder, checkpoint.path)),
                Notes(),
                own=True,
            )
    if notes is None:
        return real(metrics, checkpoint)
    worker.set_newest(notes.path, partial(holding.write_now, notes.token or ""))
    return real({**metrics, NOTES: tuple(notes)}, None)


def copy_folder(source: str, folder: Path) -> None:
    """Never a hard link, since the script may write into its files again."""
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=disk.copy)
