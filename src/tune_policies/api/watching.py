"""`status` and `plot`: seeing a run, while it lasts or afterwards, from any machine that can read
its storage.
"""

from typing import TYPE_CHECKING

from tune_policies.api.replay.curves import draw_run
from tune_policies.api.results import Opened, Options, Source, checked_mode
from tune_policies.core.rules.arguments import Mode
from tune_policies.experiment.reader.status import Status, read_status

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def status(source: Source, *, storage_options: Options = None) -> Status:
    """Whether an experiment is alive, and how far it has come.

    Raises:
        NoCheckpointError: The source is not the folder of an experiment that had a plugin.
    """
    return read_status(Opened(source, storage_options).reader)


def plot(
    source: Source,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    storage_options: Options = None,
) -> "Figure":
    """An experiment's scores, with what was saved and kept, and the stop. Needs the `plot` extra.

    For a Pareto front, it shows the first two metrics against each other. Arguments are `best`'s.
    """
    return draw_run(Opened(source, storage_options).reader, metric, checked_mode(metric, mode))
