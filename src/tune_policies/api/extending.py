"""`extend`, which lets a finished sweep go on: with more epochs, more samples or a higher goal.

This module plans the extension in the user's process, and refuses one that could do nothing. It
changes nothing on storage. `driver/extension.py` carries the plan out when `fit()` is called.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray import cloudpickle
from ray.tune import ResultGrid, Stopper, Tuner, schedulers
from ray.tune.experiment import Trial
from ray.tune.search.sample import Domain
from ray.tune.stopper import TimeoutStopper

from tune_policies.api.callbacks import CheckpointPolicy
from tune_policies.api.results import Opened
from tune_policies.api.stoppers import AnyStopper, GlobalThreshold, StopCondition
from tune_policies.core.records import layout
from tune_policies.core.records.types import Reopened, Run
from tune_policies.core.rules import arguments
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import as_number, find, iteration_of
from tune_policies.driver.extension import Request, refuse_if_running
from tune_policies.driver.stopping import OwnStopper
from tune_policies.experiment.reader.listing import Listing, read_listing
from tune_policies.ray_compat import extending, snapshot, stopping
from tune_policies.ray_compat.controller import folder_of, last_result
from tune_policies.storage.locations import scheme_of
from tune_policies.text import plural, redact

_WITH_RUN = "`tune-policies run --metric METRIC --mode MODE -- python script.py`"
_JUDGE_ONE_BY_ONE = (
    schedulers.FIFOScheduler,
    schedulers.ASHAScheduler,
    schedulers.MedianStoppingRule,
)


def extend(
    source: str | os.PathLike[str] | ResultGrid,
    trainable: Any,
    *,
    top: int | Sequence[str] = 0,
    samples: int = 0,
    config: Mapping[str, Any] | None = None,
    stop: StopCondition | None = None,
    **restore_arguments: Any,
) -> Tuner:
    """A `Tuner` whose `fit()` carries a finished experiment on, with the same ranking and mirrors.

    Example:
        extend("~/ray_results/digits", train, top=3, config={"epochs": 60}).fit()

    Args:
        source: The experiment's results, or its path or URI.
        trainable: The function or class that the experiment ran.
        top: How many of the best trials go on from their newest checkpoints, or a list of their
            ids. The scheduler does not judge them again.
        samples: How many more samples the search draws, as `num_samples` counts them.
        config: Laid over the configs of the trials that go on, and of the new ones.
        stop: Replaces the stop rule. If a stopper of this package had ended the run, the trials
            that it cut short go on, and the search is completed.
        restore_arguments: For `Tuner.restore`, such as `param_space`.

    Raises:
        ValueError: The extension could do nothing. The message says why, and what to do.
    """
    samples, config = arguments.whole("extend", "samples", samples, 0), _checked(config)
    tuner = _restored(source, trainable, restore_arguments)
    stored, reader = extending.stored_in(tuner), Opened(tuner.get_results(), None).reader
    run = _run_with_a_policy(reader.store.url(), reader.run_record(), stored.run_config)
    refuse_if_running(reader.store, run)
    listing = read_listing(reader)
    if stop is None:
        rule = extending.stored_stoppers(reader.store)
    else:
        rule = [AnyStopper(*stop) if isinstance(stop, list) else AnyStopper(stop)]
    was_stopped = run.stop_reason is not None and not run.resumable
    _check_rule(rule, listing, run.stop_reason if was_stopped and stop is None else None)

    def stops_at_once(trial: Trial) -> str | None:
        return _limit_met([*rule, *([trial.stopping_criterion] if stop is None else [])], trial)

    chosen = _chosen(top, stored.trials, listing)
    for trial in chosen:
        if limit := stops_at_once(trial):
            raise ValueError(
                f"extend: trial {trial.trial_id} has already reached {limit}, which would stop it "
                "at once. Pass a stop= that allows more."
            )
    cut = [
        t for t in _cut_short(stored.trials, run, listing) if was_stopped and not stops_at_once(t)
    ]
    if not (chosen or samples or was_stopped or run.state != "finished"):
        raise ValueError(
            "extend: the run has finished, and no stopper of tune-policies cut it short. Pass top= "
            "to train its best trials on, or samples= to draw more."
        )
    is_unchanged = stop is None and not config and not stored.run_config.stop
    _check_scheduler(
        stored.scheduler, chosen, bool(samples or set(cut) - set(chosen)), samples, is_unchanged
    )
    if (samples or was_stopped) and restore_arguments.get("param_space") is None:
        _check_space_is_stored(stored.trials)

    number, firsts = run.extensions + 1, _next_checkpoints(listing)
    trials = {
        t.trial_id: Reopened(number, firsts.get(folder_of(t), 0), t in chosen)
        for t in (*cut, *chosen)
    }
    plan = extending.Extension(number, trials, samples, config, stop is not None, was_stopped)
    stored.run_config.callbacks = [*(stored.run_config.callbacks or ()), Request(plan)]
    if stop is not None:
        stored.run_config.stop = stop
    return tuner


def _checked(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping | None):
        arguments.refuse("extend", "config", "a dict, such as {'epochs': 60}", type(config))
    for key, value in (config or {}).items():
        if isinstance(value, Domain) or key == "grid_search":
            arguments.refuse("extend", "config", "made of fixed values, with no search space", key)
        if isinstance(value, Mapping):
            _checked(value)
    return dict(config or {})


def _restored(source: object, trainable: Any, options: dict[str, Any]) -> Tuner:
    if isinstance(source, ResultGrid):
        path, options = source.experiment_path, {"storage_filesystem": source.filesystem, **options}
    elif isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        if scheme_of(path) is None and options.get("storage_filesystem") is None:
            path = os.path.abspath(os.path.expanduser(path))
    else:
        arguments.refuse("extend", "source", "a Tuner's results, or a path or URI", type(source))
    if not Tuner.can_restore(path, options.get("storage_filesystem")):
        raise ValueError(
            f"extend: {redact(path)} has no tuner.pkl. Name the folder of an experiment that a "
            "Tuner ran. One that tune.run ran cannot be extended."
        )
    return Tuner.restore(path, trainable, **options)


def _run_with_a_policy(url: str, run: Run | None, run_config: Any) -> Run:
    if run is None or not run.objectives:
        raise ValueError(
            f"extend: the run in {url} had no policy, so nothing ranks its trials. To add KeepBest "
            f"to it, run a script that calls Tuner.restore(...).fit() as {_WITH_RUN}. Then run the "
            "script that calls extend in the same way."
        )
    has_policy = any(isinstance(one, CheckpointPolicy) for one in run_config.callbacks or ())
    if not has_policy and "tune_policies" not in os.environ.get("RAY_TUNE_CALLBACKS", ""):
        raise ValueError(
            f"extend: this run's policy is not stored with it. Extend it under {_WITH_RUN}."
        )
    return run


def _chosen(top: object, trials: Sequence[Trial], listing: Listing) -> list[Trial]:
    """The trials that `top` names."""
    by_folder = {folder_of(trial): trial for trial in trials}
    folders = dict.fromkeys(layout.folder_of(entry.path) for entry in listing.best_first())
    able = [by_folder[folder] for folder in folders if folder in by_folder]
    if isinstance(top, Sequence):
        ids, able_ids = [top] if isinstance(top, str) else top, {t.trial_id: t for t in able}
        for one in (one for one in ids if one not in able_ids):
            exists = any(trial.trial_id == one for trial in trials)
            problem = (
                f"trial {one} has no kept checkpoint" if exists else f"no trial has the id {one!r}"
            )
            listed = ", ".join(list(able_ids)[:20]) or "none"
            raise ValueError(f"extend: {problem}. These can go on: {listed}.")
        return [able_ids[one] for one in dict.fromkeys(ids)]
    count = arguments.whole("extend", "top", top, 0)
    scored = {layout.folder_of(entry.path) for entry in listing.ranked()}
    able = [trial for trial in able if folder_of(trial) in scored]
    if len(able) < count:
        fix = (
            f"KeepBest(scope='trial'), or k={count} with per_trial=1, would have kept enough"
            if len(trials) >= count
            else f"The run has only {plural(len(trials), 'trial')}"
        )
        raise ValueError(
            f"extend: top={count}, but only {plural(len(able), 'trial')} kept a checkpoint. "
            f"{fix}. Pass top={len(able)}, or draw more with samples=."
        )
    return able[:count]


def _cut_short(trials: Sequence[Trial], run: Run, listing: Listing) -> list[Trial]:
    """The trials that the run's stop ended or dropped. Any other ended trial is marked as done."""
    stopped = run.stopped_trials
    if stopped is None:
        stopped = tuple(e.trial_id for e in listing.entries if e.stays_as(Why.WINNER))
    return [
        trial
        for trial in trials
        if trial.status == Trial.TERMINATED
        and (trial.trial_id in stopped or not last_result(trial).get("done"))
    ]


