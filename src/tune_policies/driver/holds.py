"""The driver's side of holding a best on its trial's node until it is due."""

import errno
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.driver.keeper import Keeper
from tune_policies.in_trial import holder
from tune_policies.in_trial.messages import OUTCOMES, WRITE_NOW, HoldOutcome, Notes, Order
from tune_policies.ray_compat import actors, saves
from tune_policies.ray_compat.checkpoint_lists import relative
from tune_policies.ray_compat.controller import Tune, actor_of
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.records.types import Entry
from tune_policies.retention.held import HeldBests, Hold
from tune_policies.text import Once, cause, log
from tune_policies.writer.background import silence_limit

_POLL_S, _IDLE_POLL_S, _PING_S, _REPORT_S = 0.02, 1.0, 0.5, 5.0


@dataclass(eq=False)
class _Sent:
    hold: Hold
    trial: Trial
    actor: Any
    call: Any = None  # Until a class's actor has said that it took the copy.
    displaces: Sequence[Hold] = field(default_factory=list)  # Those wait for that answer.
    wanted: bool = True
    released: bool = False  # Whether the trial has left the actor.
    ping: Any = None
    pinged_at: float = 0.0


class Holds:
    def __init__(
        self,
        keeper: Keeper,
        held: HeldBests,
        mailbox: Mailbox,
        arrived: Callable[[Trial, Entry], None],
    ) -> None:
        self._keeper, self._held, self._mailbox, self._arrived = keeper, held, mailbox, arrived
        self._sent: dict[str, _Sent] = {}  # By token.
        self._unclaimed: dict[str, HoldOutcome] = {}  # A function's, that came before its result.
        self._tokens = itertools.count()
        self._polled_at = 0.0
        self._once = Once()

    @property
    def count(self) -> int:
        return sum(sent.wanted for sent in self._sent.values())

    def is_holding(self, folder: str) -> bool:
        return any(sent.wanted and sent.hold.folder == folder for sent in self._sent.values())

    def new_token(self) -> str:
        return f"hold-{next(self._tokens)}"

    def ask(self, tune: Tune, trial: Trial, entry: Entry, within_s: float) -> None:
        """Have a class copy its state, which it does before its next step."""
        self._take_answers()
        now = time.monotonic()
        sent = _Sent(Hold(entry, now + within_s), trial, actor_of(trial))
        displaced = self._held.add(sent.hold, now)
        if sent.hold in displaced:
            return self._drop(displaced)
        own = [h.token for h in displaced if self._sent[h.token].actor is sent.actor]
        most = sum(plan.most_per_trial for plan in self._keeper.index.plans)
        order = Order(
            self._mailbox.channel,
            trial.trial_id,
            sent.hold.token,
            sent.hold.due - now,
            most,
            tuple(own),
        )
        sent.call, sent.displaces = (
            actors.call(sent.actor, _hold_or_save(), tuple(order)),
            displaced,
        )
        self._sent[sent.hold.token] = sent
        if entry.metrics.get("done"):  # No step follows that could raise a failed save's error.
            saves.wait_for(tune, trial, lambda trainable: vars(trainable).get("failed_save", int)())
        return None

    def told(self, trial: Trial, entry: Entry, notes: Notes) -> None:
        """A function has taken its copy already."""
        self._keeper.numbering.reserve(notes.path)
        now = time.monotonic()
        hold = Hold(entry, now + notes.within_s)
        self._sent[hold.token] = sent = _Sent(hold, trial, actor_of(trial))
        self._drop(self._held.add(hold, now), hurry=sent)
        if hold.token in self._unclaimed:
            self._settle(self._unclaimed.pop(hold.token))

    def drop_displaced(self) -> None:
        self._drop(self._held.displaced(time.monotonic()))

    def poll(self) -> None:
        """Take in what the trials have written, and hurry the holds of those that have stopped."""
        if not self._sent:
            return
        self._take_answers()
        now, is_urgent = time.monotonic(), False
        for sent in list(self._sent.values()):
            if not sent.released and actor_of(sent.trial) is not sent.actor:
                sent.released = True
                if sent.wanted:
                    sent.hold.due = now
                    actors.call(sent.actor, holder.update, (), {sent.hold.token: 0})
            is_urgent |= sent.wanted and sent.hold.due <= now
        if now - self._polled_at >= (_POLL_S if is_urgent else _IDLE_POLL_S):
            self._polled_at = now
            self._take_outcomes()

    def hurry(self) -> None:
        """Have everything written now, even in the middle of a step."""
        if self._sent:
            self._take_answers()
            self._mailbox.put(WRITE_NOW, [t for t, sent in self._sent.items() if not sent.wanted])
        for sent in self._sent.values():
            sent.hold.due = -math.inf

    def wait(self, trial: Trial | None = None) -> None:
        """Until one stopped trial's holds are written or lost; with no trial, all of the run's."""
        if trial is None:
            self.hurry()

        def waiting() -> list[_Sent]:
            return [
                s for s in self._sent.values() if trial is None or (s.trial is trial and s.wanted)
            ]

        count, advanced = len(waiting()), time.monotonic()
        reported = advanced
        while left := waiting():
            now = time.monotonic()
            if len(left) < count:
                count, advanced = len(left), now
            if now - advanced > silence_limit():
                for sent in left:
                    self._settle(HoldOutcome(sent.hold.token, problem="its trial did not answer"))
            if now - reported >= _REPORT_S:
                reported = now
                log.info(
                    "Waiting for the trials to write the bests that they hold (%d).", len(left)
                )
            self._polled_at = 0.0
            self.poll()
            time.sleep(_POLL_S / 4)

    def unclaimed(self) -> list[str]:
        """Once the actors are gone: what functions wrote for results that never reached Tune."""
        self._take_outcomes()
        return [outcome.path for outcome in self._unclaimed.values() if outcome.path]

    def _take_answers(self) -> None:
        for sent in [sent for sent in self._sent.values() if sent.call is not None]:
            if not actors.is_answered(sent.call):
                continue
            answer, sent.call = actors.answer(sent.call), None
            displaces = [hold for hold in sent.displaces if hold.token in self._sent]
            if isinstance(answer, BaseException):
                for hold in displaces:
                    self._held.reinstate(hold)
                self._settle(HoldOutcome(sent.hold.token, problem=cause(answer)))
                continue
            path, saved, problem = answer
            if problem is not None:
                instead = "it was saved at once" if saved else "save_checkpoint() was used"
                self._once.warn(
                    instead, "A trial could not hold its best (%s), so %s.", problem, instead
                )
            self._drop(displaces, knows=None if saved else sent.actor)
            if saved:
                self._settle(HoldOutcome(sent.hold.token, relative(saved)))
            else:
                self._keeper.numbering.reserve(path)
                if sent.hold.token in self._unclaimed:
                    self._settle(self._unclaimed.pop(sent.hold.token))

    def _take_outcomes(self) -> None:
        # Death is noted first: a trial tells its outcomes before it exits.
        dead = [sent for sent in self._sent.values() if self._is_dead(sent)]
        for batch in self._mailbox.take_all(OUTCOMES):
            for outcome in map(HoldOutcome._make, batch):
                sent = self._sent.get(outcome.token)
                if sent is None or sent.call is not None:
                    self._unclaimed[outcome.token] = outcome
                else:
                    self._settle(outcome)
        for sent in dead:
            if sent.hold.token in self._sent:
                self._settle(HoldOutcome(sent.hold.token, problem="its trial's process died"))

    def _is_dead(self, sent: _Sent) -> bool:
        now = time.monotonic()
        if sent.call is not None or not (sent.released or sent.hold.due <= now):
            return False
        if sent.ping is not None and actors.is_answered(sent.ping):
            if isinstance(actors.answer(sent.ping), BaseException):
                return True
            sent.ping = None
        if sent.ping is None and now - sent.pinged_at >= _PING_S:
            sent.ping, sent.pinged_at = actors.ping(sent.actor), now
        return False

    def _settle(self, outcome: HoldOutcome) -> None:
        sent = self._sent.pop(outcome.token)
        entry = sent.hold.entry
        self._held.remove(sent.hold)
        self._keeper.touch(sent.trial)
        if outcome.path is not None:
            self._arrived(sent.trial, replace(entry, path=outcome.path))
        elif outcome.problem is not None and sent.wanted:
            log.warning(
                "The checkpoint that trial %s held for iteration %d is lost: %s. The stored "
                "checkpoints stay, and the score to beat falls back to theirs.",
                entry.trial_id,
                entry.iteration,
                outcome.problem,
            )

    def _drop(
        self, holds: Iterable[Hold], *, hurry: _Sent | None = None, knows: Any = None
    ) -> None:
        """Tell each actor once. `hurry` gets their clock. The actor `knows` is left out."""
        tokens: dict[Any, list[str]] = defaultdict(list)
        for sent in filter(None, (self._sent.get(hold.token) for hold in holds)):
            sent.wanted = False
            if sent.released:
                self._keeper.touch(sent.trial)
            tokens[sent.actor].append(sent.hold.token)
        if hurry is not None and tokens:
            tokens.setdefault(hurry.actor, [])
        for actor, dropped in tokens.items():
            if actor is not knows and actor is not None:
                is_hurried = hurry is not None and actor is hurry.actor
                sooner = (
                    {hurry.hold.token: hurry.hold.due - time.monotonic()}
                    if hurry and is_hurried
                    else {}
                )
                actors.call(actor, holder.update, dropped, sooner)


def _hold_or_save() -> Callable[..., Any]:
    no_room = errno.ENOSPC, errno.EDQUOT, errno.EROFS

    # Sent by value, so that it also runs in a worker that lacks the package.
    def run(trainable: Any, order: tuple[Any, ...]) -> tuple[str | None, Any, str | None]:
        try:
            try:
                from tune_policies.in_trial.holder import hold_class
                from tune_policies.in_trial.messages import Order

                path, problem = hold_class(trainable, Order(*order))
            except (ImportError, OSError) as error:  # The node lacks the package, or room.
                if isinstance(error, OSError) and error.errno not in no_room:
                    raise
                return None, trainable.save().checkpoint, f"{type(error).__name__}: {error}"
        except Exception as error:
            # As any save that raises, it fails the trial. Tune sees that at the next step.
            def fail(error: Exception = error) -> None:
                raise error

            trainable.step = trainable.failed_save = fail
            raise
        return path, None, problem

    return run
