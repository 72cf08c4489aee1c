"""Carrying the core's holds to the trials' actors, and their outcomes back."""

import errno
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.messages import OUTCOMES, HoldOutcome, Order
from tune_policies.experiment.writer.background import silence_limit
from tune_policies.ray_compat import actors
from tune_policies.ray_compat.checkpoint_lists import relative
from tune_policies.ray_compat.controller import actor_of
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import Once, cause, log
from tune_policies.worker import holding

_POLL_S, _IDLE_POLL_S, _PING_S, _REPORT_S = 0.02, 1.0, 0.5, 5.0


@dataclass(eq=False)
class _Route:
    trial: Trial
    actor: Any
    call: Any = None  # Until a class's actor has said that it took the copy.
    ping: Any = None
    pinged_at: float = 0.0


class HoldRoutes:
    def __init__(self, core: Core, mailbox: Mailbox, carry_out: Callable[[], None]) -> None:
        self._core, self._holds, self._mailbox, self._carry_out = (
            core,
            core.holds,
            mailbox,
            carry_out,
        )
        self._routes: dict[str, _Route] = {}  # By token.
        self._polled_at = 0.0
        self._once = Once()

    def ask(self, trial: Trial, order: Order) -> None:
        actor = actor_of(trial)
        call = actors.call(actor, _hold_or_save(), tuple(order))
        self._routes[order.token] = _Route(trial, actor, call)

    def told(self, trial: Trial, token: str, actor: Any) -> None:
        self._routes[token] = _Route(trial, actor)

    def update(self, command: commands.UpdateHolds) -> None:
        """Tell each actor once."""
        by_actor: dict[Any, list[str]] = defaultdict(list)
        for token in {*command.drop, *command.sooner} & self._routes.keys():
            by_actor[self._routes[token].actor].append(token)
        for actor, tokens in by_actor.items():
            drop = [token for token in tokens if token in command.drop]
            sooner = {token: command.sooner[token] for token in tokens if token in command.sooner}
            if actor is not None:
                actors.call(actor, holding.update, drop, sooner)

    def poll(self, *, now: bool = False) -> None:
        """Take in what the trials have written, and hurry the holds of those that have stopped."""
        if not self._routes:
            return
        self.take_answers()
        for token, route in self._routes.items():
            if actor_of(route.trial) is not route.actor:
                self._holds.released(token)
        expected = self._holds.expected()
        if now or time.monotonic() - self._polled_at >= (_POLL_S if expected else _IDLE_POLL_S):
            self._polled_at = time.monotonic()
            # Death is noted first: a trial tells its outcomes before it exits.
            dead = [token for token in expected if self._is_dead(self._routes[token])]
            self.take_outcomes()
            for token in filter(self._holds.__contains__, dead):
                self._holds.lost(token, "its trial's process died")
        self._carry_out()

    def wait(self, folder: str | None = None) -> None:
        """Until one stopped trial's holds are written or lost; with no trial, all of the run's."""
        if folder is None:
            self.take_answers()
            self._holds.hurry()
            self._carry_out()

        def waiting() -> list[str]:
            if folder is None:
                return list(filter(self._holds.__contains__, self._routes))
            return [hold.token for hold in self._holds.wanted(folder)]

        count, advanced = len(waiting()), time.monotonic()
        reported = advanced
        while left := waiting():
            now = time.monotonic()
            if len(left) < count:
                count, advanced = len(left), now
            for token in left if now - advanced > silence_limit() else ():
                self._holds.lost(token, "its trial did not answer")
            if now - reported >= _REPORT_S:
                reported = now
                log.info(
                    "Waiting for the trials to write the bests that they hold (%d).", len(left)
                )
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
        self._core.reserved(path or relative(saved))
        self._holds.taken(token, replaced=not saved)
        return self._holds.ended(HoldOutcome(token, relative(saved))) if saved else None

    def _is_dead(self, route: _Route) -> bool:
        if route.actor is None:
            return False
        if route.ping is not None and actors.is_answered(route.ping):
            if isinstance(actors.answer(route.ping), BaseException):
                return True
            route.ping = None
        if route.ping is None and time.monotonic() - route.pinged_at >= _PING_S:
            route.ping, route.pinged_at = actors.ping(route.actor), time.monotonic()
        return False


def _hold_or_save() -> Callable[..., Any]:
    no_room = errno.ENOSPC, errno.EDQUOT, errno.EROFS

    # Sent by value, so that it also runs in a worker that lacks the package.
    def run(trainable: Any, order: tuple[Any, ...]) -> tuple[str | None, Any, str | None]:
        try:
            try:
                from tune_policies.core.messages import Order
                from tune_policies.worker.holding import hold_class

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
