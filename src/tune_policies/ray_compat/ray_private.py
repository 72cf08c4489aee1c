"""Every use of Ray's private parts. The rest of the package speaks of trials and paths.

It reads and sets attributes of the objects of one run, and never changes a class or a module.
Checkpoint paths here are relative to the experiment: "<trial folder>/checkpoint_000003".
"""

import copy
import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

import ray
from ray import cloudpickle
from ray.tune import Callback, Checkpoint, ExperimentAnalysis, Result, ResultGrid, Trainable
from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    AsyncHyperBandScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    PopulationBasedTraining,
)

from tune_policies.records.plain import plain
from tune_policies.records.types import Entry
from tune_policies.rules import arguments
from tune_policies.rules.gate import ALWAYS, Gate, Pause
from tune_policies.rules.scores import Objective, merit
from tune_policies.rules.script import Script

_VERSION = tuple(map(int, ray.__version__.split(".")[:2]))
_OLDEST = (2, 43)
_RUN_STAMP = "tune_policies_run"
_GATE = "tune_policies_gate"

_NEEDED = {
    "controller": """_buffer_length _cached_trial_decisions _callbacks._callbacks
        _mark_trial_to_checkpoint
        _checkpoint_manager._sync_every_n_trial_checkpoints _live_trials _maybe_update_trial_queue
        _paused_trials _pending_trials _queued_trial_decisions _running_trials _schedule_trial_save
        _schedule_trial_stop _scheduler_alg _search_alg _storage.current_checkpoint_index
        _storage.experiment_driver_staging_path _storage.experiment_fs_path
        _storage.storage_filesystem _storage.trial_dir_name _trial_checkpoint_config _wrapped
        checkpoint get_trials is_finished resumed stop_trial""",
    "trial": """invalidate_json_state relative_logdir run_metadata.invalidate_cache
        run_metadata.checkpoint_manager._checkpoint_config
        run_metadata.checkpoint_manager._checkpoint_results
        run_metadata.checkpoint_manager._latest_checkpoint_result run_metadata.last_result
        temporary_state.ray_actor temporary_state.restoring_from temporary_state.saving_to""",
    "pbt": """_burn_in_period _next_perturbation_sync _perturbation_interval _synch _time_attr
        _trial_state""",
    "hyperband": "_hyperbands _process_bracket",
}


def _unsupported(what: str) -> NoReturn:
    raise RuntimeError(
        f"tune-policies cannot keep its promises on Ray {ray.__version__}: {what}. "
        "Upgrade tune-policies, or install a Ray that its README names."
    )


try:
    from ray._private.worker import global_worker
    from ray.train._internal.session import _TrainingResult, get_session
    from ray.tune.execution.tune_controller import TuneController
    from ray.tune.registry import _ParameterRegistry, get_trainable_cls
    from ray.tune.trainable import FunctionTrainable
    from ray.tune.utils import flatten_dict
except ImportError as error:
    _unsupported(str(error))


def _require(kind: str, instance: object) -> None:
    for path in _NEEDED[kind].split():
        found = instance
        for name in path.split("."):
            if not hasattr(found, name):
                _unsupported(f"its {type(instance).__name__} has no {path}")
            found = getattr(found, name)


