"""Holding the checkpoints that an unedited function passes to `tune.report`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_policies.core.messages import NOTES, Notes
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.ray_compat import worker
from tune_policies.worker import asking, node_copies


def intercept() -> None:
    """The driver calls this in a function's actor, before the function begins."""
    worker.wrap_report(_report)


def _report(real: worker.Report, metrics: Mapping[str, Any], checkpoint: Any) -> None:
    if checkpoint is None:
        # A trial that is paused here must find its newest checkpoint on storage when it resumes.
        if node_copies.has_holds() and asking.may_pause(metrics):
            node_copies.write_now()
    # A result with notes comes from this package's `report`, which has already decided to write it.
    elif NOTES not in metrics and (gate := asking.received_gate()) is not None:
        within = asking.within(gate, metrics, own=True)
        if within is not None and within != AT_ONCE:
            notes = node_copies.hold_report(
                gate, within, lambda: Path(checkpoint.path).absolute(), Notes()
            )
            metrics, checkpoint = {**metrics, NOTES: tuple(notes)}, None
    real(metrics, checkpoint)
