"""The callbacks that users add to a script.

Tune calls them in the driver and pickles them with the run, so their state is a stored format.
"""

from typing import Any

from ray import cloudpickle
from ray.tune import Callback

from tune_policies.api.mirrors import storable
from tune_policies.api.settings import KeepBestSettings, PolicySettings
from tune_policies.driver.session import Session, session_of
from tune_policies.experiment.writer.deliveries import OnBest
from tune_policies.ray_compat.controller import Tune, callbacks_of, require_controller
from tune_policies.storage.locations import without_secrets


class CheckpointPolicy(PolicySettings, Callback):
    __doc__ = PolicySettings.__doc__

    def setup(self, *args: Any, **info: Any) -> None:
        """Called by Tune where the run happens, which under Ray Client is the head node."""
        controller = require_controller()
        policies = [c for c in callbacks_of(controller) if isinstance(c, CheckpointPolicy)]
        if self not in policies:
            raise ValueError(
                f"Put {type(self).__name__} directly in RunConfig(callbacks=[...]), and not inside "
                "another callback."
            )
        for call in self._on_best:
            if hasattr(call, "_runs_beside"):  # A tracker follows the settings of Ray's logger.
                call._runs_beside(callbacks_of(controller))
        if session_of(controller) is None:
            tune = Tune(controller)
            Session(tune, [policy._resolve(tune.settings.script) for policy in policies])

    def _stored_state(self) -> dict[str, Any]:
        return {
            **vars(self),
            "mirror": list(map(storable, self._mirrors)),
            "storage_options": without_secrets(self.storage_options or {}),
            "on_best": list(map(_pickled_or_named, self._on_best)),
        }

    def __deepcopy__(self, memo: object) -> "CheckpointPolicy":
        # It never changes, and a copy made by way of its stored state would lose its credentials.
        return self

    def __copy__(self) -> "CheckpointPolicy":
        return self


class KeepBest(KeepBestSettings, CheckpointPolicy):
    __doc__ = KeepBestSettings.__doc__


def _pickled_or_named(call: OnBest | str) -> OnBest | str:
    """The callable, or only its name if it cannot be pickled.

    One that holds a lock or a connection must not keep Tune from storing the experiment.
    """
    try:
        cloudpickle.dumps(call)
    except Exception:
        return getattr(call, "__name__", type(call).__name__)
    return call
