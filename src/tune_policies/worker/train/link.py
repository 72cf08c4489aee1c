"""The trial's side of a Train run that `run_config()` has joined to it.

The trial's function is blocked in `trainer.fit()`, so a thread here reports to Tune for it.

Each report is one round. Every rank sends its report through the relay, and this thread gives all
the same decision: skip, write or hold. Once every rank has answered "done", the result goes to
Tune.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayActorError, RayTaskError

from tune_policies import runtime
from tune_policies.core.messages import NOTES, WORKERS, NodeFolder, Notes
from tune_policies.core.rules.gate import is_resume_point
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.ray_compat import actors, train, worker
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import cause
from tune_policies.worker import asking, node_copies
from tune_policies.worker.left_copies import LeftCopy
from tune_policies.worker.train import relay
from tune_policies.worker.train.relay import Decision, Part, Question
from tune_policies.worker.write_queue import Copy, Unwritable

_EXIT_S = 4.0


class _Parts(Copy):
    """A checkpoint that every rank holds a part of."""

    def __init__(
        self,
        link: "Link",
        hold_id: str,
        slot: worker.Slot,
        iteration: int,
        parts: Mapping[int, Part],
    ) -> None:
        """`parts` says, by rank, where each part lies."""
        super().__init__(hold_id, slot.path)
        self._link, self._slot, self._iteration, self._parts = link, slot, iteration, parts
        self._actors = link.workers.actors if link.workers else []
        self._unwritten, self._drops = set(parts), dict[int, Any]()

    @property
    def on_nodes(self) -> list[NodeFolder]:
        """The folders of all the parts, unless one of them is only in memory."""
        parts = self._parts.values()
        return [] if None in parts else [place for part in parts for place in part or ()]

    def write(self) -> None:
        """Ask the ranks again and again, since each answers within a moment."""
        from tune_policies.worker.train.rank import write_held

        errors: list[BaseException] = []
        writing = set(self._unwritten)
        while writing:
            for rank, call in self._call(write_held, writing).items():
                if (answer := actors.answer(call)) is False:
                    continue
                writing.remove(rank)
                try:
                    self._take_answer(rank, answer)
                except Exception as error:
                    errors.append(error)
        if errors:
            raise next((error for error in errors if isinstance(error, Unwritable)), errors[0])
        self._link.stored(self._slot, self._iteration)

    def free_memory(self) -> None:
        from tune_policies.worker.train.rank import drop_held

        if self.takes_room:
            self.takes_room, self._drops = False, self._call(drop_held, self._parts)

    def discard(self) -> None:
        """Wait until the ranks have deleted their parts, since Train may be about to kill them."""
        self.free_memory()
        for rank, call in self._drops.items():
            if isinstance(actors.answer(call), RayActorError) and self.state != "refused":
                self._left_by(rank).discard()

    def keep(self) -> str | None:
        from tune_policies.worker.train.rank import keep_held

        answers = {r: actors.answer(call) for r, call in self._call(keep_held, self._parts).items()}
        kept = [
            self._left_by(r).keep() if isinstance(a, Exception) else a for r, a in answers.items()
        ]
        return " and ".join(filter(None, kept)) or None

    def _take_answer(self, rank: int, answer: Any) -> None:
        if isinstance(answer, RayActorError) and self._parts[rank] != []:
            self._left_by(rank).write()  # The worker has died, and its folder is still on its node.
        elif isinstance(answer, RayTaskError):
            raise answer.cause
        self._unwritten.remove(rank)

    def _left_by(self, rank: int) -> LeftCopy:
        return LeftCopy(self.hold_id, self._slot, self._parts[rank] or ())

    def _call(self, function: Callable[..., Any], ranks: Iterable[int]) -> dict[int, Any]:
        return {rank: actors.call(self._actors[rank], function, self.hold_id) for rank in ranks}


class Link:
    """Answers the questions of Train's controller and ranks.

    A question of kind "x" goes to the method `_on_x`.
    """

    def __init__(self, name: str) -> None:
        if not worker.in_function_trainable():
            raise RuntimeError(f"Call {name} inside the function that Tune runs.")
        self.relay, self._trainable = relay.start(), worker.own_trainable()
        self.workers: train.Workers | None = None
        self._function, self._has_left = threading.current_thread(), False
        checkpoint = tune.get_checkpoint()
        place = checkpoint and (checkpoint.path, checkpoint.filesystem)
        self._newest: tuple[str, Any, int] = "", place, worker.trial_progress()[0]
        self._unfinished: list[Any] = []  # The checkpoint folders that a rank may have half filled.
        self._key = ""
        self._went_back = False  # Train has retried, and the gate still counts the lost steps.
        self._begin_round()
        worker.before_leaving(self._trainable, self._leave)
        runtime.start("report for Ray Train", self._serve)

    def stored(self, slot: Any, iteration: int) -> None:
        self._newest = max(self._newest, (slot.name, slot.place, iteration), key=lambda one: one[0])

    def _begin_round(self) -> None:
        self._reports: dict[int, Question] = {}  # By rank.
        self._done: list[Question] = []
        self._asked: Counter[int] = Counter()  # How often each rank has called `should_save`.
        self._wanted: list[bool] = []  # The answers that rank 0 got.
        self._waiting: list[tuple[int, Question]] = []

    def _serve(self) -> None:
        while self._function.is_alive() and not self._has_left:
            try:
                question = ray.get(self.relay.receive.remote())
            except ray.exceptions.RayError:
                break  # The relay has died with the trial, so Train's calls fail by themselves.
            try:
                if question is not None:
                    getattr(self, f"_on_{question.kind}")(question)
            except SystemExit:  # `tune.report` raises this when Tune has stopped the trial.
                break
            except Exception as error:
                problem = RuntimeError(f"The result could not be reported to Tune: {cause(error)}.")
                self._answer({*self._pending(), question.id}, problem)
                self._begin_round()
        self._release()

    def _pending(self) -> list[int]:
        waiting = self._done or self._reports.values()
        return [one.id for one in (*waiting, *(question for _, question in self._waiting))]

    def _answer(self, ids: Any, value: Any = None) -> None:
        self.relay.answer.remote(list(ids), value)

    def _leave(self) -> None:
        """Tune is giving up the actor. If Train is still running, its workers end here."""
        if self._has_left:
            return
        self._has_left = True
        node_copies.write_now(is_ending=True)
        if self.workers is not None and self._function.is_alive():
            controller = self.workers.controller
            worker.end_function_quietly(lambda: ray.kill(controller), _EXIT_S)
        self._release()

    def _release(self) -> None:
        workers, self.workers = self.workers, None
        if workers is not None:
            train.free(workers.group)
            self._tell_driver(None)
        while self._unfinished:
            self._unfinished.pop().remove()

    def _tell_driver(self, group: str | None) -> None:
        if (gate := asking.received_gate()) is not None and group is not None:
            self._key = f"{WORKERS}{gate.trial_id}/{group}"
            Mailbox(gate.channel).put(self._key, group)
        elif gate is not None:
            Mailbox(gate.channel).delete(self._key)

    # From Train's controller

    def _on_started(self, question: Question) -> None:
        self._begin_round()
        self._adopt(question.content)
        self._answer([question.id])

    def _adopt(self, workers: train.Workers | None) -> None:
        if workers is not None and workers.group != (self.workers and self.workers.group):
            self._release()
            self.workers = workers
            self._tell_driver(workers.group)

    def _on_ending(self, question: Question) -> None:
        """The workers have finished, or one has failed.

        Write the held checkpoints while the others still have their parts.
        """
        node_copies.write_now(is_ending=True)
        self._answer([question.id])

    def _on_copy(self, question: Question) -> None:
        """Report a checkpoint that lies in Train's own folder.

        Train does not delete it while it waits for the answer.
        """
        metrics, checkpoint, workers, warnings = question.content
        self._adopt(workers)
        wanted = (
            checkpoint is not None and asking.within(asking.received_gate(), metrics) is not None
        )
        notes = Notes(asked=True, by_train=checkpoint is not None, warnings=warnings)
        source = tune.Checkpoint(checkpoint.path, checkpoint.filesystem) if wanted else None
        tune.report(self._noted(metrics, notes), checkpoint=source)
        self._answer([question.id])

    # From the ranks

    def _on_hello(self, question: Question) -> None:
        """A rank has started. Tell it the checkpoint to resume from."""
        _, place, iteration = self._newest
        self._went_back |= iteration < worker.trial_progress()[0]
        worker.rewind(iteration)
        self._answer([question.id], (place, iteration, asking.ranked_metrics()))

    def _on_write_now(self, question: Question) -> None:
        """A rank is about to read a held checkpoint."""
        node_copies.write_now()
        self._answer([question.id])

    def _on_should_save(self, question: Question) -> None:
        if question.rank == 0:
            self._wanted.append(asking.within(asking.received_gate(), question.content) is not None)
        self._waiting.append((self._asked[question.rank], question))
        self._asked[question.rank] += 1
        self._answer_the_waiting()

    def _answer_the_waiting(self) -> None:
        """Answer the ranks' `should_save` calls.

        A rank's nth call gets the answer to rank 0's nth, or else the one for rank 0's report.
        """
        for turn, question in list(self._waiting):
            if turn < len(self._wanted) or 0 in self._reports:
                self._waiting.remove((turn, question))
                is_known = turn < len(self._wanted)
                wanted = self._wanted[turn] if is_known else self._within(offered=True) is not None
                self._answer([question.id], wanted)

    def _within(self, *, offered: bool) -> float | None:
        metrics, notes, now, _ = self._reports[0].content
        if not offered or now or (self._went_back and _smooths()):
            return AT_ONCE if offered else None
        gate, scored = asking.received_gate(), notes.scored(metrics)
        return asking.within(gate, scored, own=not notes.asked, has_snapshot=not notes.on_disk)

    def _on_report(self, question: Question) -> None:
        self._reports[question.rank] = question
        self._answer_the_waiting()
        if self.workers is None or len(self._reports) < len(self.workers.actors):
            return None
        offered = any(one.content[3] for one in self._reports.values())
        within, gate = self._within(offered=offered), asking.received_gate()
        metrics, notes, *_ = self._reports[0].content
        self._went_back = False
        if within is None:
            tune.report(self._noted(metrics, notes._replace(skipped=offered)))
            self._answer(self._pending(), Decision("skip"))
            return self._begin_round()
        hold = None
        if within != AT_ONCE and gate is not None:
            # Each rank's part takes room on its node, as a trial's checkpoint does.
            sharing = gate._replace(trials_per_node=gate.trials_per_node * len(self._reports))
            hold = node_copies.order_from(sharing, within)
            node_copies.queue_of(self._trainable, hold).make_room(hold.most)
        slot = worker.next_slot(self._trainable)
        is_newest = is_resume_point(within, own=not notes.asked)
        self._order = Decision("hold" if hold else "write", slot, hold, is_newest)
        self._unfinished.append(slot)
        return self._answer(self._pending(), self._order)

    def _on_done(self, question: Question) -> None:
        self._done.append(question)
        if len(self._done) < len(self._reports) or not self._reports:
            return
        (metrics, notes, *_), order = self._reports[0].content, self._order
        iteration = worker.trial_progress()[0] + 1
        self._unfinished.remove(order.slot)
        if (hold := order.hold) is None:
            self.stored(order.slot, iteration)
            worker.report_stored(self._noted(metrics, notes), order.slot)
        else:
            parts = {one.rank: one.content for one in self._done}
            copy = _Parts(self, hold.hold_id, order.slot, iteration, parts)
            node_copies.queue_of(self._trainable, hold).add(copy, hold.within_s)
            tune.report(
                self._noted(metrics, node_copies.noting(notes, hold, copy.path, copy.on_nodes))
            )
        self._answer(self._pending())
        self._begin_round()

    def _noted(self, metrics: Mapping[str, Any], notes: Notes) -> dict[str, Any]:
        """Add the notes to the metrics, but only if the driver has sent a gate and so will take
        them out again.
        """
        return {**metrics, NOTES: tuple(notes)} if asking.received_gate() else dict(metrics)


def _smooths() -> bool:
    """Whether the gate judges a result together with the trial's earlier scores."""
    gate = asking.received_gate()
    return gate is not None and any(plan.objective.smooth > 1 for plan, _ in gate.bars)
