"""A picture of a run or a replay: the scores, the saved and kept checkpoints, and the stop."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tune_policies.api.replay.events import read_events, read_tensors
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.sample import Point, Sample
from tune_policies.core.rules.scores import Objective, Result
from tune_policies.errors import NoCheckpointError, needs_extra
from tune_policies.experiment import codec
from tune_policies.experiment.reader.listing import read_listing
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_IN_A_CURVE, _MOST_SAVES = 400, 4000
_CROWD = 30  # From so many trials or marks on, each is drawn fainter or smaller.
_MOST_NAMED = 20


class Curves:
    def __init__(self, objective: Objective) -> None:
        with needs_extra("plot", "A plot"):
            from matplotlib.figure import Figure

        self._figure, self._objective = Figure(figsize=(9, 5), layout="constrained"), objective
        self._curves: dict[tuple[bool, str], Sample] = defaultdict(lambda: Sample(_MOST_IN_A_CURVE))
        self.saves = Sample(_MOST_SAVES)

    def add(self, trial: str, result: Result, *, after_stop: bool = False) -> None:
        if (point := self._objective.point(result)) is not None:
            self._curves[after_stop, trial].add(point)

    def saved(self, entry: Entry) -> None:
        self.saves.add(self._objective.point(entry.result))

    def draw(self, kept: Sequence[Entry]) -> "Figure":
        """Draw the figure. `kept` must be in order, best first."""
        goal, axes, labelled = self._objective, self._figure.subplots(), set()
        alpha = max(min(math.sqrt(_CROWD / max(len(self._curves), 1)), 1), 0.1)
        for (after_stop, _), curve in sorted(self._curves.items(), key=lambda item: not item[0][0]):
            label = "not run: after the stop" if after_stop else "trials"
            style, color = (":", "0.8") if after_stop else ("-", "0.55")
            axes.plot(
                *_columns(curve.points),
                "." if goal.others or len(curve.points) == 1 else style,
                color=color,
                linewidth=0.9,
                markersize=4,
                alpha=alpha,
                label=None if label in labelled else label,
            )
            labelled.add(label)
        placed = [(e, point) for e in kept if (point := goal.point(e.result)) is not None]
        points = [point for _, point in placed]
        won = [point for e, point in placed if e.stays_as(Why.WINNER)]
        for label, some, marker, size, color in (
            ("saved", self.saves.points, "o", 14, "tab:blue"),
            ("kept", points, "D", 45, "tab:orange"),
            ("best", points[:1], "*", 220, "tab:green"),
            ("stop", won, "x", 160, "tab:red"),
        ):
            if some:
                shrunk = max(size * min(_CROWD / len(some), 1), 5)
                axes.scatter(*_columns(some), shrunk, color, marker=marker, label=label, zorder=3)
        # Each trial is named once, at its best kept checkpoint.
        named = {entry.trial_id: point for entry, point in reversed(placed)}
        for trial_id in list(dict.fromkeys(entry.trial_id for entry, _ in placed))[:_MOST_NAMED]:
            (x,), (y,) = _columns([named[trial_id]])
            above = {"xytext": (0, 9), "textcoords": "offset points", "ha": "center", "fontsize": 8}
            axes.annotate(printable(trial_id), (x, y), parse_math=False, **above)  # type: ignore[arg-type]
        across = goal.others[0][0] if goal.others else "iteration"
        axes.set_xlabel(printable(across), parse_math=False)
        axes.set_ylabel(printable(goal.metric), parse_math=False)
        for handle in self._figure.legend(loc="outside upper center", ncols=6).legend_handles:
            if handle is not None:
                handle.set_alpha(1)
        return self._figure


def draw_run(reader: Reader, metric: str | None, mode: Mode | None) -> "Figure":
    """Draw a run as it happened."""
    listing, store = read_listing(reader, metric, mode), reader.store
    if listing.kind != "experiment":
        raise NoCheckpointError(f"A plot takes an experiment's folder, not a {listing.kind}'s.")
    goal, run = listing.objective, None if listing.is_stock else listing.run
    curves, beat = Curves(goal), run and codec.read_heartbeat(store, run.id)
    is_sampled = run is not None and beat is not None and run.objectives[:1] == (goal,)
    for point in beat.saves if beat and is_sampled else ():
        curves.saves.add(point)
    for event in read_events(store, run.id if run else None):
        read_tensors(event.result, goal)
        curves.add(event.folder, event.result)
        if not is_sampled and event.result.get("checkpoint_dir_name"):
            curves.saves.add(goal.point(event.result))
    return curves.draw(listing.ranked())


def _columns(points: Iterable[Point]) -> tuple[list[float], list[float]]:
    """The x and the y values.

    They are clipped, since Matplotlib overflows on an axis that is longer than 1e300.
    """
    xs, ys = ([max(min(v, 1e300), -1e300) for v in column] for column in zip(*points, strict=True))
    return xs, ys
