"""Finishing a run's records and mirrors when the process exits in the middle of it."""

import atexit
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import ray

# Only a run that took a step this recently is closed. A notebook may exit hours after an exception
# ended a run, which may have been restored since.
_RECENT_S = 60.0

_open: dict[str, Callable[[bool], None]] = {}  # By experiment.
_stepped_at = [0.0]


def watch(experiment: str, close: Callable[[bool], None]) -> None:
    """Call `close` if the process exits during this run.

    Its argument says whether Ray is still up.
    """
    _open[experiment] = close
    _take_sigterm_from_ray()
    # Register again, since the last handler runs first and this must come before Ray's shutdown.
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def forget(experiment: str) -> None:
    _open.pop(experiment, None)


def note_step() -> None:
    _stepped_at[0] = time.monotonic()


def _take_sigterm_from_ray() -> None:
    """Let the process take as long to exit as its writes need.

    Ray's native code puts a handler in front of Python's, which aborts the process three seconds
    after SIGTERM. Setting Python's own handler again takes that one away.
    """
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, handler)


def _close_all() -> None:
    if _open and time.monotonic() - _stepped_at[0] < _RECENT_S:
        _open.popitem()[1](ray.is_initialized())
