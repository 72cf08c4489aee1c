"""One TensorBoard run for the whole experiment."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_policies.records import layout
from tune_policies.stores.store import Store
from tune_policies.text import cause, log, printable


class TensorBoardRun:
    """Writes beside Tune's own logs in its staging folder, which Tune copies to storage."""

    def __init__(self, staging_path: str) -> None:
        self._folder = Path(staging_path, layout.RECORDS)
        self._file: Path | None = None
        self._enabled = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") != "1"

    def add(self, step: int, scalars: Mapping[str, float], stop_reason: str | None = None) -> None:
        if not self._enabled:
            return
        try:
            from tensorboardX import summary

            values = [summary.scalar(f"policies/{tag}", value) for tag, value in scalars.items()]
            if stop_reason is not None:
                # TensorBoard reads text as Markdown, and shows an indented line as it is.
                values.append(summary.text("policies/stop_reason", f"    {printable(stop_reason)}"))
            self._append([{"step": step, "summary": value} for value in values])
        except (ImportError, OSError) as error:
            self._enabled = False
            log.warning("The experiment's TensorBoard run is off from here: %s.", cause(error))

    def upload(self, store: Store) -> None:
        """Tune's last copy is made before the last events are written."""
        if self._file is None:
            return
        try:
            store.write(f"{layout.RECORDS}/{self._file.name}", self._file.read_bytes())
        except Exception as error:
            log.warning("The last TensorBoard events were not stored: %s.", cause(error))

    def _append(self, events: list[dict[str, Any]]) -> None:
        # Not a SummaryWriter: its thread dies on a full disk, and then its queue blocks the driver.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        now = time.time()
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = self._folder / f"events.out.tfevents.{now:.3f}.policies"
            events.insert(0, {"file_version": "brain.Event:2"})
        with self._file.open("ab") as file:
            for fields in events:
                data = Event(wall_time=now, **fields).SerializeToString()
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))
