"""Checkpoint and stopping plugins for Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING

from tune_policies.errors import NoCheckpointError, StorageError, TrainableError
from tune_policies.reader.saved import Group, SavedCheckpoint
from tune_policies.results import best, groups, ranking, stop_reason, table, winner
from tune_policies.rules.keep import Candidate, KeepRule, Latest, ParetoFront, TopK
from tune_policies.rules.save import Every, OnImprovement, SaveRule, Step

__version__ = "0.3.0"

__all__ = [
    "Candidate",
    "CheckpointPolicy",
    "Deadline",
    "Every",
    "GlobalPlateau",
    "GlobalThreshold",
    "Group",
    "KeepBest",
    "KeepRule",
    "Latest",
    "Mirror",
    "NoCheckpointError",
    "OnImprovement",
    "OnRequest",
    "ParetoFront",
    "SaveRule",
    "SavedCheckpoint",
    "Step",
    "StorageError",
    "TopK",
    "TrainableError",
    "TrialPatience",
    "best",
    "check",
    "groups",
    "history",
    "plot",
    "promote",
    "ranking",
    "report",
    "should_save",
    "status",
    "stop_reason",
    "table",
    "winner",
]

if TYPE_CHECKING:
    from tune_policies.plugins.callbacks import CheckpointPolicy, KeepBest
    from tune_policies.plugins.mirrors import Mirror
    from tune_policies.plugins.reporting import report, should_save
    from tune_policies.plugins.stoppers import GlobalPlateau, GlobalThreshold, TrialPatience
    from tune_policies.plugins.suspenders import Deadline, OnRequest
    from tune_policies.preflight.check import check
    from tune_policies.promoting import history, promote
    from tune_policies.watching import plot, status
else:
    # Most of these import Ray, which takes seconds and which reading a result does not need.
    _PLUGINS = {
        "CheckpointPolicy": "plugins.callbacks",
        "KeepBest": "plugins.callbacks",
        "Mirror": "plugins.mirrors",
        "check": "preflight.check",
        "history": "promoting",
        "promote": "promoting",
        "plot": "watching",
        "status": "watching",
        "report": "plugins.reporting",
        "should_save": "plugins.reporting",
        "GlobalPlateau": "plugins.stoppers",
        "GlobalThreshold": "plugins.stoppers",
        "TrialPatience": "plugins.stoppers",
        "Deadline": "plugins.suspenders",
        "OnRequest": "plugins.suspenders",
    }

    def __getattr__(name: str) -> object:
        if name not in _PLUGINS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_PLUGINS[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