def _next_checkpoints(listing: Listing) -> dict[str, int]:
    """For each trial's folder, the first number after those of its kept checkpoints."""
    return {
        manifest.folder: layout.number_after(layout.name_of(e.path) for e in manifest.entries)
        for manifest in listing.manifests
    }


def _parts(rule: Sequence[Any]) -> Iterator[Any]:
    """The single stoppers, functions and dicts of limits in a stop rule."""
    for member in rule:
        if isinstance(member, AnyStopper):
            yield from _parts(member._members)
        elif (members := stopping.members_of(member)) != [member]:
            yield from _parts(members)
        elif not isinstance(member, TimeoutStopper):  # An extension has its time budget afresh.
            yield member


def _check_rule(rule: Sequence[Any], listing: Listing, old_reason: str | None) -> None:
    """Refuse a stop rule that would end the whole run before anything is trained."""
    if old_reason is not None:
        raise ValueError(
            f"extend: the run stopped because {old_reason}, and that rule would stop it again at "
            "once. Pass a new stop=, such as a higher threshold."
        )
    script = snapshot.read_script(listing.store)
    watched = [("policy", goal) for goal in listing.run.objectives] if listing.run else []
    script = replace(script, searches_by=tuple(watched))
    for part in _parts(rule):
        if isinstance(part, OwnStopper):
            for owner, goal in part._goals(script):
                for message in script.contradictions(owner, goal):
                    raise ValueError(message)
        elif isinstance(part, Stopper) and _copy(part).stop_all():
            raise ValueError(
                f"extend: {type(part).__name__} would end the run at once. Pass another stop=."
            )
        for entry in listing.ranked() if isinstance(part, GlobalThreshold) else ():
            if part._is_met_by(entry):
                raise ValueError(
                    f"extend: {part!r} is already met by trial {entry.trial_id} at iteration "
                    f"{entry.iteration}. Pass a stop= with a higher goal."
                )


