import time
from types import SimpleNamespace


def until(condition, timeout=60):
    """Wait for something that another thread or process brings about, and return it."""
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found


def skip_ahead(monkeypatch, module, seconds):
    """Move one module's wall clock on, so that a time limit passes at a known event."""
    clock = SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)
    monkeypatch.setattr(module, "time", clock)
