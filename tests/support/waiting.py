import time


def until(condition, timeout=60):
    """Wait for something that another thread or process brings about, and return it."""
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found
