"""Finding the mirrors that lack the best at the end of a run, and saying what to do about each."""

import shlex
from collections.abc import Callable

from tune_policies.core.core import Core
from tune_policies.errors import SecretError
from tune_policies.experiment.writer.mirror import MirrorWriter
from tune_policies.experiment.writer.writer import Writer
from tune_policies.text import cause


def undelivered(
    core: Core, writer: Writer, why_unscored: Callable[[str], str]
) -> dict[MirrorWriter, str]:
    """For each mirror that lacks this run's best, the message for the user.

    Call this after the writer has closed.
    """
    found, experiment = {}, writer.store.url()
    for mirror, follower in writer.deliveries.mirrors.items():
        goal, error = mirror.objective, follower.task.error
        if (top := core.index.top(goal)) is None:
            if core.finished:
                found[mirror] = (
                    f"Nothing was sent to the mirror {mirror.url}, because no checkpoint has a "
                    f"score for {goal.metric!r}. {why_unscored(goal.metric)}"
                ).rstrip()
        elif not mirror.has_delivered(top, core.run):
            command = ["tune-policies", "mirror", experiment, mirror.url]
            command += mirror.destination.flags()
            command += ["--metric", goal.metric] * (goal != core.index.objectives[0])
            change = " with a --files that leaves that file out" * isinstance(error, SecretError)
            found[mirror] = (
                f"The best checkpoint did not reach the mirror {mirror.url}: "
                f"{cause(error) if error else 'the upload made no progress'}. It is safe in the "
                f"experiment, and best({experiment!r}) still gives it. "
                f"To send it later, run this{change}: {shlex.join(command)}"
            )
    return found
