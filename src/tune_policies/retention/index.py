"""The driver's account of a run's checkpoints. It does no I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tune_policies.records import layout
from tune_policies.records.types import Entry, Ledger, ranked
from tune_policies.rules.keep import Candidate, KeepRule
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Objective, Result
from tune_policies.rules.script import Script
from tune_policies.rules.standings import Standings
from tune_policies.text import Once, cause

Holds = Callable[[Ledger], Iterable[tuple[str, str]]]  # Paths that must stay, each with a reason.


@dataclass(frozen=True)
class Change:
    """What storage must now record, and what it may delete once it has."""

    ledgers: Sequence[Ledger] = ()
    bests: Sequence[tuple[Objective, Entry]] = ()
    dropped: Sequence[str] = ()


class Book:
    def __init__(self, run: str, plans: Sequence[Plan], script: Script) -> None:
        self.run = run
        self.objectives = tuple(dict.fromkeys(plan.objective for plan in plans))
        self.ledgers: dict[str, Ledger] = {}
        self.dirty: set[str] = set()  # Folders to look at in the next review.
        self.standings = [Standings(p.objective, p.keep, self._rule_failed) for p in plans]
        self._plans, self._script = plans, script
        self._edited: set[str] = set()
        self._sequence = 0
        self._once = Once()

    def open(self, folder: str, trial_id: str) -> Ledger:
        if folder not in self.ledgers:
            self.put(
                Ledger(run=self.run, folder=folder, trial_id=trial_id, objectives=self.objectives)
            )
        return self.ledgers[folder]

    def amend(self, folder: str, **changes: Any) -> None:
        """Change a ledger in anything but its entries."""
        self.ledgers[folder] = replace(self.ledgers[folder], **changes)
        self._edited.add(folder)
        self.dirty.add(folder)

    def put(self, ledger: Ledger) -> None:
        """Take a ledger whole, and ask the keep rules about it."""
        entries = tuple(sorted(ledger.entries, key=lambda entry: (len(entry.path), entry.path)))
        had_bests, was_empty = self._has_bests(), ledger.folder not in self.ledgers
        self.ledgers[ledger.folder] = ledger
        self.amend(
            ledger.folder,
            entries=entries,
            objectives=self.objectives,
            next_number=max(
                ledger.next_number, layout.number_after(layout.name_of(e.path) for e in entries)
            ),
        )
        if was_empty and not entries:
            return
        self._sequence = max([self._sequence, *(entry.sequence + 1 for entry in entries)])
        for plan, standings in zip(self._plans, self.standings, strict=True):
            self.dirty |= standings.update(ledger.folder, _candidates(entries, plan.objective))
        if had_bests != self._has_bests():
            self.dirty.update(self.ledgers)

    def admit(self, path: str, trial_id: str, result: Result, *, requested: bool = False) -> bool:
        """Enter a stored checkpoint under its own result. A known one is never relabelled."""
        ledger = self.open(layout.folder_of(path), trial_id)
        if any(entry.path == path for entry in ledger.entries):
            return False
        entry = Entry.label(path, trial_id, result, self.objectives, self._sequence)
        # A scheduler and Tune may each save the same step, which must not take two places.
        if "time_total_s" in result and any(map(entry.same_result, ledger.entries)):
            entry = replace(entry, scores=dict.fromkeys(entry.scores))
        self.put(replace(ledger, entries=(*ledger.entries, replace(entry, requested=requested))))
        return True

    def forget(self, folder: str, paths: Collection[str]) -> None:
        """Strike out checkpoints that someone else has deleted."""
        ledger = self.ledgers[folder]
        self.put(replace(ledger, entries=tuple(e for e in ledger.entries if e.path not in paths)))

    def entry(self, path: str) -> Entry | None:
        ledger = self.ledgers.get(layout.folder_of(path))
        return next((e for e in ledger.entries if e.path == path), None) if ledger else None

    def best(self, objective: Objective) -> Entry | None:
        leaders = (standings.best for standings in self.standings)
        entries = [self.entry(c.id) for c in leaders if c and c.metric == objective.metric]
        return next(iter(ranked(filter(None, entries), objective)), None)

    def review(self, holds: Holds) -> Change:
        """Settle why each checkpoint in a dirty folder stays, and drop those with no reason."""
        ledgers, dropped = [], []
        for folder in sorted(self.dirty & self.ledgers.keys()):
            before = self.ledgers[folder]
            reasons = self._reasons(before, holds)
            kept = tuple(
                entry if entry.reasons == why else replace(entry, reasons=why)
                for entry in before.entries
                if (why := reasons[entry.path])
            )
            if kept == before.entries and folder not in self._edited:
                continue
            self.ledgers[folder] = after = replace(before, entries=kept)
            ledgers.append(after)
            if len(kept) < len(before.entries):
                dropped += [path for path, why in reasons.items() if not why]
                for plan, standings in zip(self._plans, self.standings, strict=True):
                    standings.replace(folder, _candidates(kept, plan.objective))
            if after.is_spent:
                del self.ledgers[folder]
        self.dirty.clear()
        self._edited.clear()
        bests = [(goal, entry) for goal in self.objectives if (entry := self.best(goal))]
        return Change(ledgers, bests, dropped)

    def _reasons(self, ledger: Ledger, holds: Holds) -> Mapping[str, tuple[str, ...]]:
        reasons = {
            entry.path: [why for one in self.standings for why in one.reasons(entry.path)]
            for entry in ledger.entries
        }
        scripts = [entry for entry in ledger.entries if not entry.requested]
        held = [*self._script.keep(_candidates(scripts, self.objectives[0])).items()]
        held += holds(ledger)
        held += [(layout.join(ledger.folder, name), "not this run's") for name in ledger.foreign]
        if self._script.num_to_keep is None and not self._has_bests():
            # A misspelt metric must not cost the script the checkpoints that it saved itself.
            held += [(entry.path, "nothing has a score yet") for entry in scripts]
        for path, why in held:
            if path in reasons:
                reasons[path].append(why)
        return {path: tuple(dict.fromkeys(why)) for path, why in reasons.items()}

    def _has_bests(self) -> bool:
        return all(standings.best is not None for standings in self.standings)

    def _rule_failed(self, rule: KeepRule, error: Exception) -> None:
        self._once.warn(
            id(rule),
            "The keep rule %s failed, so it keeps everything: %s. keep() must return "
            "{checkpoint.id: reason}.",
            type(rule).__name__,
            cause(error),
        )


def _candidates(entries: Iterable[Entry], objective: Objective) -> list[Candidate]:
    return [entry.candidate(objective) for entry in entries]
