"""The clock, random names and threads.

The core and the writer take these only from here, so that the simulator can put a seeded `System`
in the place of the real one.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tune_policies.text import log


class System:
    def now(self) -> float:
        return time.monotonic()

    def unix_time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def token(self, size: int) -> str:
        return secrets.token_hex(size)

    def condition(self) -> threading.Condition:
        return threading.Condition()

    def lock(self) -> AbstractContextManager[object]:
        return threading.Lock()

    def start(self, name: str, target: Callable[[], None]) -> threading.Thread | None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return None
        return thread


_system = System()


@contextmanager
def replaced(system: System) -> Iterator[None]:
    global _system
    real, _system = _system, system
    try:
        yield
    finally:
        _system = real


def now() -> float:
    """Seconds on a clock that never goes back."""
    return _system.now()


def unix_time() -> float:
    return _system.unix_time()


def sleep(seconds: float) -> None:
    _system.sleep(seconds)


def back_off(failures: int, longest_s: float) -> float:
    """The pause before the next try, which doubles with each failure in a row."""
    return min(0.05 * 2.0 ** min(failures, 10), longest_s)


def token(size: int) -> str:
    """So many random bytes, in hex."""
    return _system.token(size)


def condition() -> threading.Condition:
    return _system.condition()


def lock() -> AbstractContextManager[object]:
    """A lock that may be held while a store is used.

    Any other lock can be a plain `threading.Lock`.
    """
    return _system.lock()


def start(purpose: str, target: Callable[[], object]) -> threading.Thread | None:
    """Start a daemon thread whose death is logged. Returns None if Python refuses.

    Python 3.12.0 to 3.12.2 start no thread inside `atexit`. The caller then does the work itself.
    """

    def run() -> None:
        try:
            target()
        except BaseException:
            log.exception("The thread that was to %s has died.", purpose)

    return _system.start(f"tune-policies: {purpose}", run)
