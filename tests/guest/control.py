"""The scheduler inside the guest."""

import signal
from contextlib import contextmanager

from avxsched.scheduler.state import SCHED_EXT, STATUS_SOCKET, Snapshot
from tests.commands import wait_until

SCALAR_CPUS, AVX_CPUS = {0, 1}, {2, 3}


class Scheduler:
    def __init__(self, guest):
        self.guest, self.loader, self._started_with = guest, None, None

    @property
    def state(self):
        return self.guest.read(SCHED_EXT / "state").decode().strip()

    def start(self, *options, env=None):
        """Run `avxsched start`, unless it is running with the same options."""
        if self._started_with != (options, env) or self.state != "enabled":
            self.stop()
            self.loader = self.guest.start("avxsched", "start", *options, root=True, env=env)
            self.loader.wait_for("The scheduler is running")
            self._started_with = options, env

    def stop(self, number=signal.SIGTERM):
        if self.loader:
            self.loader.stop(number)
            wait_until(lambda: self.state == "disabled")
        self.loader = self._started_with = None

    @contextmanager
    def running(self, *options, env=None):
        self.start(*options, env=env)
        yield self
        assert self.state == "enabled", self.loader and self.loader.output(after=10).stderr

    def snapshot(self):
        return Snapshot.parse(self.guest.read(STATUS_SOCKET))
