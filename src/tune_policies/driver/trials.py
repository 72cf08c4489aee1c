"""Translating in the driver between Tune's trials and the core.

It describes each trial to the core, and carries out the core's commands on the trial.
"""

import math
from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.messages import UPDATES
from tune_policies.core.records import layout
from tune_policies.core.rules.scores import Result, merit
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.driver.late_writes import LateWrites
from tune_policies.driver.saves_in_flight import SavesInFlight
from tune_policies.driver.summary import Kind
from tune_policies.experiment.restore import Remembered
from tune_policies.ray_compat import (
    actors,
    checkpoint_lists,
    extending,
    listeners,
    restoring,
    saves,
)
from tune_policies.ray_compat.controller import Tune, folder_of, last_result, last_score
from tune_policies.ray_compat.endings import Endings
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.trainables import Trainables
from tune_policies.text import log
from tune_policies.worker import end_save

_PROBLEM = "tune_policies_problem"

_SaveCall = Callable[[Any], tuple[Any, Result]]


class Trials:
    def __init__(
        self,
        tune: Tune,
        core: Core,
        mailbox: Mailbox,
        endings: Endings,
        on_ended: Callable[[Trial], None],
    ) -> None:
        """`on_ended` is called for each trial that a restore ends, since Tune then calls no
        callback.
        """
        self._endings, self._on_ended = endings, on_ended
        self._end_saves: dict[Trial, Any] = {}
        self.by_folder: dict[str, Trial] = {}
        self.in_flight = SavesInFlight()
        self.holds = LateWrites(tune, core, mailbox, endings, self.by_folder, self.carry_out)
        self._tune, self._core, self._mailbox = tune, core, mailbox
        self._trainables = Trainables()
        self._places: dict[Trial, int] = {}

    @property
    def kind(self) -> Kind:
        name = self._tune.settings.trainable_name
        if not isinstance(name, str) or not self._trainables.is_function(name):
            return "class"
        return "trainer" if self._trainables.is_trainer(name) else "function"

    def adopt(self, trial: Trial) -> TrialRecord:
        self.by_folder[folder_of(trial)] = trial
        checkpoint_lists.take_over_retention(self._tune, trial)
        kind, name = self._trainables, trial.trainable_name
        facts = kind.is_function(name), kind.can_save(name), kind.has_snapshot(name)
        return TrialRecord(folder_of(trial), trial.trial_id, trial.config, *facts)

    def remembered(self, trial: Trial) -> Remembered:
        record = self.adopt(trial)
        record.ending = self.ending(trial, False) if trial.status == Trial.TERMINATED else None
        return Remembered(
            record,
            checkpoint_lists.registered(trial),
            checkpoint_lists.latest(trial),
            saves.next_number(trial),
            trial.status == Trial.PENDING,
            extending.extension_of(self._tune).trials.get(trial.trial_id),
            last_result(trial),
        )

    def ending(self, trial: Trial, cut_short: bool) -> Ending:
        judge = self._core.index.needs.judge
        score = last_score(trial, judge.metric) if judge else None
        return Ending(last_result(trial), score, self._place(trial), cut_short)

    def about_to_end(self, trial: Trial, result: Result, label: Result, *, returned: bool) -> None:
        """Let the core have a function save as it ends.

        `label` is the result without the values that other weights earned.
        """
        needs = self._core.index.needs
        if needs.judge is not None and self._core.trials[folder_of(trial)].is_function:
            score = needs.last_score(result)
            score = last_score(trial, needs.judge.metric) if score is None else score
            place = self._place(trial)
            self._core.about_to_end(folder_of(trial), label, score, place, returned=returned)
            self.carry_out()

    def save_ended(self, trial: Trial) -> None:
        save = self._end_saves.pop(trial, None)
        if save is not None and (problem := saves.metrics_of(save).get(_PROBLEM)):
            log.warning(
                "Trial %s could not save as it ended: %s. Its last result has no checkpoint.",
                trial.trial_id,
                problem,
            )

    def tunes_pick(self) -> Trial | None:
        """The trial that `get_best_result()` gives, by the script's metric or the policy's."""
        if (judge := self._core.index.needs.judge) is None:
            return None
        scores = {trial: last_score(trial, judge.metric) for trial in self._tune.trials}
        finite = {t: s for t, s in scores.items() if s is not None and math.isfinite(s)}
        return max(finite, key=lambda trial: merit(finite[trial], judge.mode), default=None)

    def borrowed(self) -> dict[str, str]:
        """For each trial that is to resume from another trial's checkpoint: its folder, and that
        checkpoint's path.
        """
        latest = {folder: checkpoint_lists.latest(t) for folder, t in self.by_folder.items()}
        return {f: one.path for f, one in latest.items() if one and layout.folder_of(one.path) != f}

    def carry_out(self, result: Result | None = None) -> None:
        """Carry out the core's commands.

        `result` is the one that Tune is handling, and has not yet stored on the trial.
        """
        tune = self._tune
        for command in self._core.take_commands():
            match command:
                case commands.Save(folder):
                    saves.request(tune, self.by_folder[folder], result or {})
                    self.in_flight.watch(self.by_folder[folder])
                case commands.SaveAtEnd(folder, label):
                    saves.call_as_save(tune, trial := self.by_folder[folder], _save_at_end(label))
                    self._end_saves[trial] = saves.in_flight(trial)
                    self.in_flight.watch(trial)
                case commands.CopyState(folder, order):
                    self.holds.request_copy(self.by_folder[folder], order)
                case commands.UpdateHolds(trial_id, updates):
                    self._mailbox.put(UPDATES + trial_id, updates)
                case commands.AnnounceSave(folder, entry, its_result):
                    listeners.announce(tune, self.by_folder[folder], entry, its_result)
                case commands.FailTrial(folder, message):
                    self._endings.refuse(self.by_folder[folder], message)
                case commands.SendGate(folder, gate):
                    actors.send_gate(self.by_folder[folder], gate)
                case commands.NumberFrom(folder, number, starting):
                    (saves.skip_to if starting else saves.count_to)(
                        tune, self.by_folder[folder], number
                    )
                case commands.ListCheckpoints():
                    self._list(self.by_folder[command.folder], command)
                case commands.EndTrial(folder, last):
                    restoring.finish(tune, self.by_folder[folder], last)
                    self._on_ended(self.by_folder[folder])

    def _list(self, trial: Trial, command: commands.ListCheckpoints) -> None:
        if command.entries is None and trial.status == Trial.RUNNING:
            checkpoint_lists.strike_out(self._tune, trial, command.gone)
        else:
            manifest = self._core.index.manifests.get(command.folder)
            entries = command.entries or (manifest.all_entries if manifest else ())
            checkpoint_lists.set_all(self._tune, trial, entries)
        latest = checkpoint_lists.latest(trial)
        if command.ends_loan or latest is None or layout.folder_of(latest.path) == command.folder:
            checkpoint_lists.set_latest(self._tune, trial, command.latest)

    def _place(self, trial: Trial) -> int:
        if trial not in self._places:
            trials = self._tune.trials
            self._places.update((trials[at], at) for at in range(len(self._places), len(trials)))
        if trial not in self._places:  # A retry has moved a trial to the end.
            self._places = {one: at for at, one in enumerate(self._tune.trials)}
        return self._places[trial]


def _save_at_end(label: Result) -> _SaveCall:
    def save(trainable: Any) -> tuple[Any, Result]:
        checkpoint, problem = end_save.save_at_end(trainable)
        return checkpoint, label if checkpoint else {_PROBLEM: problem}

    return save
