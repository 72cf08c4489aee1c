"""Resuming an optimizer and its schedules when the script has built them differently.

What the script built differently wins, and progress comes from the checkpoint. PBT and `extend`
change a trial's config, and a plain `load_state_dict` would put the old rate back. So a checkpoint
also says how its objects were built, and a load compares that with how they are built now.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim import lr_scheduler

Group = dict[str, Any]  # The settings of one parameter group, without its parameters.
States = dict[str, Any]  # The `state_dict()` of each schedule, by its name.

_NOT_SETTINGS = ("params", "param_names")
# A script may set these in place, as in `reset_config`. Some optimizers count steps in other keys.
_SET_IN_PLACE = ("lr", "initial_lr", "momentum", "betas", "weight_decay", "eps", "alpha")
_RATES = ("base_lrs", "_last_lr")  # These keys of a schedule's state have a rate for each group.
# These schedules ignore the rate that is set in the optimizer.
_OWN_RATES = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class Build:
    """How one optimizer and its schedules were built."""

    def __init__(self, name: str, optimizer: Any, schedules: Mapping[str, Any]) -> None:
        self._name, self._optimizer, self._schedules = name, optimizer, dict(schedules)
        self._groups, self._states = self._live()
        self._last_seen = copy.deepcopy(self._groups)
        # A `State` that is made in the middle of training sees progress as well as settings.
        self._is_late = bool(optimizer.state) or any(map(_position, self._states.values()))

    def describe(self) -> dict[str, Any]:
        """What a checkpoint stores. Call this as it is saved."""
        self.note_progress()
        return {
            "groups": copy.deepcopy(self._groups),
            "schedules": copy.deepcopy(self._states),
            "kinds": {name: type(one).__name__ for name, one in self._schedules.items()},
            "defaults": _plain(self._optimizer.defaults) if self._is_late else None,
        }

    def note_progress(self) -> None:
        """Training, or a load, has given the settings their present values."""
        self._last_seen = self._live()[0]

    def note_changes(self) -> None:
        """Count what the script has set in place since `note_progress` as newly built."""
        now = self._live()[0]
        for at, (group, seen) in enumerate(zip(now, self._last_seen, strict=False)):
            changed = {
                key: group[key]
                for key in _SET_IN_PLACE
                if at < len(self._groups) and _differs(group.get(key), seen.get(key))
                if not self._is_scheduled(at, group, key)
            }
            if changed:
                self._rebuild(at, changed)
        self._last_seen = now

    def resumed(
        self, was: Mapping[str, Any], optimizer_state: Mapping[str, Any], states: States
    ) -> tuple[dict[str, Any], States]:
        """The saved states as they must be loaded. No live object is changed.

        `was` is the checkpoint's `describe()`. A schedule that cannot take a change is refused.
        """
        saved: list[Group] = [_settings(group) for group in optimizer_state["param_groups"]]
        groups, states = self._resumed(was, saved, states)
        whole = [
            {**old, **new} for old, new in zip(optimizer_state["param_groups"], groups, strict=True)
        ]
        return {**optimizer_state, "param_groups": whole}, states

    def _resumed(
        self, was: Mapping[str, Any], saved: list[Group], states: States
    ) -> tuple[list[Group], States]:
        changes = [
            {key: value for key, value in new.items() if key in old and _differs(value, old[key])}
            for old, new in zip(was["groups"], self._groups, strict=False)
        ]
        rebuilt = [n for n, one in self._states.items() if _differs(one, was["schedules"].get(n))]
        # A function, such as a `LambdaLR`'s, is not in the state. Only its rates show a change.
        is_stepped = [type(one.get("last_epoch", 0)) is int for one in states.values()] == [True]
        has_function = is_stepped and any(map(_has_function, self._schedules.values()))
        if not (any(changes) or rebuilt or has_function):
            return saved, states
        groups = [{**group, **changed} for group, changed in zip(saved, changes, strict=False)]
        groups += saved[len(groups) :]
        is_other_kind = was["kinds"] != self.describe()["kinds"]
        parts = [part for one in self._schedules.values() for part in _parts(one)]
        needs_metric = any(isinstance(part, lr_scheduler.ReduceLROnPlateau) for part in parts)
        if (
            parts
            and not needs_metric
            and (has_function or is_other_kind or self._replays(was, saved, states))
        ):
            return self._with_schedules_run_again(groups, states, bool(any(changes) or rebuilt))
        if not self._is_late and was["defaults"] == _plain(self._optimizer.defaults):
            # These differences are only progress, seen by a `State` that was made in mid-training.
            return saved, states
        return self._with_rates_scaled(was, saved, groups, states)

    # A schedule that depends only on its step is run again, from its new start to that step.

    def _replays(self, was: Mapping[str, Any], saved: list[Group], states: States) -> bool:
        """Whether running the old schedules again gives the rates that they had reached."""
        with suppress(Exception):  # A schedule may need an argument, or be of another library.
            return _same_rates(self._replay(was["groups"], was["schedules"], states)[0], saved)
        return False

    def _with_schedules_run_again(
        self, groups: list[Group], states: States, is_changed: bool
    ) -> tuple[list[Group], States]:
        try:
            replayed, new_states = self._replay(self._groups, self._states, states)
        except Exception as error:
            if not is_changed:
                return groups, states
            raise self._refusal(
                next(iter(self._schedules)), f"running it again failed ({error})"
            ) from error
        if not is_changed and any(
            _same_rates([{"lr": lr} for lr in state.get("_last_lr", ())], replayed)
            for state in states.values()
        ):
            return groups, states
        for group, end in zip(groups, replayed, strict=True):
            # Take what the schedules set, which may be the momentum too.
            cycled = ("momentum", "betas") if "base_momentum" in end else ()
            scheduled = {"lr", "initial_lr", *cycled} | (end.keys() - group.keys())
            group.update({key: end[key] for key in scheduled if key in end})
        return groups, new_states

    def _replay(
        self, groups: list[Group], start: States, end: States
    ) -> tuple[list[Group], States]:
        """Step copies of the schedules from `start` to the position of `end`."""
        optimizer = copy.copy(self._optimizer)
        pairs = zip(self._optimizer.param_groups, groups, strict=True)
        optimizer.param_groups = [{**live, **copy.deepcopy(group)} for live, group in pairs]
        schedules = copy.deepcopy(self._schedules, {id(self._optimizer): optimizer})
        for name, schedule in schedules.items():
            if not isinstance(schedule, lr_scheduler.LRScheduler):
                raise TypeError(f"{name} is not a schedule of PyTorch's")
            schedule.load_state_dict(copy.deepcopy(start[name]))
        steps = {name: _position(end[name]) - _position(start[name]) for name in schedules}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns that the optimizer has not stepped.
            for step in range(max(steps.values())):
                for name in (name for name in schedules if step < steps[name]):
                    schedules[name].step()
        states = {name: schedule.state_dict() for name, schedule in schedules.items()}
        return [_settings(group) for group in optimizer.param_groups], states

    # Any other schedule keeps its present rate as a fraction of its base rate.

    def _with_rates_scaled(
        self, was: Mapping[str, Any], saved: list[Group], groups: list[Group], states: States
    ) -> tuple[list[Group], States]:
        old, new = ([_base_rate(group) for group in some] for some in (was["groups"], self._groups))
        factors = [b / a if a else 1.0 for a, b in zip(old, new, strict=False)]
        for group, before, factor in zip(groups, saved, factors, strict=False):
            if self._schedules or "initial_lr" in group:
                group["lr"] = before["lr"] * factor
        states = dict(states)
        for name, schedule in self._schedules.items():
            expected = _scaled(was["schedules"].get(name, {}), factors)
            changed = {
                key: value
                for key, value in self._states[name].items()
                if key != "_last_lr" and _differs(value, expected.get(key), tolerance=1e-9)
            }
            is_plateau = isinstance(schedule, lr_scheduler.ReduceLROnPlateau)
            if changed and (not is_plateau or "mode" in changed):
                raise self._refusal(
                    name,
                    f"its {min(changed)} has changed, and its new rates are unknown",
                )
            if set(factors) != {1.0} and not isinstance(schedule, lr_scheduler.LRScheduler):
                raise self._refusal(name, "it is not one of PyTorch's, so its base rate is unknown")
            states[name] = {**_scaled(states[name], factors), **changed}
            for group, base, least in zip(
                groups, new, getattr(schedule, "min_lrs", ()), strict=False
            ):
                group["lr"] = max(group["lr"], min(least, base))
        return groups, states

    def _refusal(self, name: str, why: str) -> ValueError:
        return ValueError(
            f"The schedule {name!r}, a {type(self._schedules[name]).__name__}, cannot go on from "
            f"the checkpoint with the settings that the script has now given it or {self._name!r}: "
            f"{why}. Build both as they were, or load only the model."
        )

    # Changes in place

    def _is_scheduled(self, at: int, group: Group, key: str) -> bool:
        """Whether a schedule, and not the script, has given this setting its value."""
        if key in ("momentum", "betas"):
            return "base_momentum" in group
        if key != "lr" or not self._schedules:
            return key == "lr" and "initial_lr" in group
        rates = [getattr(one, "_last_lr", None) for one in self._schedules.values()]
        return any(last is None or not _differs(last[at], group["lr"]) for last in rates)

    def _rebuild(self, at: int, changed: Group) -> None:
        group = self._groups[at]
        rate = changed.pop("initial_lr", changed.pop("lr", None))
        group.update(changed)
        if rate is None:
            return
        for name, schedule in self._schedules.items():
            if any(isinstance(part, _OWN_RATES) for part in _parts(schedule)):
                raise self._refusal(name, "it ignores a rate that is set in the optimizer's groups")
        factor = float(rate) / (_base_rate(group) or 1.0)
        group.update(
            {"lr": group["lr"] * factor, "initial_lr": rate}
            if "initial_lr" in group
            else {"lr": rate}
        )
        factors = [factor if place == at else 1.0 for place in range(len(self._groups))]
        self._states = {name: _scaled(state, factors) for name, state in self._states.items()}

    def _live(self) -> tuple[list[Group], States]:
        groups = [_settings(group) for group in self._optimizer.param_groups]
        return copy.deepcopy((groups, {n: one.state_dict() for n, one in self._schedules.items()}))


class Builds:
    """The build of each optimizer among some named objects."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._builds = {
            name: Build(name, value, _schedules_of(value, objects))
            for name, value in objects.items()
            if isinstance(value, torch.optim.Optimizer)
        }
        self._names = {name: list(_schedules_of(objects[name], objects)) for name in self._builds}

    def __bool__(self) -> bool:
        return bool(self._builds)

    def describe(self) -> dict[str, Any]:
        return {name: build.describe() for name, build in self._builds.items()}

    def note_progress(self) -> None:
        for build in self._builds.values():
            build.note_progress()

    def note_changes(self) -> None:
        for build in self._builds.values():
            build.note_changes()

    def resumed(self, was: Mapping[str, Any] | None, states: Mapping[str, Any]) -> dict[str, Any]:
        """The saved states by their names, as they must be loaded.

        A checkpoint of an earlier release has no `was`, and is loaded as it is.
        """
        states = dict(states)
        for name, build in self._builds.items():
            if was is not None and name in was:
                own = {schedule: states[schedule] for schedule in self._names[name]}
                states[name], own = build.resumed(was[name], states[name], own)
                states.update(own)
        return states


