"""Tune's trials in the core's terms, and the core's commands in Tune's."""

from ray.tune.experiment import Trial

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.messages import WRITE_NOW
from tune_policies.core.records import layout
from tune_policies.core.rules.scores import Result
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.driver.holds import HoldRoutes
from tune_policies.driver.saves_in_flight import SavesInFlight
from tune_policies.experiment.restore import Remembered
from tune_policies.ray_compat import actors, checkpoint_lists, restoring, saves
from tune_policies.ray_compat.controller import Tune, folder_of, last_result, last_score
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.trainables import Trainables


class Trials:
    def __init__(self, tune: Tune, core: Core, mailbox: Mailbox) -> None:
        self.by_folder: dict[str, Trial] = {}
        self.in_flight, self.holds = SavesInFlight(), HoldRoutes(core, mailbox, self.carry_out)
        self._tune, self._core, self._mailbox = tune, core, mailbox
        self._trainables = Trainables()
        self._places: dict[Trial, int] = {}

    def adopt(self, trial: Trial) -> TrialRecord:
        self.by_folder[folder_of(trial)] = trial
        checkpoint_lists.take_over_retention(self._tune, trial)
        kind, name = self._trainables, trial.trainable_name
        facts = kind.is_function(name), kind.can_save(name), kind.has_snapshot(name)
        return TrialRecord(
            folder_of(trial), trial.trial_id, trial.config, *facts, kind.is_trainer(name)
        )

    def remembered(self, trial: Trial) -> Remembered:
        record = self.adopt(trial)
        record.ending = self.ending(trial, False) if trial.status == Trial.TERMINATED else None
        return Remembered(
            record,
            checkpoint_lists.registered(trial),
            checkpoint_lists.latest(trial),
            saves.next_number(trial),
            trial.status == Trial.PENDING,
        )

    def ending(self, trial: Trial, cut_short: bool) -> Ending:
        judge = self._core.index.needs.judge
        score = last_score(trial, judge.metric) if judge else None
        return Ending(last_result(trial), score, self._place(trial), cut_short)

    def borrowed(self) -> dict[str, str]:
        """By folder: the checkpoint of another trial from which one is to resume."""
        latest = {folder: checkpoint_lists.latest(t) for folder, t in self.by_folder.items()}
        return {f: one.path for f, one in latest.items() if one and layout.folder_of(one.path) != f}

    def carry_out(self, result: Result | None = None) -> None:
        """`result` is the one in hand, of which Tune has not taken note yet."""
        tune = self._tune
        for command in self._core.take_commands():
            match command:
                case commands.Save(folder):
                    saves.request(tune, self.by_folder[folder], result or {})
                    self.in_flight.watch(self.by_folder[folder])
                case commands.Hold(folder, order):
                    self.holds.ask(trial := self.by_folder[folder], order)
                    if result and result.get("done"):  # No step follows that could raise its error.
                        saves.wait_for(tune, trial, lambda t: vars(t).get("failed_save", int)())
                case commands.UpdateHolds():
                    self.holds.update(command)
                case commands.WriteNow(displaced):
                    self._mailbox.put(WRITE_NOW, displaced)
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
