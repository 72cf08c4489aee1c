"""One TensorBoard run for the whole experiment."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_policies.core.records import layout
from tune_policies.runtime.threads import DaemonPool
from tune_policies.storage.store import Store
from tune_policies.text import cause, log, printable

_FLUSH_S = 2.0


class TensorBoardRun:
    """Writes beside Tune's own logs in its staging folder, which Tune copies to storage.

    It has a thread of its own, since a flush waits for the disk. It is no `SummaryWriter`, whose
    thread dies on a full disk and whose queue then blocks the driver.
    """

    def __init__(self, staging_path: str) -> None:
        self._file = Path(
            staging_path, layout.RECORDS, f"events.out.tfevents.{time.time():.3f}.policies"
        )
        self._enabled = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") != "1"
        self._thread = DaemonPool(1, "write TensorBoard's events")
        self._records: Any = None
        self._flushed_at = 0.0

    def add(self, step: int, scalars: Mapping[str, float], stop_reason: str | None = None) -> None:
        if self._enabled:
            self._thread.submit(self._try_append, time.time(), step, scalars, stop_reason)

    def close(self, store: Store | None) -> None:
        """Write the event file to storage, since Tune makes its last copy before the
        last events.
        """
        self._thread.shutdown()
        try:
            if self._records is not None and self._enabled:
                self._records.close()
                if store is not None:
                    store.write(f"{layout.RECORDS}/{self._file.name}", self._file.read_bytes())
        except Exception as error:
            log.warning("The last TensorBoard events were not stored: %s.", cause(error))

    def _try_append(self, *event: Any) -> None:
        try:
            if self._enabled:
                self._append(*event)
        except Exception as error:
            self._enabled = False
            log.warning(
                "Nothing more is written to the experiment's TensorBoard run: %s.", cause(error)
            )

    def _append(
        self, when: float, step: int, scalars: Mapping[str, float], why: str | None
    ) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        values = [
            Summary.Value(tag=f"policies/{_tag(t)}", simple_value=v) for t, v in scalars.items()
        ]
        if why is not None:
            # TensorBoard reads text as Markdown, and shows an indented line as it is.
            values += summary.text("policies/stop_reason", f"    {printable(why)}").value
        if self._records is None:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._records = RecordWriter(str(self._file))
            first = Event(wall_time=when, file_version="brain.Event:2")
            self._records.write(first.SerializeToString())
        event = Event(wall_time=when, step=step, summary=Summary(value=values))
        self._records.write(event.SerializeToString())
        if when - self._flushed_at >= _FLUSH_S:
            self._flushed_at = when
            self._records.flush()


def _tag(name: str) -> str:
    return "".join(c if c.isalnum() or c in "-_./" else "_" for c in name)
