"""Why a checkpoint stays, apart from the keep rules. Prune and restore match these stored words."""

from tune_policies.core.rules.scores import Objective

RESUME_POINT = "resume point"
BORROWED = "needed by the scheduler or another trial"
WINNER = "winner of "
FOREIGN = "not this run's"
FORCED = "saved with force=True"
EARLIER = "kept by an earlier start, for "

EXPORT = "last of a trial in the top k, with no score"
SCRIPTS = "saved by the script"
NO_SCORES = "nothing has a score yet"
UNFINISHED_BEST = "best of an unfinished trial, for Tune's results"
UNFINISHED_LAST = "last of an unfinished trial, for Tune's results"
LEADERS_BEST = "best of the trial that leads by last score"
LEADERS_LAST = "last of the trial that leads by last score"


def earlier(objective: Objective) -> str:
    return f"{EARLIER}{objective}"


def is_lasting(reason: str) -> bool:
    """Whether it is given once, and stays with the checkpoint."""
    return reason == FORCED or reason.startswith(EARLIER)


def is_need(reason: str) -> bool:
    """Whether it holds against a byte budget and against prune."""
    return reason in (RESUME_POINT, BORROWED, FOREIGN) or reason.startswith((WINNER, EARLIER))
