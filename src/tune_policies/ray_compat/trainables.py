"""What kind of trainable a script has."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ray.tune import Trainable

from tune_policies.ray_compat import checks

with checks.private_imports():
    from ray.tune.registry import _ParameterRegistry, get_trainable_cls
    from ray.tune.trainable import FunctionTrainable


class Trainables:
    """Facts about the run's trainables.

    Each is looked up only once, since Tune's registry unpickles it every time.
    """

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def is_function(self, name: str) -> bool:
        return FunctionTrainable in self._class(name).__mro__

    def can_save(self, name: str) -> bool:
        trainable = self._class(name)
        return (
            trainable.save_checkpoint is not Trainable.save_checkpoint
            or trainable.save is not Trainable.save
        )

    def has_snapshot(self, name: str) -> bool:
        return hasattr(self._class(name), "snapshot_checkpoint")

    def is_trainer(self, name: str) -> bool:
        """Whether it is a Trainer of Train V1, which Tune runs as a function."""
        return hasattr(self._class(name), "base_scaling_config")

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            self._classes[name] = get_trainable_cls(name)
        return self._classes[name]


def is_function(trainable: Any) -> bool:
    """Whether what a script gives to `Tuner` is a function, or a Trainer that Tune runs as one."""
    kind = get_trainable_cls(trainable) if isinstance(trainable, str) else trainable
    return not isinstance(kind, type) or issubclass(kind, FunctionTrainable)


def stored_parameters(value: object) -> Mapping[str, Any] | None:
    """The values that `tune.with_parameters` has not yet sent to Ray, if `value` is its registry,
    and otherwise None.
    """
    if not isinstance(value, _ParameterRegistry):
        return None
    return {key.rpartition(">_")[2]: inner for key, inner in value.to_flush.items()}


def unwrap(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """The user's function inside Tune's wrappers, and the keywords that they will pass it."""
    keywords: set[str] = set()
    with suppress(KeyError):
        while inspect.isfunction(function) and function.__module__ == "ray.tune.trainable.util":
            captured = inspect.getclosurevars(function).nonlocals
            keywords |= captured.get("keys", set())
            function = captured["trainable"]
    return function, keywords


def takes_callbacks_from_environment() -> bool:
    from ray.tune import constants

    return hasattr(constants, "RAY_TUNE_CALLBACKS_ENV_VAR")
