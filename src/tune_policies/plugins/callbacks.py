"""The callbacks that users add to a script.

Tune pickles them with the experiment, so their module, names and state are a stored format.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ray.tune import Callback

from tune_policies.driver.session import Session, session_of
from tune_policies.driver.setup import Policy
from tune_policies.plugins.pickles import Stored
from tune_policies.ray_compat import ray_private
from tune_policies.rules import arguments
from tune_policies.rules.arguments import Mode, Scope
from tune_policies.rules.keep import KeepRule, Latest, TopK
from tune_policies.rules.plan import Plan
from tune_policies.rules.save import Every, OnImprovement, SaveRule
from tune_policies.rules.scores import Objective
from tune_policies.rules.script import Script
from tune_policies.rules.union import AnyOf, members
from tune_policies.stores.locations import open_store, scheme_of, without_secrets
from tune_policies.text import redact

Location: TypeAlias = str | os.PathLike[str]


class CheckpointPolicy(Stored, Callback):
    """Saves what a save rule wants, and keeps what a keep rule wants.

    Example:
        CheckpointPolicy("accuracy", "max", save=OnImprovement() | Every(iterations=10),
                         keep=TopK(3, scope="experiment") | Latest(2))

    Args:
        save: A `SaveRule`, or several, joined with `|` or in a list.
        keep: A `KeepRule`, or several. The experiment's best, and whatever an unfinished trial
            or the scheduler needs, stay under any rules.

    The other arguments are those of `KeepBest`.
    """

    def __init__(
        self,
        metric: str | None = None,
        mode: Mode | None = None,
        *,
        save: SaveRule | AnyOf | Sequence[SaveRule] = OnImprovement(),  # noqa: B008
        keep: KeepRule | AnyOf | Sequence[KeepRule] = TopK(1) | Latest(1),  # noqa: B008
        warmup: int = 0,
        best_dir: bool = True,
        mirror: Location | Sequence[Location] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(best_dir, bool):
            arguments.refuse(name, "best_dir", "True or False", best_dir)
        if not isinstance(storage_options, Mapping | None):
            arguments.refuse(name, "storage_options", "a dict", type(storage_options))
        self._mode = None if mode is None else arguments.mode(name, mode)
        self._metric = None if metric is None and mode is None else arguments.metric(name, metric)
        self._save = members(name, "save", save, "wants")
        self._keep = members(name, "keep", keep, "keep")
        self._warmup = arguments.whole(name, "warmup", warmup, 0)
        self._best_dir = best_dir
        self._mirrors = _locations(name, mirror)
        self._storage_options = _as_dict(storage_options or {})

    def setup(self, *args: Any, **info: Any) -> None:
        """Called by Tune where the run happens, which under Ray Client is the head node."""
        controller = ray_private.require_controller()
        callbacks = ray_private.callbacks_of(controller)
        policies = [callback for callback in callbacks if isinstance(callback, CheckpointPolicy)]
        if self not in policies:
            raise ValueError(f"{type(self).__name__} must be in the list of callbacks itself.")
        if session_of(controller) is None:
            tune = ray_private.Tune(controller)
            Session(tune, [policy._resolve(tune.script) for policy in policies])

    def _keep_rules(self, script: Script, objective: Objective) -> tuple[KeepRule, ...]:
        return self._keep

    def _resolve(self, script: Script) -> Policy:
        name = type(self).__name__
        objective = script.objective(name, self._metric, self._mode, self._warmup)
        plan = Plan(objective, self._save, self._keep_rules(script, objective))
        mirrors = [open_store(location, self._storage_options) for location in self._mirrors]
        return Policy(name, plan, self._best_dir, mirrors)

    def _stored_state(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_mirrors": [redact(location) for location in self._mirrors],
            "_storage_options": without_secrets(self._storage_options),
        }

    def __deepcopy__(self, memo: object) -> "CheckpointPolicy":
        # It never changes, and a copy made by way of its stored state would lose its credentials.
        return self

    def __copy__(self) -> "CheckpointPolicy":
        return self


class KeepBest(CheckpointPolicy):
    """Saves each result that enters the top `k`, and deletes what falls out.

    Example:
        tune.RunConfig(callbacks=[KeepBest("accuracy", "max", k=3, scope="experiment")])

    NaN, None, a missing key and an infinitely bad value are no score. On a tie the earlier wins.

    Args:
        metric: A key of the results; "val/acc" also finds a nested one. Left out together with
            `mode`, both come from the script's `CheckpointConfig`, else its `TuneConfig`.
        mode: "max" or "min".
        k: How many to keep. By default the script's `num_to_keep` if that ranks by the same
            metric, else 1.
        scope: "trial" keeps the top `k` and the last of each trial. "experiment" keeps the top
            `k` of all, so a losing trial ends with no checkpoint.
        min_delta: Ask for a save only when a score beats the bar by more than this.
        warmup: Results up to this iteration are neither saved for their score nor ranked.
        recovery_iterations: Also save at each multiple of this, to resume from.
        recovery_seconds: Also save after this much training without a save. None turns it off.
        best_dir: Keep a plain `best/` folder, on a local disk.
        mirror: Paths or URIs that each get a copy of the experiment's best.
        storage_options: For the mirrors' client. Credentials are never pickled, so a restored
            run takes them from its environment.
    """

    def __init__(
        self,
        metric: str | None = None,
        mode: Mode | None = None,
        *,
        k: int | None = None,
        scope: Scope = "trial",
        min_delta: float = 0.0,
        warmup: int = 0,
        recovery_iterations: int | None = None,
        recovery_seconds: float | None = 600,
        best_dir: bool = True,
        mirror: Location | Sequence[Location] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        name = type(self).__name__
        self._k = None if k is None else arguments.whole(name, "k", k, 1)
        self._scope = arguments.scope(name, scope)
        save: list[SaveRule] = [OnImprovement(arguments.number(name, "min_delta", min_delta, 0))]
        if recovery_iterations is not None:
            iterations = arguments.whole(name, "recovery_iterations", recovery_iterations, 1)
            save.append(Every(iterations=iterations))
        if recovery_seconds is not None:
            seconds = arguments.number(name, "recovery_seconds", recovery_seconds, 0)
            save.append(Every(seconds=seconds))
        super().__init__(
            metric,
            mode,
            save=save,
            warmup=warmup,
            best_dir=best_dir,
            mirror=mirror,
            storage_options=storage_options,
        )

    def _keep_rules(self, script: Script, objective: Objective) -> tuple[KeepRule, ...]:
        top = TopK(self._k or script.default_k(objective), self._scope)
        return (top, Latest(1)) if self._scope == "trial" else (top,)


def _locations(owner: str, mirror: object) -> list[str]:
    given = mirror if isinstance(mirror, Sequence) and not isinstance(mirror, str) else [mirror]
    locations = []
    for item in [] if mirror is None else given:
        if not isinstance(item, str | os.PathLike) or not str(item).strip():
            arguments.refuse(owner, "mirror", "a path or URI, or a list of them", item)
        location = os.fspath(item)
        # A restore may start in another working directory.
        is_relative = scheme_of(location) is None and not location.startswith("~")
        locations.append(os.path.abspath(location) if is_relative else location)
    return locations


def _as_dict(options: Mapping[str, Any]) -> dict[str, Any]:
    """Hydra hands over mappings of its own type."""
    return {k: _as_dict(v) if isinstance(v, Mapping) else v for k, v in options.items()}
