"""The driver's account of a run's checkpoints. It does no I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tune_policies.records import layout
from tune_policies.records.types import Entry, Manifest, ranked
from tune_policies.rules.keep import Candidate, KeepRule
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Objective, Result
from tune_policies.rules.script import Script
from tune_policies.rules.standings import Standings
from tune_policies.text import Once, cause

Holds = Callable[[Manifest], Iterable[tuple[str, str]]]  # Paths that must stay, each with a reason.


@dataclass(frozen=True)
class Change:
    """What storage must now record, and what it may delete once it has."""

    manifests: Sequence[Manifest] = ()
    bests: Sequence[tuple[Objective, Entry]] = ()
    dropped: Sequence[str] = ()


class CheckpointIndex:
    def __init__(self, run: str, plans: Sequence[Plan], script: Script) -> None:
        self.run = run
        self.objectives = tuple(dict.fromkeys(plan.objective for plan in plans))
        self.manifests: dict[str, Manifest] = {}
        self.dirty: set[str] = set()  # Folders to look at in the next review.
        self.standings = [Standings(p.objective, p.keep, self._rule_failed) for p in plans]
        self._plans, self._script = plans, script
        self._edited: set[str] = set()
        self._sequence = 0
        self._once = Once()

    def open(self, folder: str, trial_id: str) -> Manifest:
        if folder not in self.manifests:
            self.put(
                Manifest(run=self.run, folder=folder, trial_id=trial_id, objectives=self.objectives)
            )
        return self.manifests[folder]

    def amend(self, folder: str, **changes: Any) -> None:
        """Change a manifest in anything but its entries."""
        self.manifests[folder] = replace(self.manifests[folder], **changes)
        self._edited.add(folder)
        self.dirty.add(folder)

    def put(self, manifest: Manifest) -> None:
        """Take a manifest whole, and ask the keep rules about it."""
        entries = tuple(sorted(manifest.entries, key=lambda entry: (len(entry.path), entry.path)))
        had_bests, was_empty = self._has_bests(), manifest.folder not in self.manifests
        self.manifests[manifest.folder] = manifest
        self.amend(
            manifest.folder,
            entries=entries,
            objectives=self.objectives,
            next_number=max(
                manifest.next_number, layout.number_after(layout.name_of(e.path) for e in entries)
            ),
        )
        if was_empty and not entries:
            return
        self._sequence = max([self._sequence, *(entry.sequence + 1 for entry in entries)])
        for plan, standings in zip(self._plans, self.standings, strict=True):
            self.dirty |= standings.update(manifest.folder, _candidates(entries, plan.objective))
        if had_bests != self._has_bests():
            self.dirty.update(self.manifests)

    def admit(self, path: str, trial_id: str, result: Result, *, requested: bool = False) -> bool:
        """Enter a stored checkpoint under its own result. A known one is never relabelled."""
        manifest = self.open(layout.folder_of(path), trial_id)
        if any(entry.path == path for entry in manifest.entries):
            return False
        entry = Entry.label(path, trial_id, result, self.objectives, self._sequence)
        # A scheduler and Tune may each save the same step, which must not take two places.
        if "time_total_s" in result and any(map(entry.same_result, manifest.entries)):
            entry = replace(entry, scores=dict.fromkeys(entry.scores))
        self.put(
            replace(manifest, entries=(*manifest.entries, replace(entry, requested=requested)))
        )
        return True

    def forget(self, folder: str, paths: Collection[str]) -> None:
        """Strike out checkpoints that someone else has deleted."""
        manifest = self.manifests[folder]
        self.put(
            replace(manifest, entries=tuple(e for e in manifest.entries if e.path not in paths))
        )

    def entry(self, path: str) -> Entry | None:
        manifest = self.manifests.get(layout.folder_of(path))
        return next((e for e in manifest.entries if e.path == path), None) if manifest else None

    def best(self, objective: Objective) -> Entry | None:
        leaders = (standings.best for standings in self.standings)
        entries = [self.entry(c.id) for c in leaders if c and c.metric == objective.metric]
        return next(iter(ranked(filter(None, entries), objective)), None)

    def review(self, holds: Holds) -> Change:
        """Settle why each checkpoint in a dirty folder stays, and drop those with no reason."""
        manifests, dropped = [], []
        for folder in sorted(self.dirty & self.manifests.keys()):
            before = self.manifests[folder]
            reasons = self._reasons(before, holds)
            kept = tuple(
                entry if entry.reasons == why else replace(entry, reasons=why)
                for entry in before.entries
                if (why := reasons[entry.path])
            )
            if kept == before.entries and folder not in self._edited:
                continue
            self.manifests[folder] = after = replace(before, entries=kept)
            manifests.append(after)
            if len(kept) < len(before.entries):
                dropped += [path for path, why in reasons.items() if not why]
                for plan, standings in zip(self._plans, self.standings, strict=True):
                    standings.replace(folder, _candidates(kept, plan.objective))
            if after.is_spent:
                del self.manifests[folder]
        self.dirty.clear()
        self._edited.clear()
        bests = [(goal, entry) for goal in self.objectives if (entry := self.best(goal))]
        return Change(manifests, bests, dropped)

    def _reasons(self, manifest: Manifest, holds: Holds) -> Mapping[str, tuple[str, ...]]:
        reasons = {
            entry.path: [why for one in self.standings for why in one.reasons(entry.path)]
            for entry in manifest.entries
        }
        scripts = [entry for entry in manifest.entries if not entry.requested]
        held = [*self._script.keep(_candidates(scripts, self.objectives[0])).items()]
        held += holds(manifest)
        held += [
            (layout.join(manifest.folder, name), "not this run's") for name in manifest.foreign
        ]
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