def _frames(module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def find_controller() -> Any | None:
    """The controller that is calling. Tune hands it to neither callbacks nor stoppers."""
    for frame in _frames(TuneController.__module__):
        if isinstance(controller := frame.f_locals.get("self"), TuneController):
            return controller
    return None


def require_controller() -> Any:
    return find_controller() or _unsupported("a callback was not set up by Tune's controller")


def callbacks_of(controller: Any) -> list[Callback]:
    try:
        return list(controller._callbacks._callbacks)
    except AttributeError as error:
        _unsupported(str(error))


def _relative(checkpoint: Any) -> str:
    return "/".join(checkpoint.path.replace(os.sep, "/").rstrip("/").split("/")[-2:])


def _manager(trial: Any) -> Any:
    return trial.run_metadata.checkpoint_manager


def _objective(metric: object, mode: object) -> Objective | None:
    if isinstance(metric, str) and mode in ("max", "min"):
        return Objective(metric, arguments.mode("Tune", mode))
    return None


class Tune:
    """One run of Tune, as the plugins need it."""

    def __init__(self, controller: Any) -> None:
        if _VERSION < _OLDEST:
            _unsupported("it needs {}.{} or later".format(*_OLDEST))
        _require("controller", controller)
        _require("trial", Trial("probe", stub=True))
        run = next((f.f_locals for f in _frames("ray.tune.tune") if f.f_code.co_name == "run"), {})
        if missing := {"experiments", "metric", "mode", "resume_config"}.difference(run):
            _unsupported(f"tune.run has no {min(missing)}")
        self._controller = controller
        self._scheduler = controller._scheduler_alg
        inner = getattr(self._scheduler, "_base_scheduler", self._scheduler)
        self._pbt: Any = inner if isinstance(inner, PopulationBasedTraining) else None
        self._hyperband: Any = inner if isinstance(inner, HyperBandScheduler) else None
        for kind, scheduler in (("pbt", self._pbt), ("hyperband", self._hyperband)):
            if scheduler is not None:
                _require(kind, scheduler)
        self._never_pauses = type(self._scheduler) in (FIFOScheduler, AsyncHyperBandScheduler)
        self._classes: dict[str, Any] = {}
        self._busy: list[tuple[Any, Any]] = []

        # Whether the scheduler may hand one trial's checkpoint to another.
        self.lends = not self._never_pauses and self._hyperband is None
        self.resumed: bool = controller.resumed
        self.asked_to_resume = run["resume_config"] is not None
        self.resumes_finished = self.resumed and run["resume_config"].finished.name != "SKIP"
        self.experiments = len(run["experiments"])
        self.trainable_name = run["experiments"][0].run_identifier
        self.filesystem = controller._storage.storage_filesystem
        self.path: str = controller._storage.experiment_fs_path
        self.staging_path: str = controller._storage.experiment_driver_staging_path
        config = controller._trial_checkpoint_config
        self.script = Script(
            num_to_keep=config.num_to_keep,
            frequency=config.checkpoint_frequency or 0,
            keeps_by=_objective(config.checkpoint_score_attribute, config.checkpoint_score_order),
            tunes_by=_objective(run["metric"], run["mode"]),
        )

    # The run as a whole

    @property
    def trials(self) -> list[Trial]:
        return self._controller.get_trials()  # type: ignore[no-any-return]

    @property
    def running(self) -> set[Trial]:
        return self._controller._running_trials  # type: ignore[no-any-return]

    def is_finished(self) -> bool:
        controller = self._controller
        if controller._running_trials or controller._pending_trials or controller._paused_trials:
            return False
        return bool(controller.is_finished())

    def was_cut_short(self) -> bool:
        """Whether Tune stopped trials wholesale, which is the one way that leaves them "live"."""
        return any(trial.status == Trial.TERMINATED for trial in self._controller._live_trials)

    def add_callback(self, callback: Callback) -> None:
        # A new list, since Tune may be in the middle of the old one, which may be the user's own.
        self._controller._callbacks._callbacks = [*callbacks_of(self._controller), callback]

    def stamped_run(self) -> str | None:
        return _stamp_of(self.trials)

    def stamp(self, run: str) -> None:
        """Put the run's id in Tune's snapshot and results, so that both name their own records."""
        setattr(self._controller._storage, _RUN_STAMP, run)
        for trial in self.trials:
            setattr(trial.storage, _RUN_STAMP, run)
            self._changed(trial)

    def stop_buffering(self) -> bool:
        """Buffered results arrive after the weights have moved on. Returns whether they were."""
        buffered = self._controller._buffer_length > 1
        self._controller._buffer_length = 1
        return bool(buffered)

    def snapshot(self) -> None:
        self._controller.checkpoint(force=True, wait=True)

    # The trainable

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            self._classes[name] = get_trainable_cls(name)
        return self._classes[name]

    def is_function(self, name: str) -> bool:
        return FunctionTrainable in self._class(name).__mro__

    def can_save(self, name: str) -> bool:
        trainable = self._class(name)
        return (
            trainable.save_checkpoint is not Trainable.save_checkpoint
            or trainable.save is not Trainable.save
        )

    # Saving

    def request_save(self, trial: Any, result: Mapping[str, Any]) -> bool:
        """Save a class Trainable now, unless Tune will. Returns whether this caused the save."""
        frequency, iteration = trial.checkpoint_freq, result.get("training_iteration", 0)
        if (
            trial.is_saving
            or trial.temporary_state.ray_actor is None  # PBT has just replaced it.
            or (result.get("done") and trial.checkpoint_at_end)
            or (frequency and iteration % frequency == 0)
            or (result.get("should_checkpoint") and _honours_flag())
        ):
            return False
        self._controller._schedule_trial_save(trial, result)
        return True

    def save_in_flight(self, trial: Any) -> Any | None:
        """A handle that outlives Tune's own interest in the save."""
        saving = trial.temporary_state.saving_to
        return saving.future if saving is not None else None

    def landed(self, save: Any, timeout: float) -> tuple[str, Mapping[str, Any]] | bool:
        """A save's checkpoint and result; False while it is under way; True if it gave nothing."""
        if not ray.wait([save], timeout=timeout)[0]:
            return False
        try:
            saved = ray.get(save)
        except ray.exceptions.RayError:
            return True
        return (_relative(saved.checkpoint), saved.metrics) if saved and saved.checkpoint else True

    def next_number(self, trial: Any) -> int:
        return int(trial.storage.current_checkpoint_index) + 1

    def skip_to(self, trial: Any, number: int) -> None:
        """Have a trial that is starting number its checkpoints from `number` on."""
        if number <= self.next_number(trial):
            return

        def move(trainable: Any) -> None:
            trainable._storage.current_checkpoint_index = number - 1

        trial.storage.current_checkpoint_index = number - 1
        # The actor has its own copy of the counter. Its calls run in order, and training is next.
        trial.temporary_state.ray_actor.__ray_call__.remote(move)
        self._changed(trial)

    # Tune's lists of checkpoints

    def folder(self, trial: Any) -> str | None:
        return trial.storage.trial_dir_name if trial.relative_logdir else None

    def last_result(self, trial: Any) -> Mapping[str, Any]:
        # Trial.last_result would wait for the actor of a trial that has not reported.
        return trial.run_metadata.last_result  # type: ignore[no-any-return]

    def take_over_retention(self, trial: Any) -> None:
        """Stop Tune from deleting and sorting: it would delete a best, and fails on a None."""
        manager = _manager(trial)
        config = manager._checkpoint_config = copy.copy(manager._checkpoint_config)
        config.num_to_keep = None
        if not os.environ.get("TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE"):
            config.checkpoint_score_attribute = None
        self._controller._checkpoint_manager._sync_every_n_trial_checkpoints = None
        self._changed(trial)

    def registered(self, trial: Any) -> list[tuple[str, Mapping[str, Any]]]:
        return [(_relative(r.checkpoint), r.metrics) for r in _manager(trial)._checkpoint_results]

    def latest(self, trial: Any) -> tuple[str, Mapping[str, Any]] | None:
        """What the trial would resume from. Under PBT it may be another trial's."""
        latest = _manager(trial)._latest_checkpoint_result
        return (_relative(latest.checkpoint), latest.metrics) if latest else None

    def restoring(self, trial: Any) -> str | None:
        source = trial.temporary_state.restoring_from
        return _relative(source.checkpoint) if source else None

    def set_checkpoints(self, trial: Any, entries: Sequence[Entry]) -> None:
        """Make Tune's results name exactly these, in the order that Tune would give them."""
        manager, goal = _manager(trial), self.script.keeps_by
        known = {_relative(r.checkpoint): r for r in manager._checkpoint_results}

        def rank(entry: Entry) -> float:
            score = goal.score(entry.metrics, entry.iteration) if goal else None
            return -math.inf if goal is None or score is None else merit(score, goal.mode)

        manager._checkpoint_results = [
            known.get(entry.path) or self._registration(trial, entry)
            for entry in sorted(entries, key=rank)
        ]
        self._changed(trial)

    def set_latest(self, trial: Any, entry: Entry | None) -> None:
        manager = _manager(trial)
        known = {_relative(r.checkpoint): r for r in manager._checkpoint_results}
        manager._latest_checkpoint_result = entry and (
            known.get(entry.path) or self._registration(trial, entry)
        )
        self._changed(trial)

    def donors(self) -> set[str]:
        """The checkpoints that PBT is holding for other trials to copy."""
        paths = set()
        for trial, state in self._pbt._trial_state.items() if self._pbt else ():
            held = None if trial.is_finished() else state.last_checkpoint
            if hasattr(held, "future"):
                if isinstance(saved := self.landed(held.future, 0), tuple):  # type: ignore[union-attr]
                    paths.add(saved[0])
            elif held is not None:
                paths.add(_relative(held))
        return paths

    def _registration(self, trial: Any, entry: Entry) -> Any:
        checkpoint = Checkpoint(f"{self.path}/{entry.path}", self.filesystem)
        config = trial.config if plain(trial.config) == entry.config else dict(entry.config)
        return _TrainingResult(checkpoint, {**entry.metrics, "config": config})

    def _changed(self, trial: Any) -> None:
        trial.invalidate_json_state()
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)

    # Restoring

    def forget_decisions(self) -> None:
        """A snapshot taken during a save holds a stop or pause for a step that will be redone."""
        self._controller._cached_trial_decisions.clear()
        self._controller._queued_trial_decisions.clear()

    def new_trials(self) -> list[Trial]:
        """Have the searcher make its next trials now, while they have no folders yet."""
        count = len(self.trials)
        self._controller._maybe_update_trial_queue()
        for trial in self.trials[count:]:
            # A restored searcher remembers where the experiment was, which may have moved.
            trial.storage = copy.copy(self._controller._storage)
        return self.trials[count:]

    def assign_folder(self, trial: Any, folder: str) -> None:
        trial.relative_logdir = trial.storage.trial_dir_name = folder

    def finish(self, trial: Any, result: Mapping[str, Any]) -> None:
        """End a waiting trial that is known to have ended after the snapshot."""
        result = {**result, "config": trial.config}
        trial.update_last_result(result)
        self._controller._search_alg.on_trial_complete(trial.trial_id, result=flatten_dict(result))
        self._scheduler.on_trial_remove(self._controller._wrapped(), trial)
        self._controller._schedule_trial_stop(trial)
        self._controller._live_trials.discard(trial)

    # Stopping

    def drop_waiting(self) -> None:
        """Start nothing more: no new trial, no queued one, no paused one."""
        controller = self._controller
        controller._search_alg.set_finished()
        # HyperBand fails the next trial to complete if others have left its bracket unannounced.
        controller._scheduler_alg = FIFOScheduler()
        for trial in (*controller._pending_trials, *controller._paused_trials):
            controller._schedule_trial_stop(trial)

    def note_busy(self) -> None:
        """Call just before Tune stops the running trials, to learn which are deep in a step."""
        actors = [trial.temporary_state.ray_actor for trial in self.running]
        self._busy += [(actor, actor.__ray_ready__.remote()) for actor in actors if actor]

    def kill_busy(self, grace_s: float) -> None:
        """Tune would wait ten seconds for such an actor, and then kill it."""
        deadline = time.monotonic() + grace_s
        while self._busy:
            actor, idle = self._busy.pop()
            if not ray.wait([idle], timeout=max(deadline - time.monotonic(), 0))[0]:
                ray.kill(actor)

    def release_stuck(self) -> None:
        """Move on when every trial is paused, waiting for one that has ended.

        HyperBand and synchronous PBT act only on a result, so a trial that was still saving when
        the last result came can leave them waiting for ever. Extra saves make that likelier.
        """
        controller = self._controller
        if controller._running_trials or controller._pending_trials:
            return
        if not controller._paused_trials:
            return
        if self._hyperband is not None:
            for bracket in (b for band in self._hyperband._hyperbands for b in band if b):
                self._release_bracket(bracket)
        elif self._pbt and self._pbt._synch and not self._pbt.choose_trial_to_run(controller):
            self._pbt._next_perturbation_sync += self._pbt._perturbation_interval

    def _release_bracket(self, bracket: Any) -> None:
        for trial in bracket.current_trials():
            if trial.is_finished():
                bracket.cleanup_trial(trial)
        paused = bracket.current_trials()
        if not paused or bracket.trials_to_unpause.intersection(paused):
            return
        if bracket.finished():
            for trial in paused:
                self._controller.stop_trial(trial)
        elif type(self._hyperband) is not HyperBandScheduler:
            return  # BOHB waits for its searcher on purpose.
        elif bracket.cur_iter_done():
            self._hyperband._process_bracket(self._controller._wrapped(), bracket)
        else:
            bracket.trials_to_unpause.update(filter(bracket.continue_trial, paused))

    # The gate of a function trainable

    def next_pause(self, trial: Any) -> Pause | None:
        """When the scheduler may next need this trial's checkpoint."""
        if self._never_pauses:
            return None
        pbt = self._pbt
        if type(self._scheduler).on_trial_result is not PopulationBasedTraining.on_trial_result:
            return ALWAYS
        due = pbt._trial_state[trial].last_perturbation_time + pbt._perturbation_interval
        return Pause(pbt._time_attr, max(due, pbt._burn_in_period))

    def send_gate(self, trial: Any, gate: Gate) -> None:
        """It arrives before the trial's next step, on any node, since actor calls run in order."""
        payload, key = cloudpickle.dumps(gate), _GATE

        # Sent by value and as bytes: a worker that never calls report() need not have the package.
        def deliver(_: Any) -> None:
            from ray.train._internal import session

            if (current := session.get_session()) is not None:
                current.set_state(key, payload)

        if (actor := trial.temporary_state.ray_actor) is not None:
            actor.execute.remote(deliver)


