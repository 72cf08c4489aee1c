"""A scripted Tune, from one start to its end. It gives the core its events in Tune's order."""

import copy
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.messages import OUTCOMES, UPDATES, HoldOutcome
from tune_policies.core.records import layout
from tune_policies.core.records.types import Reopened, Saved
from tune_policies.core.rules.gate import Pause
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.experiment import start
from tune_policies.experiment.reader.listing import read_listing
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.restore import Remembered, Restore

from simulator import scenario as scenarios
from simulator.actor import Actor, Mailbox

EVERY = 2  # How often the scheduler acts, in iterations.


@dataclass(eq=False)
class Trial:
    id: str
    config: dict
    folder: str = ""
    status: str = "PENDING"
    number: int = 0  # Of its next checkpoint, as the driver counts.
    registered: list = field(default_factory=list)
    latest: Saved | None = None
    last: dict = field(default_factory=dict)
    failures: int = 0
    cut_short: bool = False
    was_lent: bool = False  # At its newest result.
    steps: int = 0
    reopened: Reopened | None = None


class Tune:
    def __init__(self, world, scenario, store, mirror, oracle, snapshots, interrupt_after):
        self.world, self.system, self.scenario = world, world.system, scenario
        self.store, self.mirror, self.oracle, self.snapshots = store, mirror, oracle, snapshots
        self.interrupt_after = interrupt_after
        self.events, self.posted, self.mailbox = deque(), self.system.condition(), Mailbox()
        self.actors, self.all_actors, self.saving, self.holders, self.donor = {}, [], {}, {}, None
        self.unreported, self.restore, self.reason, self.retries = [], None, None, []

    def fit(self, is_restore, extension=0):
        """`extension` is the number of the extension to begin, unless a snapshot has it."""
        scenario, snapshot = self.scenario, self.snapshots[-1] if self.snapshots else None
        _, stamp, self.trials, self.stopper, self.extensions = copy.deepcopy(
            snapshot or (0, None, [], scenario.stopper, 0)
        )
        self.prefix = self.trials[0].id[:4] if self.trials else self.system.token(2)
        policies = [
            replace(
                one,
                mirrors=[
                    replace(m, url=self.mirror.url(), open=lambda: self.mirror) for m in one.mirrors
                ],
            )
            for one in scenarios.resolve(scenario)
        ]
        run, carries_on = start.identify(
            self.store, policies, stamp, resumed=bool(snapshot), asked_to_resume=is_restore
        )
        self.writer = start.make_writer(self.store, run, policies, restored=carries_on)
        self.core = Core(run, [one.plan for one in policies], scenario.script, self.writer)
        self.writer.recorder.write_run(run)
        for trial in self.trials:
            trial.status = "TERMINATED" if trial.status == "TERMINATED" else "PENDING"
        if snapshot and extension > self.extensions:
            self.reopen(extension)
        if carries_on:
            known = [self.remembered(trial) for trial in self.trials if trial.folder]
            self.restore = Restore(self.core, self.writer, known, False, self.extensions)
            self.carry_out()
            self.oracle.restored(self.trials)
        self.reason = self.core.run.stop_reason
        if self.stopper:
            self.core.stopper_joined("stopper", [self.stopper])
            self.reason = self.reason or self.core.stops.reason("stopper")
        while not self.is_finished() and self.interrupt_after > 0:
            self.step()
        self.end()

    def reopen(self, extension):
        """Two more steps for the best trial and the cut ones, one more sample, and no stopper."""
        listing = read_listing(Reader(self.store))
        chosen = [layout.folder_of(entry.path) for entry in listing.ranked()[:1]]
        for trial in self.trials:
            if trial.status == "TERMINATED" and (trial.folder in chosen or trial.cut_short):
                kept = [e.path for e in listing.entries if layout.folder_of(e.path) == trial.folder]
                first = layout.number_after(map(layout.name_of, kept))
                trial.reopened = Reopened(extension, first, trial.folder in chosen)
                trial.status, trial.cut_short, trial.steps = "PENDING", False, trial.steps + 2
        self.stopper, self.extensions = None, extension
        self.snapshot()

    @property
    def total(self):
        return self.scenario.trials + self.extensions

    def is_finished(self):
        more = len(self.trials) < self.total and self.reason is None
        return not more and all(t.status in ("TERMINATED", "ERROR") for t in self.trials)

    def post(self, handler, actor, answer):
        self.events.append((handler, actor, answer))
        self.posted.notify_all()

    def take_event(self, timeout):
        if not self.events:
            self.posted.wait(timeout)
        if self.events:
            handler, actor, answer = self.events.popleft()
            handler(actor, answer)

    def step(self):
        if self.reason is None:
            self.start_trials()
        self.take_event(0.1 if self.core.holds.expected() else 1.0)
        if self.reason is not None and not self.saving:
            self.stop_all()
        if (
            self.world.now - (self.snapshots[-1][0] if self.snapshots else 0)
            > self.scenario.snapshot_s
        ):
            self.snapshot()
        self.review()
        awaited = self.core.stops.awaited.get("stopper", [None])[0]
        if (
            self.reason
            and not self.core.run.stop_reason
            and all(t.folder != awaited for t in self.saving)
        ):
            self.core.stopped(self.reason, "stopper")

    def end(self):
        if self.is_finished():
            self.wait_for_actors()
            for trial in self.trials:
                self.take_ending(trial)
            self.take_loans()
            self.core.finish()
            self.carry_out()
            self.snapshot()
        else:
            self.write_holds()
            self.review()
            self.snapshot()
            for trial in list(self.actors):
                self.release(trial, "INTERRUPTED")
            self.wait_for_actors()
        self.core.close(self.unreported)
        given_up = self.writer.close()
        assert not given_up, [(task.purpose, task.error) for task in given_up]

    def snapshot(self):
        trials = [replace(trial, registered=list(trial.registered)) for trial in self.trials]
        if trials:
            self.snapshots.append(
                (
                    self.world.now,
                    self.core.run.id,
                    trials,
                    copy.deepcopy(self.stopper),
                    self.extensions,
                )
            )

    # Trials

    def record(self, trial):
        return TrialRecord(trial.folder, trial.id, trial.config, self.scenario.kind != "class")

    def ending(self, trial):
        score = self.core.index.needs.last_score(trial.last)
        return Ending(trial.last, score, self.trials.index(trial), trial.cut_short)

    def remembered(self, trial):
        record, is_waiting = self.record(trial), trial.status == "PENDING"
        record.ending = None if is_waiting else self.ending(trial)
        return Remembered(
            record, trial.registered, trial.latest, trial.number, is_waiting, trial.reopened
        )

    def by_folder(self, folder):
        return next(trial for trial in self.trials if trial.folder == folder)

    def start_trials(self):
        while len(self.actors) < self.scenario.slots:
            if (n := len(self.trials)) < self.total and not any(
                t.status == "PENDING" for t in self.trials
            ):
                self.trials.append(
                    new := Trial(
                        f"{self.prefix}_{n}",
                        {"group": n // 2, "fold": n % 2},
                        steps=self.scenario.steps,
                    )
                )
                if self.restore and (folder := self.restore.claim(new.id, new.config)):
                    new.folder = folder
                    self.carry_out()
                continue
            waiting = [
                t
                for status in ("PENDING", "PAUSED")
                for t in self.trials
                if t.status == status and t not in self.retries
            ]
            if not waiting:
                return
            self.start(waiting[0])

    def start(self, trial):
        trial.folder = trial.folder or f"{trial.id}-{self.system.token(2)}"
        self.actors[trial] = actor = Actor(self, trial)
        self.all_actors.append(actor)
        self.core.started(self.record(trial), trial.latest, trial.number)
        self.before_step(trial)
        trial.status = "RUNNING"
        self.oracle.resuming(trial)
        if trial.latest is not None:
            actor.call("restore", trial.latest)
        self.decide(trial, "continue", trial.latest.result if trial.latest else {})

    def before_step(self, trial):
        if self.scenario.kind != "class" and trial in self.actors:
            pauses = self.scenario.scheduler in ("pause", "pbt")
            pause = Pause("training_iteration", EVERY) if pauses else None
            self.core.update_gate(trial.folder, pause)
        self.carry_out()

    def decide(self, trial, decision, result):
        if decision == "continue" and result.get("training_iteration", 0) < trial.steps:
            self.actors[trial].call("train", then=self.on_result)
        elif decision == "continue" and self.scenario.kind != "class" and self.returns(trial):
            self.saving[trial] = ["stop", False]
        else:
            self.release(trial, "PAUSED" if decision == "pause" else "TERMINATED")

    def returns(self, trial):
        """Its function returns. Gives whether that has started a save."""
        self.about_to_end(trial, trial.last, returned=True)
        return trial in self.saving

    def about_to_end(self, trial, result, returned):
        score, place = self.core.index.needs.last_score(result), self.trials.index(trial)
        self.core.about_to_end(trial.folder, result, score, place, returned=returned)
        self.carry_out()

    def release(self, trial, status):
        trial.status = status
        if self.saving.pop(trial, None):
            self.core.gave_up(trial.folder, trial.number)
        if (actor := self.actors.pop(trial, None)) is not None:
            actor.call("stop")

    def stop_all(self):
        self.write_holds()
        for trial in self.trials:
            if trial.status not in ("TERMINATED", "ERROR"):
                trial.cut_short = True
                self.release(trial, "TERMINATED")

    def save(self, trial):
        self.saving[trial] = ["continue"]
        self.actors[trial].call("save", then=self.on_saved)

    # Tune's events

    def on_result(self, actor, answer):
        trial, scenario, chance = actor.trial, self.scenario, self.world.chance
        if self.actors.get(trial) is not actor:
            self.unreported += filter(None, [answer != "raised" and (answer[2] or answer[1].path)])
            return None
        if answer == "raised":
            return self.on_failure(actor, None)
        self.interrupt_after -= 1
        result, notes, path = answer
        iteration, decision = result["training_iteration"], "continue"
        is_late = self.reason is not None
        if self.stopper and self.reason is None:
            self.reason = self.core.stops.observe("stopper", trial.id, result)
        acts = iteration % EVERY == 0 and iteration < trial.steps
        acts &= not (trial.reopened and trial.reopened.is_chosen)
        is_donor = trial.was_lent = False
        if (
            self.reason
            or result["done"]
            or (acts and scenario.scheduler == "asha" and chance.random() < 0.5)
        ):
            trial.cut_short, decision, result["done"] = not result["done"], "stop", True
        elif acts and scenario.scheduler == "pause":
            decision = "pause"
        elif acts and scenario.scheduler == "pbt":
            is_donor = self.donor is None or chance.random() < 0.5
            if not is_donor and self.donor[0] is not trial and self.donor[0].status != "TERMINATED":
                self.release(trial, "PENDING")
                trial.latest, trial.was_lent = self.donor[1], True
                self.oracle.may_have_missed |= scenario.kind == "class"
        frequency = scenario.script.frequency
        is_due = is_donor or decision == "pause" or bool(frequency and iteration % frequency == 0)
        if notes.token:
            self.holders[notes.token] = actor
        self.oracle.reported(trial, result, is_late)
        self.core.result(
            trial.folder,
            result,
            notes,
            tune_saves=is_due or trial not in self.actors,
            may_hold=self.reason is None,
            is_own_disk=scenario.own_disk,
        )
        self.before_step(trial)
        trial.last = result
        if trial not in self.actors:
            return None
        if decision == "stop" and scenario.kind != "class":
            self.about_to_end(trial, result, returned=False)
        if path is not None:  # Tune registers a function's checkpoint in a turn of its own.
            self.saving[trial] = []
            self.post(self.on_saved, actor, Saved(path, result))
        elif is_due and scenario.kind == "class":
            self.save(trial)
        if trial not in self.saving:
            return self.decide(trial, decision, result)
        self.saving[trial] = [decision, is_donor]
        return None

    def on_saved(self, actor, saved):
        trial = actor.trial
        is_class = self.scenario.kind == "class" or self.core.trials[trial.folder].end_label
        if self.actors.get(trial) is not actor:
            return self.core.saved(trial.folder, *saved) if is_class else None
        decision, is_donor = self.saving.pop(trial)
        saved = Saved(saved.path, trial.last)
        trial.registered.append(saved)
        trial.latest, trial.number = saved, trial.number + 1
        self.donor = (trial, saved) if is_donor else self.donor
        self.core.index.dirty.add(trial.folder)
        if is_class:
            self.core.saved(trial.folder, *saved)
            self.carry_out()
        return self.decide(trial, decision, trial.last)

    def on_failure(self, actor, _):
        if self.actors.get(trial := actor.trial) is actor:
            trial.failures += 1
            self.release(trial, "ERROR" if trial.failures > 1 else "PENDING")
            self.retries.append(trial)
            self.core.failed(trial.folder, trial.number)

    # What the session does

    def carry_out(self):
        for command in self.core.take_commands():
            trial = self.by_folder(command.folder) if hasattr(command, "folder") else None
            actor = self.actors.get(trial)
            match command:
                case commands.Save() | commands.SaveAtEnd():
                    self.save(trial)
                case commands.CopyState(_, order):
                    self.holders[order.token] = actor
                    actor.call("hold", order, then=partial(self.on_held, order.token))
                case commands.UpdateHolds(trial_id, updates):
                    self.mailbox.put(UPDATES + trial_id, updates)
                case commands.AnnounceSave(_, entry):
                    self.oracle.loading(Saved(entry.path, entry.metrics))
                case commands.SendGate(_, gate):
                    actor.call("set", "gate", gate)
                case commands.NumberFrom(_, number, starting):
                    trial.number = max(trial.number, number)
                    if starting:
                        actor.call("set", "number", number)
                case commands.ListCheckpoints(folder, entries, gone, latest, ends_loan):
                    if entries is None and trial.status != "RUNNING":
                        entries = self.core.index.manifests[folder].all_entries
                    kept = [saved for saved in trial.registered if saved.path not in gone]
                    trial.registered = (
                        kept if entries is None else [Saved(e.path, e.result) for e in entries]
                    )
                    if (
                        ends_loan
                        or not trial.latest
                        or layout.folder_of(trial.latest.path) == folder
                    ):
                        trial.latest = latest and Saved(latest.path, latest.result)
                case commands.EndTrial(_, result):
                    trial.status, trial.last = "TERMINATED", result

    def on_held(self, token, actor, path):
        if token in self.core.holds:
            self.core.reserved(path)
            self.core.holds.on_copy_made(token, path)

    def poll_holds(self):
        holds = self.core.holds
        for event in [event for event in self.events if type(event[0]) is partial]:
            self.events.remove(event)
            event[0](*event[1:])
        for name in [name for name in self.mailbox if name.startswith(OUTCOMES)]:
            for outcome in self.mailbox.pop(name):
                holds.ended(HoldOutcome(*outcome))
        for token, actor in self.holders.items():
            if token in holds and not actor.is_alive:
                holds.lost(token, "its trial's process died")
            elif token in holds and self.actors.get(actor.trial) is not actor:
                holds.make_due(token)
        self.carry_out()

    def write_holds(self):
        self.core.holds.write_all_now()
        self.poll_holds()
        while any(token in self.core.holds for token in self.holders):
            self.system.sleep(0.1)
            self.poll_holds()

    def wait_for_actors(self):
        self.write_holds()
        while self.events or any(actor.is_alive for actor in self.all_actors):
            self.take_event(0.2)
        self.poll_holds()

    def take_ending(self, trial):
        record = self.core.trials.get(trial.folder)
        if record and record.ending is None and trial.status == "TERMINATED":
            self.core.ended(trial.folder, self.ending(trial))

    def take_loans(self):
        if self.scenario.scheduler == "pbt":
            lends = self.donor and self.donor[0].status != "TERMINATED"
            latest = {t.folder: t.latest.path for t in self.trials if t.latest}
            borrowed = {f: path for f, path in latest.items() if layout.folder_of(path) != f}
            self.core.lent([self.donor[1].path] if lends else [], borrowed)

    def review(self):
        self.poll_holds()
        for trial in self.trials:
            self.take_ending(trial)
        if self.core.reviews.is_due:
            self.take_loans()
            self.core.reviews.review()
        self.carry_out()
        self.retries = [t for t in self.retries if self.core.holds.has_any(t.folder)]
