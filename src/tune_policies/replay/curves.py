"""A picture of a replay: the trials' scores, the saved and kept checkpoints, and the stop."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tune_policies.errors import needs_extra
from tune_policies.records.reasons import WINNER
from tune_policies.records.types import Entry
from tune_policies.rules.scores import Objective
from tune_policies.text import printable

_MOST_IN_A_CURVE, _MOST_SAVES = 400, 4000


class _Sample:
    """Evenly spaced points, however many are added."""

    def __init__(self, limit: int = _MOST_IN_A_CURVE) -> None:
        self.points: list[tuple[int, float]] = []
        self._limit, self._stride, self._count = limit, 1, 0

    def add(self, iteration: int, score: float) -> None:
        if self._count % self._stride == 0:
            self.points.append((iteration, score))
        self._count += 1
        if len(self.points) > self._limit:
            self.points, self._stride = self.points[::2], self._stride * 2


class Curves:
    def __init__(self, objective: Objective) -> None:
        with needs_extra("plot", "--plot"):
            from matplotlib.figure import Figure

        self._figure, self._objective = Figure(figsize=(9, 5), layout="constrained"), objective
        self._curves: dict[tuple[bool, str], _Sample] = defaultdict(_Sample)
        self._saved = _Sample(_MOST_SAVES)

    def add(self, trial: str, iteration: int, score: float, *, after_stop: bool) -> None:
        self._curves[after_stop, trial].add(iteration, _drawable(score))

    def saved(self, entry: Entry) -> None:
        if (score := entry.score(self._objective)) is not None:
            self._saved.add(entry.iteration, _drawable(score))

    def draw(self, file: str, kept: Sequence[Entry]) -> None:
        axes, labelled = self._figure.subplots(), set()
        for (after_stop, _), curve in sorted(self._curves.items(), key=lambda item: not item[0][0]):
            label = "not run: after the stop" if after_stop else "trials"
            style, color = (":", "0.8") if after_stop else ("-", "0.6")
            shown = None if label in labelled else label
            axes.plot(
                *zip(*curve.points, strict=True), style, color=color, linewidth=0.9, label=shown
            )
            labelled.add(label)
        scored = [
            (e, _drawable(score)) for e in kept if (score := e.score(self._objective)) is not None
        ]
        won = [(e.iteration, s) for e, s in scored if any(r.startswith(WINNER) for r in e.reasons)]
        for label, points, marker, size, color in (
            ("saved", self._saved.points, "o", 14, "tab:blue"),
            ("kept", [(entry.iteration, score) for entry, score in scored], "D", 45, "tab:orange"),
            ("stop", won, "x", 160, "tab:red"),
        ):
            if points:
                x, y = zip(*points, strict=True)
                axes.scatter(x, y, s=size, c=color, marker=marker, label=label, zorder=3)
        axes.set_xlabel("iteration")
        axes.set_ylabel(printable(self._objective.metric), parse_math=False)
        axes.legend()
        self._figure.savefig(file, dpi=120)


def _drawable(score: float) -> float:
    """Matplotlib overflows in working out the ticks of an axis that is any longer."""
    return math.copysign(min(abs(score), 1e300), score)