def _honours_flag() -> bool:
    # Before 2.50 the flag counts only if the trainable set it, and a callback may have.
    return _VERSION >= (2, 50)


def _stamp_of(trials: Sequence[Any]) -> str | None:
    return next(filter(None, (getattr(t.storage, _RUN_STAMP, None) for t in trials)), None)


# In a worker


def in_function_trainable() -> bool:
    session = get_session()
    return session is not None and session.world_rank is None


def received_gate() -> Gate | None:
    payload = get_session().get_state(_GATE) if in_function_trainable() else None  # type: ignore[union-attr]
    return cloudpickle.loads(payload) if payload else None


def trial_progress() -> tuple[int, float, float]:
    """The iterations that this function's trial has reported, their seconds, and this one's."""
    session: Any = get_session()
    trainable = global_worker.actors[global_worker.actor_id]
    return trainable.iteration, trainable._time_total, time.time() - session.last_report_time


# Before and after a run


def locate(source: object) -> tuple[Any, str, str | None]:
    """The file system, folder and run of one of Tune's result objects."""
    if isinstance(source, ResultGrid):
        source = source._experiment_analysis
    if isinstance(source, ExperimentAnalysis):
        # Results with no stamp had no plugin, so any records beside them are another run's.
        return source._fs, source.experiment_path, _stamp_of(source.trials) or "none"
    if isinstance(source, Result):
        return source.filesystem, str(source.path), None
    raise TypeError(
        "Expected a ResultGrid, an ExperimentAnalysis, or the path or URI of an experiment, "
        f"a trial or a mirror; got {type(source).__name__}."
    )


def stored_parameters(value: object) -> Mapping[str, Any] | None:
    """If `value` is what `tune.with_parameters` keeps its values in: those not yet sent to Ray."""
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
