"""Following which weights earned each of a Lightning trainer's metrics, for `lightning.py`.

A metric belongs to the part of the loop in which it was logged:

- in a training step: to the weights before the optimizer's step;
- in validation or testing: to the weights that were in place there;
- in a hook at the end of a batch or an epoch: to the weights that the hook ran, or else to those
  of the validation before it, or else to the weights as the hook left them.

A mean over an epoch's training steps arrives between those parts, and belongs to no weights.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_policies.integrations._saving.lightning_files import pl
from tune_policies.integrations._scoring.evaluation import Evaluation, Fingerprints
from tune_policies.integrations._scoring.torch_weights import ForwardWatch, TorchWeights

Logged = Mapping[str, Any]  # By name, the very tensors that the trainer had at some moment.


def changed(now: Logged, before: Logged) -> dict[str, Any]:
    """Each logging makes a new tensor, even of an equal value. `before` keeps the old alive."""

    def identity(value: Any) -> int:
        return value.data_ptr() if hasattr(value, "data_ptr") else id(value)

    return {k: v for k, v in now.items() if k not in before or identity(v) != identity(before[k])}


def still_logged(then: Logged, now: Logged) -> set[str]:
    """The names whose values have not been logged again since."""
    return then.keys() - changed(then, now).keys()


@dataclass
class Scored:
    """An evaluation, and what has been logged from it."""

    evaluation: Evaluation
    before: Logged
    logged: dict[str, Any] = field(default_factory=dict)


class Scores:
    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        # The evaluations since the last training step, oldest first.
        self.evaluations: list[Scored] = []
        # What the last training step logged before the optimizer stepped.
        self.of_step: Logged = {}
        self.always_copies = False  # The script has been seen to change weights that it scored.
        self._before_step: Logged | None = None
        self._trained: Fingerprints | None = None
        self._open: Scored | None = None
        self._watch: ForwardWatch | None = None

    @property
    def logged(self) -> Logged:
        return dict(self._trainer.callback_metrics)

    def step_begins(self) -> None:
        self.evaluations, self.of_step, self._trained = [], {}, None
        self._before_step = self.logged

    def note_step(self) -> None:
        """Call while the weights are still those that the training step began with."""
        if self._before_step is not None:
            self.of_step = changed(self.logged, self._before_step)

    def step_has_changed_weights(self) -> None:
        self._before_step = None

    def note_trained_weights(self) -> None:
        """Call before any code can swap them for an evaluation."""
        self._trained = self._weights().fingerprints()

    def evaluation_begins(self) -> None:
        trained = None if self.always_copies else self._trained
        self._open = Scored(Evaluation(self._weights(), trained), self.logged)
        self.evaluations.append(self._open)

    def watch(self) -> None:
        """Look at the weights in the next forward pass."""
        self.stop_watching()
        if self._open is not None:
            self._watch = ForwardWatch(self._weights(), self._open.evaluation)

    def stop_watching(self, *, look: bool = False) -> None:
        """`look`: look at the weights now, unless a forward pass has shown them."""
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
            if look and not watch.looks and self._open is not None:
                self._open.evaluation.see()

    def note_evaluation(self) -> Scored | None:
        """Take in what the evaluation that is under way has logged so far."""
        if self._open is not None:
            self._open.logged = changed(self.logged, self._open.before)
        return self._open

    def evaluation_ends(self) -> Scored | None:
        scored, self._open = self.note_evaluation(), None
        return scored

    def hook_begins(self) -> None:
        self.evaluation_begins()
        self.watch()

    def epoch_means(self) -> set[str]:
        """Call as an epoch's end begins. Lightning has just added these to its metrics."""
        results = self._trainer._results
        return set(results.metrics(on_step=False)["callback"]) if results else set()

    def hook_ends(self, *, without: Collection[str] = ()) -> None:
        """`without` names the new metrics that the hook did not log."""
        self.stop_watching()
        if (scored := self.evaluation_ends()) is None:
            return
        scored.logged = {k: v for k, v in scored.logged.items() if k not in without}
        ran_model, earlier = scored.evaluation.has_seen, self.evaluations[:-1]
        if not scored.logged or (earlier and not ran_model):
            self.evaluations.pop()
            for before in earlier[-1:]:
                before.logged.update(scored.logged)
        elif not ran_model:
            scored.evaluation.see()

    def _weights(self) -> TorchWeights:
        return TorchWeights(self._trainer.lightning_module)
