"""The policies' arguments, declared once and without Ray.

The flags of `run` and `replay` are made from the signature and the docstring here.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tune_policies.api import values
from tune_policies.api.mirrors import Mirror, Mirrors, as_list
from tune_policies.core.rules import arguments, conditions
from tune_policies.core.rules.arguments import Mode, Scope
from tune_policies.core.rules.keep import KeepRule, Latest, ParetoFront, TopK
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.save import Every, OnImprovement, SaveRule
from tune_policies.core.rules.scores import Objective, TieBreak
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.union import AnyOf, members
from tune_policies.experiment.start import ResolvedPolicy
from tune_policies.experiment.writer.deliveries import OnBest
from tune_policies.pickles import Stored
from tune_policies.storage.locations import as_dict
from tune_policies.text import log, redact

_MOST_SMOOTH = 1000  # Each checkpoint's record holds its window.
_USUAL_KEEP = TopK(1) | Latest(1)


class PolicySettings(Stored):
    """Saves what a save rule wants, and keeps what a keep rule wants.

    Example:
        CheckpointPolicy("accuracy", "max", save=OnImprovement() | Every(iterations=10),
                         keep=TopK(3, scope="experiment") | Latest(2))

    Args:
        save: A `SaveRule`, or several, joined with `|` or in a list.
        keep: A `KeepRule`, or several. The experiment's best, and whatever an unfinished trial
            or the scheduler needs, stay under any rules.

    The other arguments are those of `KeepBest`. For `per_trial`, see `TopK`.
    """

    # The first release's pickles lack these.
    _hold_seconds = 0.0
    _on_best: Sequence[OnBest | str] = ()
    _tie_break: TieBreak = "earliest"
    _over: str | None = None
    _repeats = 1
    _max_bytes: int | None = None
    # And the second's these.
    _smooth = 1
    _where: tuple[str, ...] = ()
    _others: tuple[tuple[str, Mode], ...] = ()

    def __init__(
        self,
        metric: str | Sequence[str] | None = None,
        mode: Mode | Sequence[Mode] | None = None,
        *,
        save: SaveRule | AnyOf | Sequence[SaveRule] = OnImprovement(),  # noqa: B008
        keep: KeepRule | AnyOf | Sequence[KeepRule] = _USUAL_KEEP,
        warmup: int = 0,
        best_dir: bool = True,
        mirror: Mirrors = None,
        storage_options: Mapping[str, Any] | None = None,
        hold_seconds: float = 0,
        on_best: OnBest | Sequence[OnBest] | None = None,
        tie_break: TieBreak = "earliest",
        over: str | None = None,
        repeats: int | None = None,
        max_bytes: int | str | None = None,
        smooth: int = 1,
        where: str | Sequence[str] | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(best_dir, bool):
            arguments.refuse(name, "best_dir", "True or False", best_dir)
        if not isinstance(storage_options, Mapping | None):
            arguments.refuse(name, "storage_options", "a dict", type(storage_options))
        self._metric, self._mode, self._others = values.goals(name, metric, mode)
        self._smooth = arguments.whole(name, "smooth", smooth, 1)
        if self._smooth > _MOST_SMOOTH:
            arguments.refuse(name, "smooth", f"at most {_MOST_SMOOTH}", smooth)
        self._where = tuple(map(str, conditions.parse(name, where)))
        if self._others:
            is_tied = tie_break != "earliest"
            values.refuse_with_a_front(
                name, over=over is not None, smooth=smooth > 1, tie_break=is_tied
            )
        self._save = members(name, "save", save, "wants")
        self._keep = members(name, "keep", keep, "keep")
        self._warmup = arguments.whole(name, "warmup", warmup, 0)
        self._best_dir = best_dir
        self._mirrors = as_list(name, mirror)
        self._storage_options = as_dict(storage_options or {})
        self._hold_seconds = arguments.number(name, "hold_seconds", hold_seconds, 0)
        self._on_best = values.callables(name, "on_best", on_best)
        self._tie_break = arguments.tie_break(name, tie_break)
        self._over, self._repeats = values.grouping(name, over, repeats, self._keep)
        self._max_bytes = values.byte_count(name, "max_bytes", max_bytes)

    def _keep_rules(self, script: Script, objective: Objective) -> tuple[KeepRule, ...]:
        if not objective.others or any(isinstance(rule, ParetoFront) for rule in self._keep):
            return self._keep
        if self._keep == _USUAL_KEEP.rules:
            return values.keep_rules(1, "trial", None, objective)
        return *self._keep, values.front(objective, "experiment")

    def __repr__(self) -> str:
        first: Any = self._metric, self._mode
        if self._others:
            first = tuple(map(list, zip(first, *self._others, strict=True)))
        defaults = inspect.signature(type(self).__init__).parameters
        given = self._arguments().items()
        changed = [
            f"{k}={v!r}"
            for k, v in given
            if k in defaults and v not in (defaults[k].default, (), [])
        ]
        return f"{type(self).__name__}({', '.join([*(repr(v) for v in first if v), *changed])})"

    def _arguments(self) -> dict[str, Any]:
        found = {key[1:]: value for key, value in vars(self).items()}
        for hidden in ("metric", "mode", "storage_options"):
            del found[hidden]
        rules = {"save": AnyOf(self._save), "keep": AnyOf(self._keep)}
        places = [one if isinstance(one, Mirror) else redact(one) for one in self._mirrors]
        return found | rules | {"mirror": places, "repeats": self._over and self._repeats}

    def _resolve(self, script: Script) -> ResolvedPolicy:
        name = type(self).__name__
        objective = script.objective(name, self._metric, self._mode, self._warmup)
        objective = replace(
            objective,
            tie_break=self._tie_break,
            over=self._over,
            repeats=self._repeats,
            smooth=self._smooth,
            where=conditions.parse(name, self._where),
            others=self._others,
        )
        mirrors = [one if isinstance(one, Mirror) else Mirror(one) for one in self._mirrors]
        destinations = [mirror._destination(self._storage_options) for mirror in mirrors]
        mirrored = 1 if self._others else max((place.k for place in destinations), default=1)
        keep = values.covering(self._keep_rules(script, objective), mirrored)
        plan = Plan(objective, self._save, keep, self._hold_seconds, self._max_bytes, mirrored)
        for lost in (call for call in self._on_best if isinstance(call, str)):
            log.warning(
                "on_best: %s could not be pickled with the experiment, so it is not called.", lost
            )
        calls = [call for call in self._on_best if callable(call)]
        return ResolvedPolicy(name, plan, self._best_dir, destinations, calls)


_SHARED = list(inspect.signature(PolicySettings).parameters)


class KeepBestSettings(PolicySettings):
    """Saves each result that enters the top `k`, and deletes what falls out.

    Example:
        tune.RunConfig(callbacks=[KeepBest("accuracy", "max", k=3, scope="experiment")])

    NaN, None, a missing key and an infinitely bad value are no score.

    Args:
        metric: A key of the results; "val/acc" also finds a nested one. Left out together with
            `mode`, both come from the script's `CheckpointConfig`, else its `TuneConfig`. With a
            list of each, the Pareto front of the scope is saved and kept.
        mode: "max" or "min".
        k: How many to keep. By default the script's `num_to_keep` if that ranks by the same
            metric, else 1.
        scope: "trial" keeps the top `k` and the last of each trial, and "experiment" the top
            `k` of all, so a losing trial ends with no checkpoint.
        min_delta: Ask for a save only when a score beats the bar by more than this, such as 0.01
            or "1%".
        warmup: Results up to this iteration are neither saved for their score nor ranked.
        recovery_iterations: Also save at each multiple of this, to resume from.
        recovery_seconds: Also save after this much training without a save. None turns it off.
        best_dir: Keep a plain `best/` folder, on a local disk.
        mirror: Paths, URIs or `Mirror`s that each get a copy of the experiment's best.
        storage_options: For the mirrors' client. Credentials are never pickled, so a restored
            run takes them from its environment.
        hold_seconds: Hold a new best on its node for this long, and never write one that is
            displaced meanwhile. A `kill -9` can then lose this many seconds of improvements.
        on_best: A function `(saved, final)`, or several. Each is called in the background with
            each new best of the experiment, and once more at the end.
        tie_break: Which of two equal scores wins: "earliest", "latest", or the better by a second
            metric and mode, such as `("val_loss", "min")`, or val_loss:min as a flag.
        over: A key of the configs, such as "fold". Trials that differ only in it are a group, and
            the top `k` groups by mean score keep each member's best, under either scope.
        repeats: How many trials make a group full.
        per_trial: Under `scope="experiment"`, the most that one trial may have in the top `k`.
        max_bytes: A budget for the checkpoints, such as "20GB". The lowest-ranked go first.
        smooth: Rank a result by the mean of its trial's last so many scores.
        where: A condition such as "latency <= 25", or several. A result that fails has no score.
    """

    _per_trial: int | None = None

    def __init__(
        self,
        metric: str | Sequence[str] | None = None,
        mode: Mode | Sequence[Mode] | None = None,
        *,
        k: int | None = None,
        scope: Scope = "trial",
        min_delta: float | str = 0.0,
        warmup: int = 0,
        recovery_iterations: int | None = None,
        recovery_seconds: float | None = 600,
        best_dir: bool = True,
        mirror: Mirrors = None,
        storage_options: Mapping[str, Any] | None = None,
        hold_seconds: float = 0,
        on_best: OnBest | Sequence[OnBest] | None = None,
        tie_break: TieBreak = "earliest",
        over: str | None = None,
        repeats: int | None = None,
        max_bytes: int | str | None = None,
        per_trial: int | None = None,
        smooth: int = 1,
        where: str | Sequence[str] | None = None,
    ) -> None:
        given, name = dict(locals()), type(self).__name__
        self._k = None if k is None else arguments.whole(name, "k", k, 1)
        self._scope = arguments.scope(name, scope)
        self._per_trial = values.per_trial(name, per_trial, self._scope, over)
        save = values.save_rules(name, min_delta, recovery_iterations, recovery_seconds)
        shared = {key: given[key] for key in _SHARED if key in given}
        super().__init__(save=save, **shared)
        if self._others:
            values.refuse_with_a_front(name, k=k is not None, per_trial=per_trial is not None)

    def _arguments(self) -> dict[str, Any]:
        every = [rule for rule in self._save if isinstance(rule, Every)]
        return super()._arguments() | {
            "min_delta": self._save[0].min_delta,
            "recovery_iterations": next((r.iterations for r in every if r.iterations), None),
            "recovery_seconds": next((r.seconds for r in every if r.seconds is not None), None),
        }

    def _keep_rules(self, script: Script, objective: Objective) -> tuple[KeepRule, ...]:
        k = self._k or script.default_k(objective)
        return values.keep_rules(k, self._scope, self._per_trial, objective)
