"""One process's threads, run one at a time in an order that the seed picks."""

import math

from greenlet import getcurrent, greenlet

from tune_policies import runtime

EPOCH = 1_800_000_000


class Killed(BaseException):
    """Raised by every call that a thread makes once its process is dead."""


class World:
    """What outlasts a process: the chance, the clock and the trace."""

    def __init__(self, chance):
        self.chance, self.now, self.trace = chance, 1.0, []
        self.system = None
        self.on_change = lambda: None


class Thread(greenlet):
    wake_at, is_dead = 0.0, False


class System(runtime.System):
    def __init__(self, world, crash_after=math.inf, fault_rate=0.0):
        self.world, self.threads, self.scheduler = world, [], getcurrent()
        self.crash_after, self.fault_rate, self.has_crashed = crash_after, fault_rate, False
        self.main = None
        world.system = self

    def run(self, main):
        """Until `main` returns, or the process is killed."""
        world, deadline = self.world, self.world.now + 5000
        with runtime.replaced(self):
            self.main = self.spawn("driver", main)
            try:
                while not self.main.dead and not self.has_crashed:
                    world.now = max(world.now, min(thread.wake_at for thread in self.threads))
                    assert world.now < deadline, f"hangs: {[t.name for t in self.threads]}"
                    ready = [thread for thread in self.threads if thread.wake_at <= world.now]
                    thread = ready[0] if len(ready) == 1 else world.chance.choice(ready)
                    thread.switch()
                    if thread.dead:
                        self.threads.remove(thread)
            finally:
                for thread in self.threads:
                    thread.is_dead = True
                for thread in self.threads:
                    if thread:
                        thread.switch()

    def spawn(self, name, target):
        def run():
            try:
                self.check()
                target()
            except Killed:
                pass

        thread = Thread(run, self.scheduler)
        thread.name, thread.process = name, getattr(getcurrent(), "process", None)
        self.threads.append(thread)
        return thread

    def kill(self, process):
        for thread in self.threads:
            if thread.process is process:
                thread.is_dead, thread.wake_at = True, 0.0

    def check(self):
        if getattr(getcurrent(), "is_dead", False):
            raise Killed

    def operation(self, what, seconds):
        """Before each use of a store. Returns how it is to fail: "before", "after" or not."""
        thread, world = getcurrent(), self.world
        if thread is self.scheduler:
            return None  # The oracle's own reading.
        self.sleep(seconds * world.chance.random())
        self.crash_after -= 1
        if self.crash_after < 0:
            self.has_crashed = True
            self.sleep(math.inf)
        world.trace.append(f"{world.now:.4f} {thread.name}: {what}")
        if thread.process is None and world.chance.random() < self.fault_rate:
            world.trace.append("fault")
            return world.chance.choice(["before", "after"])
        return None

    # What the package calls

    def now(self):
        self.check()
        return self.world.now

    def unix_time(self):
        return EPOCH + self.now()

    def sleep(self, seconds):
        self.check()
        getcurrent().wake_at = self.world.now + seconds
        self.scheduler.switch()
        self.check()

    def token(self, size):
        return self.world.chance.randbytes(size).hex()

    def condition(self):
        return Condition(self)

    def lock(self):
        return Lock(self)

    def start(self, name, target):
        if name.endswith("transfer files"):
            return None  # The pool then works on its caller's thread.
        return self.spawn(name.removeprefix("tune-policies: "), target)


class Condition:
    """A thread is switched only where it waits, so there is nothing to exclude."""

    def __init__(self, system):
        self.system, self.waiting = system, []

    def __enter__(self):
        self.system.check()

    def __exit__(self, *error):
        pass

    def wait(self, timeout=None):
        self.waiting.append(thread := getcurrent())
        self.system.sleep(math.inf if timeout is None else max(timeout, 1e-6))
        self.waiting.remove(thread)

    def notify_all(self):
        for thread in self.waiting:
            thread.wake_at = 0.0

    def wait_for(self, predicate):
        while not predicate():
            self.wait()


class Lock:
    def __init__(self, system):
        self.freed, self.is_taken = Condition(system), False

    def __enter__(self):
        while self.is_taken:
            self.freed.wait()
        self.is_taken = True
        return True

    def __exit__(self, *error):
        self.is_taken = False
        self.freed.notify_all()
