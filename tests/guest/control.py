"""The scheduler inside the guest."""

import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from click.testing import CliRunner

from avxkit.host.cpus import SYSFS_CPUS, parse_cpus
from avxsched.commands import status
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
        self._known = {}

    @property
    def state(self):
        return self.guest.read(SCHED_EXT / "state").decode().strip()

    def start(self, *options, env=None):
        """Run `avxsched start`, unless it is running with the same options.

        Python takes seconds to start here. So for options that it has seen on the same CPUs, this
        runs only the loader, as that was run then. `announcement` is what `start` said then.
        """
        if self._started_with == (options, env) and self.state == "enabled":
            return
        self.stop()
        key = repr((options, env, self.online_cpus()))
        command, self.announcement = self._known.get(key, (("avxsched", "start", *options), None))
        self.loader = self.guest.start(*command, root=True, env=env)
        said = self.loader.wait_for("The scheduler is running").stderr
        self.announcement = self.announcement or said
        command = self.guest.read(f"/proc/{self.loader.pid}/cmdline").decode().split("\0")[:-1]
        self._known[key], self._started_with = (command, self.announcement), (options, env)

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

    def online_cpus(self):
        return parse_cpus(self.guest.read(SYSFS_CPUS / "online").decode())

    def status(self):
        """`avxsched status` on the guest's scheduler, but run by this machine's faster Python."""
        with mock.patch.multiple(
            status,
            state=SimpleNamespace(is_loaded=lambda: True, snapshot=self.snapshot),
            time=SimpleNamespace(sleep=lambda seconds: self.guest.run("sleep", seconds)),
            online_cpus=self.online_cpus,
        ):
            return CliRunner().invoke(status.command, catch_exceptions=False)
