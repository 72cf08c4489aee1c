"""What the script's own Tune settings ask for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.keep import Candidate
from tune_policies.core.rules.reasons import Reason, Why
from tune_policies.core.rules.scores import Objective, merit

Part = tuple[str, object, object]  # A scheduler's or a searcher's name, metric and mode.


@dataclass(frozen=True)
class Script:
    """The script's `CheckpointConfig`, and the metric and mode of its `TuneConfig`."""

    num_to_keep: int | None = None
    frequency: int = 0
    keeps_by: Objective | None = None
    tunes_by: Objective | None = None
    at_end: bool = False  # Whether a class is saved at its last step.
    # The metrics and modes of its scheduler and its searcher, each with the name of its class.
    searches_by: tuple[tuple[str, Objective], ...] = ()

    @classmethod
    def of(
        cls, checkpoint_config: Any, metric: object, mode: object, parts: Sequence[Part] = ()
    ) -> "Script":
        def known(metric: object, mode: object) -> Objective | None:
            if isinstance(metric, str) and mode in ("max", "min"):
                return Objective(metric, "max" if mode == "max" else "min")
            return None

        config = checkpoint_config
        return cls(
            num_to_keep=config.num_to_keep,
            frequency=config.checkpoint_frequency or 0,
            at_end=config.checkpoint_at_end is not False,
            keeps_by=known(config.checkpoint_score_attribute, config.checkpoint_score_order),
            tunes_by=known(metric, mode),
            searches_by=tuple((name, goal) for name, *pair in parts if (goal := known(*pair))),
        )

    @property
    def goals(self) -> list[tuple[str, Objective]]:
        """Each metric and mode that the script states, with the place where it does."""
        stated = ("CheckpointConfig", self.keeps_by), ("TuneConfig", self.tunes_by)
        return [(place, goal) for place, goal in (*stated, *self.searches_by) if goal]

    def contradictions(self, owner: str, goal: Objective) -> Iterator[str]:
        """A message for each place in the script that wants this metric to go the other way."""
        for place, stated in self.goals:
            if stated.metric == goal.metric and stated.mode != goal.mode:
                setting = "checkpoint_score_order" if stated is self.keeps_by else "mode"
                yield (
                    f"{owner} has mode={goal.mode!r} for {goal.metric!r}, but the script's {place} "
                    f"has {setting}={stated.mode!r}. Give both the same mode."
                )

    def objective(
        self, owner: str, metric: str | None, mode: Mode | None, warmup: int
    ) -> Objective:
        """Fill in what a policy left out."""
        if metric is not None and mode is not None:
            return Objective(metric, mode, warmup)
        for _, known in self.goals:
            if metric in (None, known.metric):
                return Objective(known.metric, known.mode, warmup)
        if metric is not None:
            raise ValueError(
                f"{owner}: the script does not say whether more {metric!r} is better. "
                "Pass mode='max' or mode='min'."
            )
        raise ValueError(
            f"{owner}: no metric and mode were given, and the script has none in its "
            f"CheckpointConfig or TuneConfig. Pass them, as in {owner}('accuracy', 'max')."
        )

    def default_k(self, objective: Objective) -> int:
        ranks_alike = self.keeps_by == objective.bare
        return self.num_to_keep if self.num_to_keep and ranks_alike else 1

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, Reason]:
        """What Tune would have kept of the checkpoints that the script itself saved
        in one trial.
        """
        if self.num_to_keep is None:
            due = [c for c in checkpoints if self.frequency and c.iteration % self.frequency == 0]
            return {checkpoint.id: Why.FREQUENCY() for checkpoint in due}
        # As in Tune, the later of a tie wins and the newest always stays.
        kept = sorted(checkpoints, key=self._merit)[-self.num_to_keep :]
        return {checkpoint.id: Why.NUM_TO_KEEP() for checkpoint in (*kept, *checkpoints[-1:])}

    def _merit(self, checkpoint: Candidate) -> float:
        if self.keeps_by is None:
            return -math.inf
        score = self.keeps_by.score(checkpoint.metrics, checkpoint.iteration)
        return -math.inf if score is None else merit(score, self.keeps_by.mode)
