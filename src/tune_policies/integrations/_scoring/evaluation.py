"""Which weights earned a score. Every framework's callback uses this, in the trial's process.

A script may evaluate other weights than it trains, such as a moving average that it swaps in and
out. No callback tries to recognise such code. An `Evaluation` looks at the weights while they are
being evaluated, and copies only those that differ from the ones that were being trained.
`report_earned` then sends a result with the checkpoint of the weights that earned its score.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from tune_policies.api.reporting import ranked_metrics, send, should_save
from tune_policies.core.messages import Notes
from tune_policies.worker.capture import Save, Snapshot

_MOST_WHOLE_LOOKS = 4

Fingerprints = Mapping[str, Hashable]  # By the names of the tensors.

_UNEARNED = (
    "No checkpoint can be ranked by {!r}, since no single set of weights earned it: it is a mean "
    "over training steps, or its evaluation used two sets of weights, swapped sharded weights, or "
    "changed them before its score was known. The checkpoint is saved without that score. Rank by "
    "a metric that is evaluated on fixed weights."
)


class Role(IntEnum):
    """How directly a tensor is part of the model that is trained."""

    SPARE = 0
    STATISTIC = 1  # It belongs to a layer that is trained, as batch normalisation's mean does.
    TRAINED = 2


class Weights(Protocol):
    """A framework's model, as named tensors."""

    @property
    def can_copy(self) -> bool: ...
    def roles(self) -> Mapping[str, Role]: ...
    def fingerprints(self) -> Fingerprints:
        """Something that tells each tensor's values from others. This copies none of them."""

    def copy(self, names: Iterable[str]) -> dict[str, Any]: ...
    def assign(self, values: Mapping[str, Any]) -> None: ...


class Evaluation:
    """The weights that one evaluation used."""

    def __init__(self, weights: Weights, trained: Fingerprints | None) -> None:
        """`trained` is from just after the last training step. Without it, all is copied."""
        self.weights, self._trained = weights, trained
        self._seen: Fingerprints | None = None
        self._copies: dict[str, Any] = {}
        self._is_mixed = False
        self._used: set[str] = set()  # The trained tensors whose layers have been called.
        self._whole_looks = 0

    @property
    def has_seen(self) -> bool:
        return self._seen is not None

    def see(self) -> None:
        """Call while the evaluation has its weights in place."""
        now = self.weights.fingerprints()
        if self._seen is not None:
            trained = [name for name, role in self.weights.roles().items() if role is Role.TRAINED]
            # A layer may change a weight of its own in every call, as an embedding's max_norm does.
            self._is_mixed |= 2 * len(_differing(now, self._seen) & set(trained)) > len(trained)
            return
        self._seen = now
        if self.weights.can_copy:
            self._copies = self.weights.copy(_differing(now, self._trained or {}))

    def see_layer(self, now: Fingerprints, *, by_itself: bool = False) -> None:
        """Call with the trained tensors of a layer that the evaluation is using.

        A script may swap weights into one layer after it has called another. `by_itself` means
        that any difference from the last look is the layer's own work, as with max_norm.
        """
        if self._seen is None:
            self.see()
        if changed := _differing(now, self._seen or {}):
            self._is_mixed |= bool(changed & self._used) and not by_itself
            found = {name: now[name] for name in changed}
            if not by_itself and self._whole_looks < _MOST_WHOLE_LOOKS:
                # The swap may also cover buffers, and weights that no called layer owns.
                self._whole_looks += 1
                whole = self.weights.fingerprints()
                swapped_in = _differing(whole, self._seen or {}) & _differing(
                    whole, self._trained or {}
                )
                found |= {name: whole[name] for name in swapped_in - self._used}
            self._seen = {**(self._seen or {}), **found}
            self._copies |= self.weights.copy(found)
        self._used |= now.keys()

    def keep_if_wanted(self, metrics: Mapping[str, Any]) -> None:
        """Call once these scores are known, if the script may change the weights before a save."""
        if not (ranked_metrics() & metrics.keys() and should_save(metrics)):
            return
        if self._seen is not None and self.weights.can_copy and self._seen.keys() - self._copies:
            intact = self._seen.keys() - _differing(self._seen, self.weights.fingerprints())
            self._copies |= self.weights.copy(intact - self._copies.keys())

    def is_still_swapped_in(self) -> bool:
        """Whether the script has yet to put back the weights that it trains."""
        if self._trained is None or self._seen is None:
            return False
        swapped = _differing(self._seen, self._trained)
        return bool(swapped and swapped & _differing(self._trained, self.weights.fingerprints()))

    def differences(self) -> dict[str, Any] | None:
        """What to lay over the model as it is now, to get these weights. None if they are lost."""
        if self._is_mixed:
            return None
        seen, now, roles = self._seen or {}, self.weights.fingerprints(), self.weights.roles()
        changed = _differing(seen, now) & now.keys()
        # Where a swap exchanges two tensors, the spare one keeps the values that it has now. So
        # the loaded model gives its score both with that swap and without it.
        owners: dict[Hashable, Role] = {}
        for name in changed:
            owners[now[name]] = max(roles[name], owners.get(now[name], Role.SPARE))
        changed = {name for name in changed if owners.get(seen[name], Role.SPARE) <= roles[name]}
        # An evaluation may itself update a buffer, such as a cache or a count.
        if any(roles[name] is Role.TRAINED for name in changed - self._copies.keys()):
            return None
        return {name: self._copies[name] for name in changed & self._copies.keys()}


def _differing(one: Fingerprints, other: Fingerprints) -> set[str]:
    return {name for name, fingerprint in one.items() if other.get(name) != fingerprint}


@contextmanager
def in_place(weights: Weights, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Put these values into the model for a save. Gives the values that they stand in for."""
    displaced = weights.copy(values)
    try:
        weights.assign(values)
        yield displaced
    finally:
        weights.assign(displaced)


class Earned(NamedTuple):
    """Some of a result's metrics, and how to save the weights that earned them."""

    names: Collection[str]
    save: Save | None = None
    snapshot: Snapshot | None = None


def report_earned(
    metrics: Mapping[str, Any],
    choices: Sequence[Earned],
    *,
    repeated: Collection[str] = (),
    now: bool = False,
    agreed: Callable[[Any], Any] = lambda value: value,
    warnings: Sequence[str] = (),
) -> None:
    """Report all the metrics to Tune, with a checkpoint that only its own metrics label.

    Args:
        metrics: What Ray's own callback would report.
        choices: The first that earned a ranked metric is saved, or else the first of all. The
            last is the model as it is.
        repeated: The metrics that an earlier result has had already.
        now: Save whatever the driver wants.
        agreed: Turns this process's value into the one that all the ranks use.
        warnings: For the driver to log, each once. A save may still add to this list.
    """
    ranked = (ranked_metrics() & metrics.keys()).difference(repeated)
    earning = [at for at, choice in enumerate(choices) if ranked.intersection(choice.names)]
    at, unearned = agreed((min(earning, default=0), not earning and min(ranked, default=None)))
    chosen = choices[min(at, len(choices) - 1)]
    notes = Notes(
        stale=tuple(name for name in repeated if name in metrics),
        unearned=tuple(metrics.keys() - {*chosen.names, *repeated}),
        why_unranked=_UNEARNED.format(unearned) if unearned else "",
        warnings=warnings,
    )
    # With no score to go by, every checkpoint is saved, as Ray's own callbacks do.
    send(
        metrics, save=chosen.save, snapshot=chosen.snapshot, now=now or bool(unearned), notes=notes
    )