def _limit_met(rule: Sequence[Any], trial: Trial) -> str | None:
    """The part of the stop rule that this trial's last result meets, in words."""
    if not iteration_of(result := {**last_result(trial), "done": False}):
        return None
    for part in _parts(rule):
        if isinstance(part, Mapping):
            for key, limit in part.items():
                if (value := as_number(find(result, key))) is not None and value >= limit:
                    return f"the limit {key}={limit:g}"
        elif not isinstance(part, OwnStopper) and _copy(part)(trial.trial_id, dict(result)):
            return f"the limit of {getattr(part, '__name__', type(part).__name__)}"
    return None


def _copy(stopper: Any) -> Any:
    """Asking a stopper may change it."""
    return cloudpickle.loads(cloudpickle.dumps(stopper))


def _check_scheduler(
    scheduler: Any, chosen: Sequence[Trial], has_others: bool, samples: int, is_unchanged: bool
) -> None:
    """`has_others` means that trials beside the chosen ones will run."""
    name = type(scheduler).__name__
    if isinstance(scheduler, schedulers.PopulationBasedTraining):
        if samples or (chosen and has_others):
            raise ValueError(
                f"extend: {name} trains one population together, and new or separately chosen "
                "trials would not be part of it. Pass top= alone, or stop= alone."
            )
    elif scheduler is not None and type(scheduler) not in _JUDGE_ONE_BY_ONE:
        raise ValueError(
            f"extend: Tune does not store the state of {name}, so it cannot judge an extension "
            "fairly. Start a new run from the best checkpoint, or use ASHAScheduler next time."
        )
    elif chosen and is_unchanged and type(scheduler) is schedulers.ASHAScheduler:
        raise ValueError(
            f"extend: {name}'s max_t does not apply to the trials that go on, so nothing may end "
            "them. Say how long they train, with stop= or config=."
        )


def _check_space_is_stored(trials: Sequence[Trial]) -> None:
    if any(map(extending.needs_search_space, trials)):
        raise ValueError(
            "extend: the search space has objects or functions, which Tune does not store. Pass "
            "it again as param_space=, so that more trials can be drawn from it."
        )
