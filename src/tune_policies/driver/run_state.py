"""The run's own record: its state, its counts and why it stopped."""

from dataclasses import replace
from typing import Any

from tune_policies.records.types import Run
from tune_policies.writer.writer import Writer


class RunState:
    def __init__(self, run: Run, writer: Writer) -> None:
        self.run, self._writer = run, writer
        self.results: int = run.counts.get("results", 0)
        self.written: int = run.counts.get("written", 0)
        self.finished = False  # Whether no trial is left, as opposed to an interruption.

    @property
    def counts(self) -> dict[str, int]:
        skipped = max(self.results - self.written, 0)
        return {"results": self.results, "written": self.written, "skipped": skipped}

    def record(self, **changes: Any) -> None:
        self.run = replace(self.run, counts=self.counts, **changes)
        self._writer.record_run(self.run)
