"""Asking the trials' actors for copies, and taking in what becomes of each hold.

This runs in the driver. A request for a copy is a call to the actor, and all else goes through the
mailbox. Tune's loop waits for the trials' writes only when the whole run is ending.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ray.exceptions import RayActorError
from ray.tune.experiment import Trial

from tune_policies.core.core import Core
from tune_policies.core.holds import Hold
from tune_policies.core.messages import NEWEST_COPY, OUTCOMES, HoldOutcome, NodeFolder, Order
from tune_policies.core.records import layout
from tune_policies.driver import at_exit
from tune_policies.ray_compat import actors, saves, stopping
from tune_policies.ray_compat.checkpoint_lists import relative
from tune_policies.ray_compat.controller import Tune, actor_of, folder_of
from tune_policies.ray_compat.endings import Endings
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import Once, log, plural
from tune_policies.worker import node_copies
from tune_policies.worker.left_copies import LeftCopy
from tune_policies.worker.write_queue import WriteQueue

_POLL_S, _IDLE_POLL_S, _REPORT_S = 0.02, 1.0, 5.0


class LateWrites:
    def __init__(
        self,
        tune: Tune,
        core: Core,
        mailbox: Mailbox,
        endings: Endings,
        trials: Mapping[str, Trial],
        carry_out: Callable[[], None],
    ) -> None:
        """`trials` has each trial by its folder."""
        self._tune, self._core, self._holds, self._trials = tune, core, core.holds, trials
        self._mailbox, self._endings, self._carry_out = mailbox, endings, carry_out
        self._rescues: list[WriteQueue] = []  # These write what dead actors have left.
        self._polled_at = 0.0
        self._once = Once()

    def request_copy(self, trial: Trial, order: Order) -> None:
        """Ask a class Trainable's actor for a copy. The answer is read in `take_answers`."""
        if (hold := self._holds.get(order.token)) is not None:
            hold.actor = actor_of(trial)
            hold.call = actors.call(hold.actor, _hold_or_save(), tuple(order))

    def must_wait(self, trial: Trial, *, is_ending: bool) -> bool:
        """Hurry the trial's holds, and say whether it has any."""
        holds = self._holds.pending(folder_of(trial))
        if self._holds.hurry(holds, is_ending=is_ending):
            self._carry_out()
            if any(hold.path and hold.actor is actor_of(trial) is not None for hold in holds):
                actors.call(actor_of(trial), node_copies.read_updates)
        return bool(holds)

    def poll(self, *, now: bool = False) -> None:
        """Take in what the trials have written, and see to the holds of actors that have left."""
        self.take_answers()
        holds = self._holds.pending()
        # The trial was paused, and its actor writes these before it ends or takes another trial.
        if left := [
            hold for hold in holds if hold.actor is not actor_of(self._trials[hold.folder])
        ]:
            self._holds.hurry(left, is_ending=False)
            stopping.put_off_kills(self._tune)
        pause_s = _POLL_S if self._holds.expects_outcome() else _IDLE_POLL_S
        if now or time.monotonic() - self._polled_at >= pause_s:
            self._polled_at = time.monotonic()
            # Look for dead actors before reading the outcomes, so that none of theirs is missed.
            dead = [h for h in holds if h.path and h.actor is not None and actors.is_dead(h.actor)]
            self.take_outcomes()
            self._rescue([hold for hold in dead if self._holds.get(hold.token)])
        self._carry_out()

    def wait(self) -> None:
        """Have all the run's holds written at once, and wait until each is written or given up.

        There is no time limit, since a slow upload looks the same as a stuck one from outside.
        The core gives up a write that keeps failing.
        """
        reported = time.monotonic()
        while left := self._holds.pending():
            if time.monotonic() - reported >= _REPORT_S:
                reported = time.monotonic()
                log.info("Waiting for the trials to write %s.", plural(len(left), "checkpoint"))
            at_exit.note_step()
            self._holds.hurry(left, is_ending=True)
            self.poll(now=True)
            time.sleep(_POLL_S / 4)
        while self._rescues:
            self._rescues.pop().drain()

    def take_outcomes(self) -> None:
        for batch in self._mailbox.take_all(OUTCOMES):
            for outcome in map(HoldOutcome._make, batch):
                hold = self._holds.get(outcome.token)
                # Tune has not seen this death, and would call the trial complete.
                is_unseen = hold and self._endings.is_stopping(self._trials[hold.folder])
                if outcome.state == "lost" and is_unseen:
                    outcome = outcome._replace(state="refused")
                self._holds.take(outcome)

    def take_answers(self) -> None:
        for hold in self._holds.pending():
            if hold.call is not None and actors.is_answered(hold.call):
                answer, hold.call = actors.answer(hold.call), None
                self._take_answer(hold, answer)
                self._carry_out()

    def _take_answer(self, hold: Hold, answer: Any) -> None:
        if isinstance(answer, RayActorError):
            posted = self._mailbox.get(NEWEST_COPY + hold.entry.trial_id) or {}
            answer = (*posted[hold.token], None) if hold.token in posted else answer
        if isinstance(answer, Exception):
            self._holds.copy_failed(hold)
            return self._endings.fail(self._trials[hold.folder], answer)
        path, on_nodes, problem, saved = answer
        if problem is not None:
            instead = "it was saved at once" if saved else "save_checkpoint() was used"
            self._once.warn(
                instead, "A trial could not hold its best (%s), so %s.", problem, instead
            )
        self._core.copy_made(
            hold, path := path or relative(saved), list(map(NodeFolder._make, on_nodes))
        )
        if saved:
            self._holds.take(HoldOutcome(hold.entry.trial_id, hold.token, "written", path))
        return None

    def _rescue(self, holds: list[Hold]) -> None:
        """Store the folders that dead actors held, from their nodes."""
        self._rescues = [queue for queue in self._rescues if not queue.is_empty]
        for folder in dict.fromkeys(hold.folder for hold in holds):
            trial = self._trials[folder]
            self._rescues.append(queue := WriteQueue(self._mailbox, trial.trial_id))
            for hold in (hold for hold in holds if hold.folder == folder):
                number = layout.checkpoint_number(layout.name_of(hold.path or "")) or 0
                queue.add(LeftCopy(hold.token, saves.slot_of(trial, number), hold.on_nodes), 0)
                hold.actor = None
            queue.close()


def _hold_or_save() -> Callable[..., Any]:
    # This function is pickled by value, so that it also runs in a worker that lacks the package.
    def run(trainable: Any, order: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            from tune_policies.core.messages import Order
            from tune_policies.worker.node_copies import hold_class
        except ImportError as error:
            return None, (), f"{type(error).__name__}: {error}", trainable.save().checkpoint
        return *hold_class(trainable, Order(*order)), None

    return run
