"""How the plugins and their rules are pickled into Tune's saved state.

Tune pickles a run's callbacks and stoppers in the driver, and `Tuner.restore` unpickles them,
perhaps under a later release. Such a pickle names only the function `new` of this module. The rest
is plain data: each object's kind, a format number and its attributes. So classes are free to move,
but this module's name, `new` and the keys of `KINDS` are a stored format.
"""

from importlib import import_module
from typing import Any

from tune_policies import migrations
from tune_policies.errors import NewerFormatError

FORMAT = 2  # The format of the pickles. The records on storage have a number of their own.

_MODULES = {
    "api.callbacks": "CheckpointPolicy KeepBest",
    "api.mirrors": "Mirror",
    "api.stoppers": "AnyStopper GlobalPlateau GlobalThreshold TrialPatience",
    "api.suspenders": "Deadline OnRequest",
    "core.rules.keep": "Latest ParetoFront TopK",
    "core.rules.save": "Every OnImprovement",
    "core.rules.scores": "Objective",
    "core.rules.stop": "Patience Plateau Threshold",
    "core.rules.union": "AnyOf",
    "integrations.mlflow": "mlflow.LogBest",
    "integrations.wandb": "wandb.LogBest",
}
# For each kind that is stored: the module that defines its class today, and the name of the class.
KINDS = {
    kind: (f"tune_policies.{module}", kind.rpartition(".")[2])
    for module, kinds in _MODULES.items()
    for kind in kinds.split()
}
_KIND_OF = {place: kind for kind, place in KINDS.items()}


def class_of(kind: str) -> Any:
    if kind not in KINDS:
        raise NewerFormatError(f"This release has no {kind} to restore. Upgrade tune-policies.")
    module, name = KINDS[kind]
    return getattr(import_module(module), name)


def new(kind: str) -> Any:
    """Make an empty object of a stored kind. Pickle then passes its state to `__setstate__`."""
    return object.__new__(class_of(kind))


def _kind_of(cls: type) -> str | None:
    return _KIND_OF.get((cls.__module__, cls.__qualname__))


class Stored:
    """The base of every class that Tune pickles with a run."""

    def _stored_state(self) -> dict[str, Any]:
        """The attributes to store. A subclass leaves its credentials out here."""
        return dict(vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        if (kind := _kind_of(type(self))) is None:  # A user's subclass is pickled by its own name.
            return object.__new__, (type(self),), self.__getstate__()
        return new, (kind,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "state": self._stored_state()}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored.get("format", 0) > FORMAT:
            raise NewerFormatError(
                f"This {type(self).__name__} was saved in format {stored['format']}, which is "
                f"newer than this release reads ({FORMAT}). Upgrade tune-policies."
            )
        if stored.get("format") == FORMAT:
            vars(self).update(stored["state"])
        else:
            kinds = filter(None, map(_kind_of, type(self).__mro__))
            vars(self).update(migrations.attributes(list(kinds), stored))