def _schedules_of(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects that drive this optimizer, less those that are a part of another."""
    found = {
        name: one
        for name, one in objects.items()
        if getattr(one, "optimizer", None) is optimizer and not isinstance(one, torch.nn.Module)
    }
    inner = {id(part) for one in found.values() for part in _parts(one) if part is not one}
    return {name: one for name, one in found.items() if id(one) not in inner}


def _parts(schedule: Any) -> Iterator[Any]:
    yield schedule
    for inner in getattr(schedule, "_schedulers", ()):
        yield from _parts(inner)


def _has_function(schedule: Any) -> bool:
    names = "lr_lambdas", "_scale_fn_custom"
    return any(getattr(part, name, None) for part in _parts(schedule) for name in names)


def _position(state: Mapping[str, Any]) -> int:
    """How many steps a schedule has taken. A chain has no count of its own."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _position(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def _settings(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _base_rate(group: Group) -> float:
    return float(group.get("initial_lr", group.get("lr")) or 0.0)


def _scaled(state: Mapping[str, Any], factors: Sequence[float]) -> dict[str, Any]:
    scaled = dict(state)
    for key in filter(state.__contains__, _RATES):
        pairs = zip(state[key], factors, strict=False)
        scaled[key] = [*(rate * factor for rate, factor in pairs), *state[key][len(factors) :]]
    if "_schedulers" in state:
        scaled["_schedulers"] = [_scaled(inner, factors) for inner in state["_schedulers"]]
    return scaled


def _same_rates(one: Sequence[Group], other: Sequence[Group]) -> bool:
    return not _differs([g["lr"] for g in one], [g["lr"] for g in other], tolerance=1e-6)


def _plain(value: Any) -> Any:
    """The value as it would be once it has been saved and loaded, with no tensor or array in it."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _differs(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    one, other = _plain(one), _plain(other)
    if isinstance(one, float) and isinstance(other, float):
        is_nan = math.isnan(one) and math.isnan(other)
        return not (is_nan or math.isclose(one, other, rel_tol=tolerance))
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return any(_differs(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return any(_differs(*pair, tolerance) for pair in zip(one, other, strict=True))
    return bool(one != other)
