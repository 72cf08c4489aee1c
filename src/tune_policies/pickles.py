"""The envelope in which a plugin is pickled into Tune's saved state."""

from typing import Any

from tune_policies.errors import NewerFormatError

FORMAT = 1  # Of the pickles. The records have a number of their own.


class Stored:
    """Numbers a plugin's state, so that a later release can migrate it and an older refuse it."""

    def _stored_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "state": self._stored_state()}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] > FORMAT:
            raise NewerFormatError(
                f"This {type(self).__name__} was saved in format {stored['format']}, which is "
                f"newer than this release reads ({FORMAT}). Upgrade tune-policies."
            )
        vars(self).update(stored["state"])
