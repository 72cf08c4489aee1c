"""Noticing, in a trial's process, that a function ignores the checkpoint that it was given."""

from typing import Any

from tune_policies.core.messages import NOTES, take_notes
from tune_policies.ray_compat import worker

_STARTS_AGAIN = (
    "The function did not load the checkpoint that it was to go on from, so it trains from the "
    "start again, although its iterations count on. Have it load tune.get_checkpoint() first."
)


def watch(trainable: Any) -> None:
    """The driver calls this in the actor of a trial that an extension has reopened."""

    def warn(result: dict[str, Any]) -> None:
        notes = take_notes(result)
        result[NOTES] = tuple(notes._replace(warnings=(*notes.warnings, _STARTS_AGAIN)))

    worker.watch_first_step(trainable, warn)
