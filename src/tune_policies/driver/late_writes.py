"""Asking the trials' actors for copies, and taking in what becomes of each hold.

This runs in the driver. A request for a copy is a call to the actor, and all else goes through the
mailbox. Tune's loop waits for the trials' writes only when the whole run is ending.
"""

import errno
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.core.core import Core
from tune_policies.core.messages import OUTCOMES, PATIENCE, HoldOutcome, Order
from tune_policies.experiment.writer.background import patience
from tune_policies.ray_compat import actors, stopping
from tune_policies.ray_compat.checkpoint_lists import relative
from tune_policies.ray_compat.controller import Tune, actor_of, folder_of
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import Once, cause, log, plural

_POLL_S, _IDLE_POLL_S, _REPORT_S = 0.02, 1.0, 5.0


@dataclass(eq=False)
class _Route:
    """The trial and the actor that have one hold."""

    trial: Trial
    actor: Any
    call: Any = None  # The call that asks a class for its copy, until that is answered.

    @property
    def is_dead(self) -> bool:
        return actors.is_dead(self.actor)


class LateWrites:
    def __init__(
        self, tune: Tune, core: Core, mailbox: Mailbox, carry_out: Callable[[], None]
    ) -> None:
        self._tune, self._core, self._holds = tune, core, core.holds
        self._mailbox, self._carry_out = mailbox, carry_out
        self._routes: dict[str, _Route] = {}  # By token.
        # Each trial's newest actor. A scheduler may take it away before a callback sees its result.
        self._actors: dict[Trial, Any] = {}
        self._retries: list[Trial] = []  # Failed trials that start again once their holds are in.
        self._polled_at = 0.0
        self._once = Once()
        mailbox.put(PATIENCE, patience())

    def on_trial_start(self, trial: Trial) -> None:
        self._actors[trial] = actor_of(trial)

    def on_trial_failure(self, trial: Trial) -> None:
        """A retry must resume from the trial's newest checkpoint, even a held one."""
        if self._holds.has_any(folder_of(trial)) and stopping.withhold_retry(self._tune, trial):
            self._retries.append(trial)

    def allow_retries(self) -> None:
        """Call this after a review, which has pointed each trial at its newest checkpoint."""
        for trial in [one for one in self._retries if not self._holds.has_any(folder_of(one))]:
            self._retries.remove(trial)
            stopping.allow_retry(self._tune, trial)

    def request_copy(self, trial: Trial, order: Order) -> None:
        """Ask a class Trainable's actor for a copy. The answer is read in `take_answers`."""
        actor = actor_of(trial)
        call = actors.call(actor, _hold_or_save(), tuple(order))
        self._routes[order.token] = _Route(trial, actor, call)

    def on_reported_copy(self, trial: Trial, token: str) -> None:
        """Note which actor has the copy that a function has reported."""
        self._routes[token] = _Route(trial, self._actors[trial])

    def poll(self, *, now: bool = False) -> None:
        """Take in what the trials have written, and hurry the holds of those that have stopped."""
        if not self._routes:
            return
        self.take_answers()
        for token, route in self._routes.items():
            if actor_of(route.trial) is not route.actor:
                self._holds.make_due(token)
                stopping.put_off_kills(self._tune)
        expected = self._holds.expected()
        if now or time.monotonic() - self._polled_at >= (_POLL_S if expected else _IDLE_POLL_S):
            self._polled_at = time.monotonic()
            # Look for dead actors before reading the outcomes. An actor posts its outcomes before
            # it exits, so none is taken for lost.
            dead = [token for token in expected if self._routes[token].is_dead]
            self.take_outcomes()
            for token in filter(self._holds.__contains__, dead):
                self._holds.lost(token, "its trial's process died")
        self._carry_out()

    def wait(self) -> None:
        """Have all the run's holds written at once, and wait until each is written or lost.

        There is no time limit, since a slow upload looks the same as a stuck one from outside.
        The trial itself gives up a write that keeps failing.
        """
        self.take_answers()
        self._holds.write_all_now()
        self._carry_out()
        reported = time.monotonic()
        while left := list(filter(self._holds.__contains__, self._routes)):
            if time.monotonic() - reported >= _REPORT_S:
                reported = time.monotonic()
                log.info("Waiting for the trials to write %s.", plural(len(left), "checkpoint"))
            self.poll(now=True)
            time.sleep(_POLL_S / 4)

    def take_outcomes(self) -> None:
        for batch in self._mailbox.take_all(OUTCOMES):
            for outcome in batch:
                self._holds.ended(HoldOutcome(*outcome))

    def take_answers(self) -> None:
        for token, route in list(self._routes.items()):
            if token not in self._holds:
                del self._routes[token]
            elif route.call is not None and actors.is_answered(route.call):
                answer, route.call = actors.answer(route.call), None
                self._take_answer(token, answer)
                self._carry_out()
                if token not in self._holds:
                    del self._routes[token]

    def _take_answer(self, token: str, answer: Any) -> None:
        if isinstance(answer, BaseException):
            return self._holds.lost(token, cause(answer))
        path, saved, problem = answer
        if problem is not None:
            instead = "it was saved at once" if saved else "save_checkpoint() was used"
            self._once.warn(
                instead, "A trial could not hold its best (%s), so %s.", problem, instead
            )
        self._core.reserved(path := path or relative(saved))
        self._holds.on_copy_made(token, path)
        return self._holds.ended(HoldOutcome(token, path)) if saved else None


def _hold_or_save() -> Callable[..., Any]:
    no_room = errno.ENOSPC, errno.EDQUOT, errno.EROFS

    # This function is pickled by value, so that it also runs in a worker that lacks the package.
    def run(trainable: Any, order: tuple[Any, ...]) -> tuple[str | None, Any, str | None]:
        try:
            try:
                from tune_policies.core.messages import Order
                from tune_policies.worker.node_copies import hold_class

                path, problem = hold_class(trainable, Order(*order))
            except (ImportError, OSError) as error:  # The node lacks the package, or room.
                if isinstance(error, OSError) and error.errno not in no_room:
                    raise
                return None, trainable.save().checkpoint, f"{type(error).__name__}: {error}"
        except Exception as error:
            # Like any save that raises, this fails the trial. Tune sees the error at the next step.
            def fail(error: Exception = error) -> None:
                raise error

            trainable.step = trainable.failed_save = fail
            raise
        return path, None, problem

    return run
