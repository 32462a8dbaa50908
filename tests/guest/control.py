"""The scheduler inside the guest."""

import signal
from contextlib import contextmanager
from pathlib import Path

from avxsched.scheduler.state import SCHED_EXT, STATUS_SOCKET, Snapshot
from tests.commands import wait_until

SCALAR_CPUS, AVX_CPUS = {0, 1}, {2, 3}


class Cgroup:
    """A cgroup in the guest, with the CPU controllers. Its path is relative to the root group."""

    def __init__(self, guest, path, **settings):
        self.guest, self.folder = guest, Path("/sys/fs/cgroup", path)
        guest.write(self.folder.parent / "cgroup.subtree_control", b"+cpu +cpuset")
        guest.run("mkdir", self.folder, root=True)
        self.set(**settings)

    def set(self, **settings):
        """`cpu_max=...` writes cpu.max."""
        for name, value in settings.items():
            self.guest.write(self.folder / name.replace("_", "."), str(value).encode())

    @property
    def cpu_seconds(self):
        return int(self.guest.read(self.folder / "cpu.stat").split()[1]) / 1e6

    def running(self, *command):
        join = f'echo $$ > {self.folder}/cgroup.procs && exec "$@"'
        return self.guest.running("sh", "-c", join, "-", *command, root=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        wait_until(lambda: b"populated 0" in self.guest.read(self.folder / "cgroup.events"))
        self.guest.run("rmdir", self.folder, root=True)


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
